"""Fast hashes of tensors and plain data."""

import json
from collections.abc import Mapping
from typing import Any

import torch
import xxhash
from torch import Tensor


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
