"""The tap on a linear layer. A tap replaces a module's forward, to get per-document gradients."""

from typing import Any

import torch
from torch import Tensor, nn

from gramkernels.layers import Weight
from gramtorch.models.patching import is_patched
from gramtorch.models.peft import LoraPair
from gramtorch.models.precision import Upcast, stored
from gramtorch.models.structure import is_conv1d, is_stock_linear


def is_plain_linear(module: Any) -> bool:
    """Return whether the module computes x @ W.T + bias from its own ordinary parameters."""
    if not is_stock_linear(module.__class__) or is_patched(module) or module._modules:
        return False
    params = {name: param for name, param in module._parameters.items() if param is not None}
    return params.keys() == ({"weight"} if module.bias is None else {"weight", "bias"}) and all(
        type(p) in (nn.Parameter, Upcast) and p.is_floating_point() for p in params.values()
    )


class LinearTap:
    """Describes one layer to a `Projection`, which then stands in for `module`."""

    def __init__(self, layer: Any) -> None:
        self.module, self.layer, self.transposed = layer, layer, is_conv1d(layer)
        self.params = [p for p in layer._parameters.values() if p is not None and p.requires_grad]
        self._frozen: dict[torch.dtype, Weight] = {}

    def adapters(self) -> list[LoraPair] | None:
        """Return the adapters that this call adds, or None if the module must run by itself."""
        return []

    def weight(self, dtype: torch.dtype) -> Weight:
        """Return the (d_out, d_in) weight for inputs of `dtype`. A frozen one is prepared once."""
        if (weight := self._frozen.get(dtype)) is None:
            param = self.layer.weight
            weight = Weight.of(stored(param), dtype, frozen=not self.owns(param))
            weight = weight.transposed() if self.transposed else weight
            if not self.owns(param):
                self._frozen[dtype] = weight
        return weight

    def bias(self, dtype: torch.dtype) -> Tensor | None:
        return None if (bias := self.layer.bias) is None else bias.detach().to(dtype)

    def owns(self, param: Tensor | None) -> bool:
        """Return whether this is one of the parameters whose gradients are wanted."""
        return any(param is own for own in self.params)
