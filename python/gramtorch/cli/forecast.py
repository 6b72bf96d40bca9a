"""The commands `predict` and `validate`."""

from pathlib import Path
from typing import Any, NamedTuple

from rich.console import Console

import gramtorch
from gramtorch.cli import models, outputs, plots, records, scores, terminal
from gramtorch.cli.encoding import Encoded, placed_errors
from gramtorch.prediction import validation
from gramtorch.prediction.validation import Horizon
from gramtorch.scores import subsets


def predict(
    choice: models.Choice, file: Path, wanted: scores.Wanted, top: int, out: Path | None, run: Any
) -> None:
    docs = records.read(file)
    ids = records.ids_of(record.id for record in docs)
    subset = scores.select(wanted, ids)
    model, tokenizer, _ = models.load(choice)
    with placed_errors({"docs": docs}), Console(stderr=True).status("Predicting"):
        found = gramtorch.predict(
            model, Encoded(tokenizer, docs, model, run["truncate"]), [subset], details=True, **run
        )
    terminal.say(
        "Loss changes in nats after {steps} steps of {optimizer} at lr {lr:g}. ".format(**run)
        + f"Negative: the loss falls. Method: {found.methods[0]}."
    )
    changes = found.changes[0].tolist()
    scores.show(changes, subset, list(map(scores.describe, docs)), top, "change", gain=-1)
    scores.save(out, ids, subset, "change", changes)


class Trial(NamedTuple):
    runs: int
    size: int | None
    budget: float
    protocol: str


def validate(
    choice: models.Choice, file: Path, folder: Path, trial: Trial, run: Any, shared: Any
) -> None:
    docs = records.read(file)
    size = trial.size or min(max(len(docs) // 8, 1), 8)
    if len(docs) < size + 3:
        raise ValueError(
            f"{file}: expected at least {size + 3} documents, to rank three outside a subset of "
            f"{size}, got {len(docs)}"
        )
    if trial.protocol == "trak" and trial.runs < 6:
        raise ValueError(f"--runs: expected at least 6 for this protocol, got {trial.runs}")
    model, tokenizer, _ = models.load(choice)
    tokens, chosen = (
        Encoded(tokenizer, docs, model, shared["truncate"]),
        subsets.sample(len(docs), trial.runs, size, choice.seed),
    )
    with placed_errors({"docs": docs}):
        with terminal.progress_bar(trial.runs, "Retraining") as advance:
            runs = gramtorch.retrain(
                model, tokens, chosen, details=True, progress=advance, **run, **shared
            )
        with Console(stderr=True).status("Predicting"):
            horizons = validation.validate(
                model, tokens, runs, budget=trial.budget, protocol=trial.protocol, **shared
            )
    if not horizons:
        raise ValueError(f"--lr: expected runs that stay finite, got none at {run['lr']:g}")
    _show(horizons, run["steps"])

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
