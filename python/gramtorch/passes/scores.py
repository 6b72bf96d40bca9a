"""The scores that a job can give. A new one is an entry of `SCORES`."""

from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

from torch import nn

from gramtorch.models.layers import traced_layers


class Score(NamedTuple):
    #: Whether each cross-entropy gives way to the margin loss.
    margins: bool = False
    #: Names the layers whose whole weights take the place of the trainable parameters. Its second
    #: argument runs the model.
    layers: Callable[[nn.Module, Callable[[], object]], list[str]] | None = None
    #: The kind of preconditioner that is its own. Such a score is a cosine at one set of weights.
    precond: str | None = None
    #: The default options of its index.
    index_options: Mapping[str, Any] = MappingProxyType({})


SCORES = {
    "step": Score(),
    "trace": Score(True, traced_layers, "trace", {"project": 115_200, "storage": "bfloat16"}),
}
#: The kinds of preconditioner that belong to one score.
OWN_KINDS = {score.precond for score in SCORES.values()} - {None}
