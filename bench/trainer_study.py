"""Scores `predict` on runs that TrainingArguments describe, against retraining.

    ./run study trainer_study [--model small] [--cells 1:1e-3 3:1e-3 out:3:1e-3 ...]

A cell is epochs:rate, or out:epochs:rate for leaving out a tenth of the pool. The truth is
`retrain`, and each cell checks its first run against Trainer itself.
"""

import argparse
import copy
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from scipy import stats
from torch import Tensor

import gramtorch
from bench import horizon_study, measure, models
from gramtorch.scores import subsets as sampling

SMALL = {"pool": 128, "size": 64, "queries": 24, "tokens": 64, "rank": 4, "runs": 32, "scored": 32}
SMALL["cells"] = [
    "1:1e-3",
    "2:1e-3",
    "3:1e-3",
    "6:1e-3",
    "6:4e-3",
    "out:3:5e-4",
    "out:3:4e-3",
]
PRETRAINED = {
    "pool": 48,
    "size": 24,
    "queries": 12,
    "tokens": 12,
    "rank": 8,
    "runs": 32,
    "scored": 4,
}
PRETRAINED["cells"] = ["1:2e-4", "3:1e-4", "3:2e-4", "6:2e-4", "out:3:1e-4"]
ARGS = {"per_device_train_batch_size": 4, "lr_scheduler_type": "cosine", "warmup_steps": 0.1}
ARGS |= {"weight_decay": 0.01, "seed": 11}


def timed(function: Callable[..., Any], *args: Any, **kwargs: Any) -> tuple[float, Any]:
    start, result = time.perf_counter(), function(*args, **kwargs)
    return time.perf_counter() - start, result


def correlation(first: Tensor, second: Tensor) -> float:
    """Spearman's correlation within each row, averaged."""
    return sum(stats.spearmanr(a, b).statistic for a, b in zip(first, second, strict=True)) / len(
        first
    )


def by_trainer(model: Any, data: models.Docs, queries: models.Docs, args: Any) -> Tensor:
    own, batch = copy.deepcopy(model), models.collate(queries)
    with tempfile.TemporaryDirectory() as folder:
        settings = transformers.TrainingArguments(folder, use_cpu=True, save_strategy="no", **args)
        trainer = transformers.Trainer(own, settings, models.collate, data)
        trainer.remove_callback(transformers.ProgressCallback)
        trainer.train()
    with torch.no_grad():
        return models.losses(own.eval(), batch) - models.losses(model, batch)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--model", default="small")
    parser.add_argument("--cells", nargs="+")
    parser.add_argument("--seed", type=int, default=2029)
    parser.add_argument("--work", type=Path, default=Path("build/horizon"))
    parser.set_defaults(
        device="cpu", **SMALL if parser.parse_args().model == "small" else PRETRAINED
    )
    study = parser.parse_args()
    study.docs = horizon_study.SMALL["docs"]
    study.work.mkdir(parents=True, exist_ok=True)
    model, texts = horizon_study.subject(study)
    for module in model.modules():  # Trainer would turn dropout on.
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
    docs, queries = texts[-study.pool :], texts[-study.pool - study.queries : -study.pool]
    square, cross = (gramtorch.gram(model, docs, own, precond="adam") for own in (None, queries))
    ekfac = gramtorch.gram(model, docs, queries, precond="ekfac")
    gramtorch.retrain(model, docs, [[0]], args=ARGS, queries=queries)  # This imports Trainer.
    warnings.simplefilter("ignore", gramtorch.UnreliableWarning)
    print(
        "| Cell | error | two shuffles | correlation | ridge | ekfac | time | Trainer | methods |"
    )
    for cell in study.cells:
        *out, epochs, rate = cell.split(":")
        args = ARGS | {"num_train_epochs": float(epochs), "learning_rate": float(rate)}
        subsets = sampling.sample(
            study.pool, study.runs, study.pool // 10 if out else study.size, study.seed
        )
        scored = subsets[: max(study.scored, 12) if out else study.scored]
        run = {"args": args, "queries": queries, "leave_out": bool(out)}
        ours, found = timed(gramtorch.predict, model, docs, subsets, details=True, **run)
        theirs, truth = timed(gramtorch.retrain, model, docs, scored, **run)
        few = scored[: max(len(scored) // 8, 1)]
        other = gramtorch.retrain(model, docs, few, **run | {"args": args | {"seed": 12}})
        tables = [
            found.changes[: len(scored)],
            gramtorch.RidgePath()(square, scored, cross) * (1 if out else -1),
            torch.stack([ekfac[own].sum(0) for own in scored]) * (1 if out else -1),
        ]
        ranks = (correlation(own.T, truth.T) if out else correlation(own, truth) for own in tables)
        gap = ""
        if not out:
            real = by_trainer(model, [docs[i] for i in scored[0]], queries, args)
            gap = f"{measure.relative_error(truth[0], real):.0e}"
        errors = (
            measure.relative_error(tables[0], truth),
            measure.relative_error(other, truth[: len(few)]),
        )
        share = ours / len(subsets) / (theirs / (len(scored) + len(out)))
        figures = " | ".join(f"{value:.2f}" for value in (*errors, *ranks, share))
        print(f"| {cell} | {figures} | {gap} | {found.summary()} |", flush=True)


if __name__ == "__main__":
    main()
