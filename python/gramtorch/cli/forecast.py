"""The commands `predict` and `validate`."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from rich.console import Console

import gramtorch
from gramtorch.cli import outputs, plots, reading, records, scores, terminal
from gramtorch.cli.inputs import Inputs, open_inputs
from gramtorch.cli.options import Source, Training
from gramtorch.cli.reading import Files
from gramtorch.prediction import validation
from gramtorch.prediction.arguments import Arguments
from gramtorch.prediction.validation import Horizon
from gramtorch.recorded import settings
from gramtorch.scores import subsets


class Run(NamedTuple):
    """What both commands are told: a model, its documents, and the run to predict."""

    source: Source
    files: Files
    recipe: dict[str, Any]  # `args`, or `optimizer`, `lr` and `steps`
    training: Training

    @classmethod
    def of(
        cls,
        source: Source,
        training: Training,
        queries: Path | None = None,
        query_loss_on: str | None = None,
    ) -> "Run":
        """With no option that describes a run, it is the one that the model's folder records."""
        if (plain := training.plain()) and training.args:
            raise ValueError(
                f"--{min(plain)}: expected none beside --args, which has the whole run"
            )
        recipe = settings.read(training.args) if training.args else None
        files = reading.read(source, queries, query_loss_on, recipe=recipe)
        if plain or files.settings is None:
            return cls(
                source, files, {"optimizer": "adam", "lr": 1e-4, "steps": 16} | plain, training
            )
        # The documents have been given the run's length and loss, or those of the options.
        own = {k: v for k, v in files.settings.items() if k not in ("beta", "loss_type")}
        own["max_length"] = files.encoding.max_length
        return cls(source, files, {"args": Arguments.of(own)}, training)

    @contextmanager
    def opened(self) -> Iterator[Inputs]:
        """Load the model, and say which weights the run starts from."""
        with open_inputs(self.source, self.files, fresh=self.training.fresh) as inputs:
            start = f"the weights of {inputs.facts['model']} as they are"
            if self.training.fresh or "fresh_adapter" in inputs.facts:
                start = "a fresh adapter, whose random draws may differ from those of a real run"
            elif "base_model" in inputs.facts:
                start += ". To start from its adapter before any training, pass --fresh"
            terminal.say(f"The run starts from {start}.")
            yield inputs

    def options(self) -> Any:
        return self.source.options() | self.recipe


def predict(run: Run, wanted: scores.Wanted, leave_out: bool, top: int, out: Path | None) -> None:
    if leave_out and "args" not in run.recipe:
        raise ValueError("--leave-out: expected --args too, got none")
    files, queries = run.files.records, "queries" in run.files.records
    subset = scores.select(wanted, records.ids_of(record.id for record in files["docs"]))
    with (
        run.opened() as inputs,
        Console(stderr=True).status("Predicting"),
        warnings.catch_warnings(action="ignore", category=gramtorch.UnreliableWarning),
    ):
        options = run.options() | {"queries": inputs.queries, "leave_out": leave_out}
        found = gramtorch.predict(
            *inputs[:2], [subset], budget=run.training.budget, details=True, **options
        )
    what = "from leaving the subset out" if leave_out else "after the run"
    if "args" not in run.recipe:
        what = "after {steps} steps of {optimizer} at lr {lr:g}".format(**run.recipe)
    terminal.say(
        f"Loss changes in nats {what}. Negative: the loss falls. Method: {found.methods[0]}."
    )
    if found.methods[0].endswith("unreliable"):
        terminal.say(
            "Do not trust this prediction: the gradients change too much over the run, or "
            "rounding hides the changes."
        )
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
    docs = run.files.records["docs"]
    size = trial.size or min(max(len(docs) // 8, 1), 8)
    if len(docs) < size + 3:
        raise ValueError(
            f"{run.source.docs}: expected at least {size + 3} documents, to rank three outside a "
            f"subset of {size}, got {len(docs)}"
        )
    if trial.protocol == "trak" and trial.runs < 6:
        raise ValueError(f"--runs: expected at least 6 for this protocol, got {trial.runs}")
    chosen = subsets.sample(len(docs), trial.runs, size, run.source.seed)
    with run.opened() as (model, tokens, *_):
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
                budget=run.training.budget,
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
