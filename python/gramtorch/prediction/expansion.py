"""The losses at many nearby weights, from one backward pass at their mean and a few checks.

A loss at a distance δ from the mean is taken to be L + gᵀδ + c ‖δ‖². The constant c of each
document comes from a forward pass at the furthest weights.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from gramtorch.prediction.linearised import slopes
from gramtorch.prediction.training import FineTuner

#: For fewer weights than this, a forward pass at each costs little more than the expansion.
FEWEST = 8
#: The vectors that each of the weights takes, itself included.
VECTORS = 3
# An error of this size in the changes adds 0.02 to an independent one of 0.1.
_TOLERANCE, _CHECKS = 0.06, 2


def changes_at(
    tuner: FineTuner, ends: Sequence[Tensor], before: Tensor, *, expand: bool = True
) -> Tensor:
    """Return the targets' losses at each of the weights in `ends`, less those `before`.

    The weights that are furthest from the mean for the size of their changes get a forward pass
    first. Once the expansion has matched enough of those in a row, it stands for the rest.
    """

    def measured(k: int) -> Tensor:
        tuner.move_to(ends[k])
        return tuner.losses(tuner.targets) - before

    if not expand or len(ends) < FEWEST:
        return torch.stack([measured(k) for k in range(len(ends))])
    changes, squares = _first_order(tuner, ends, before)
    furthest = int(squares.argmax())
    shares = squares / squares[furthest].clamp(min=1e-30)
    changes += shares.outer(measured(furthest) - changes[furthest])
    matched = 0
    for k in (squares / changes.norm(dim=1)).argsort(descending=True).tolist():
        if k != furthest and matched < _CHECKS:
            real = measured(k)
            matched = matched + 1 if real.dist(changes[k]) <= _TOLERANCE * real.norm() else 0
            changes[k] = real
    return changes


def _first_order(tuner: FineTuner, ends: Sequence[Tensor], before: Tensor) -> tuple[Tensor, Tensor]:
    """Return the changes to first order about the mean, and each squared distance from it."""
    moves = torch.stack(list(ends))
    tuner.move_to(mean := moves.mean(0))
    moves -= mean
    torch.clear_autocast_cache()
    losses, first = before.new_empty(len(ends), len(before)), tuner.targets.start
    for batch in tuner.engine.stream(tuner.docs[first:]):
        assert batch.losses is not None
        columns = [tuner.places[doc] - first for doc in batch.docs]
        losses[:, columns] = slopes(moves, batch) + batch.losses.to(before)
    return losses - before, moves.norm(dim=1).square()
