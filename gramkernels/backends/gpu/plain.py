"""The kernels of `products` and `split` in plain torch, for trials and for when one fails."""

import itertools

import torch
from torch import Tensor

from gramkernels.backends.interface import Sweep

_SUMMED = 8192  # the most columns that one float32 sum takes


@torch.no_grad()
def sweep(cu_seqlens: Tensor, sweep: Sweep) -> None:
    wide, thin, root, out, weight, projected = sweep
    with torch.autocast(wide.device.type, enabled=False):
        if weight is not None and projected is not None:
            projected += wide.float() @ weight.T
        if out is not None and thin is not None:
            for own, (start, end) in zip(out, itertools.pairwise(cu_seqlens.tolist()), strict=True):
                product = thin[start:end].float().T @ wide[start:end].float()
                own.copy_(product if root is None else product * root)


@torch.no_grad()
def dot(f: Tensor, g: Tensor, diag: Tensor | None, slots: Tensor) -> int:
    with torch.autocast(f.device.type, enabled=False):
        for start in range(0, f.shape[1], _SUMMED):
            left, right = (t[:, start : start + _SUMMED].float() for t in (f, g))
            right = right if diag is None else right * diag[start : start + _SUMMED]
            slots[0, :, : len(g)] += left @ right.T
    return 1


@torch.no_grad()
def reduce(slots: Tensor, out: Tensor, *, lower: bool, add: bool) -> None:
    total = slots[:, :, : out.shape[1]].sum(0)
    total = total.tril() + total.tril(-1).T if lower else total
    out.add_(total) if add else out.copy_(total)


@torch.no_grad()
def split(x: Tensor, out: Tensor, low: int, largest: Tensor | None) -> Tensor:
    tops = x.abs().amax(1, keepdim=True) if largest is None else largest.expand(len(x), 1)
    exponents = (tops.float().view(torch.int32) >> 23 & 255).sub(14).clamp(min=1)
    units = (exponents << 23).view(torch.float32)
    scaled = x / units
    out.copy_(scaled)
    if low >= 0:
        out[low] = scaled - out[low]
    return units
