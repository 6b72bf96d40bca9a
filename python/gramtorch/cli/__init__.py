"""The `gramkernels` command. Its modules load on use, so that `--help` is instant."""

import io
import sys
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from typer import Argument, Option

from gramtorch.cli import options as o
from gramtorch.cli import outputs, terminal

app = typer.Typer(
    help="Which documents help or hurt which: exact Grams of per-document gradients.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


@app.command()
def demo(
    out: Annotated[
        Path | None, Option(help="A new folder for the results.", show_default="gramkernels-demo")
    ] = None,
    model: Annotated[str, Option(help=o.MODEL_HELP)] = "HuggingFaceTB/SmolLM2-135M",
) -> None:
    """Score a bundled corpus: which documents gain from training on a few of them?"""
    with terminal.plain_errors():
        from gramtorch.cli.demo import run

        run(model, out)


@app.command()
def gram(
    model: o.Model,
    docs: o.Docs,
    out: Annotated[Path, Option(help="The file to write: safetensors, or .json or .csv.")],
    queries: Annotated[Path | None, Option(help="Documents for the columns.")] = None,
    top: Annotated[
        int | None, Option(min=1, help="Save only so many best documents for each query.")
    ] = None,
    precond: Annotated[
        str,
        Option(
            help="identity, adam, muon, riemannion, ekfac, a saved preconditioner, "
            "or a Trainer checkpoint's folder."
        ),
    ] = "identity",
    reduction: o.Reduction = "mean",
    cosine: Annotated[bool, Option("--cosine", help="Normalise by the norms.")] = False,
    truncate: o.Truncate = False,
    rank: o.Rank = 16,
    seed: o.Seed = 0,
    dtype: o.Dtype = "float32",
    precision: o.Precision = None,
    device: o.Device = None,
    memory: o.Memory = None,
    store: o.Store = None,
    storage: Annotated[
        Literal["bfloat16"] | None, Option(help="Round the gradients that are sharded.")
    ] = None,
    project: Annotated[
        int | None, Option(min=1, max=1 << 30, help="Dimensions of a random projection: not exact.")
    ] = None,
    timeout: Annotated[
        float, Option(min=1, max=1e7, help="Seconds to wait for another rank.")
    ] = 600,
    overwrite: o.Overwrite = False,
) -> None:
    """Compute the Gram of a model's gradients on documents, and save it."""
    with terminal.plain_errors():
        outputs.check(out, overwrite, table=top is not None)
        if top is not None and queries is None:
            raise ValueError("--top: expected --queries too, got none")
        from gramtorch.cli import records

        sources = {"docs": records.read(docs)}
        if queries is not None:
            sources["queries"] = records.read(queries)
        from gramtorch.cli import compute, models

        recorded: dict[str, Any] = {"precond": precond, "reduction": reduction, "cosine": cosine}
        recorded |= {"truncate": truncate, "storage": storage, "project": project, "seed": seed}
        recorded["precision"] = precision
        choice = models.Choice(model, rank, seed, dtype, device)
        compute.run(
            choice,
            sources,
            out,
            recorded,
            top,
            overwrite,
            memory=memory,
            store=store,
            timeout=timeout,
        )


@app.command()
def ridge(
    file: Annotated[Path, Argument(help="A Gram file.", exists=True, dir_okay=False)],
    subset: o.Subset = None,
    ids: o.Ids = None,
    lambda0: Annotated[float, Option(help="The ridge, in mean eigenvalues.")] = 40.0,
    top: o.Top = 10,
    docs: Annotated[Path | None, Option(help="The documents, to show their text.")] = None,
    plot: Annotated[Path | None, Option(help="Save a plot of the path (PNG, SVG, PDF).")] = None,
    out: o.Table = None,
    overwrite: o.Overwrite = False,
) -> None:
    """List who gains and who loses from training on a subset, along the ridge path."""
    with terminal.plain_errors():
        outputs.check_plot(plot, overwrite)
        outputs.check(out, overwrite, table=True)
        from gramtorch.cli import scores

        scores.run(file, (subset, ids), lambda0, top, docs, plot, out)


@app.command()
def predict(
    model: o.Model,
    docs: o.Docs,
    subset: o.Subset = None,
    ids: o.Ids = None,
    optimizer: o.Optimizer = "adam",
    lr: o.Rate = 1e-4,
    steps: o.Steps = 16,
    budget: o.Budget = 0.125,
    top: o.Top = 10,
    out: o.Table = None,
    reduction: o.Reduction = "mean",
    truncate: o.Truncate = False,
    rank: o.Rank = 16,
    seed: o.Seed = 0,
    dtype: o.Dtype = "float32",
    precision: o.Precision = None,
    device: o.Device = None,
    memory: o.Memory = None,
    overwrite: o.Overwrite = False,
) -> None:
    """Predict every document's change of loss, in nats, from a fine-tune on a subset."""
    with terminal.plain_errors():
        outputs.check(out, overwrite, table=True)
        from gramtorch.cli import forecast, models

        run: dict[str, Any] = {"optimizer": optimizer, "lr": lr, "steps": steps, "budget": budget}
        run |= {
            "reduction": reduction,
            "truncate": truncate,
            "memory": memory,
            "precision": precision,
        }
        choice = models.Choice(model, rank, seed, dtype, device)
        forecast.predict(choice, docs, (subset, ids), top, out, run)


@app.command()
def validate(
    model: o.Model,
    docs: o.Docs,
    optimizer: o.Optimizer = "adam",
    lr: o.Rate = 1e-4,
    steps: o.Steps = 16,
    runs: Annotated[int, Option(min=4, max=100_000, help="Random subsets to retrain on.")] = 8,
    size: Annotated[
        int | None, Option(min=1, help="Documents a subset.", show_default="an eighth, up to 8")
    ] = None,
    budget: o.Budget = 0.125,
    protocol: Annotated[Literal["within", "trak"], Option(help="Of the LDS.")] = "within",
    out: Annotated[
        Path | None,
        Option(help="A new folder for the results.", show_default="gramkernels-validation"),
    ] = None,
    store: o.Store = None,
    reduction: o.Reduction = "mean",
    truncate: o.Truncate = False,
    rank: o.Rank = 16,
    seed: o.Seed = 0,
    dtype: o.Dtype = "float32",
    precision: o.Precision = None,
    device: o.Device = None,
    memory: o.Memory = None,
) -> None:
    """Retrain on random subsets, and score each way of predicting the result."""
    with terminal.plain_errors():
        folder = outputs.new_folder(out, "gramkernels-validation")
        from gramtorch.cli import forecast, models

        run = {"optimizer": optimizer, "lr": lr, "steps": steps, "store": store}
        shared = {
            "reduction": reduction,
            "truncate": truncate,
            "memory": memory,
            "precision": precision,
        }
        trial = forecast.Trial(runs, size, budget, protocol)
        choice = models.Choice(model, rank, seed, dtype, device)
        forecast.validate(choice, docs, folder, trial, run, shared)


@app.command()
def info() -> None:
    """Show the versions, and which back ends are live."""
    from gramtorch.cli import installation

    installation.report()


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # A terminal may lack some of the characters.
        sys.stdout.reconfigure(errors="backslashreplace")
    app(prog_name="gramkernels")
