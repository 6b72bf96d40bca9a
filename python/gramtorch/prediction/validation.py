"""Scores the predictors on retraining runs, at each horizon that the runs recorded."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Unpack

import torch
from torch import Tensor, nn

from gramtorch import predictors
from gramtorch.data.documents import Docs
from gramtorch.job import api
from gramtorch.passes.options import PassOptions, Settings
from gramtorch.prediction.arguments import Arguments
from gramtorch.prediction.forecast import predict
from gramtorch.prediction.runs import Runs
from gramtorch.preparation.opening import open_engine
from gramtorch.scores.lds import LDS, lds

LAMBDAS = torch.logspace(-5, 5, 21, dtype=torch.float64, device="cpu")
FIXED = "ridge, λ₀ = 40"


class Horizon(NamedTuple):
    steps: int
    scores: dict[str, LDS]
    gains: dict[str, LDS]  # over the fixed ridge
    by_lambda: list[float]  # the ridge's score at each of LAMBDAS
    chosen_lambda: float
    method: str  # what `predict` did
    error: float  # of `predict`, relative to the size of the changes
    unlearned: list[int]


def validate(
    model: nn.Module,
    docs: Docs,
    runs: Runs,
    *,
    budget: float | None = None,
    protocol: str = "within",
    first: int = 1,
    others: Callable[[int], Mapping[str, Tensor]] = lambda steps: {},
    **options: Unpack[PassOptions],
) -> list[Horizon]:
    """Score the predictors at each recorded number of steps from `first` on.

    `others` gives more predictions to score at a number of steps. λ₀ is chosen on the first half of
    the runs, and only the second half is scored.
    """
    args, subsets = (
        Arguments.of(runs.config["args"]) if "args" in runs.config else None,
        runs.subsets,
    )
    optimizer = args.optimizer.removesuffix("w") if args else runs.config["optimizer"]
    gram = api.gram(model, docs, precond=preconditioner_of(optimizer), **options).cpu()
    with open_engine(model, docs, None, Settings.of("validate", PassOptions, options)) as engine:
        loss = float(engine.losses(engine.docs).abs().mean())
    path, half = predictors.ridge(gram, subsets, LAMBDAS), len(subsets) // 2
    scored = slice(half if protocol == "trak" else 0, None)

    def score(predicted: Tensor, steps: int, baseline: Tensor | None = None, **more: Any) -> LDS:
        tables = predicted[scored], runs.at(steps)[scored], subsets[scored]
        baseline = None if baseline is None else baseline[scored]
        return lds(*tables, protocol=protocol, baseline=baseline, **more)

    horizons = []
    for i, steps in enumerate(runs.steps):
        observed = runs.at(steps)
        if 0 <= steps < first or not observed.isfinite().all():
            continue
        plan: dict[str, Any] = {"lr": runs.config.get("lr"), "steps": steps}
        run: Any = {"args": args} if args else plan | {"optimizer": optimizer}
        chosen = predictors.choose_lambda(gram, subsets[:half], observed[:half], LAMBDAS.flip(0))
        ours = predict(model, docs, subsets, budget=budget, details=True, **run, **options)
        table = {
            "column sum": predictors.column_sum(gram, subsets),
            FIXED: predictors.ridge(gram, subsets),
            "ridge, λ₀ from other runs": predictors.ridge(gram, subsets, chosen),
        }
        if not args:  # These two assume full batches at a constant rate.
            table["ridge, λ from the horizon"] = predictors.horizon_ridge(
                gram, subsets, loss=loss, **plan
            )
            table["gradient flow"] = predictors.flow(gram, subsets, loss=loss, **plan)
        table |= {**others(steps), "predict": ours.changes.cpu()}
        horizon = Horizon(
            args.count_steps(len(subsets[0]))[1] if args else steps,
            {name: score(own, steps) for name, own in table.items()},
            {name: score(own, steps, table[FIXED]) for name, own in table.items()},
            [score(own, steps, resamples=1).score for own in path.unbind(1)],
            chosen,
            ours.summary(),
            float((table["predict"] - observed).norm() / observed.norm()),
            (~runs.learned[:, i]).nonzero()[:, 0].tolist(),
        )
        horizons.append(horizon)
    return horizons


def preconditioner_of(optimizer: str) -> str:
    return "identity" if optimizer == "sgd" else optimizer
