"""Shortcut: a PEFT LoRA layer as one step of autograd, which adds its adapters in place."""

from typing import Any

from torch import Tensor

from gramtorch.compat import peft
from gramtorch.compat.peft import LoraPair
from gramtorch.models.layers import is_plain_linear
from gramtorch.models.patching import has_hooks, is_patched
from gramtorch.passes.linear import LinearTap


def is_plain_lora(layer: Any) -> bool:
    """Return whether the layer is a linear one plus ordinary adapters, with no hook to bypass."""
    if type(layer) is not peft.linear_lora_class() or peft.is_merged(layer) or is_patched(layer):
        return False
    factors, base = _plain_factors(layer), peft.base_layer(layer)
    return (
        is_plain_linear(base)
        and base in layer.children()
        and all(factors[name] for name in peft.active_scales(layer))
        and not any(has_hooks(part) for part in layer.modules() if part is not layer)
        and not layer._forward_pre_hooks
    )


def _plain_factors(layer: Any) -> dict[str, tuple[Tensor, Tensor] | None]:
    """Return each adapter's a and b, or None for one that computes more than their product."""
    return {
        name: (pair[0].weight, pair[1].weight)
        if pair and all(is_plain_linear(factor) and factor.bias is None for factor in pair)
        else None
        for name, pair in peft.factor_modules(layer).items()
    }


class LoraTap(LinearTap):
    def __init__(self, module: Any) -> None:
        super().__init__(peft.base_layer(module))
        self.module, self._factors = module, _plain_factors(module)
        self.params += [f for pair in self.adapters() or () for f in pair[:2] if f.requires_grad]

    def adapters(self) -> list[LoraPair] | None:
        """Read the layer's state at every call, since a loss may switch adapters."""
        if peft.is_merged(self.module):
            return None
        found = []
        for name, scale in peft.active_scales(self.module).items():
            if (factors := self._factors.get(name)) is None:
                return None
            found.append(LoraPair(*factors, scale))
        return found
