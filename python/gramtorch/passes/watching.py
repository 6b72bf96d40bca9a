"""Hooks that read a layer's input x and output gradient dy, and leave the pass as it is."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from gramtorch.models.structure import is_conv1d


def watch_output(output: Any, receive: Callable[[Tensor], None]) -> None:
    """From a forward hook, have `receive` called with the gradient at the module's output."""
    if not (isinstance(output, Tensor) and output.requires_grad):
        return
    # A hook on a view is lost if the model then changes it in place, so its base takes the hook.
    base, shape = output._base, output.shape
    if base is None or not (
        base.requires_grad and base.numel() == output.numel() and output.is_contiguous()
    ):
        base = output
    base.register_hook(lambda dy: receive((dy.detach() if dy.requires_grad else dy).reshape(shape)))


def weight_sides(layer: nn.Module, x: Tensor, dy: Tensor) -> tuple[Tensor, Tensor]:
    """Return matrices with a row per token, whose left.T @ right is the weight's gradient."""
    x, dy = x.reshape(-1, x.shape[-1]), dy.reshape(-1, dy.shape[-1])
    return (x, dy) if is_conv1d(layer) else (dy, x)
