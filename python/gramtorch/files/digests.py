"""Fast hashes of tensors and plain data."""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import xxhash
from torch import Tensor

_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def digest(tensors: Mapping[str, Tensor], facts: Any = None) -> str:
    """Return a 128-bit hash of the tensors' names, types, shapes and values, and of `facts`."""
    state = xxhash.xxh3_128(json.dumps(facts, sort_keys=True).encode())
    for name, tensor in sorted(tensors.items()):
        state.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        if hasattr(tensor, "__tensor_flatten__"):  # A quantised weight is made of plain tensors.
            inner = {key: getattr(tensor, key) for key in tensor.__tensor_flatten__()[0]}
            state.update(digest({k: v for k, v in inner.items() if isinstance(v, Tensor)}).encode())
        elif tensor.numel():
            flat = tensor.detach().cpu().contiguous().view(-1)
            state.update(flat.as_strided(flat.shape, (1,)).view(torch.uint8).numpy().data)
    return state.hexdigest()


def checksum(tensors: Sequence[Tensor]) -> str:
    """Return a hash that changes with these tensors, at about the speed of one read.

    A tensor on an accelerator stays there, and is hashed by the sums of its rows and columns.
    """
    parts, sums = dict[str, Tensor](), defaultdict[torch.device, list[Tensor]](list)
    for i, tensor in enumerate(own.to_dense() for own in tensors if not own.is_meta):
        if tensor.is_cpu or hasattr(tensor, "__tensor_flatten__") or not tensor.numel():
            parts[str(i)] = tensor
        else:
            sums[tensor.device] += _sums(tensor)
    parts |= {str(device): torch.cat(own) for device, own in sums.items()}
    return digest(parts, [(str(own.dtype), own.shape) for own in tensors])


def _sums(tensor: Tensor) -> list[Tensor]:
    """Entries that change places within a row show in the columns' sums, and the reverse."""
    words = tensor.detach().contiguous().view(_WORDS[tensor.itemsize])
    words = words.view(len(words) if words.ndim > 1 else 1, -1)
    return [words.sum(axis, dtype=torch.int64) for axis in (0, 1)]
