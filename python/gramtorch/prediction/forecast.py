"""`predict` uses the starting gradients while they hold, and replays the run when they do not."""

import logging
import math
from collections import Counter, deque
from typing import Literal, NamedTuple, Unpack, overload

import torch
from torch import Tensor, nn

from gramkernels import Subsets, subset_lists
from gramkernels.layers import compute_dtype
from gramtorch.data.documents import Docs
from gramtorch.models import peft
from gramtorch.passes.options import PassOptions, Settings
from gramtorch.prediction.linearised import Linear, linearise
from gramtorch.prediction.replay import VECTORS, replay, replay_needs
from gramtorch.prediction.training import FineTuner, Recipe, open_fine_tuner

# An error of 10% in the changes costs under 0.01 of rank correlation.
_TOLERANCE = 0.1
_PROBES = 8


class Prediction(NamedTuple):
    """The result of `predict` with `details=True`."""

    changes: Tensor  # (K, N)
    methods: list[str]  # for each subset: "gram", "gram, unchecked" or "replay"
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
    optimizer: str,
    lr: float,
    steps: int,
    budget: float = ...,
    details: Literal[True],
    **options: Unpack[PassOptions],
) -> Prediction: ...
@overload
def predict(
    model: nn.Module,
    docs: Docs,
    subsets: Subsets,
    *,
    optimizer: str,
    lr: float,
    steps: int,
    budget: float = ...,
    details: Literal[False] = ...,
    **options: Unpack[PassOptions],
) -> Tensor: ...
def predict(
    model: nn.Module,
    docs: Docs,
    subsets: Subsets,
    *,
    optimizer: str,
    lr: float,
    steps: int,
    budget: float = 1 / 8,
    details: bool = False,
    **options: Unpack[PassOptions],
) -> Tensor | Prediction:
    """Predict what `retrain` would return, (K, N) loss changes in nats, at a part of its cost.

    The gradients at the start give every subset a linear prediction, which a few forward passes
    and one more gradient check. Where it fails, the run is replayed in long strides: a shortened
    retraining, paid for each subset.

    Args:
        budget: the share of retraining's gradient steps that a replay may take, from 0 to 1.
            With less than one step, the Gram is used unchecked.
        details: return a `Prediction`, which says which method each subset took.
            The logger "gramtorch" is told the same, at level INFO.
    """
    recipe = Recipe(optimizer, lr, steps)
    if not 0 <= budget <= 1:
        raise ValueError(f"budget: expected a share from 0 to 1, got {budget}")
    allowed = math.floor(budget * steps + 1e-9)
    settings = Settings.of("predict", PassOptions, options)
    with open_fine_tuner(model, docs, recipe, settings) as tuner:
        lists = subset_lists(subsets, len(tuner.engine.docs))
        if allowed:
            tuner.restrict(tuner.engine.budget.providing(replay_needs(tuner, lists)))
        before, outcomes = tuner.starting_losses(), []
        for k, linear in enumerate(linearise(tuner, lists, before, VECTORS if allowed else 0)):
            outcomes.append(_predict_one(tuner, linear, before, allowed))
            if not outcomes[-1][0].isfinite().all():
                raise ValueError(
                    f"subsets[{k}]: expected a run that stays finite, got one that diverges. "
                    f"Lower lr={lr:g}, or raise the budget."
                )
            if settings.progress:
                settings.progress(1)
    rows, methods, spent = map(list, zip(*outcomes, strict=True))
    result = Prediction(torch.stack(rows), methods, spent)
    logging.getLogger("gramtorch").info("predict used %s", result.summary())
    return result if details else result.changes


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
