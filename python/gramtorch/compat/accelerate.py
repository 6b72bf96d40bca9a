"""The wrappers that accelerate puts around a module's forward."""

from collections.abc import Callable
from typing import Any

from torch import nn


def forward_name(module: nn.Module) -> str:
    """Return the attribute that holds the real forward, which a device map may have wrapped."""
    own = vars(module)
    if (
        "_old_forward" not in own
        or type(hook := own.get("_hf_hook")).__name__ != "AlignDevicesHook"
    ):
        return "forward"
    moves_only = not (getattr(hook, "offload", True) or getattr(hook, "no_grad", True))
    return "_old_forward" if moves_only else "forward"


def without_autocast(model: nn.Module) -> Callable[..., Any] | None:
    """Return the forward of a model that accelerate has trained, and left in its autocast."""
    return vars(model).get("_original_forward")
