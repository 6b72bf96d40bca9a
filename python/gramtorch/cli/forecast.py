"""The commands `predict` and `validate`."""

import warnings
from pathlib import Path
from typing import Any, NamedTuple

from rich.console import Console

import gramtorch
from gramtorch.cli import outputs, plots, records, scores, terminal
from gramtorch.cli.inputs import open_inputs
from gramtorch.cli.options import Source, Training
from gramtorch.prediction import validation
from gramtorch.prediction.arguments import Arguments
from gramtorch.prediction.validation import Horizon
from gramtorch.scores import subsets


class Run(NamedTuple):
    """What both commands are told: a model, its documents, and the run to predict."""

    source: Source
    recipe: dict[str, Any]  # `args`, or `optimizer`, `lr` and `steps`
    budget: float | None

    @classmethod
    def of(cls, source: Source, training: Training) -> "Run":
        plain = training.plain()
        if training.args is None:
            return cls(
                source, {"optimizer": "adam", "lr": 1e-4, "steps": 16} | plain, training.budget
            )
        if plain:
            raise ValueError(
                f"--{min(plain)}: expected none beside --args, which has the whole run"
            )
        return cls(
            source, {"args": Arguments.of(records.read_settings(training.args))}, training.budget
        )

    def options(self) -> Any:
        return self.source.options() | self.recipe


def predict(
    run: Run,
    wanted: scores.Wanted,
    leave_out: bool,
    queries: Path | None,
    top: int,
    out: Path | None,
) -> None:
    if leave_out and "args" not in run.recipe:
        raise ValueError("--leave-out: expected --args too, got none")
    files = records.read_all(run.source.docs, queries)
    subset = scores.select(wanted, records.ids_of(record.id for record in files["docs"]))
    with (
        open_inputs(run.source, files) as inputs,
        Console(stderr=True).status("Predicting"),
        warnings.catch_warnings(action="ignore", category=gramtorch.UnreliableWarning),
    ):
        options = run.options() | {"queries": inputs.queries, "leave_out": leave_out}
        found = gramtorch.predict(*inputs[:2], [subset], budget=run.budget, details=True, **options)
    what = "from leaving the subset out" if leave_out else "after the run"
    if "args" not in run.recipe:
        what = "after {steps} steps of {optimizer} at lr {lr:g}".format(**run.recipe)
    terminal.say(
        f"Loss changes in nats {what}. Negative: the loss falls. Method: {found.methods[0]}."
    )
    if found.methods[0].endswith("unreliable"):
        terminal.say("The gradients change too much over this run to trust the prediction.")
    targets, changes = files.get("queries", files["docs"]), found.changes[0].tolist()
    subset, ids = [] if queries else subset, records.ids_of(record.id for record in targets)
    scores.show(changes, subset, list(map(scores.describe, targets)), top, "change", gain=-1)
    scores.save(out, ids, subset, "change", changes)


class Trial(NamedTuple):
    runs: int
    size: int | None
    protocol: str
    store: Path | None


def validate(run: Run, trial: Trial, folder: Path) -> None:
    docs = records.read(run.source.docs)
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
            options = run.options() | {"progress": advance}
            runs = gramtorch.retrain(
                model, tokens, chosen, store=trial.store, details=True, **options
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
        raise ValueError("expected runs that stay finite, got none. Lower the learning rate.")
    _show(horizons, run.recipe.get("steps", 0))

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
