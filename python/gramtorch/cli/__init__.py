"""The `gramkernels` command. Its modules load on use, so that `--help` is instant."""

import io
import sys
from pathlib import Path
from typing import Annotated, Literal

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
    out: Annotated[
        Path | None, Option(help="The file to write: safetensors, .json or .csv.")
    ] = None,
    show: Annotated[
        int | None, Option(min=0, help="Print this document's tokens, with the scored ones marked.")
    ] = None,
    queries: Annotated[Path | None, Option(help="Documents for the columns.")] = None,
    query_loss_on: Annotated[
        Literal["assistant", "last", "all"] | None,
        Option(help="Which tokens of the queries to score.", show_default="as --loss-on"),
    ] = None,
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
    loss_on: o.LossOn = "assistant",
    no_eos: o.NoEos = False,
    reduction: o.Reduction = "mean",
    beta: o.Beta = None,
    cosine: Annotated[bool, Option("--cosine", help="Normalise by the norms.")] = False,
    truncate: o.Truncate = False,
    full: o.Full = False,
    rank: o.Rank = 16,
    seed: o.Seed = 0,
    dtype: o.Dtype = "float32",
    precision: o.Precision = None,
    quantize: o.Quantize = None,
    device: o.Device = None,
    device_map: o.DeviceMap = None,
    memory: o.Memory = None,
    store: o.Store = None,
    storage: Annotated[
        Literal["bfloat16"] | None, Option(help="Round the gradients that wait in shards.")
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
        if out is None and show is None:
            raise ValueError("--out: expected a file to write, got none")
        if queries is None and (top or query_loss_on):
            raise ValueError(
                f"{'--top' if top else '--query-loss-on'}: expected --queries too, got none"
            )
        from gramtorch.cli import records

        sources = {"docs": records.read(docs)}
        if queries is not None:
            sources["queries"] = records.read(queries)
        from gramtorch.cli import compute, inputs

        choice = inputs.Choice(model, rank, seed, dtype, device, device_map, quantize, full)
        encoding = inputs.Encoding(loss_on, not no_eos, truncate, query_loss_on)
        if out is None:
            with inputs.open_inputs(choice, sources, encoding, show=show):
                return
        options = compute.JobOptions(
            precond=precond,
            reduction=reduction,
            beta=beta,
            cosine=cosine,
            truncate=truncate,
            precision=precision,
            memory=memory,
            store=store,
            storage=storage,
            project=project,
            seed=seed,
            timeout=timeout,
        )
        compute.run(
            choice, sources, encoding, options, out, top=top, show=show, overwrite=overwrite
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
    loss_on: o.LossOn = "assistant",
    no_eos: o.NoEos = False,
    reduction: o.Reduction = "mean",
    beta: o.Beta = None,
    truncate: o.Truncate = False,
    full: o.Full = False,
    rank: o.Rank = 16,
    seed: o.Seed = 0,
    dtype: o.Dtype = "float32",
    precision: o.Precision = None,
    quantize: o.Quantize = None,
    device: o.Device = None,
    device_map: o.DeviceMap = None,
    memory: o.Memory = None,
    overwrite: o.Overwrite = False,
) -> None:
    """Predict every document's change of loss, in nats, from a fine-tune on a subset."""
    with terminal.plain_errors():
        outputs.check(out, overwrite, table=True)
        from gramtorch.cli import forecast as f

        choice = f.Choice(model, rank, seed, dtype, device, device_map, quantize, full)
        options = f.PassOptions(
            reduction=reduction, beta=beta, memory=memory, truncate=truncate, precision=precision
        )
        encoding, recipe = f.Encoding(loss_on, not no_eos, truncate), f.Recipe(optimizer, lr, steps)
        f.predict(f.Run(choice, docs, encoding, recipe, budget, options), (subset, ids), top, out)


@app.command()
def validate(
    model: o.Model,
    docs: o.Docs,
    optimizer: o.Optimizer = "adam",
    lr: o.Rate = 1e-4,
    steps: o.Steps = 16,
    runs: Annotated[int, Option(min=4, max=100_000, help="Random subsets to retrain on.")] = 8,
    size: Annotated[
        int | None, Option(min=1, help="Documents per subset.", show_default="an eighth, up to 8")
    ] = None,
    budget: o.Budget = 0.125,
    protocol: Annotated[
        Literal["within", "trak"], Option(help="How the LDS is computed.")
    ] = "within",
    out: Annotated[
        Path | None,
        Option(help="A new folder for the results.", show_default="gramkernels-validation"),
    ] = None,
    store: o.Store = None,
    loss_on: o.LossOn = "assistant",
    no_eos: o.NoEos = False,
    reduction: o.Reduction = "mean",
    beta: o.Beta = None,
    truncate: o.Truncate = False,
    full: o.Full = False,
    rank: o.Rank = 16,
    seed: o.Seed = 0,
    dtype: o.Dtype = "float32",
    precision: o.Precision = None,
    quantize: o.Quantize = None,
    device: o.Device = None,
    device_map: o.DeviceMap = None,
    memory: o.Memory = None,
) -> None:
    """Retrain on random subsets, and score each way of predicting the result."""
    with terminal.plain_errors():
        folder = outputs.new_folder(out, "gramkernels-validation")
        from gramtorch.cli import forecast as f

        choice = f.Choice(model, rank, seed, dtype, device, device_map, quantize, full)
        options = f.PassOptions(
            reduction=reduction, beta=beta, memory=memory, truncate=truncate, precision=precision
        )
        encoding, recipe = f.Encoding(loss_on, not no_eos, truncate), f.Recipe(optimizer, lr, steps)
        run = f.Run(choice, docs, encoding, recipe, budget, options)
        f.validate(run, f.Trial(runs, size, protocol, store), folder)


@app.command()
def info() -> None:
    """Show the versions, and which back ends are live."""
    from gramtorch.cli import installation

    installation.report()


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # A terminal may lack some of the characters.
        sys.stdout.reconfigure(errors="backslashreplace")
    app(prog_name="gramkernels")
