"""Versioned safetensors files."""

import json
import os
from collections.abc import Mapping
from typing import Any, NamedTuple

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from gramtorch.files.drafts import drafted

# safetensors reads no header above 100 MB.
_LARGEST_FACTS = 90_000_000


class VersionError(ValueError):
    """The file is of another format, or from a later release."""


class Format(NamedTuple):
    """A named, versioned kind of file. Each of a file's facts is JSON in its metadata."""

    name: str
    version: int

    def write(
        self,
        path: str | os.PathLike[str],
        tensors: Mapping[str, Tensor],
        facts: Mapping[str, Any],
        tidy: bool = True,
        mode: int | None = None,
    ) -> None:
        """Replace the file in one step, so that an interruption leaves the old one whole."""
        tensors = {key: value.cpu().contiguous() for key, value in tensors.items()}
        with drafted(path, tidy=tidy) as draft:
            save_file(tensors, draft, self.metadata(facts))
            if mode is not None:
                draft.chmod(mode)

    def metadata(self, facts: Mapping[str, Any]) -> dict[str, str]:
        metadata = {key: json.dumps(value) for key, value in facts.items()}
        if (size := len(json.dumps(metadata))) > _LARGEST_FACTS:
            raise ValueError(
                f"expected at most {_LARGEST_FACTS:,} bytes of ids and facts, as a file holds "
                f"no more, got {size:,}. Use shorter ids."
            )
        return metadata | {"format": self.name, "format_version": str(self.version)}

    def read(
        self, path: str | os.PathLike[str], *, mapped: bool = False
    ) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """Return the tensors and the facts. A file with no format version has no facts.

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
