"""The tap on a linear layer: it forms no batch gradient, and hands x and dy to the kernels."""

from typing import Any

import torch
from torch import Tensor, nn

from gramtorch.anatomy import is_conv1d, is_linear, loaded_class
from gramtorch.passes.collector import Collector
from gramtorch.passes.matmul import compute_dtype, linear


def is_plain_linear(module: nn.Module) -> bool:
    """Whether the module computes x @ W.T + bias from its own ordinary parameters."""
    if not is_linear(module) or "forward" in vars(module):
        return False
    conv1d = loaded_class("transformers.pytorch_utils", "Conv1D")
    stock = conv1d if is_conv1d(module) else nn.Linear
    params = dict(module.named_parameters())
    return (
        type(module).forward is stock.forward
        and params.keys() == ({"weight"} if module.bias is None else {"weight", "bias"})
        and all(type(p) is nn.Parameter and p.is_floating_point() for p in params.values())
    )


class LinearTap:
    def __init__(self, layer: Any) -> None:
        self.module, self.layer = layer, layer
        self.params = [param for param in layer.parameters() if param.requires_grad]
        self._cast: Tensor | None = None

    def __call__(self, collector: Collector, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        bounds = collector.batch.bounds(x.shape[:-1]) if self.params else None
        if bounds is None and self.params:
            collector.confused.add(self.module)
        rows = x.reshape(-1, x.shape[-1]).to(compute_dtype(self.layer.weight))
        anchor = None if bounds is None else collector.anchor
        y = _Product.apply(rows, anchor, self, collector, bounds)
        return y.view(*x.shape[:-1], y.shape[-1])

    def weight(self, dtype: torch.dtype) -> Tensor:
        """(d_out, d_in). A copy that autocast needs is kept for the whole job."""
        weight = self.layer.weight.detach()
        if weight.dtype != dtype:
            if self._cast is None or self._cast.dtype != dtype:
                self._cast = weight.to(dtype)
            weight = self._cast
        return weight.T if is_conv1d(self.layer) else weight

    def bias(self, dtype: torch.dtype) -> Tensor | None:
        return None if self.layer.bias is None else self.layer.bias.detach().to(dtype)

    def output(self, x: Tensor) -> Tensor:
        return linear(x, self.weight(x.dtype), self.bias(x.dtype))

    def input_gradient(self, dy: Tensor) -> Tensor:
        return linear(dy, self.weight(dy.dtype).T)

    def record(self, collector: Collector, x: Tensor, dy: Tensor, bounds: list[int]) -> None:
        weight, bias = self.layer.weight, self.layer.bias
        if weight.requires_grad:
            left, right = (x, dy) if is_conv1d(self.layer) else (dy, x)
            collector.add_factors(weight, left, right, bounds)
        if bias is not None and bias.requires_grad:
            collector.add_factors(bias, dy.new_ones(len(dy), 1), dy, bounds)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        anchor: Tensor | None,
        tap: LinearTap,
        collector: Collector,
        bounds: list[int] | None,
    ) -> Tensor:
        ctx.tap, ctx.collector, ctx.bounds = tap, collector, bounds
        if bounds is not None:
            ctx.save_for_backward(x)
        return tap.output(x)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        dy = dy.contiguous()
        if ctx.bounds is not None:
            ctx.tap.record(ctx.collector, ctx.saved_tensors[0].detach(), dy, ctx.bounds)
        dx = ctx.tap.input_gradient(dy) if ctx.needs_input_grad[0] else None
        return dx, None, None, None, None
