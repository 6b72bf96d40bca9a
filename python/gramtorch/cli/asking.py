"""The commands `index`, `query` and `select`."""

import math
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch
from rich.console import Console
from rich.table import Column
from rich.text import Text

import gramtorch
from gramtorch.analysis import explaining, tracing
from gramtorch.analysis.explaining import Findings
from gramtorch.analysis.text import visible
from gramtorch.cli import outputs, reading, records, scores, terminal
from gramtorch.cli.compute import Task
from gramtorch.cli.inputs import Encoded
from gramtorch.cli.options import Asking, Scoring, Source
from gramtorch.cli.reading import Files
from gramtorch.data import rows as layouts
from gramtorch.data.documents import DocumentError, Picked
from gramtorch.data.encoding import Encoding
from gramtorch.data.fields import IGNORED
from gramtorch.job import results
from gramtorch.models import loading
from gramtorch.options import JobOptions, JobSettings

_SHOWN, _SHOWN_DOCS = 20, 50  # lists in the terminal, and documents in each


class Targets(NamedTuple):
    """What `query` is to write."""

    out: Path | None = None
    report: Path | None = None
    without: Path | None = None
    overwrite: bool = False


def read(
    source: Source, asked: Asking, scoring: Scoring, streams: bool = False, **more: Any
) -> tuple[Files, Any]:
    """Return the rows, and the job's options. The score is "trace", unless an index has its own."""
    options = scoring.options(source, tracing=not records.index_in(source.docs), **more)
    own = asked.queries, asked.query_loss_on, asked.max_new_tokens
    return reading.read(source, *own, options=options, streams=streams), options


def index(task: Task, folder: Path, encoding: Encoding, old: Any) -> None:
    """Build an index, or add to the `old` one."""
    model, docs, *_ = task.inputs
    if old and not records.stored_encoding(old[-1]):
        _check_encoding(task, old, records.read(folder))

    def with_row(i: int) -> dict[str, Any]:
        return records.stored(task.records["docs"][i], encoding) | docs[i]

    with task.watched() as options:
        built = gramtorch.build_index(folder, model, Picked(with_row, range(len(docs))), **options)
    if task.first:
        terminal.say(f"The index in {folder} has {len(built)} documents.")


def _check_encoding(task: Task, old: Any, known: list[records.Record]) -> None:
    """An index may not say how it was encoded. Its last row must then come out as it did."""
    if "row" not in old[-1] or not isinstance(docs := task.inputs.docs, Encoded):
        return
    with suppress(TypeError):  # A row of another kind than the new ones may need another processor.
        now = docs.encoder(known[-1].fields)
        for key in now.keys() & {"input_ids", "labels", "chosen_ids"}:
            if not torch.equal(torch.as_tensor(now[key], device="cpu"), old[-1][key]):
                raise ValueError(
                    "expected the options that the index's texts were encoded with, got others "
                    f"that change its last document's {key}. Check --loss-on and --no-eos."
                )


def converse(task: Task, encoding: Encoding, top: int, pooled: bool, files: Targets) -> None:
    """Answer each line of the standard input at once. Files and a pooled list follow the last."""
    if task.ranks > 1 or task.options.get("store"):
        raise ValueError("--queries: expected a file under torchrun or with --store, got -")
    model, docs, queries, _, processor = task.inputs
    settings, failed = JobSettings.of("query", JobOptions, task.options), 0
    docs, tokenizer = results.reusable(docs, settings), getattr(processor, "tokenizer", processor)
    terminal.say("Give one query a line: a text, or an object in JSON.")
    lines = (line for chunk in sys.stdin.buffer for line in chunk.splitlines())
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            record = records.typed(number, line, encoding)
            asked = queries.encode(record)
            found = explaining.find(model, docs, [asked], top, False, settings)
        except ValueError as error:
            if isinstance(error, DocumentError) and error.source == "queries":
                error = ValueError(f"{record.place}: {error.problem}")
            elif not str(error).startswith("standard input"):
                raise
            terminal.complain(error)
            failed += 1
            continue
        settings = found.settings  # They keep an estimated preconditioner for the next query.
        task.records["queries"].append(record)
        queries.append(asked)
        _Lists(task, found, tokenizer).show(len(queries) - 1)
    if queries and (pooled or any(files[:3])):
        query(task, top, pooled, files, shown=pooled)
    if failed or not queries:
        raise ValueError(
            f"standard input: expected queries, got {f'{failed} bad lines' if failed else 'none'}"
        )


