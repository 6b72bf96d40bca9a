"""Fast hashes of tensors and plain data."""

import json
from collections.abc import Mapping
from typing import Any

import torch
import xxhash
from torch import Tensor


def digest(tensors: Mapping[str, Tensor], facts: Any = None) -> str:
    """128 bits of the names, types, shapes and values, and of `facts` as JSON."""
    state = xxhash.xxh3_128(json.dumps(facts, sort_keys=True).encode())
    for name, tensor in sorted(tensors.items()):
        state.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        if tensor.numel():
            flat = tensor.detach().cpu().contiguous().view(-1)
            state.update(flat.as_strided(flat.shape, (1,)).view(torch.uint8).numpy().data)
    return state.hexdigest()
