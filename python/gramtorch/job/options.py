"""A job's options, checked."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass

from gramtorch.passes.engine import Progress
from gramtorch.passes.gradients import Block
from gramtorch.passes.losses import LossFn
from gramtorch.preconditioners import Precond


def _layer_of(block: Block) -> str:
    numbered = re.match(r"(.*?\.)??\d+(?=\.)", block.name)
    return numbered.group() if numbered else _module_of(block)


def _module_of(block: Block) -> str:
    """The module that owns the parameter, or that its adapter is attached to."""
    return re.split(r"\.(?:lora_\w+|base_layer|modules_to_save)\.|(?:^|\.)[^.]+$", block.name)[0]


_KEYS: dict[str | None, Callable[[Block], str]] = {
    None: lambda block: "",
    "module": _module_of,
    "layer": _layer_of,
}


@dataclass(frozen=True)
class Options:
    """The keyword arguments of `gram`, which documents them."""

    precond: Precond = "identity"
    reduction: str = "mean"
    loss_fn: LossFn | None = None
    memory: int | str | None = None
    store: str | os.PathLike[str] | None = None
    by: str | None = None
    cosine: bool = False
    truncate: bool = False
    precision: str | None = None
    storage: str | None = None
    project: int | None = None
    seed: int = 0
    distributed: bool = True
    timeout: float = 600.0
    progress: Progress | None = None

    def __post_init__(self) -> None:
        if self.by not in _KEYS:
            raise ValueError(f"by: expected 'module', 'layer' or None, got {self.by!r}")
        if self.storage not in (None, "bfloat16"):
            raise ValueError(f"storage: expected 'bfloat16' or None, got {self.storage!r}")
        if self.project is not None and not (
            isinstance(self.project, int) and 0 < self.project <= 1 << 30
        ):
            raise ValueError(
                f"project: expected a number of dimensions up to 2^30, got {self.project!r}"
            )
        if self.project and self.by:
            raise ValueError("by: expected None with `project`, which mixes the parameters")

    @property
    def key(self) -> Callable[[Block], str]:
        """Which part of the result a parameter adds to."""
        return _KEYS[self.by]
