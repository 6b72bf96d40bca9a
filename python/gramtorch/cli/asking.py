"""The commands `index`, `query` and `select`."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Column
from rich.text import Text

import gramtorch
from gramtorch.analysis import explaining
from gramtorch.analysis.text import visible
from gramtorch.cli import outputs, scores, terminal
from gramtorch.cli.compute import Task
from gramtorch.cli.records import Record
from gramtorch.data.documents import Picked
from gramtorch.data.rows import contents
from gramtorch.job import results
from gramtorch.job.options import JobOptions, JobSettings
from gramtorch.models import loading

_SHOWN = 20  # queries in the terminal


def index(task: Task, folder: Path) -> None:
    model, docs, *_ = task.inputs

    def with_row(i: int) -> dict[str, Any]:
        doc = docs[i]
        with suppress(TypeError):  # A row that holds an image's bytes is kept as its numbers.
            doc = doc | {"row": json.dumps(task.records["docs"][i].row)}
        return doc

    with task.watched() as options:
        built = gramtorch.build_index(folder, model, Picked(with_row, range(len(docs))), **options)
    if task.first:
        terminal.say(f"The index in {folder} has {len(built)} documents.")


def query(task: Task, top: int, out: Path | None, report: Path | None, overwrite: bool) -> None:
    model, docs, queries, facts, processor = task.inputs
    with task.watched() as options:
        settings = JobSettings.of("query", JobOptions, options)
        settings = results.with_fixed_precond(model, docs, settings) if report else settings
        ends = results.extremes(model, docs, queries or [], top, [1, -1], settings)
    with suppress(OSError, ValueError):  # With no tokenizer, tokens show as their numbers.
        processor = processor or loading.load_processor(facts, images=False)
    tokenizer = getattr(processor, "tokenizer", processor)
    if task.first:
        rows = _rows(task, ends, tokenizer)
        _show(task, rows)
        if out is not None:
            columns = ["query", "effect", "rank", "doc", "id", "score", "text"]
            names = task.ids("queries")
            outputs.write_table(out, columns, ((names[q], *rest) for q, *rest in rows), overwrite)
            terminal.say(f"Saved the lists to {out}")
    if report is not None:
        with Console(stderr=True, quiet=not task.first).status("Scoring their tokens"):
            page = explaining.report_of(model, docs, queries, tokenizer, ends, settings)
        if task.first:
            page.save(report, overwrite=overwrite)
            terminal.say(f"Saved the report to {report}")


def select(task: Task, top: int, lambda0: float | None, out: Path, overwrite: bool) -> None:
    model, docs, queries, *_ = task.inputs
    with task.watched() as options:
        chosen = gramtorch.select(model, docs, queries or [], top, lambda0=lambda0, **options)
    if task.first:
        outputs.write_rows(out, [task.records["docs"][i].row for i in chosen.tolist()], overwrite)
        terminal.say(f"Saved {top} of {len(docs)} documents to {out}, the first choice first.")


def _rows(task: Task, ends: list[gramtorch.TopK], tokenizer: Any) -> list[tuple[Any, ...]]:
    ids, records = task.ids("docs"), task.records["docs"]

    def text(record: Record) -> str:
        bare = tokenizer is not None and list(contents(record.fields)) == ["input_ids"]
        return tokenizer.decode(record.fields["input_ids"]) if bare else record.text

    return [
        (q, effect, rank, i, ids[i], score, text(records[i]))
        for q, sides in enumerate(explaining.listed(ends))
        for effect, side in zip(("helps", "hurts"), sides, strict=True)
        for rank, (i, score) in enumerate(side, 1)
    ]


def _show(task: Task, rows: list[tuple[Any, ...]]) -> None:
    console, queries = Console(), task.records["queries"]
    for q, record in enumerate(queries[:_SHOWN]):
        console.print(
            Text(f"\nQuery {q}  {visible(scores.describe(record))}", "bold"), soft_wrap=True
        )
        text = Column("", no_wrap=True, max_width=max(console.width - 34, 20))
        listing = scores.table("", "", "doc", "score", text)
        for _, effect, _, i, name, score, own in (row for row in rows if row[0] == q):
            words = Text(visible(own[:200] if name == str(i) else f"{name}: {own[:200]}"))
            listing.add_row(effect, str(i), f"{score:+.4g}", words)
        console.print(listing)
    if len(queries) > _SHOWN:
        terminal.say(f"--out saves the lists of all {len(queries)} queries.")
