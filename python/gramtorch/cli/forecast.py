"""The commands `predict` and `validate`."""

from pathlib import Path
from typing import NamedTuple

from rich.console import Console

import gramtorch
from gramtorch.cli import outputs, plots, records, scores, terminal
from gramtorch.cli.inputs import open_inputs
from gramtorch.cli.options import Source
from gramtorch.prediction import validation
from gramtorch.prediction.training import Recipe
from gramtorch.prediction.validation import Horizon
from gramtorch.scores import subsets


class Run(NamedTuple):
    """What both commands are told: a model, its documents, and the run to predict."""

    source: Source
    recipe: Recipe
    budget: float


def predict(run: Run, wanted: scores.Wanted, top: int, out: Path | None) -> None:
    docs, recipe = records.read(run.source.docs), run.recipe
    ids = records.ids_of(record.id for record in docs)
    subset = scores.select(wanted, ids)
    with (
        open_inputs(run.source, {"docs": docs}) as inputs,
        Console(stderr=True).status("Predicting"),
    ):
        found = gramtorch.predict(
            inputs.model,
            inputs.docs,
            [subset],
            optimizer=recipe.optimizer,
            lr=recipe.lr,
            steps=recipe.steps,
            budget=run.budget,
            details=True,
            **run.source.options(),
        )
    terminal.say(
        f"Loss changes in nats after {recipe.steps} steps of {recipe.optimizer} "
        f"at lr {recipe.lr:g}. Negative: the loss falls. Method: {found.methods[0]}."
    )
    changes = found.changes[0].tolist()
    scores.show(changes, subset, list(map(scores.describe, docs)), top, "change", gain=-1)
    scores.save(out, ids, subset, "change", changes)


class Trial(NamedTuple):
    runs: int
    size: int | None
    protocol: str
    store: Path | None


def validate(run: Run, trial: Trial, folder: Path) -> None:
    docs, recipe = records.read(run.source.docs), run.recipe
    size = trial.size or min(max(len(docs) // 8, 1), 8)
    if len(docs) < size + 3:
        raise ValueError(
            f"{run.source.docs}: expected at least {size + 3} documents, to rank three outside a "
            f"subset of {size}, got {len(docs)}"
        )
    if trial.protocol == "trak" and trial.runs < 6:
        raise ValueError(f"--runs: expected at least 6 for this protocol, got {trial.runs}")
    chosen = subsets.sample(len(docs), trial.runs, size, run.source.seed)
    with open_inputs(run.source, {"docs": docs}) as (model, tokens, *_):
        with terminal.progress_bar(trial.runs, "Retraining") as advance:
            runs = gramtorch.retrain(
                model,
                tokens,
                chosen,
                optimizer=recipe.optimizer,
                lr=recipe.lr,
                steps=recipe.steps,
                store=trial.store,
                details=True,
                **run.source.options() | {"progress": advance},
            )
        with Console(stderr=True).status("Predicting"):
            horizons = validation.validate(
                model,
                tokens,
                runs,
                budget=run.budget,
                protocol=trial.protocol,
                **run.source.options(),
            )
    if not horizons:
        raise ValueError(f"--lr: expected runs that stay finite, got none at {recipe.lr:g}")
    _show(horizons, recipe.steps)

    folder.mkdir(parents=True, exist_ok=True)
    columns = ["steps", "predictor", "lds", "low", "high", "gain", "gain_low", "gain_high"]
    rows = [
        (h.steps, name, *own, *h.gains[name]) for h in horizons for name, own in h.scores.items()
    ]
    for suffix in outputs.TABLES:
        outputs.write_table(folder / f"lds{suffix}", columns, rows)
    plots.validation(folder, validation.LAMBDAS, horizons)
    terminal.say(f"Saved the table, and plots of LDS against λ₀ and against steps, in {folder}")


def _show(horizons: list[Horizon], steps: int) -> None:
    console, last, recent = Console(), horizons[-1], horizons[-6:]
    table = scores.table("LDS by steps", "predictor", *(str(h.steps) for h in recent))
    for name in last.scores:
        table.add_row(name, *(f"{h.scores[name].score:.2f}" for h in recent))
    console.print(table)
    title = f"At {last.steps} steps, with 95% intervals"
    table = scores.table(title, "predictor", "LDS", "gain on λ₀ = 40")
    for name, score in last.scores.items():
        table.add_row(name, str(score), str(last.gains[name]))
    console.print(table)
    terminal.say(f"The first half of the runs chose λ₀ = {last.chosen_lambda:.3g}.")
    terminal.say(f"predict used {last.method}. Its relative error in nats is {last.error:.2f}.")
    if last.steps < steps:
        terminal.say(f"Some runs diverged after {last.steps} steps. Lower --lr.")
    if last.unlearned:
        terminal.say(f"Runs {last.unlearned} did not lower their own subset's loss. Check --lr.")
