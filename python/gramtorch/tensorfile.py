"""Versioned safetensors files."""

import json
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor


class Format(NamedTuple):
    """The metadata has `format`, `format_version`, and each fact as JSON under its own key."""

    name: str
    version: int

    def write(
        self, path: str | os.PathLike[str], tensors: Mapping[str, Tensor], facts: Mapping[str, Any]
    ) -> None:
        """Replace the file in one step, so that an interruption leaves the old one whole."""
        metadata = {key: json.dumps(value) for key, value in facts.items()}
        metadata |= {"format": self.name, "format_version": str(self.version)}
        with tempfile.TemporaryDirectory(dir=Path(path).parent) as folder:
            draft = Path(folder, "draft")
            save_file(
                {key: value.cpu().contiguous() for key, value in tensors.items()}, draft, metadata
            )
            draft.replace(path)

    def read(self, path: str | os.PathLike[str]) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """The tensors and the facts. A file with no format version has no facts."""
        try:
            with safe_open(path, "pt") as file:
                metadata = file.metadata() or {}
                name, version = metadata.pop("format", None), metadata.pop("format_version", None)
                if version is None:
                    metadata = {}
                elif name != self.name:
                    raise ValueError(f"{path}: expected the format {self.name}, got {name}")
                elif version != str(self.version):
                    raise ValueError(
                        f"{path}: expected format version {self.version}, got {version}. "
                        "Upgrade gramkernels to read it."
                    )
                tensors = {key: file.get_tensor(key).clone() for key in file.keys()}  # noqa: SIM118
        except SafetensorError as error:
            raise ValueError(f"{path}: expected a whole safetensors file, got: {error}") from None
        return tensors, {key: json.loads(value) for key, value in metadata.items()}
