"""The RMS norm with a frozen weight: y = (offset + weight) * x / sqrt(mean(x²) + eps)."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from gramkernels.backends.interface import RowKernels
from gramkernels.backends.races import layer_serves
from gramkernels.backends.selection import row_kernels_for
from gramkernels.backends.trials import Rivals, samples
from gramkernels.checks import is_tracked
from gramkernels.memory import empty_like

_WIDEST = 32768  # A row must fit one program's registers.


def rms_norm(x: Tensor, weight: Tensor, eps: float, offset: float = 0.0) -> Tensor:
    """Normalise over the last dimension, in float32, and return x's type.

    Args:
        x: (..., width).
        weight: (width,). The fused kernel serves only a weight that needs no gradient.
        offset: 0 for Llama's norm, and 1 for Gemma's.
    """
    kernels = row_kernels_for(x)
    fits = weight.shape == x.shape[-1:] and weight.device == x.device and x.shape[-1] <= _WIDEST
    if kernels and fits and x.numel() and not weight.requires_grad:
        key = x.device, x.dtype, weight.dtype, x.shape[-1]
        if layer_serves("The fused norm", key, partial(_rivals, kernels, *key), key[-1]):
            arguments = x, weight.contiguous(), eps, offset, kernels
            return _Norm.apply(*arguments) if is_tracked(x) else _normed(*arguments)[1]
    return reference(x, weight, eps, offset)


def reference(x: Tensor, weight: Tensor, eps: float, offset: float) -> Tensor:
    precise = x.to(torch.promote_types(x.dtype, torch.float32))
    normed = precise * torch.rsqrt(precise.square().mean(-1, keepdim=True) + eps)
    return (normed * (offset + weight.to(precise.dtype))).to(x.dtype)


def _normed(
    x: Tensor, weight: Tensor, eps: float, offset: float, kernels: RowKernels
) -> tuple[Tensor, Tensor]:
    """Return x as it was read, and the result. Transposed heads need no copy."""
    out = empty_like(x)
    if out.stride() != x.stride() or x.stride(-1) != 1:
        x = x.contiguous()
        out = empty_like(x)
    kernels.rms_norm(x, weight, eps, offset, None, out)
    return x, out


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, eps: float, offset: float, kernels: RowKernels
    ) -> Tensor:
        x, out = _normed(x, weight, eps, offset, kernels)
        ctx.save_for_backward(x, weight)
        ctx.settings = kernels, eps, offset
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), (kernels, eps, offset) = ctx.saved_tensors, ctx.settings
        strides = zip(x.shape, x.stride(), grad.stride(), strict=True)
        if any(size > 1 and ours != theirs for size, ours, theirs in strides):
            grad = empty_like(x).copy_(grad)
        out = empty_like(x)
        kernels.rms_norm(x, weight, eps, offset, grad, out)
        return out, None, None, None, None


def _rivals(
    kernels: RowKernels,
    device: torch.device,
    dtype: torch.dtype,
    stored: torch.dtype,
    width: int,
    rows: int,
) -> Rivals:
    x, weight = samples(device, dtype, (rows, width), (width,))
    weight = weight.to(stored)
    return Rivals(
        lambda x: _Norm.apply(x, weight, 0.1, 1.0, kernels),
        lambda x: reference(x, weight, 0.1, 1.0),
        [x],
    )
