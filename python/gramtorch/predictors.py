"""Predictions of a fine-tune from Gram matrices alone.

Each takes (N, N) Grams and K subsets, and returns (K, N) loss changes: negative where a loss falls,
as `retrain` has them and `lds` wants them. Those given `lr` and `steps` are in nats when the
Gram's preconditioner is the optimizer's own. The others are for ranking.

All follow one model of the subset S. Its documents pull with weights w, which start at 1 and fall
in step with their losses, whose size is `loss`:

    d(losses)/dt = -G[:, S] w / |S|        dw/dt = -G[S, S] w / (|S| · loss)        t = lr · steps
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from gramkernels import Lambdas, Subsets, ridge_path, subset_lists
from gramkernels.checks import check_finite, check_float, check_non_negative, result_dtype
from gramtorch.scores.lds import lds
from gramtorch.scores.ridge import RidgePath

_CONVERTED_AT_ONCE = 1 << 20

#: The mean of w over a stretch of time, in a direction where it would decay by exp(-z).
Filter = Callable[[Tensor], Tensor]
Numbers = float | Sequence[float]


def column_sum(gram: Tensor, subsets: Subsets) -> Tensor:
    """Predict the first-order change per unit of lr · steps."""
    return _follow([gram], subsets, 1.0, 1, 1.0, None)


def ridge(gram: Tensor, subsets: Subsets, lambda0: Lambdas = 40.0) -> Tensor:
    """Return the ridge scores, negated. A list of L values gives (K, L, N)."""
    return -RidgePath(lambda0)(gram, subsets)


def horizon_ridge(
    gram: Tensor, subsets: Subsets, *, lr: float, steps: int, loss: float = 1.0
) -> Tensor:
    """Predict by ridge with λ = |S| · loss / (lr · steps), which takes no retraining to choose."""
    return _follow([gram], subsets, lr, steps, loss, lambda z: 1 / (1 + z))


def flow(gram: Tensor, subsets: Subsets, *, lr: float, steps: int, loss: float = 1.0) -> Tensor:
    """Predict by gradient flow, the exact solution of the model above."""
    return _follow([gram], subsets, lr, steps, loss, flow_filter)


def tracin(grams: Sequence[Tensor], subsets: Subsets, *, lr: Numbers, steps: Numbers) -> Tensor:
    """Sum the column sums over checkpoints. Each Gram stands for its `steps` at its mean `lr`."""
    return _follow(grams, subsets, lr, steps, 1.0, None)


def source(
    grams: Sequence[Tensor], subsets: Subsets, *, lr: Numbers, steps: Numbers, loss: float = 1.0
) -> Tensor:
    """Apply `flow` to a run's segments in turn, each with its own Gram, after SOURCE."""
    return _follow(grams, subsets, lr, steps, loss, flow_filter)


def choose_lambda(
    gram: Tensor, subsets: Subsets, observed: Tensor, lambda0: Lambdas | None = None
) -> float:
    """Return the λ₀ with the best LDS on these runs, which must then not be scored.

    The default candidates are half-decades from 1e-5 to 1e5.
    """
    halves = torch.logspace(5, -5, 21, dtype=torch.float64, device="cpu")
    values = halves if lambda0 is None else lambda0
    path = -ridge_path(gram, subsets, values)
    scores = [lds(own, observed, subsets, resamples=1).score for own in path.unbind(1)]
    return float(
        torch.as_tensor(values, dtype=torch.float64, device="cpu").flatten()[
            scores.index(max(scores))
        ]
    )


def flow_filter(z: Tensor) -> Tensor:
    return torch.where(z > 1e-12, -(-z).expm1() / z, 1)


def filtered(decay: Tensor, weights: Tensor, function: Filter) -> Tensor:
    """function(decay) @ weights in float64, for a positive semidefinite `decay`."""
    values, vectors = torch.linalg.eigh(decay.double())
    return vectors @ (function(values.clamp(min=0)) * (weights.double() @ vectors))


def _follow(
    grams: Sequence[Tensor],
    subsets: Subsets,
    lr: Numbers,
    steps: Numbers,
    loss: float,
    function: Filter | None,
) -> Tensor:
    """Follow the model through the Grams' segments. With no filter, the weights stay at 1."""
    if not len(grams):
        raise ValueError("grams: expected at least one Gram, got none")
    for gram in grams:
        check_float("gram", gram, (len(grams[0]),) * 2, grams[0].device)
        check_finite("gram", gram)
    if not 0 < loss < torch.inf:
        raise ValueError(f"loss: expected a positive number, got {loss}")
    times = (_each("lr", lr, len(grams)) * _each("steps", steps, len(grams))).tolist()
    lists = [
        torch.tensor(own, device=grams[0].device) for own in subset_lists(subsets, len(grams[0]))
    ]
    changes = grams[0].new_zeros(len(lists), len(grams[0]), dtype=torch.float64)
    weights = [changes.new_ones(len(members)) for members in lists]
    for gram, time in zip(grams, times, strict=True):
        moves = torch.zeros_like(changes)
        for row, members, own in zip(moves, lists, weights, strict=True):
            share, move = time / len(members), own
            if function is not None:
                decay = gram[members[:, None], members].double() * (share / loss)
                move = filtered(decay, own, function)
                own -= decay @ move
            row.index_add_(0, members, share * move)
        rows = gram.split(max(_CONVERTED_AT_ONCE // len(gram), 1))
        changes -= torch.cat([moves @ part.double().T for part in rows], 1)
    return changes.to(result_dtype(grams[0]))


def _each(name: str, numbers: Numbers, count: int) -> Tensor:
    values = torch.as_tensor(numbers, dtype=torch.float64, device="cpu")
    if values.shape not in ((), (count,)):
        raise ValueError(
            f"{name}: expected one number, or one for each of {count} Grams, got {numbers}"
        )
    check_non_negative(name, values)
    return values.expand(count)
