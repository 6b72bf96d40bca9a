"""The `gramkernels` command. Its modules load on use, so that `--help` is instant."""

import io
import sys
from pathlib import Path
from typing import Annotated, Literal

import typer

from gramtorch.cli import terminal

app = typer.Typer(
    help="Which documents help or hurt which: exact Grams of per-document gradients.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace an existing output file.")]
_MODEL_HELP = "A hub name or a folder: a base model, which gets a fresh adapter, or a PEFT adapter."


@app.command()
def demo(
    out: Annotated[
        Path | None,
        typer.Option(help="A new folder for the results.", show_default="gramkernels-demo"),
    ] = None,
    model: Annotated[str, typer.Option(help=_MODEL_HELP)] = "HuggingFaceTB/SmolLM2-135M",
) -> None:
    """Score a bundled corpus: which documents gain from training on a few of them?"""
    with terminal.plain_errors():
        from gramtorch.cli import showcase

        showcase.run(model, out)


@app.command()
def gram(
    model: Annotated[str, typer.Argument(help=_MODEL_HELP)],
    docs: Annotated[Path, typer.Argument(help="JSON Lines, JSON, CSV, Parquet or text.")],
    out: Annotated[Path, typer.Option(help="The Gram file to write (safetensors).")],
    queries: Annotated[Path | None, typer.Option(help="Documents for the columns.")] = None,
    precond: Annotated[
        str,
        typer.Option(
            help="identity, adam, muon, riemannion, ekfac, a saved preconditioner, "
            "or a Trainer checkpoint's folder."
        ),
    ] = "identity",
    reduction: Annotated[Literal["mean", "sum"], typer.Option(help="Over the tokens.")] = "mean",
    cosine: Annotated[bool, typer.Option("--cosine", help="Normalise by the norms.")] = False,
    truncate: Annotated[bool, typer.Option("--truncate", help="Cut to the context.")] = False,
    rank: Annotated[int, typer.Option(min=1, help="The rank of a fresh adapter.")] = 16,
    seed: Annotated[int, typer.Option(help="The seed of a fresh adapter.")] = 0,
    dtype: Annotated[
        Literal["float32", "bfloat16"], typer.Option(help="Of the base model.")
    ] = "float32",
    device: Annotated[str | None, typer.Option(show_default="a GPU if there is one")] = None,
    memory: Annotated[
        str | None, typer.Option(help="A budget such as 4GiB.", show_default="70% of what is free")
    ] = None,
    overwrite: Overwrite = False,
) -> None:
    """Compute the Gram of a model's gradients on documents, and save it."""
    with terminal.plain_errors():
        _check_output(out, overwrite)
        from gramtorch.cli import records

        sources = {"docs": records.read(docs)}
        if queries is not None:
            sources["queries"] = records.read(queries)
        from gramtorch.cli import compute, models

        options = {
            "precond": precond,
            "reduction": reduction,
            "cosine": cosine,
            "truncate": truncate,
        }
        result = compute.run(
            models.Choice(model, rank, seed, dtype, device), sources, options, memory
        )
        result.save(out)
        terminal.say("Saved a {} × {} Gram to {}".format(*result.gram.shape, out))


@app.command()
def ridge(
    file: Annotated[Path, typer.Argument(help="A Gram file.", exists=True, dir_okay=False)],
    subset: Annotated[str, typer.Option(help="The documents to train on, from 0: 0,3,5 or 10-19.")],
    lambda0: Annotated[float, typer.Option(help="The ridge, in mean eigenvalues.")] = 40.0,
    top: Annotated[int, typer.Option(min=1, help="How many gainers and losers to list.")] = 10,
    docs: Annotated[Path | None, typer.Option(help="The documents, to show their text.")] = None,
    plot: Annotated[
        Path | None, typer.Option(help="Save a plot of the path (PNG, SVG, PDF).")
    ] = None,
    overwrite: Overwrite = False,
) -> None:
    """List who gains and who loses from training on a subset, along the ridge path."""
    with terminal.plain_errors():
        if plot is not None:
            _check_output(plot, overwrite)
        from gramtorch.cli import scores

        scores.run(file, subset, lambda0, top, docs, plot)


def _check_output(path: Path, overwrite: bool) -> None:
    """Before the work, not after it."""
    if path.is_dir():
        raise ValueError(f"{path}: expected a file name, got a folder")
    if path.exists() and not overwrite:
        raise ValueError(f"{path} exists. Choose another name, or pass --overwrite.")
    if not path.parent.is_dir():
        raise ValueError(f"{path}: the folder {path.parent} does not exist")


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # A terminal may lack some of the characters.
        sys.stdout.reconfigure(errors="backslashreplace")
    app(prog_name="gramkernels")
