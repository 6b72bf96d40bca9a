"""Fast hashes of tensors and plain data."""

import json
import math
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
    """Return a hash that changes with these tensors. It is no part of any stored format.

    Each tensor is first added up in runs of up to 8 KiB, on its device and at the speed of a read.
    """
    sums, others = defaultdict(list), dict[str, Tensor]()
    for i, tensor in enumerate(own for own in tensors if not own.is_meta):
        if hasattr(tensor, "__tensor_flatten__") or tensor.is_sparse:
            others[str(i)] = tensor.to_dense() if tensor.is_sparse else tensor
            continue
        flat = tensor.detach().contiguous().view(-1)
        size, start = tensor.nbytes, flat.storage_offset() * flat.itemsize
        word = math.gcd(size, start, 8)
        words = (
            flat.view(_WORDS[word]).view(-1, math.gcd(size // word, 1024))
            if size
            else flat[:, None]
        )
        sums[tensor.device].append(words.sum(1, dtype=torch.int64))
    joined = {str(device): torch.cat(own) for device, own in sums.items()}
    return digest(joined | others, [(str(t.dtype), t.shape) for t in tensors])
