"""Shortcut: a PEFT LoRA layer as one step of autograd, which adds its adapters in place.

The thin products x aᵀ and dy b that the passes need anyway go on to the outer-product kernel.
"""

from typing import Any

import torch
from torch import Tensor, nn

from gramtorch.models.patching import has_hooks
from gramtorch.models.structure import loaded_class
from gramtorch.passes.linear import LinearTap, Step, is_plain_linear
from gramtorch.passes.matmul import linear


def is_plain_lora(layer: Any) -> bool:
    """Whether the layer is a linear one plus ordinary adapters, with no hook to bypass."""
    if type(layer) is not loaded_class("peft.tuners.lora.layer", "Linear"):
        return False
    if layer.merged or layer.disable_adapters or "forward" in vars(layer):
        return False
    names = _active(layer)
    factors = [factor[name] for name in names for factor in (layer.lora_A, layer.lora_B)]
    return (
        is_plain_linear(layer.base_layer)
        and all(is_plain_linear(factor) and factor.bias is None for factor in factors)
        and not any(name in layer.lora_variant for name in names)
        and not any(has_hooks(part) for part in layer.modules() if part is not layer)
        and not layer._forward_pre_hooks
    )


def _active(layer: Any) -> list[str]:
    return [name for name in layer.active_adapters if name in layer.lora_A]


class LoraTap(LinearTap):
    def __init__(self, module: Any) -> None:
        super().__init__(module.base_layer)
        self.module = module
        self._adapters: list[tuple[nn.Parameter, nn.Parameter, float]] = [
            (module.lora_A[name].weight, module.lora_B[name].weight, float(module.scaling[name]))
            for name in _active(module)
        ]
        self.params += [p for a, b, _ in self._adapters for p in (a, b) if p.requires_grad]

    def output(self, x: Tensor) -> tuple[Tensor, list[Tensor]]:
        y, _ = super().output(x)
        # Like PEFT, keep the adapter out of float16: its small products would underflow.
        rows = x.float() if x.dtype == torch.float16 else x
        thin = []
        for a, b, scale in self._factors(rows.dtype):
            thin.append(linear(rows, a) if scale == 1 else linear(rows, a).mul_(scale))
            _add_product(y, thin[-1], b.T)
        return y, thin

    def backward(self, step: Step, dy: Tensor, needs_dx: bool) -> Tensor | None:
        dx = super().backward(step, dy, needs_dx)
        dy = dy.float() if dy.dtype == torch.float16 else dy
        for i, (a, b, scale) in enumerate(self._factors(dy.dtype)):
            v = linear(dy, b.T) if scale == 1 else linear(dy, b.T).mul_(scale)
            if dx is not None:
                _add_product(dx, v, a)
            step.record(self._adapters[i][0], v, step.x)
            step.record(self._adapters[i][1], dy, step.kept[i])
        return dx

    def _factors(self, dtype: torch.dtype) -> list[tuple[Tensor, Tensor, float]]:
        return [(self.cast(a, dtype), self.cast(b, dtype), s) for a, b, s in self._adapters]


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    if total.dtype == left.dtype:
        total.addmm_(left, right)
    else:
        total += left @ right
