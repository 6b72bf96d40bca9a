"""Lets a linear layer keep the inputs of a norm or a gate, and not its output as well.

The backward pass of those layers needs their inputs anyway, and the output is quick to make again.
That spares a third of a pass's activations.
"""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

_ATTRIBUTE = "gramkernels_recipe"


class Recipe(NamedTuple):
    """How a tensor was made. It holds for as long as the tensor has this `version`."""

    function: Callable[..., Tensor]
    inputs: list[Tensor]
    version: int


def made_by(function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    """Return `function(*inputs)`, which remembers its recipe if the graph keeps those inputs."""
    output = function(*inputs)
    if output.requires_grad and output.ndim > 1:
        setattr(output, _ATTRIBUTE, Recipe(function, [x.detach() for x in inputs], output._version))
    return output


def recipe_of(x: Tensor) -> Recipe | None:
    recipe = getattr(x, _ATTRIBUTE, None)
    return recipe if recipe and recipe.version == x._version else None
