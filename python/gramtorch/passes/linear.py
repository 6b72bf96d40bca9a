"""The tap on a linear layer. A tap replaces a module's forward, to get per-document gradients."""

from typing import Any

import torch
from torch import Tensor

from gramkernels.layers import Weight
from gramtorch.compat.peft import LoraPair
from gramtorch.models.layers import weight_of
from gramtorch.models.structure import is_conv1d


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
            frozen = not self.owns(self.layer.weight)
            weight = weight_of(self.layer, dtype, frozen=frozen)
            if frozen:
                self._frozen[dtype] = weight
        return weight

    def bias(self, dtype: torch.dtype) -> Tensor | None:
        return None if (bias := self.layer.bias) is None else bias.detach().to(dtype)

    def owns(self, param: Tensor | None) -> bool:
        """Return whether this is one of the parameters whose gradients are wanted."""
        return any(param is own for own in self.params)
