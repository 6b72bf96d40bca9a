"""The gradients of some layers' whole weights, which the tracing score takes.

Such a weight may be frozen, quantised or adapted, so autograd never sees it. Its gradient Σ dy xᵀ
is read from the layer's input and its output's gradient, and a tensor with no memory stands for it.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from gramtorch.models import layers, structure
from gramtorch.models.patching import hooks
from gramtorch.passes.collector import Receiver
from gramtorch.passes.gradients import Factors
from gramtorch.passes.watching import watch_output


class WholeWeights:
    """The weights of the layers with these names. With no names, it does nothing."""

    def __init__(self, model: nn.Module, names: Iterable[str] = ()) -> None:
        #: What stands for each weight, (d_out, d_in), by the weight's name and by its layer.
        self.params: dict[str, Tensor] = {}
        self.by_layer: dict[nn.Module, Tensor] = {}
        modules = dict(model.named_modules()) if names else {}
        like = structure.first_parameter(model) if names else torch.empty(0, device="cpu")
        dtype = torch.float64 if like.dtype == torch.float64 else torch.float32
        for name in names:
            layer = modules.get(name.removesuffix("weight").rstrip("."))
            if layer is None or (shape := layers.shape_of(layer)) is None:
                raise ValueError(f"model: expected the linear layer of {name}, got none")
            zeros = torch.zeros((), dtype=dtype, device=like.device).expand(shape)
            self.params[name] = self.by_layer[layer] = zeros

    def __bool__(self) -> bool:
        return bool(self.params)

    def recording(self, receiver: Receiver) -> Any:
        """Return a context in which backward passes give their gradients to the receiver."""

        def prepare(layer: nn.Module, x: Tensor) -> Callable[[Tensor], None]:
            bounds, rows = receiver.bounds(layer, x.shape[:-1]), x.reshape(-1, x.shape[-1])

            def record(dy: Tensor) -> None:
                if bounds is not None:
                    dy = dy.reshape(-1, dy.shape[-1])
                    receiver.add_factors(self.by_layer[layer], dy, rows, bounds)

            return record

        return self.watching(prepare)

    def watching(self, prepare: Callable[[nn.Module, Tensor], Callable[[Tensor], None]]) -> Any:
        """Return a context in which `prepare(layer, x)` makes the function that will get dy."""

        def watch(layer: nn.Module, x: Tensor, y: Tensor) -> Tensor:
            if torch.is_grad_enabled():
                y = y if y.requires_grad else y.detach().requires_grad_().clone()
                watch_output(y, prepare(layer, x.detach()))
            return y

        return self._hooked(watch)

    def moved(self, direction: Mapping[Tensor, Any], step: Tensor) -> Any:
        """Return a context in which each weight has gone a `step` along its `Factors`."""

        def move(layer: nn.Module, x: Tensor, y: Tensor) -> Tensor:
            return y + (step * times(direction[self.by_layer[layer]], x)).to(y)

        return self._hooked(move)

    def _hooked(self, change: Callable[[nn.Module, Tensor, Tensor], Tensor]) -> Any:
        return hooks(dict.fromkeys(self.by_layer, lambda layer, args, y: change(layer, args[0], y)))


def times(weight: Factors, x: Tensor) -> Tensor:
    """Return what a linear layer with this one matrix makes of x."""
    with torch.autocast(weight.left.device.type, enabled=False):
        return x.to(weight.right) @ weight.right.T @ weight.left
