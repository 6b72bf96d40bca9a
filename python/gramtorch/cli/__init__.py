"""The `gramkernels` command. Its modules load on use, so that `--help` is instant."""

import io
import sys
from pathlib import Path
from typing import Annotated, Literal

import typer
from typer import Option

from gramtorch.cli import options as o
from gramtorch.cli import outputs

app = typer.Typer(
    help="Which documents taught a model its output? Exact Grams of per-document gradients.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


@app.command()
@o.command
def demo(
    out: Annotated[
        Path | None, Option(help="A new folder for the results.", show_default="gramkernels-demo")
    ] = None,
    model: Annotated[str, Option(help=o.MODEL_HELP)] = "HuggingFaceTB/SmolLM2-135M",
) -> None:
    """Plant a bad reply in a small fine-tune and trace it, then score a corpus's Gram."""
    from gramtorch.cli.demo import run

    run(model, out)


@app.command()
@o.command
def gram(
    *,
    out: Annotated[
        Path | None, Option(help="The file to write: safetensors, .json or .csv.")
    ] = None,
    show: Annotated[
        int | None, Option(min=0, help="Print this document's tokens, with the scored ones marked.")
    ] = None,
    queries: Annotated[Path | None, Option(help="Documents for the columns.")] = None,
    query_loss_on: o.QueryLossOn = None,
    top: Annotated[
        int | None, Option(min=1, help="Save only so many best documents for each query.")
    ] = None,
    diagonal: Annotated[
        bool, Option("--diagonal", help="Save only each document's self-influence and loss.")
    ] = False,
    checkpoints: o.Checkpoints = None,
    store: o.Store = None,
    scoring: o.Scoring,
    source: o.Source,
    overwrite: o.Overwrite = False,
) -> None:
    """Compute the Gram of a model's gradients on documents, and save it."""
    outputs.check_distinct([source.docs, *filter(None, [queries])], out=out)
    outputs.check(out, overwrite, table=top is not None or diagonal)
    if out is None and show is None:
        raise ValueError("--out: expected a file to write, got none")
    if queries is None and (top or query_loss_on):
        raise ValueError(
            f"{'--top' if top else '--query-loss-on'}: expected --queries too, got none"
        )
    options = scoring.options(source, checkpoints=checkpoints, store=store)
    others = options.keys() & {"score", "cosine", "storage", "project", "store"} | (
        {"queries"} if queries else set()
    )
    if diagonal and others:
        raise ValueError(f"--diagonal: expected no --{min(others)} beside it, got both")
    from gramtorch.cli import compute, reading

    files = reading.read(source, queries, query_loss_on, options=options)
    with compute.open_task(source, files, options, show=show) as task:
        if out is not None and diagonal:
            compute.save_diagonal(task, out, overwrite)
        elif out is not None:
            compute.save_gram(task, out, top, overwrite)


@app.command()
@o.command
def index(
    *,
    out: Annotated[Path, Option(help="The index's folder. If it has one, DOCS are added to that.")],
    scoring: o.Scoring,
    source: o.Source,
) -> None:
    """Keep the documents' gradients, so that later queries need no pass over them."""
    from gramtorch.cli import asking, compute, reading, records

    old = records.index_in(out)
    options = scoring.options(source, tracing=not old)
    files = reading.read(source, old=old, options=options)
    with compute.open_task(source, files, options) as task:
        asking.index(task, out, files.encoding, old)


@app.command()
@o.command
def query(
    *,
    asked: o.Asking,
    top: Annotated[
        str | None,
        Option(help="How many documents to list for a query: 10, or 2%.", show_default="5"),
    ] = None,
    pool: Annotated[
        bool, Option("--pool", help="Make one list, for queries that show one behaviour.")
    ] = False,
    out: Annotated[Path | None, Option(help="Save the lists, with text (JSON or CSV).")] = None,
    report: Annotated[
        Path | None, Option(help="Save an HTML page with their tokens coloured.")
    ] = None,
    without: Annotated[
        Path | None, Option(help="Save DOCS less the listed sources, to train on again.")
    ] = None,
    checkpoints: o.Checkpoints = None,
    store: o.Store = None,
    scoring: o.Scoring,
    source: o.Source,
    overwrite: o.Overwrite = False,
) -> None:
    """List the documents that taught the model each output. DOCS may be an index."""
    outputs.check_distinct([source.docs, asked.queries], out=out, report=report, without=without)
    outputs.check(out, overwrite, table=True)
    outputs.check_ending(report, overwrite, outputs.PAGES)
    outputs.check_ending(without, overwrite, outputs.DATA)
    from gramtorch.cli import asking, compute

    files, options = asking.read(source, asked, scoring, True, checkpoints=checkpoints, store=store)
    docs = files.records["docs"]
    count = min(5, len(docs)) if top is None else outputs.count_of(top, len(docs))
    if without is not None:
        outputs.check_rows(without, (record.row for record in docs))
    targets = asking.Targets(out, report, without, overwrite)
    with compute.open_task(source, files, options) as task:
        if files.records["queries"]:
            asking.query(task, count, pool, targets)
        else:
            asking.converse(task, files.for_queries, count, pool, targets)


@app.command()
@o.command
def plan(
    *,
    queries: Annotated[
        Path | None, Option(help="Plan `query` with these. Without them, `gram` is planned.")
    ] = None,
    gpus: Annotated[int, Option(min=1, max=1 << 20, help="How many GPUs share the job.")] = 1,
    store: Annotated[
        Path | None, Option(help="Plan a job that has a store. Nothing is written there.")
    ] = None,
    scoring: o.Scoring,
    source: o.Source,
) -> None:
    """Show a job's memory, disk, passes and time on GPUs. It needs no weights and no GPU."""
    options = scoring.options(source, tracing=queries is not None, store=store)
    from gramtorch.cli import planning, reading

    planning.run(source, reading.read(source, queries, options=options), options, gpus)


@app.command()
@o.command
def select(
    *,
    asked: o.Asking,
    top: Annotated[str, Option(help="How many documents to choose: 1000, or 5%.")],
    out: Annotated[Path, Option(help="The data file to write, such as JSON Lines or Parquet.")],
    lambda0: Annotated[
        float | None, Option(help="Discount redundant documents with this ridge, such as 1.")
    ] = None,
    checkpoints: o.Checkpoints = None,
    store: o.Store = None,
    scoring: o.Scoring,
    source: o.Source,
    overwrite: o.Overwrite = False,
) -> None:
    """Write the documents that most help the queries to a file that is ready to train on."""
    outputs.check_distinct([source.docs, asked.queries], out=out)
    outputs.check_ending(out, overwrite, outputs.DATA)
    from gramtorch.cli import asking, compute

    files, options = asking.read(source, asked, scoring, checkpoints=checkpoints, store=store)
    count = outputs.count_of(top, len(files.records["docs"]))
    outputs.check_rows(out, (record.row for record in files.records["docs"]))
    with compute.open_task(source, files, options) as task:
        asking.select(task, count, lambda0, out, overwrite)


@app.command()
@o.command
def ridge(
    file: o.GramFile,
    subset: o.Subset = None,
    ids: o.Ids = None,
    lambda0: Annotated[float, Option(help="The ridge, in mean eigenvalues.")] = 40.0,
    top: o.Top = 10,
    docs: o.Texts = None,
    queries: Annotated[
        Path | None,
        Option(
            help="A Gram file of the same documents with queries, to score those.",
            exists=True,
            dir_okay=False,
        ),
    ] = None,
    plot: Annotated[Path | None, Option(help="Save a plot of the path (PNG, SVG, PDF).")] = None,
    out: o.Table = None,
    overwrite: o.Overwrite = False,
) -> None:
    """List who gains and who loses from training on a subset, along the ridge path."""
    outputs.check_ending(plot, overwrite, outputs.PLOTS)
    outputs.check(out, overwrite, table=True)
    from gramtorch.cli import scores

    scores.run(file, (subset, ids), lambda0, top, docs, queries, plot, out)


@app.command()
@o.command
def report(
    file: o.GramFile,
    out: Annotated[Path, Option(help="The HTML file to write.")],
    docs: o.Texts = None,
    overwrite: o.Overwrite = False,
) -> None:
    """Draw a Gram as a heat map, with similar documents next to each other."""
    outputs.check_ending(out, overwrite, outputs.PAGES)
    from gramtorch.cli import scores

    scores.draw(file, docs, out, overwrite)


@app.command()
@o.command
def predict(
    *,
    subset: o.Subset = None,
    ids: o.Ids = None,
    leave_out: Annotated[
        bool,
        Option("--leave-out", help="Predict what leaving the subset out of a run on DOCS does."),
    ] = False,
    queries: Annotated[Path | None, Option(help="The documents whose losses to predict.")] = None,
    query_loss_on: o.QueryLossOn = None,
    training: o.Training,
    top: o.Top = 10,
    out: o.Table = None,
    source: o.Source,
    overwrite: o.Overwrite = False,
) -> None:
    """Predict every document's change of loss, in nats, from a fine-tune on a subset."""
    outputs.check(out, overwrite, table=True)
    from gramtorch.cli import forecast as f

    if query_loss_on and queries is None:
        raise ValueError("--query-loss-on: expected --queries too, got none")
    f.predict(
        f.Run.of(source, training, queries, query_loss_on), (subset, ids), leave_out, top, out
    )


@app.command()
@o.command
def validate(
    *,
    training: o.Training,
    runs: Annotated[int, Option(min=4, max=100_000, help="Random subsets to retrain on.")] = 8,
    size: Annotated[
        int | None, Option(min=1, help="Documents per subset.", show_default="an eighth, up to 8")
    ] = None,
    protocol: Annotated[
        Literal["within", "trak"], Option(help="How the LDS is computed.")
    ] = "within",
    out: Annotated[
        Path | None,
        Option(help="A new folder for the results.", show_default="gramkernels-validation"),
    ] = None,
    store: o.Store = None,
    source: o.Source,
) -> None:
    """Retrain on random subsets, and score each way of predicting the result."""
    folder = outputs.new_folder(out, "gramkernels-validation")
    from gramtorch.cli import forecast as f

    f.validate(f.Run.of(source, training), f.Trial(runs, size, protocol, store), folder)


@app.command()
@o.command
def info() -> None:
    """Show the versions, which back ends are live, and which shortcuts pay on this GPU."""
    from gramtorch.cli import installation

    installation.report()


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # A terminal may lack some of the characters.
        sys.stdout.reconfigure(errors="backslashreplace")
    app(prog_name="gramkernels")
