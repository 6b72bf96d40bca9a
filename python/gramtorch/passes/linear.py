"""The tap on a linear layer: it forms no batch gradient, and hands x and dy to the kernels."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gramtorch.models.structure import is_conv1d, is_stock_linear
from gramtorch.passes.collector import Receiver
from gramtorch.passes.matmul import compute_dtype, linear


def is_plain_linear(module: Any) -> bool:
    """Whether the module computes x @ W.T + bias from its own ordinary parameters."""
    if not is_stock_linear(module.__class__) or "forward" in vars(module):
        return False
    params = dict(module.named_parameters())
    return params.keys() == ({"weight"} if module.bias is None else {"weight", "bias"}) and all(
        type(p) is nn.Parameter and p.is_floating_point() for p in params.values()
    )


class Step(NamedTuple):
    """What one call of a layer leaves for its backward pass."""

    collector: Receiver
    bounds: list[int] | None  # each document's rows; None if there is nothing to record
    x: Tensor
    kept: list[Tensor]

    def record(self, param: Tensor | None, left: Tensor, right: Tensor) -> None:
        """Each document's gradient of `param` is left.T @ right over its rows."""
        if self.bounds is not None and param is not None and param.requires_grad:
            self.collector.add_factors(param, left, right, self.bounds)


class LinearTap:
    def __init__(self, layer: Any) -> None:
        self.module, self.layer, self._transposed = layer, layer, is_conv1d(layer)
        self.params = [param for param in layer.parameters() if param.requires_grad]
        self._casts: dict[Tensor, Tensor] = {}

    def __call__(self, collector: Receiver, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        bounds = collector.bounds(self.module, x.shape[:-1]) if self.params else None
        rows = x.reshape(-1, x.shape[-1]).to(compute_dtype(self.layer.weight))
        anchor = None if bounds is None else collector.anchor
        y = _Product.apply(rows, anchor, self, collector, bounds)
        return y.view(*x.shape[:-1], y.shape[-1])

    def cast(self, param: Tensor, dtype: torch.dtype) -> Tensor:
        """A parameter outside autograd. A frozen one's copy in another type is kept for the job."""
        if param.requires_grad:
            return param.detach().to(dtype)
        if param not in self._casts or self._casts[param].dtype != dtype:
            self._casts[param] = param.detach().to(dtype)
        return self._casts[param]

    def weight(self, dtype: torch.dtype) -> Tensor:
        """(d_out, d_in)."""
        weight = self.cast(self.layer.weight, dtype)
        return weight.T if self._transposed else weight

    def bias(self, dtype: torch.dtype) -> Tensor | None:
        return None if self.layer.bias is None else self.cast(self.layer.bias, dtype)

    def output(self, x: Tensor) -> tuple[Tensor, list[Tensor]]:
        """y, and whatever `backward` needs besides x."""
        return linear(x, self.weight(x.dtype), self.bias(x.dtype)), []

    def backward(self, step: Step, dy: Tensor, needs_dx: bool) -> Tensor | None:
        step.record(self.layer.weight, *((step.x, dy) if self._transposed else (dy, step.x)))
        if self.layer.bias is not None and self.layer.bias.requires_grad:
            step.record(self.layer.bias, dy.new_ones(len(dy), 1), dy)
        return linear(dy, self.weight(dy.dtype).T) if needs_dx else None


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        anchor: Tensor | None,
        tap: LinearTap,
        collector: Receiver,
        bounds: list[int] | None,
    ) -> Tensor:
        ctx.tap, ctx.collector, ctx.bounds = tap, collector, bounds
        y, kept = tap.output(x)
        ctx.save_for_backward(x.new_empty(0) if bounds is None else x, *kept)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, *kept = (tensor.detach() for tensor in ctx.saved_tensors)
        step = Step(ctx.collector, ctx.bounds, x, kept)
        return ctx.tap.backward(step, dy.contiguous(), ctx.needs_input_grad[0]), *[None] * 4