def query(task: Task, top: int, pooled: bool, files: Targets, *, shown: bool = True) -> None:
    model, docs, queries, facts, processor = task.inputs
    with task.watched() as options:
        settings = JobSettings.of("query", JobOptions, options)
        docs = results.reusable(docs, settings)
        found = explaining.find(model, docs, queries, top, pooled, settings)
    with suppress(OSError, ValueError):  # With no tokenizer, tokens show as their numbers.
        processor = processor or loading.load_processor(facts, images=False)
    lists = _Lists(task, found, getattr(processor, "tokenizer", processor))
    if task.first:
        if shown:
            lists.show()
        if files.out is not None:
            outputs.write_table(files.out, lists.columns, lists.rows(), files.overwrite)
            terminal.say(f"Saved the lists to {files.out}")
        if files.without is not None:
            gone = {i for own in found.helping for i, _ in own}
            kept = [own.row for i, own in enumerate(task.records["docs"]) if i not in gone]
            outputs.write_rows(files.without, kept, files.overwrite)
            terminal.say(
                f"Saved {len(kept)} rows to {files.without}, without {len(gone)} listed ones."
            )
    if files.report is not None:
        with Console(stderr=True, quiet=not task.first).status("Scoring their tokens"):
            page = explaining.report_of(model, docs, queries, lists.tokenizer, found)
        if task.first:
            page.save(files.report, overwrite=files.overwrite)
            terminal.say(f"Saved the report to {files.report}")


def select(task: Task, top: int, lambda0: float | None, out: Path, overwrite: bool) -> None:
    model, docs, queries, *_ = task.inputs
    with task.watched() as options:
        chosen = gramtorch.select(model, docs, queries or [], top, lambda0=lambda0, **options)
    if task.first:
        outputs.write_rows(out, [task.records["docs"][i].row for i in chosen.tolist()], overwrite)
        terminal.say(f"Saved {top} of {len(docs)} documents to {out}, the first choice first.")


class _Lists(NamedTuple):
    """The result of `query`, for the terminal and for a table."""

    task: Task
    found: Findings
    tokenizer: Any

    @property
    def columns(self) -> list[str]:
        more = ["probability", "learned", "stands_out"] if self.found.trace else []
        return ["query", "effect", "rank", "doc", "id", "score", "text", *more]

    def rows(self) -> Iterator[tuple[Any, ...]]:
        """A pooled list has its queries' mean probability, and is learned if they all are."""
        names, ids, trace = self.task.ids("queries"), self.task.ids("docs"), self.found.trace
        for number, group in enumerate(map(list, self.found.groups)):
            name, more = names[group[0]] if len(group) == 1 else "pooled", list[Any]()
            if trace:
                probability = float(trace.probability[group].mean())
                more = [None if math.isnan(probability) else probability]
                more += bool(trace.learned[group].all()), bool(trace.stands_out[number])
            for effect, rank, i, score in self._entries(number):
                yield name, effect, rank, i, ids[i], score, self._text(i), *more

    def show(self, first: int = 0) -> None:
        """Print the lists, whose queries are numbered from `first`."""
        console, ids, trace = Console(), self.task.ids("docs"), self.found.trace
        for number, group in enumerate(self.found.groups[:_SHOWN]):
            console.print()
            for q in group[:_SHOWN]:
                console.print(
                    Text(f"Query {first + q}  {visible(self._asked(first + q))}", "bold"),
                    soft_wrap=True,
                )
                if trace:
                    terminal.say(tracing.remarks(trace, q))
            if trace and not trace.stands_out[number]:
                terminal.say(tracing.NOTHING_STANDS_OUT)
            text = Column("", no_wrap=True, max_width=max(console.width - 34, 20))
            listing = scores.table("", "", "doc", "score", text)
            for effect, rank, i, score in self._entries(number):
                if rank <= _SHOWN_DOCS:
                    words = self._text(i)[:200]
                    words = visible(words if ids[i] == str(i) else f"{ids[i]}: {words}")
                    listing.add_row(
                        str(rank) if trace else effect, str(i), f"{score:+.4g}", Text(words)
                    )
            console.print(listing)
        longest = max(map(len, self.found.helping + self.found.hurting))
        if sum(map(len, self.found.groups)) > _SHOWN or longest > _SHOWN_DOCS:
            terminal.say("--out saves the whole lists of all the queries.")

    def _entries(self, number: int) -> Iterator[tuple[str, int, int, float]]:
        for effect, side in ("helps", self.found.helping), ("hurts", self.found.hurting):
            yield from ((effect, rank, *own) for rank, own in enumerate(side[number], 1))

    def _text(self, i: int) -> str:
        record = self.task.records["docs"][i]
        bare = self.tokenizer is not None and list(layouts.contents(record.fields)) == ["input_ids"]
        return self.tokenizer.decode(record.fields["input_ids"]) if bare else record.text

    def _asked(self, q: int) -> str:
        """Return a query's text, and the output that the model has given to a prompt alone."""
        record, model = self.task.records["queries"][q], self.task.inputs.model
        labels = (self.task.inputs.queries or [])[q].get("labels")
        if isinstance(labels, int) and "labels" not in record.fields:
            return f"{scores.describe(record)} → {model.config.id2label[labels]}"
        if not (layouts.is_prompt(record.fields) and isinstance(labels, list)):
            return scores.describe(record)
        reply = self.tokenizer.decode([token for token in labels if token != IGNORED])
        return f"{scores.describe(record)} → {reply}"
