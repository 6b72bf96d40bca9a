"""Predicts a Trainer's run: its own optimizer steps on stored gradients, in the run's own order.

The constants were chosen on subsets that no published figure uses.
"""

import bisect
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from gramtorch.passes.budget import Needs
from gramtorch.passes.gradients import formed
from gramtorch.prediction import expansion
from gramtorch.prediction.retraining import train
from gramtorch.prediction.trainer import FlatOptimizer, Step, TrainerRun
from gramtorch.prediction.training import FineTuner

# Drift is the relative change of a few documents' gradients over a run. These are the most at which
# the error in nats stayed near 0.2 or the rank correlation near 0.95, for each method.
_FROZEN_DRIFT, _REFRESHED_DRIFT, _LEAVE_OUT_DRIFT = 0.22, 0.5, 0.33
# From this drift on, it matters that parameters with no gradient at the start will get one.
_WAKING_DRIFT = 0.05
_PROBES = 4
_MOST_ENDS = 64  # the runs whose final weights share one expansion of the losses
_EARLY = 0.2  # the share of the first stretch that still takes the starting gradients
_VECTORS = 14  # of the weights' size: optimizers, their look ahead, and temporaries

Table = Mapping[int, Tensor]  # each document's gradient as one vector, by index


class Outcome(NamedTuple):
    changes: Tensor
    method: str
    gradient_steps: int
    drift: float = 0.0
    trusted: bool = True


class _End(NamedTuple):
    """The predicted weights after a run, and the other fields of its `Outcome`."""

    weights: Tensor
    method: str
    gradient_steps: int
    drift: float
    trusted: bool = True


class _Drift(NamedTuple):
    whole: float
    awake: float  # in the parameters that had a gradient at the start, on the same scale


class _Trend(NamedTuple):
    """How gradients change along one move of the weights from `start`."""

    start: Tensor
    move: Tensor
    changes: Table

    def share(self, weights: Tensor) -> float:
        """Return how much of the move these weights have made."""
        return float((weights - self.start).mul_(self.move).sum() / self.move.square().sum())


def simulate(
    tuner: FineTuner, run: TrainerRun, subsets: list[list[int]], budget: float
) -> Iterator[Outcome]:
    """Yield the prediction for each subset as the data set. `budget` limits the refreshes."""
    before = tuner.starting_losses(tuner.targets)
    used, largest = sorted({i for own in subsets for i in own}), max(subsets, key=len)
    if not _reserve(tuner, len(used) + len(largest)):
        for members in subsets:
            steps = run.steps(members)
            yield Outcome(train(tuner, steps)[0] - before, "retrain", len(steps))
        return
    table = _gradients(tuner, tuner.start, used)
    # One check serves all: another subset's drift is taken to be in proportion to its move.
    end = _advance(run.optimizer(), run.steps(largest), table).weights
    probed, reach = _drift(tuner, end, table, largest), max(float(end.dist(tuner.start)), 1e-30)
    # A fresh adapter's a gets its gradient from b, and Adam then moves it as fast as b.
    waking = probed.whole > max(2 * probed.awake, _WAKING_DRIFT)
    trend = (
        _trend(tuner, run, subsets, table, budget)
        if waking and probed.awake <= _FROZEN_DRIFT
        else None
    )

    missed = _missed(tuner, run, largest, table, trend) if trend else 0.0

    def follow(members: list[int]) -> _End:
        steps = run.steps(members)
        end = _advance(run.optimizer(), steps, table).weights
        drift, awake = (own * float(end.dist(tuner.start)) / reach for own in probed)
        if trend and awake <= _FROZEN_DRIFT:
            end = _advance(run.optimizer(), steps, table, trend).weights
            awake = max(awake, missed * float(end.dist(tuner.start)))
            if awake <= _FROZEN_DRIFT or budget < 1:
                return _End(end, "extrapolated", 0, awake, awake <= _FROZEN_DRIFT)
            return _End(end, "retrain", len(steps), awake)
        epoch = run.args.count_steps(len(members))[0]
        limit = _WAKING_DRIFT if waking else _FROZEN_DRIFT
        wanted = 0 if drift <= limit else math.ceil(min(drift / _REFRESHED_DRIFT, len(steps)))
        count = min(wanted, math.floor(budget * len(steps) / epoch + 1e-9))
        trusted = drift <= (_REFRESHED_DRIFT if count else limit)
        if budget == 1 and (count * epoch == len(steps) or not trusted):
            return _End(end, "retrain", len(steps), drift)
        end = _refreshed(tuner, run, steps, table, count) if count else end
        return _End(end, "refreshed" if count else "frozen", count * epoch, drift, trusted)

    size = _reserve_ends(tuner, len(subsets)) if budget < 1 else 1
    for start in range(0, len(subsets), size):
        ends = [follow(members) for members in subsets[start : start + size]]
        if ends[0].method == "retrain":
            changes = train(tuner, run.steps(subsets[start])) - before
        else:
            weights, trusted = [end.weights for end in ends], all(end.trusted for end in ends)
            changes = expansion.changes_at(tuner, weights, before, expand=trusted)
        yield from (Outcome(own, *end[1:]) for own, end in zip(changes, ends, strict=True))


