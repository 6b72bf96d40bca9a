"""A linear head, plain or with LoRA adapters: its weight, its targets and a penalty's gradient."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from gramtorch.compat import peft
from gramtorch.data.fields import IGNORED


class Head:
    def __init__(self, module: Any) -> None:
        module = peft.trained_copy(module)
        self._adapted = isinstance(module, peft.linear_lora_class())
        self._module, self.base = module, peft.base_layer(module) if self._adapted else module
        if not isinstance(self.base, nn.Linear) or peft.is_variant(module):
            raise TypeError(
                f"linear: expected nn.Linear, or one with plain LoRA, got {type(module).__name__}"
            )
        self.outputs, self.inputs = self.base.weight.shape

    def weight(self) -> Tensor:
        """Return the (outputs, inputs) weight, with its adapters added."""
        layer, weight = self._module, self.base.weight
        if self._adapted:
            factors: Any = peft.factor_modules(layer)
            for name, scale in peft.active_scales(layer).items():
                a, b = (factor.weight for factor in factors[name])
                weight = torch.addmm(weight.to(a.dtype), b, a, alpha=scale)
        return weight

    def penalise(self, strength: float) -> None:
        """Add the gradient of strength · ‖weight‖² / 2 to whatever trains."""
        weight = self.base.weight
        if not self._adapted and weight.is_leaf and weight.grad is not None:
            weight.grad.add_(weight.detach(), alpha=strength)
            return
        params = [param for param in self._module.parameters() if param.grad is not None]
        with torch.enable_grad(), torch.autocast(weight.device.type, enabled=False):
            weight = self.weight()
        if params and weight.requires_grad:
            grads = torch.autograd.grad(weight, params, weight * strength, allow_unused=True)
            for param, grad in zip(params, grads, strict=True):
                if grad is not None:
                    param.grad.add_(grad)

    def check(self, h: Tensor, y: Tensor) -> bool:
        """Check the shapes of a batch, and return whether `y` holds class labels."""
        if h.shape[-1:] != (self.inputs,):
            raise ValueError(f"h: expected shape (..., {self.inputs}), got {tuple(h.shape)}")
        rows = h.shape[:-1]
        if y.shape == rows and (self.outputs == 1 or not y.is_floating_point()):
            return self.outputs > 1
        if y.shape != (*rows, self.outputs):
            raise ValueError(
                f"y: expected shape {(*rows, self.outputs)}, or integer labels of shape "
                f"{tuple(rows)}, got {tuple(y.shape)}"
            )
        return False

    def are_labels(self, y: Tensor) -> bool:
        low, high = y.aminmax() if y.numel() else (0, 0)
        return int(high) < self.outputs and (int(low) >= 0 or not y[y < 0].ne(IGNORED).any())

    def rows(self, h: Tensor, y: Tensor, labels: bool) -> tuple[Tensor, Tensor]:
        """Return inputs and targets as matrices. Labels become one-hot, and -100 drops a row."""
        h = h.reshape(-1, self.inputs)
        if not labels:
            return h, y.reshape(-1, self.outputs)
        kept = y.flatten() != IGNORED
        return h[kept], functional.one_hot(y.flatten()[kept].long(), self.outputs)
