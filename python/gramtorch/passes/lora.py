"""Shortcut: a PEFT LoRA layer as one product, with its gradients from the fused LoRA kernel."""

from typing import Any

import torch
from torch import Tensor, nn

import gramkernels
from gramtorch.anatomy import loaded_class
from gramtorch.passes.collector import Collector
from gramtorch.passes.linear import LinearTap, is_plain_linear
from gramtorch.passes.matmul import linear
from gramtorch.passes.patching import has_hooks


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

    def output(self, x: Tensor) -> Tensor:
        if x.dtype.itemsize >= 4:
            return linear(x, self._merged(x.dtype), self.bias(x.dtype))
        y = super().output(x)
        for a, b, scale in self._adapters:
            y.addmm_(x @ a.to(x.dtype).T, b.to(x.dtype).T, alpha=scale)
        return y

    def input_gradient(self, dy: Tensor) -> Tensor:
        if dy.dtype.itemsize >= 4:
            return linear(dy, self._merged(dy.dtype).T)
        dx = super().input_gradient(dy)
        for a, b, scale in self._adapters:
            dx.addmm_(dy @ b.to(dy.dtype), a.to(dy.dtype), alpha=scale)
        return dx

    def record(self, collector: Collector, x: Tensor, dy: Tensor, bounds: list[int]) -> None:
        super().record(collector, x, dy, bounds)
        for a, b, scale in self._adapters:
            if not (a.requires_grad or b.requires_grad):
                continue
            features = gramkernels.lora_features(x, dy, a, b, torch.tensor(bounds), scale=scale)
            if a.requires_grad:
                collector.add(a, features[:, : a.numel()].unflatten(1, a.shape))
            if b.requires_grad:
                collector.add(b, features[:, a.numel() :].unflatten(1, b.shape[::-1]).mT)

    def _merged(self, dtype: torch.dtype) -> Tensor:
        """W + scale · b a, made anew for each use so that the weights are not held twice.

        Not for 16-bit types, in which the sum would round the adapter away.
        """
        weight = self.weight(dtype)
        for a, b, scale in self._adapters:
            weight = torch.addmm(weight, b.to(dtype), a.to(dtype), alpha=scale)
        return weight
