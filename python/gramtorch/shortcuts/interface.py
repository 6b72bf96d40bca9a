"""What a shortcut is given, and what it may change about a pass."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import ExitStack
from types import MappingProxyType
from typing import Any, ClassVar, NamedTuple, Self

from torch import Tensor, nn

from gramkernels.layers import Affine, affines, causal_attention
from gramtorch.compat.peft import LoraPair
from gramtorch.data.batches import Batch
from gramtorch.data.documents import Document

Products = Callable[[Sequence[Affine]], list[Tensor]]
#: A function and its inputs, which make a tensor again.
Recipe = tuple[Callable[..., Tensor], list[Tensor]]
#: Returns each row's loss from the head's input and the targets, or with True its margin loss.
RowLosses = Callable[[Tensor, Tensor, bool], Tensor]


class Scope(NamedTuple):
    """The route that a shortcut is asked about."""

    model: nn.Module
    task: str
    packed: bool  # whether a batch's documents share one row
    fast: bool  # False on the second try, after the self-check has failed with every shortcut
    stock: bool  # whether the model and its loss are transformers' own code
    linear: bool  # whether every trainable parameter is in a tapped linear layer
    pairs: Sequence[LoraPair]  # the tapped adapters


class Setup(NamedTuple):
    """How one batch goes through the model. A shortcut returns a changed copy."""

    batch: Batch
    #: What the batches of one stream may keep for each other, while the weights stay as they are.
    shared: dict[Hashable, Any] | None = None
    #: More arguments for the model.
    arguments: Mapping[str, Any] = MappingProxyType({})
    #: The bounds of each document's rows, for the modules that see only some of the batch's.
    rows: Mapping[nn.Module, list[int]] = MappingProxyType({})
    #: Returns the function that gives the outputs of some linear layers for the input x.
    products: Callable[[Sequence[nn.Module], Tensor], Products] = lambda layers, x: affines
    #: Returns the function that stands for `causal_attention` in a module.
    attention: Callable[[nn.Module], Callable[..., Tensor]] = lambda module: causal_attention
    #: Returns what a linear layer may keep in place of its input.
    recipe: Callable[[Tensor], Recipe | None] = lambda x: None
    #: Runs the model by a function that returns its logits, and returns the head's input instead.
    head: Callable[[Callable[[], Tensor]], tuple[Tensor, RowLosses]] | None = None


class ShortcutError(Exception):
    """The model does something that a shortcut does not allow for."""


class Shortcut:
    """A way to spare work that leaves the result as it is. The self-check tries each one."""

    name: ClassVar[str]
    #: Whether some rows then never reach some layers.
    skips_rows: ClassVar[bool] = False
    #: The parameters that it knows to have no gradient.
    idle: frozenset[Tensor] = frozenset()
    #: For how many tokens it keeps activations between batches.
    kept_tokens = 0

    @classmethod
    def applying(cls, scope: Scope) -> Self | None:
        """Return the shortcut for this model and route, or None if it does not apply."""
        raise NotImplementedError

    def install(self, setup: Setup, stack: ExitStack) -> Setup:
        """Prepare one pass. The `stack` undoes any patch after the backward pass."""
        return setup

    def for_job(self, docs: Sequence[Document], tokens: int) -> Self:
        """Return the shortcut for these documents, with room for so many `kept_tokens`."""
        return self

    def group(self, doc: Document) -> Hashable:
        """Return a value that all the documents of a batch must share."""
        return None
