"""The Gram file: safetensors with the tensor `gram`, and how it was made in the metadata."""

from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from gramtorch.files import tensorfile

FORMAT = tensorfile.Format("gramkernels.gram", 1)


class GramFile(NamedTuple):
    gram: Tensor
    facts: dict[str, Any]

    @classmethod
    def load(cls, path: Path) -> "GramFile":
        tensors, facts = FORMAT.read(path)
        if "gram" not in tensors or tensors["gram"].ndim != 2:
            raise ValueError(f"{path}: expected a matrix named 'gram', got {list(tensors)!r:.80}")
        return cls(tensors["gram"], facts)
