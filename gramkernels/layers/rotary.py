"""The rotary embedding of head vectors [u, v]: y = [u, v] * cos + [-v, u] * sin."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from gramkernels.backends.interface import RowKernels
from gramkernels.backends.races import layer_serves
from gramkernels.backends.selection import row_kernels_for
from gramkernels.backends.trials import Rivals, samples


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotate every head of each token, and return x's type.

    Args:
        x: (tokens, heads, d), with an even d.
        cos: (tokens, d). The fused kernel serves only tables that need no gradient.
        sin: like cos.
    """
    kernels, (tokens, heads, size) = row_kernels_for(x), x.shape
    fits = size % 2 == 0 and all(
        table.shape == (tokens, size) and table.device == x.device and not table.requires_grad
        for table in (cos, sin)
    )
    if kernels and fits and x.numel():
        key = x.device, x.dtype, cos.dtype, (heads, size)
        if layer_serves(
            "The fused rotary embedding", key, partial(_rivals, kernels, *key), heads * size
        ):
            return _Rotation.apply(x, cos.contiguous(), sin.contiguous(), kernels)
    return reference(x, cos, sin)


def reference(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    u, v = x.chunk(2, -1)
    return (x * cos[:, None] + torch.cat([-v, u], -1) * sin[:, None]).to(x.dtype)


def _dense_vectors(x: Tensor) -> Tensor:
    return x if x.stride(2) == 1 else x.contiguous()


class _Rotation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor, kernels: RowKernels) -> Tensor:
        ctx.save_for_backward(cos, sin)
        ctx.kernels = kernels
        return kernels.rotate(_dense_vectors(x), cos, sin, backward=False)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        dx = ctx.kernels.rotate(_dense_vectors(grad), *ctx.saved_tensors, backward=True)
        return dx, None, None, None


def _rivals(
    kernels: RowKernels,
    device: torch.device,
    dtype: torch.dtype,
    table_dtype: torch.dtype,
    shape: tuple[int, int],
    rows: int,
) -> Rivals:
    tables = samples(device, table_dtype, (rows, shape[1]), (rows, shape[1]))
    return Rivals(
        lambda x: _Rotation.apply(x, *tables, kernels),
        lambda x: reference(x, *tables),
        samples(device, dtype, (rows, *shape)),
    )
