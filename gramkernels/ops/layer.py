"""What the LoRA and linear ops share: their checks, their shapes and their plain references."""

from collections.abc import Sequence

import torch
from torch import Tensor

from gramkernels.checks import result_dtype
from gramkernels.ops.batch import PackedSignals, Signals, block_shape, both
from gramkernels.ops.gram import reference_gram
from gramkernels.precond import Argument, Root, multiply

#: The end of a Gram op's schema: the second batch of a rectangular block.
OTHER_BATCH = "Tensor? x2=None, Tensor? dy2=None, Tensor? cu_seqlens2=None"


class LayerCall:
    """One call of an op on a layer that has one or more trainable weights.

    Args:
        names: what errors call each weight's preconditioner.
        optional: diag, left and right for each weight, and then the second batch.
    """

    def __init__(
        self, first: Signals, names: Sequence[str], optional: Sequence[Tensor | None]
    ) -> None:
        rest = iter([*optional, *[None] * (3 * len(names) + 3 - len(optional))])
        self.dtype = result_dtype(first.x)
        self.preconds = [Argument(name, Root(next(rest), next(rest), next(rest))) for name in names]
        self.signals = both(first, *rest)

    def weight_shapes(self) -> list[tuple[int, int]]:
        """Return the shape of each weight."""
        raise NotImplementedError

    def gradients(self, batch: PackedSignals) -> list[Tensor]:
        """Return each weight's per-document gradients (N, rows, cols), in plain torch."""
        raise NotImplementedError

    def gram_shape(self) -> tuple[int, int]:
        """Check all that does not depend on values, and return the shape of the Gram block."""
        shape = block_shape(self.signals)
        for precond, own in zip(self.preconds, self.weight_shapes(), strict=True):
            precond.check(*own, self.signals[0].x.device)
        return shape

    @property
    def width(self) -> int:
        """The number of features per document."""
        return sum([rows * cols for rows, cols in self.weight_shapes()])

    def features_shape(self) -> tuple[int, int]:
        return self.gram_shape()[0], self.width

    def reference_features(self) -> Tensor:
        """The first weight's features are flattened as they are, and the second's transposed."""
        gradients = zip(self.preconds, self.gradients(self.signals[0].pack()), strict=True)
        first, *others = (multiply(p.roots(self.dtype, symmetric=True), g) for p, g in gradients)
        parts = [first.flatten(1), *(other.mT.flatten(1) for other in others)]
        return torch.cat(parts, 1) if others else parts[0]

    def reference_gram(self) -> Tensor:
        with torch.no_grad():  # Taking the roots checks the preconditioners' values.
            for precond in self.preconds:
                precond.roots(self.dtype, symmetric=False)
        sides = [self.gradients(signals.pack()) for signals in self.signals]
        terms = zip(self.preconds, sides[0], sides[-1], strict=True)
        first, *others = (reference_gram(g, multiply(p.parts, h)) for p, g, h in terms)
        return sum(others, first)
