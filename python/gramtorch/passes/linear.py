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
        self._trained, self._biased = bool(self.params), layer.bias is not None
        self._frozen: dict[torch.dtype, tuple[Weight, Weight]] = {}

    def adapters(self) -> list[LoraPair] | None:
        """Return the adapters that this call adds, or None if the module must run by itself."""
        return []

    def weight(self, dtype: torch.dtype, *, backward: bool = False) -> Weight:
        """Return the (d_out, d_in) weight for inputs of `dtype`, or for `backward` its transpose.

        A frozen one is prepared once.
        """
        if (both := self._frozen.get(dtype)) is None:
            frozen = not self.owns(self.layer.weight)
            both = (weight := weight_of(self.layer, dtype, frozen=frozen)), weight.transposed()
            if frozen:
                self._frozen[dtype] = both
        return both[backward]

    def bias(self, dtype: torch.dtype) -> Tensor | None:
        return self.layer.bias.detach().to(dtype) if self._biased else None

    def own_factors(self, x: Tensor, dy: Tensor) -> list[tuple[Tensor, Tensor, Tensor]]:
        """Return the layer's trainable parameters, each with a gradient of left.T @ right."""
        if not self._trained:
            return []
        found = [(self.layer.weight, *((x, dy) if self.transposed else (dy, x)))]
        return found + ([(self.layer.bias, dy.new_ones(len(dy), 1), dy)] if self._biased else [])

    def owns(self, param: Tensor | None) -> bool:
        """Return whether this is one of the parameters whose gradients are wanted."""
        return any(param is own for own in self.params)
