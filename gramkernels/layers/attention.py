"""Causal attention within packed documents on a CPU, for models whose Gram is being taken.

On short documents it is several times as fast as torch's kernel, and needs no padding.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from gramkernels.checks import check_float, check_indices, check_like, read_bounds


def causal_attention(q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor, scale: float) -> Tensor:
    """softmax(scale · q kᵀ) v over each token's own and earlier tokens of its document.

    Args:
        q: (tokens, heads, d), float32.
        k, v: (tokens, key heads, d). Each serves heads / key heads consecutive query heads.
        cu_seqlens: N + 1 integers that rise from 0 to `tokens`.
        scale: positive.

    Returns:
        (tokens, heads, d).
    """
    cpu = torch.device("cpu")
    check_float("q", q, ("tokens", "heads", "d"), cpu)
    check_like("k", k, (q.shape[0], "key heads", q.shape[2]), q)
    check_like("v", v, k.shape, q)
    if q.dtype != torch.float32 or not k.numel() or q.shape[1] % k.shape[1] or not scale > 0:
        raise ValueError(
            "q: expected float32, a multiple of k's heads and a positive scale, got "
            f"{q.dtype}, shapes {tuple(q.shape)} and {tuple(k.shape)}, and scale {scale}"
        )
    check_indices("cu_seqlens", cu_seqlens, ("N + 1",), cpu)
    bounds = torch.tensor(read_bounds("cu_seqlens", cu_seqlens, len(q), "the number of tokens"))
    return _Attention.apply(q.contiguous(), k.contiguous(), v.contiguous(), bounds, scale)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, bounds: Tensor, scale: float) -> Tensor:
        from gramkernels.backends import cpu

        ctx.save_for_backward(q, k, v)
        ctx.settings, out = (bounds, scale), torch.empty_like(q)
        cpu.attend(bounds, scale, q, k, v, out)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        from gramkernels.backends import cpu

        q, k, v = ctx.saved_tensors
        dq, dk, dv = torch.empty_like(q), torch.zeros_like(k), torch.zeros_like(v)
        cpu.attend(*ctx.settings, q, k, v, dq, grad.contiguous(), dk, dv)
        return dq, dk, dv, None, None
