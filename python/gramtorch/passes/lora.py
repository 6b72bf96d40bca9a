"""Shortcut: a PEFT LoRA layer as one step of autograd, which adds its adapters in place."""

from typing import Any

from gramtorch.models.patching import has_hooks, is_patched
from gramtorch.models.structure import LoraPair, loaded_class
from gramtorch.passes.linear import LinearTap, is_plain_linear


def is_plain_lora(layer: Any) -> bool:
    """Whether the layer is a linear one plus ordinary adapters, with no hook to bypass."""
    if type(layer) is not loaded_class("peft.tuners.lora.layer", "Linear"):
        return False
    if layer.merged or layer.disable_adapters or is_patched(layer):
        return False
    return (
        is_plain_linear(layer.base_layer)
        and all(_is_plain(layer, name) for name in layer.active_adapters if name in layer.lora_A)
        and not any(has_hooks(part) for part in layer.modules() if part is not layer)
        and not layer._forward_pre_hooks
    )


def _is_plain(layer: Any, name: str) -> bool:
    factors = layer.lora_A[name], layer.lora_B[name]
    plain = all(is_plain_linear(factor) and factor.bias is None for factor in factors)
    return plain and name not in layer.lora_variant


class LoraTap(LinearTap):
    def __init__(self, module: Any) -> None:
        super().__init__(module.base_layer)
        self.module = module
        #: By adapter, its two factors, or None if it is not a plain one.
        self._factors = {
            name: (a.weight, module.lora_B[name].weight) if _is_plain(module, name) else None
            for name, a in module.lora_A.items()
        }
        active = (self._factors.get(name) or () for name in module.active_adapters)
        self.params += [factor for pair in active for factor in pair if factor.requires_grad]

    def adapters(self) -> list[LoraPair] | None:
        """The layer's state is read at every call, since a loss may switch adapters."""
        layer, found = self.module, []
        if layer.merged:
            return None
        for name in () if layer.disable_adapters else layer.active_adapters:
            if name in self._factors:
                if (factors := self._factors[name]) is None:
                    return None
                found.append(LoraPair(*factors, float(layer.scaling[name])))
        return found
