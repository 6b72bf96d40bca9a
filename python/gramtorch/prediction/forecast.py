"""`predict` uses the starting gradients while they hold, and replays the run when they do not."""

import logging
import math
import warnings
from collections import Counter, deque
from collections.abc import Iterator
from typing import Literal, NamedTuple, Unpack, overload

import torch
from torch import Tensor, nn

from gramkernels import Subsets, subset_lists
from gramkernels.layers import compute_dtype
from gramtorch.compat import peft
from gramtorch.data.documents import Docs
from gramtorch.prediction.linearised import Linear, linearise
from gramtorch.prediction.options import RunOptions, RunSettings
from gramtorch.prediction.replay import VECTORS, replay, replay_needs
from gramtorch.prediction.simulation import Outcome, leave_out, simulate
from gramtorch.prediction.training import FineTuner, Recipe, open_fine_tuner

# An error of 10% in the changes costs under 0.01 of rank correlation.
_TOLERANCE = 0.1
_PROBES = 8


class UnreliableWarning(UserWarning):
    """A run's gradients change too much for `predict` to follow within its budget."""


class Prediction(NamedTuple):
    """The result of `predict` with `details=True`."""

    changes: Tensor  # (K, N)
    methods: list[str]  # for each subset, such as "frozen", "refreshed", "gram" or "replay"
    gradient_steps: list[int]  # spent on each subset, beyond the Gram

    def summary(self) -> str:
        counts = Counter(self.methods).items()
        ways = " and ".join(
            f"{method} for {count} of {len(self.methods)}" for method, count in counts
        )
        return f"{ways} subsets, at up to {max(self.gradient_steps)} gradient steps each"


@overload
def predict(
    model: nn.Module,
    docs: Docs,
    subsets: Subsets,
    *,
    budget: float | None = ...,
    details: Literal[True],
    **options: Unpack[RunOptions],
) -> Prediction: ...
@overload
def predict(
    model: nn.Module,
    docs: Docs,
    subsets: Subsets,
    *,
    budget: float | None = ...,
    details: Literal[False] = ...,
    **options: Unpack[RunOptions],
) -> Tensor: ...
def predict(
    model: nn.Module,
    docs: Docs,
    subsets: Subsets,
    *,
    budget: float | None = None,
    details: bool = False,
    **options: Unpack[RunOptions],
) -> Tensor | Prediction:
    """Predict what `retrain` would return, (K, N) loss changes in nats, at a part of its cost.

    With `args`, the run's optimizer steps on the gradients at the start, which are extrapolated
    or refreshed if a check shows drift. An `UnreliableWarning` says when that is not enough.

    A full-batch run gets a linear prediction, which a few forward passes and one more gradient
    check. Where it fails, the run is replayed in long strides: a shortened retraining.

    Args:
        budget: the share of retraining's gradient steps that may be spent on each subset, from 0
            to 1. It is a third with `args`, and otherwise an eighth. With less than one step, a
            full-batch run uses the Gram unchecked.
        details: return a `Prediction`, which says which method each subset took.
            The logger "gramtorch" is told the same, at level INFO.
    """
    settings = RunSettings.of("predict", RunOptions, options)
    recipe = settings.recipe()
    if budget is None:
        budget = 1 / 8 if isinstance(recipe, Recipe) else 1 / 3
    if not 0 <= budget <= 1:
        raise ValueError(f"budget: expected a share from 0 to 1, got {budget}")
    with open_fine_tuner(model, docs, recipe, settings, settings.queries) as tuner:
        lists, outcomes = subset_lists(subsets, len(tuner.engine.docs)), []
        noise = _rounding_noise(tuner)
        if tuner.trainer is None:
            found = _full_batch(tuner, lists, budget)
        elif settings.leave_out:
            found = leave_out(tuner, tuner.trainer, lists)
        else:
            found = simulate(tuner, tuner.trainer, lists, budget)
        for k, outcome in enumerate(found):
            if not outcome.changes.isfinite().all():
                raise ValueError(
                    f"subsets[{k}]: expected a run that stays finite, got one that diverges. "
                    f"Lower lr={tuner.recipe.lr:g}, or raise the budget."
                )
            outcomes.append(
                outcome._replace(trusted=outcome.trusted and outcome.changes.norm() >= noise)
            )
            if settings.progress:
                settings.progress(1)
    if doubtful := [own.drift for own in outcomes if not own.trusted]:
        warnings.warn(
            f"{len(doubtful)} of {len(outcomes)} runs are outside those that predict is known to "
            f"hold for: the gradients change by up to {max(doubtful):.0%}"
            f"{', and 16-bit losses may hide the changes' * bool(noise)}. Use retrain.",
            UnreliableWarning,
            stacklevel=2,
        )
    result = Prediction(
        torch.stack([own.changes for own in outcomes]),
        [own.method + ", unreliable" * (not own.trusted) for own in outcomes],
        [own.gradient_steps for own in outcomes],
    )
    logging.getLogger("gramtorch").info("predict used %s", result.summary())
    return result if details else result.changes


