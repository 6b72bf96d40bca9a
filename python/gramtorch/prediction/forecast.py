"""`predict`: the Gram while its linearisation holds, and a replay when it does not."""

import logging
import math
from collections import Counter, deque
from typing import Any, Literal, NamedTuple, overload

import torch
from torch import Tensor, nn

from gramkernels.layers.matmul import compute_dtype
from gramkernels.ops.ridge import Subsets
from gramtorch.data.documents import Docs
from gramtorch.models import structure
from gramtorch.passes.engine import Progress
from gramtorch.passes.losses import LossFn
from gramtorch.prediction.linearised import Linear, linearise
from gramtorch.prediction.replay import VECTORS, make_room_for_signals, replay
from gramtorch.prediction.training import Recipe, Trainee, open_trainee
from gramtorch.scores.subsets import as_lists

# An error of 10% in the changes costs under 0.01 of rank correlation.
_TOLERANCE = 0.1
_WITNESSES = 8


class Prediction(NamedTuple):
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
    model: nn.Module, docs: Docs, subsets: Subsets, *, details: Literal[True], **options: Any
) -> Prediction: ...
@overload
def predict(model: nn.Module, docs: Docs, subsets: Subsets, **options: Any) -> Tensor: ...
def predict(  # type: ignore[misc]
    model: nn.Module,
    docs: Docs,
    subsets: Subsets,
    *,
    optimizer: str,
    lr: float,
    steps: int,
    budget: float = 1 / 8,
    details: bool = False,
    reduction: str = "mean",
    loss_fn: LossFn | None = None,
    memory: int | str | None = None,
    truncate: bool = False,
    precision: str | None = None,
    progress: Progress | None = None,
) -> Tensor | Prediction:
    """What `retrain` would return, in nats, for a part of its cost: (K, N).

    The gradients at the start give every subset a linear prediction, which a few forward passes
    and one more gradient check. Where it fails, the run is replayed in long strides: a shortened
    retraining, paid for each subset. The options from `reduction` on are those of `gram`.

    Args:
        budget: the share of retraining's gradient steps that a replay may take, from 0 to 1.
            With less than one step, the Gram is used unchecked.
        details: return a `Prediction`, which says which method each subset took.
            The logger "gramtorch" is told the same, at level INFO.
        progress: called with 1 after each subset.
    """
    recipe = Recipe(optimizer, lr, steps)
    if not 0 <= budget <= 1:
        raise ValueError(f"budget: expected a share from 0 to 1, got {budget}")
    allowed = math.floor(budget * steps + 1e-9)
    options = {"reduction": reduction, "loss_fn": loss_fn, "memory": memory, "truncate": truncate}
    with open_trainee(model, docs, recipe, precision=precision, **options) as trainee:
        lists = as_lists(subsets, len(trainee.engine.docs))
        if allowed:
            make_room_for_signals(trainee, lists)
        before, outcomes = trainee.starting_losses(), []
        for k, linear in enumerate(linearise(trainee, lists, before, VECTORS if allowed else 0)):
            outcomes.append(_predict_one(trainee, linear, before, allowed))
            if not outcomes[-1][0].isfinite().all():
                raise ValueError(
                    f"subsets[{k}]: expected a run that stays finite, got one that diverges. "
                    f"Lower lr={lr:g}, or raise the budget."
                )
            if progress:
                progress(1)
    rows, methods, spent = map(list, zip(*outcomes, strict=True))
    result = Prediction(torch.stack(rows), methods, spent)
    logging.getLogger("gramtorch").info("predict used %s", result.summary())
    return result if details else result.changes


def _predict_one(
    trainee: Trainee, linear: Linear, before: Tensor, allowed: int
) -> tuple[Tensor, str, int]:
    """The changes, the method and the gradient steps that it took."""
    if not allowed:
        return linear.changes, "gram, unchecked", 0
    drifts = replay(trainee, linear.members, linear.gradient, allowed)
    if _holds(trainee, linear, before):
        if trainee.recipe.optimizer == "riemannion":
            if not _turns(trainee, linear.move):
                return linear.changes, "gram", 0
        # Losses can be linear along a path that the run leaves: from b = 0, a has no gradient yet.
        elif next(drifts, math.inf) <= 2 * _TOLERANCE:
            return linear.changes, "gram", 1
    deque(drifts, maxlen=0)
    return trainee.losses() - before, "replay", allowed


def _holds(trainee: Trainee, linear: Linear, before: Tensor) -> bool:
    """Whether the real losses at the predicted weights are the predicted ones.

    A few of the subset's own are tried, and a few others.
    """
    own = sorted(set(linear.members))
    others = sorted(set(range(len(before))) - set(own))
    trainee.move_to(trainee.start + linear.move)
    eps = max(torch.finfo(compute_dtype(p)).eps for p in trainee.params)
    for docs in filter(None, (own, others)):
        docs = docs[:: -(-len(docs) // _WITNESSES)]
        error = (trainee.losses(docs) - before[docs] - linear.changes[docs]).norm()
        rounding = min(4 * eps, 1e-3) * before[docs].norm()
        if not error <= _TOLERANCE * linear.changes[docs].norm() + rounding:
            return False
    return True


def _turns(trainee: Trainee, move: Tensor) -> bool:
    """Whether a product moves by much of its own size, which turns Riemannion's tangent space."""
    start, change = (
        dict(zip(trainee.params, trainee.split(v), strict=True)) for v in (trainee.start, move)
    )
    return any(
        torch.linalg.matrix_norm(change[b].flatten(1), 2)
        > _TOLERANCE * torch.linalg.matrix_norm(start[b].flatten(1), -2)
        for _, b, _ in structure.lora_pairs(trainee.engine.model)
    )
