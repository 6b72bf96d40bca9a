"""Settles how a command reads its rows: by its options, an index, or else the run's own record."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from gramtorch.cli import records
from gramtorch.cli.options import Source
from gramtorch.cli.records import Record
from gramtorch.data import rows as layouts
from gramtorch.data.encoding import Encoding
from gramtorch.recorded import encodings, runs
from gramtorch.recorded.dialects import Settings

_FLAGS = {
    "eos": "--no-eos",
    "loss_on": "--loss-on",
    "max_length": "--max-length",
    "loss_type": "--loss-type",
}

_FIELDS = {
    "id",
    "text",
    "messages",
    "prompt",
    "completion",
    "chosen",
    "rejected",
    "label",
    "weight",
}


class Files(NamedTuple):
    """A command's rows, before its model is loaded."""

    records: dict[str, list[Record]]  # "docs", and maybe "queries"
    encoding: Encoding  # of the documents
    for_queries: Encoding
    settings: Settings | None  # of the run, if they are known
    recipe: Settings | None = None  # the same, if they come from elsewhere than the model
    tracing: bool = False  # whether the score is "trace", which needs no adapter

    @property
    def index(self) -> Any:
        """The `Index` that stands for the documents, or None."""
        return getattr(self.records["docs"], "source", None)


def read(
    source: Source,
    queries: Path | None = None,
    query_loss_on: str | None = None,
    reply_tokens: int = 64,
    *,
    recipe: Settings | None = None,
    old: Any = None,
    options: Mapping[str, Any] | None = None,
    streams: bool = False,
) -> Files:
    """Read the rows. `old` is an index that they will be added to, and whose encoding they keep.

    `options` are those of the job, and a command that `streams` takes "-" for its queries.
    """
    settings = recipe or runs.recorded_by(source.model)
    index = old or records.index_in(source.docs)
    kept = records.stored_encoding(index[-1]) if index else None
    # An index that records no encoding was not made by following the run.
    own = {"trainer": "Trainer"} if index or settings is None else settings
    encoding = _overridden(kept or encodings.encoding_of(own, source.loss_type), source)
    for name, flag in _FLAGS.items() if kept else ():
        if getattr(kept, name) != getattr(encoding, name):
            raise ValueError(
                f"{flag}: expected the index's own {name}, {getattr(kept, name)}, got "
                f"{getattr(encoding, name)}. Leave the option out, or build a new index."
            )
    score = (options or {}).get("score") or (index and index.options["score"])
    tracing = score == "trace" and not (options or {}).get("checkpoints")
    usual = "assistant" if tracing and source.loss_on == "all" else source.loss_on or "assistant"
    for_queries = encoding.for_queries(query_loss_on or usual, reply_tokens)
    found = {"docs": records.read(source.docs, encoding)}
    if alone := next(
        (own for own in found["docs"] if layouts.form_of(own.fields) == "prompt"), None
    ):
        raise ValueError(f"{alone.place}: {layouts.PROMPT_ALONE}")
    if queries is not None:
        typed = queries == records.STANDARD_INPUT  # `query` reads those itself, one at a time.
        found["queries"] = [] if typed and streams else records.read(queries, for_queries)
    return Files(found, encoding, for_queries, settings, recipe, tracing)


def _overridden(encoding: Encoding, source: Source) -> Encoding:
    changes: dict[str, Any] = {"eos": False} if source.no_eos else {}
    if source.max_length is not None:
        changes["max_length"] = source.max_length or None
    if source.loss_type is not None:
        changes["loss_type"] = None if source.loss_type == "nll" else source.loss_type
    if source.columns:
        changes["columns"] = tuple((dict(encoding.columns) | _columns(source.columns)).items())
    return replace(encoding.scoring(source.loss_on) if source.loss_on else encoding, **changes)


def _columns(text: str) -> dict[str, str]:
    """Read FIELD=COLUMN pairs. If only the right side of one is a field, it is turned around."""
    found = {}
    for pair in text.split(","):
        left, sign, right = (part.strip() for part in pair.partition("="))
        turned = left.lower() not in _FIELDS and right.lower() in _FIELDS
        field, column = (right, left) if turned else (left, right)
        if not sign or (column and field.lower() not in {*layouts.KEYS, "id"}):
            raise ValueError(
                f"--columns: expected FIELD=COLUMN with a field such as text, got {pair!r}"
            )
        found[field.lower()] = column
    return found
