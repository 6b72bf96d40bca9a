"""Versioned safetensors files."""

import json
import os
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

#: What the folders of unfinished files begin with.
DRAFT = ".gramkernels-draft-"


class VersionError(ValueError):
    """The file is of another format, or from a later release."""


class Format(NamedTuple):
    """The metadata has `format`, `format_version`, and each fact as JSON under its own key."""

    name: str
    version: int

    def write(
        self, path: str | os.PathLike[str], tensors: Mapping[str, Tensor], facts: Mapping[str, Any]
    ) -> None:
        """Replace the file in one step, so that an interruption leaves the old one whole."""
        tensors = {key: value.cpu().contiguous() for key, value in tensors.items()}
        with drafted(path) as draft:
            save_file(tensors, draft, self.metadata(facts))

    def metadata(self, facts: Mapping[str, Any]) -> dict[str, str]:
        metadata = {key: json.dumps(value) for key, value in facts.items()}
        return metadata | {"format": self.name, "format_version": str(self.version)}

    def read(
        self, path: str | os.PathLike[str], *, mapped: bool = False
    ) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """The tensors and the facts. A file with no format version has no facts.

        `mapped` tensors take memory only for the pages that are read, and only while they live.
        """
        try:
            with safe_open(path, "pt") as file:
                metadata = file.metadata() or {}
                name, version = metadata.pop("format", None), metadata.pop("format_version", None)
                if version is None:
                    metadata = {}
                elif name != self.name:
                    raise VersionError(f"{path}: expected the format {self.name}, got {name}")
                elif version != str(self.version):
                    raise VersionError(
                        f"{path}: expected format version {self.version}, got {version}. "
                        "Upgrade gramkernels to read it."
                    )
                tensors = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
        except SafetensorError as error:
            raise ValueError(f"{path}: expected a whole safetensors file, got: {error}") from None
        if not mapped:
            tensors = {key: tensor.clone() for key, tensor in tensors.items()}
        return tensors, {key: json.loads(value) for key, value in metadata.items()}


@contextmanager
def drafted(path: str | os.PathLike[str]) -> Iterator[Path]:
    """A name to write to, which becomes `path` if no error comes."""
    with tempfile.TemporaryDirectory(prefix=DRAFT, dir=Path(path).parent) as folder:
        draft = Path(folder, "draft")
        try:
            yield draft
        except SafetensorError as error:
            raise OSError(f"{path} could not be written, and no file changed: {error}") from None
        draft.replace(path)
