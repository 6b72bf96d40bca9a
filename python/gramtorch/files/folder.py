"""A folder of checksummed safetensors files, with one writer, that belongs to one set of inputs."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from torch import Tensor

from gramtorch.files import drafts
from gramtorch.files.digests import digest
from gramtorch.files.tensorfile import Format, VersionError

_MANIFEST, _LOCK = "manifest", "writer.lock"
_KINDS = {"store": "a store", "index": "an index"}
Contents = tuple[dict[str, Tensor], dict[str, Any]]


class MismatchError(ValueError):
    """A store was made from other inputs."""


class Folder:
    def __init__(self, path: str | os.PathLike[str], kind: Format) -> None:
        self.path, self._format = Path(path), kind
        self._noun = "index" if kind.name.endswith("index") else "store"

    def file(self, name: str) -> Path:
        return self.path / f"{name}.safetensors"

    def names(self, prefix: str) -> list[str]:
        return sorted(file.stem for file in self.path.glob(f"{prefix}*.safetensors"))

    def put(self, name: str, tensors: Mapping[str, Tensor], facts: Mapping[str, Any]) -> None:
        sums = {"checksum": digest(tensors), "facts_checksum": digest({}, facts)}
        # safetensors makes files for their owner alone. An index has its folder's readers.
        mode = self.path.stat().st_mode & 0o666 if self._noun == "index" else None
        self._format.write(self.file(name), tensors, {**facts, **sums}, False, mode)

    def get(self, name: str, *, check: bool = True) -> Contents:
        """Return a file's tensors, which map the file, and its facts.

        Without `check`, the tensors' checksum is not tested, so they are not read.
        """
        try:
            tensors, facts = self._format.read(self.file(name), mapped=True)
        except VersionError:
            raise
        except (ValueError, FileNotFoundError):
            tensors, facts = {}, {}
        whole, own = facts.pop("checksum", None), facts.pop("facts_checksum", None)
        if own != digest({}, facts) or (check and whole != digest(tensors)):
            remedy = "Use a new folder" if name == _MANIFEST else "Delete it to compute it again"
            if self._noun == "index":
                mendable = name.startswith("features-")
                remedy = "Delete it, and add to the index again" if mendable else "Use a new folder"
            raise ValueError(
                f"{self.file(name)} is damaged: it is gone, or does not match its checksum. "
                f"{remedy}."
            )
        return tensors, facts

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Hold the folder's lock for writing. It is released however the process ends."""
        self.path.mkdir(parents=True, exist_ok=True)
        others = [e.name for e in self.path.iterdir() if e.name != _LOCK and e.name[0] != "."]
        if others and not self.file(_MANIFEST).exists():
            raise ValueError(
                f"{self._noun}: expected {_KINDS[self._noun]} or an empty folder, "
                f"got {self.path} with {others[0]!r}"
            )
        try:
            held = FileLock(self.path / _LOCK, timeout=0).acquire()
        except Timeout:
            raise OSError(
                f"{self._noun}: {self.path} is locked, because another job is writing to it"
            ) from None
        with held:
            drafts.remove_stale(self.path)
            yield

    def manifest(self) -> Contents | None:
        return self.get(_MANIFEST) if self.file(_MANIFEST).exists() else None

    def claim(self, tensors: Mapping[str, Tensor], facts: Mapping[str, Any]) -> None:
        """Write the manifest, which ties the folder to one set of inputs."""
        self.put(_MANIFEST, tensors, facts)

    def refusal(self, what: str) -> MismatchError:
        remedy = "Use a new folder" if self._noun == "store" else "Give it the same ones"
        return MismatchError(
            f"{self._noun}: {self.path} was made from other inputs: {what}. {remedy}."
        )

    def compare(self, stored: Mapping[str, Any], key: Mapping[str, Any]) -> None:
        """Raise an error that names the first entry of `key` that differs from the stored one."""
        for name, value in key.items():
            if stored.get(name) != value:
                shown = f" was {stored.get(name)!r}, and is now {value!r}"
                raise self.refusal(name + (shown if len(shown) < 70 else " changed"))