def _rounding_noise(tuner: FineTuner) -> float:
    """Return the norm below which changes are lost in a quantised or autocast model's rounding."""
    if (rounding := tuner.engine.loss.rounding) < 1e-3:
        return 0.0
    return rounding * float(tuner.starting_losses(tuner.targets).norm())


def _full_batch(tuner: FineTuner, subsets: list[list[int]], budget: float) -> Iterator[Outcome]:
    allowed = math.floor(budget * tuner.recipe.steps + 1e-9)
    if allowed:
        tuner.restrict(tuner.engine.budget.providing(replay_needs(tuner, subsets)))
    before = tuner.starting_losses()
    for linear in linearise(tuner, subsets, before, VECTORS if allowed else 0):
        changes, method, spent = _predict_one(tuner, linear, before, allowed)
        yield Outcome(changes[tuner.targets.start :], method, spent)


def _predict_one(
    tuner: FineTuner, linear: Linear, before: Tensor, allowed: int
) -> tuple[Tensor, str, int]:
    """Return a subset's changes, the method used, and the gradient steps that it took."""
    if not allowed:
        return linear.changes, "gram, unchecked", 0
    drifts = replay(tuner, linear.members, linear.gradient, allowed)
    if _holds(tuner, linear, before):
        if tuner.recipe.optimizer == "riemannion":
            if not _turns(tuner, linear.move):
                return linear.changes, "gram", 0
        # Losses can be linear along a path that the run leaves: from b = 0, a has no gradient yet.
        elif next(drifts, math.inf) <= 2 * _TOLERANCE:
            return linear.changes, "gram", 1
    deque(drifts, maxlen=0)
    return tuner.losses() - before, "replay", allowed


def _holds(tuner: FineTuner, linear: Linear, before: Tensor) -> bool:
    """Return whether the real losses at the predicted weights are the predicted ones.

    A few of the subset's own are tried, and a few others.
    """
    own = sorted(set(linear.members))
    others = sorted(set(range(len(before))) - set(own))
    tuner.move_to(tuner.start + linear.move)
    eps = max(torch.finfo(compute_dtype(p)).eps for p in tuner.params)
    for docs in filter(None, (own, others)):
        docs = docs[:: -(-len(docs) // _PROBES)]
        error = (tuner.losses(docs) - before[docs] - linear.changes[docs]).norm()
        rounding = min(4 * eps, 1e-3) * before[docs].norm()
        if not error <= _TOLERANCE * linear.changes[docs].norm() + rounding:
            return False
    return True


def _turns(tuner: FineTuner, move: Tensor) -> bool:
    """Return whether a product moves far enough to turn Riemannion's tangent space."""
    start, change = (
        dict(zip(tuner.params, tuner.split(v), strict=True)) for v in (tuner.start, move)
    )
    return any(
        torch.linalg.matrix_norm(change[b].flatten(1), 2)
        > _TOLERANCE * torch.linalg.matrix_norm(start[b].flatten(1), -2)
        for _, b, _ in peft.lora_pairs(tuner.engine.model)
    )