def leave_out(tuner: FineTuner, run: TrainerRun, subsets: list[list[int]]) -> Iterator[Outcome]:
    """Yield what leaving out each subset changes.

    The whole run is made once. Beside it, each subset has an optimizer that steps on the whole
    run's gradients of the documents that it keeps. Subsets that do not fit take another whole run.
    """
    everyone = range(len(tuner.engine.docs))
    whole = run.steps(everyone)
    batch = max(len(step.weights) for step in whole)
    tuner.starting_losses(tuner.targets)
    count = max(
        min(
            len(subsets),
            (tuner.engine.budget.group_room // tuner.start.nbytes - batch - _VECTORS) // 4,
        ),
        1,
    )
    needs = Needs(
        "a step's gradients and the optimizers", (batch + 3 * count + _VECTORS) * tuner.start.nbytes
    )
    tuner.restrict(tuner.engine.budget.providing(needs))
    probes = everyone[:: -(-len(everyone) // _PROBES)]
    first = _gradients(tuner, tuner.start, probes)
    for start in range(0, len(subsets), count):
        courses = [
            whole,
            *(run.steps(everyone, set(own)) for own in subsets[start : start + count]),
        ]
        optimizers = [run.optimizer() for _ in courses]
        for steps in zip(*courses, strict=True):
            table = _gradients(tuner, optimizers[0].weights, list(steps[0].weights))
            for optimizer, step in zip(optimizers, steps, strict=True):
                _advance(optimizer, [step], table)
        drift = _drift(tuner, optimizers[0].weights, first, probes).whole
        after, trusted = tuner.losses(tuner.targets), drift <= _LEAVE_OUT_DRIFT
        ends = [optimizer.weights for optimizer in optimizers[1:]]
        del optimizers  # The expansion takes the room of their moments.
        for changes in expansion.changes_at(tuner, ends, after, expand=trusted):
            yield Outcome(changes, "whole run", 0, drift, trusted)


def _reserve(tuner: FineTuner, gradients: int, vectors: int = _VECTORS) -> bool:
    """Make room for `vectors`, and for so many documents' gradients if they fit. Say if they do."""
    budget, size = tuner.engine.budget, tuner.start.nbytes
    fits = (gradients + vectors) * size <= budget.group_room
    nbytes = (gradients * fits + vectors) * size
    tuner.restrict(budget.providing(Needs("copies of the weights and their optimizer", nbytes)))
    return fits


def _reserve_ends(tuner: FineTuner, subsets: int) -> int:
    """Make room for the final weights of several runs, if it is there. Return how many."""
    fitting = tuner.engine.budget.group_room // (expansion.VECTORS * tuner.start.nbytes)
    count = min(subsets, fitting, _MOST_ENDS)
    if count < expansion.FEWEST:
        return 1
    _reserve(tuner, 0, expansion.VECTORS * count)
    return count


def _trend(
    tuner: FineTuner, run: TrainerRun, subsets: list[list[int]], table: Table, budget: float
) -> _Trend | None:
    """Return the trend of all gradients up to the middle of the largest subset's run.

    It takes one pass, which the subsets' budgets pay for together. If they cannot, there is none.
    """
    sizes = ((len(own), *run.args.count_steps(len(own))) for own in subsets)
    affordable = budget * sum(size * steps / epoch for size, epoch, steps in sizes)
    if len(table) > affordable + 1e-9 or not _reserve(tuner, len(table) + 2, 0):
        return None
    steps = run.steps(max(subsets, key=len))
    middle = _advance(run.optimizer(), steps[: _step_at(steps, 0.5) + 1], table).weights
    changes = _gradients(tuner, middle, table)
    for i, change in changes.items():
        change.sub_(table[i])
    return _Trend(tuner.start, middle - tuner.start, changes)


def _missed(
    tuner: FineTuner, run: TrainerRun, members: list[int], table: Table, trend: _Trend
) -> float:
    """Return the drift that a trend does not explain at a run's end, for each unit of its move.

    Adam scales each parameter's steps to its own gradients, so a small gradient counts in full.
    """
    end = _advance(run.optimizer(), run.steps(members), table, trend).weights
    if not end.isfinite().all():
        return math.inf
    distinct, share = sorted(set(members)), trend.share(end)
    now = _gradients(tuner, end, distinct[:: -(-len(distinct) // _PROBES)])
    errors = sum((g - table[i] - share * trend.changes[i]).square() for i, g in now.items())
    sizes = sum(gradient.square() for gradient in now.values())
    pairs = zip(*(tuner.split(torch.as_tensor(own)) for own in (errors, sizes)), strict=True)
    shares = torch.stack([error.sum() / size.sum().clamp(min=1e-30) for error, size in pairs])
    return float(shares.mean().sqrt()) / max(float(end.dist(tuner.start)), 1e-30)


def _gradients(tuner: FineTuner, weights: Tensor, indices: Iterable[int]) -> Table:
    """Return some documents' gradients at these weights, and leave the model there."""
    tuner.move_to(weights)
    torch.clear_autocast_cache()
    table: dict[int, Tensor] = {}
    for batch in tuner.engine.stream([tuner.docs[i] for i in indices]):
        rows = torch.cat([formed(batch.held(block)).flatten(1) for block in batch.schema], 1)
        table.update(zip((doc.index for doc in batch.docs), rows, strict=True))
    return table


def _drift(tuner: FineTuner, weights: Tensor, table: Table, members: Sequence[int]) -> _Drift:
    """Return how far a few members' gradients at `weights` are from the table's, relatively."""
    if not weights.isfinite().all():
        return _Drift(math.inf, math.inf)
    distinct = sorted(set(members))
    now = _gradients(tuner, weights, distinct[:: -(-len(distinct) // _PROBES)])
    squares, sizes = torch.zeros_like(weights), torch.zeros_like(weights)
    for i, gradient in now.items():
        squares += (gradient - table[i]).square()
        sizes += table[i].square()
    size = sizes.sum().clamp(min=1e-30)
    return _Drift(*(float((own.sum() / size).sqrt()) for own in (squares, squares * (sizes > 0))))


def _advance(
    optimizer: FlatOptimizer, steps: Iterable[Step], table: Table, trend: _Trend | None = None
) -> FlatOptimizer:
    for step in steps:
        gradient = torch.zeros_like(optimizer.weights)
        share = trend.share(optimizer.weights) if trend else 0
        for i, weight in step.weights.items():
            gradient.add_(table[i], alpha=weight)
            if trend:
                gradient.add_(trend.changes[i], alpha=share * weight)
        optimizer.step(gradient, step.rate)
    return optimizer


def _step_at(steps: Sequence[Step], share: float) -> int:
    """Return the step in which the learning rates add up to this share of their sum."""
    progress = list(itertools.accumulate(step.rate for step in steps))
    return bisect.bisect_left(progress, progress[-1] * share)


def _refreshed(
    tuner: FineTuner, run: TrainerRun, steps: list[Step], table: Table, count: int
) -> Tensor:
    """Return the final weights, with new gradients for each of `count` stretches of the run.

    Stretches have equal sums of learning rates. Each takes the gradients at its predicted middle.
    """
    starts = [*(_step_at(steps, own / count) for own in (_EARLY, *range(1, count))), len(steps)]
    optimizer = _advance(run.optimizer(), steps[: starts[0]], table)
    for number, (start, end) in enumerate(itertools.pairwise(starts)):
        ahead = _advance(
            optimizer.copy(), steps[start : _step_at(steps, (number + 0.5) / count)], table
        )
        members = {i for step in steps[start:] for i in step.weights}
        del table  # The new gradients need the room.
        table = _gradients(tuner, ahead.weights, members)
        _advance(optimizer, steps[start:end], table)
    return optimizer.weights
