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
from gramtorch.prediction.retraining import train
from gramtorch.prediction.trainer import FlatOptimizer, Step, TrainerRun
from gramtorch.prediction.training import FineTuner

# Drift is the relative change of a few documents' gradients over a run. These are the most at which
# the error in nats stayed near 0.2 or the rank correlation near 0.95, for each method.
_FROZEN_DRIFT, _REFRESHED_DRIFT, _LEAVE_OUT_DRIFT = 0.2, 0.5, 0.33
_PROBES = 4
_EARLY = 0.2  # the share of the first stretch that still takes the starting gradients
_VECTORS = 14  # of the weights' size: optimizers, their look ahead, and temporaries

Table = Mapping[int, Tensor]  # each document's gradient as one vector, by index


class Outcome(NamedTuple):
    changes: Tensor
    method: str
    gradient_steps: int
    drift: float = 0.0
    trusted: bool = True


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
    per_move = _drift(tuner, end, table, largest) / max(float(end.dist(tuner.start)), 1e-30)
    for members in subsets:
        steps = run.steps(members)
        end = _advance(run.optimizer(), steps, table).weights
        drift = per_move * float(end.dist(tuner.start))
        epoch = run.args.count_steps(len(members))[0]
        wanted = (
            0 if drift <= _FROZEN_DRIFT else math.ceil(min(drift / _REFRESHED_DRIFT, len(steps)))
        )
        count = min(wanted, math.floor(budget * len(steps) / epoch + 1e-9))
        trusted = drift <= (_REFRESHED_DRIFT if count else _FROZEN_DRIFT)
        if budget == 1 and (count * epoch == len(steps) or not trusted):
            yield Outcome(train(tuner, steps)[0] - before, "retrain", len(steps), drift)
            continue
        tuner.move_to(_refreshed(tuner, run, steps, table, count) if count else end)
        changes, method = tuner.losses(tuner.targets) - before, "refreshed" if count else "frozen"
        yield Outcome(changes, method, count * epoch, drift, trusted)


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
        drift = _drift(tuner, optimizers[0].weights, first, probes)
        after = tuner.losses(tuner.targets)
        for optimizer in optimizers[1:]:
            tuner.move_to(optimizer.weights)
            changes = tuner.losses(tuner.targets) - after
            yield Outcome(changes, "whole run", 0, drift, drift <= _LEAVE_OUT_DRIFT)


def _reserve(tuner: FineTuner, gradients: int) -> bool:
    """Make room for so many documents' gradients, or else for retraining, and say which."""
    budget, size = tuner.engine.budget, tuner.start.nbytes
    fits = (gradients + _VECTORS) * size <= budget.group_room
    nbytes = (gradients * fits + _VECTORS) * size
    tuner.restrict(budget.providing(Needs("copies of the weights and their optimizer", nbytes)))
    return fits


def _gradients(tuner: FineTuner, weights: Tensor, indices: Iterable[int]) -> Table:
    """Return some documents' gradients at these weights, and leave the model there."""
    tuner.move_to(weights)
    torch.clear_autocast_cache()
    table: dict[int, Tensor] = {}
    for batch in tuner.engine.stream([tuner.docs[i] for i in indices]):
        rows = torch.cat([formed(batch.held(block)).flatten(1) for block in batch.schema], 1)
        table.update(zip((doc.index for doc in batch.docs), rows, strict=True))
    return table


def _drift(tuner: FineTuner, weights: Tensor, table: Table, members: Sequence[int]) -> float:
    """Return how far a few members' gradients at `weights` are from the table's, relatively."""
    if not weights.isfinite().all():
        return math.inf
    distinct = sorted(set(members))
    now = _gradients(tuner, weights, distinct[:: -(-len(distinct) // _PROBES)])
    changes, sizes = zip(*((now[i].dist(table[i]), table[i].norm()) for i in now), strict=True)
    return float(torch.stack(changes).norm() / torch.stack(sizes).norm().clamp(min=1e-30))


def _advance(optimizer: FlatOptimizer, steps: Iterable[Step], table: Table) -> FlatOptimizer:
    for step in steps:
        gradient = torch.zeros_like(optimizer.weights)
        for i, weight in step.weights.items():
            gradient.add_(table[i], alpha=weight)
        optimizer.step(gradient, step.rate)
    return optimizer


def _refreshed(
    tuner: FineTuner, run: TrainerRun, steps: list[Step], table: Table, count: int
) -> Tensor:
    """Return the final weights, with new gradients for each of `count` stretches of the run.

    Stretches have equal sums of learning rates. Each takes the gradients at its predicted middle.
    """
    progress = list(itertools.accumulate(step.rate for step in steps))

    def step_at(stretches: float) -> int:
        return bisect.bisect_left(progress, progress[-1] * stretches / count)

    starts = [step_at(_EARLY), *map(step_at, range(1, count)), len(steps)]
    optimizer = _advance(run.optimizer(), steps[: starts[0]], table)
    for number, (start, end) in enumerate(itertools.pairwise(starts)):
        ahead = _advance(optimizer.copy(), steps[start : step_at(number + 0.5)], table)
        members = {i for step in steps[start:] for i in step.weights}
        del table  # The new gradients need the room.
        table = _gradients(tuner, ahead.weights, members)
        _advance(optimizer, steps[start:end], table)
    return optimizer.weights
