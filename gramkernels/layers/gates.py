"""The gated activation of an MLP: y = activation(gates) * ups."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional

from gramkernels.backends.interface import RowKernels
from gramkernels.backends.races import layer_serves
from gramkernels.backends.selection import row_kernels_for
from gramkernels.backends.trials import Rivals, samples

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
}


def gated(gates: Tensor, ups: Tensor, activation: str) -> Tensor:
    """The product of two (..., width) tensors, with one of `ACTIVATIONS` on the first.

    The fused kernel keeps only its two inputs for the backward pass.
    """
    kernels = row_kernels_for(gates)
    fits = (gates.shape, gates.dtype, gates.device) == (ups.shape, ups.dtype, ups.device)
    if kernels and fits and gates.numel():
        key = gates.device, gates.dtype, activation, gates.shape[-1]
        if layer_serves("The fused gate", key, partial(_rivals, kernels, *key), key[-1]):
            return _Gate.apply(gates, ups, activation, kernels)
    return reference(gates, ups, activation)


def reference(gates: Tensor, ups: Tensor, activation: str) -> Tensor:
    return ACTIVATIONS[activation](gates) * ups


def _rows(tensor: Tensor) -> Tensor:
    rows = tensor.reshape(-1, tensor.shape[-1])
    return rows if rows.stride(1) == 1 else rows.contiguous()


class _Gate(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, gates: Tensor, ups: Tensor, activation: str, kernels: RowKernels
    ) -> Tensor:
        ctx.save_for_backward(gates, ups)
        ctx.settings = kernels, activation
        return kernels.gate(_rows(gates), _rows(ups), activation, None)[0].view(gates.shape)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (gates, ups), (kernels, activation) = ctx.saved_tensors, ctx.settings
        grads = kernels.gate(_rows(gates), _rows(ups), activation, grad.contiguous())
        return *(own.view(gates.shape) for own in grads), None, None


def _rivals(
    kernels: RowKernels,
    device: torch.device,
    dtype: torch.dtype,
    activation: str,
    width: int,
    rows: int,
) -> Rivals:
    return Rivals(
        lambda gates, ups: _Gate.apply(gates, ups, activation, kernels),
        partial(reference, activation=activation),
        samples(device, dtype, (rows, width), (rows, width)),
    )
