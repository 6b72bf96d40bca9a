"""Loads a command's model, turns its records into documents, and says what will be scored."""

import itertools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from rich.console import Console
from rich.text import Text

from gramtorch.analysis.text import spelt
from gramtorch.cli import terminal
from gramtorch.cli.options import Source
from gramtorch.cli.records import Record
from gramtorch.data import documents, rows
from gramtorch.data.documents import DocumentError
from gramtorch.data.fields import IGNORED, Rules
from gramtorch.data.texts import REPLY_TOKENS, Encoder
from gramtorch.data.tokenising import Limit
from gramtorch.files.folder import MismatchError
from gramtorch.models import loading, structure
from gramtorch.models.interface import interface_of
from gramtorch.models.loading import Choice

_LOSSES = {
    "causal": "the next-token loss",
    "tokens": "the loss on labelled tokens",
    "seq2seq": "the loss on the target",
    "sequence": "the classifier's loss",
}
_PARTS = {
    "assistant": ("the assistant's turns of ", "the completions of "),
    "last": ("the last reply of ", "the completions of "),
    "all": ("every token of ", "every token of "),
}
_NOUNS = {"tokens": "tokenised rows", "tokenised pair": "pairs", "completion": "prompts"}


class Encoded(Sequence[dict[str, Any]]):
    """Records that are tokenised when they are read, so that their tokens are never all held."""

    def __init__(self, encoder: Encoder, records: Sequence[Record]) -> None:
        self._encoder, self._records = encoder, records

    def __len__(self) -> int:
        return len(self._records)

    def __getitem__(self, index: Any) -> Any:
        record = self._records[index]
        return self._encoder(record.fields) | ({"id": record.id} if record.id else {})


class Reading(NamedTuple):
    """What a command's inputs depend on, besides its `Source`."""

    query_loss_on: str | None = None
    reply_tokens: int = REPLY_TOKENS
    traces: bool = False  # whether the score is "trace", which needs no adapter


class Inputs(NamedTuple):
    model: Any
    docs: Any  # `Encoded`, or an `Index`
    queries: Sequence[dict[str, Any]] | None
    facts: dict[str, Any]  # what a Gram file records about them
    processor: Any  # None if no row has text


@contextmanager
def open_inputs(
    source: Source,
    sources: Mapping[str, Sequence[Record]],
    reading: Reading | None = None,
    *,
    show: int | None = None,
    quiet: bool = False,
) -> Iterator[Inputs]:
    """Yield the inputs. A bad document's error then gets its file and line.

    Args:
        sources: "docs", and maybe "queries".
        show: the index of a document whose tokens are printed.
    """
    if show is not None and show >= len(sources["docs"]):
        raise ValueError(
            f"--show: expected a document from 0 to {len(sources['docs']) - 1}, got {show}"
        )
    choice = Choice(source.model, **{name: getattr(source, name) for name in Choice._fields[1:]})
    query_loss_on, reply_tokens, traces = reading or Reading()
    model, facts = loading.load(choice, fresh=not traces)
    index, eos = getattr(sources["docs"], "source", None), not source.no_eos
    facts |= {"loss_on": source.loss_on, "eos": eos, "truncate": source.truncate}
    facts["query_loss_on"] = query_loss_on
    fields = [record.fields for own in sources.values() for record in own]
    texts = show is not None or any("token" not in str(rows.form_of(row)) for row in fields)
    images = any("images" in row and "input_ids" not in row for row in fields)
    processor = loading.load_processor(facts, images=images) if texts else None
    limit = Limit(structure.limits(model).context, source.truncate)
    docs = index or Encoded(Encoder(processor, source.loss_on, eos, model, limit), sources["docs"])
    usual = "assistant" if traces and source.loss_on == "all" else source.loss_on
    for_queries = Encoder(
        processor,
        query_loss_on or usual,
        False,
        model,
        limit,
        queries=True,
        reply_tokens=reply_tokens,
    )
    queries = None
    if "queries" in sources:
        chats = any(rows.is_chat(record.fields) for record in sources["docs"])
        queries = [_query(for_queries, record, chats) for record in sources["queries"]]
    if not quiet:
        if "fresh_adapter" in facts:
            terminal.say(
                f"{choice.name} has no adapter, so it gets a fresh one of rank {choice.rank}. "
                "For the gradients of its own weights, pass --full."
            )
        ending = " Queries are scored as written." if queries else ""
        what = (
            f"the {len(index)} documents of an index"
            if index
            else _describe(model, sources["docs"], source)
        )
        terminal.say(f"Scoring {what}.{ending}")
    try:
        if show is not None:
            _show(model, processor, docs, show, source.truncate)
        yield Inputs(model, docs, queries, facts, processor)
    except DocumentError as error:
        raise ValueError(f"{sources[error.source][error.index].place}: {error}") from None
    except MismatchError as error:
        if not (eos and str(error).startswith("store") and "documents" in str(error)):
            raise
        raise ValueError(
            f"{error} If version 0.2.0 made it, its texts had no end token: "
            "pass --no-eos to go on with it."
        ) from None


def _query(encoder: Encoder, record: Record, chats: bool) -> dict[str, Any]:
    """Encode a query. If the documents are `chats`, a prompt alone is what the user says."""
    row = record.fields
    if chats and rows.is_prompt(row) and isinstance(row.get("prompt"), str):
        rest = {key: value for key, value in row.items() if key != "completion"}
        row = rest | {"prompt": [{"role": "user", "content": row["prompt"]}]}
    try:
        return encoder(row) | ({"id": record.id} if record.id else {})
    except ValueError as error:
        raise ValueError(f"{record.place}: {error}") from None


def _describe(model: Any, records: Sequence[Record], source: Source) -> str:
    head, parts = interface_of(model).head, []
    forms = Counter(str(rows.form_of(record.fields)) for record in records)
    for form, count in forms.items():
        loss, what = (
            _LOSSES.get(head, "the model's own loss"),
            f"{count} {_NOUNS.get(form, form + 's')}",
        )
        if "pair" in form:
            loss = "DPO's loss" if head == "causal" else "the reward model's loss"
        elif head == "causal" and form != "tokens":
            what = _PARTS["all" if form == "text" else source.loss_on][form != "chat"] + what
            if form in ("text", "completion"):
                what += ", with no end token added" if source.no_eos else ", with the end token"
        parts.append(f"{loss} on {what}")
    return "; ".join(parts)


def _show(model: Any, processor: Any, docs: Encoded, index: int, truncate: bool) -> None:
    """Print a document as the job will read it, with brackets around its scored tokens."""
    interface, tokenizer = interface_of(model), getattr(processor, "tokenizer", processor)
    try:
        rules = Rules(structure.limits(model), interface, truncate)
        fields = documents.read("docs", [docs[index]], rules)[0].fields
    except ValueError as error:
        raise DocumentError("docs", index, getattr(error, "problem", str(error))) from None
    ids, labels = (
        fields[k].flatten().tolist() if k in fields else [] for k in ("input_ids", "labels")
    )
    scored = [interface.head in ("causal", "tokens") and own != IGNORED for own in labels]
    if interface.head == "seq2seq":
        targets = [label for label in labels if label != IGNORED]
        ids, scored = ids + targets, [False] * len(ids) + [True] * len(targets)
    elif interface.head == "causal":
        scored[0] = False
    line, marks = Text(), itertools.chain(scored, itertools.repeat(False))
    for mark, run in itertools.groupby(zip(ids, marks, strict=False), lambda pair: pair[1]):
        words = "·".join(spelt(tokenizer.decode([token])) for token, _ in run)
        line.append(f"⟦{words}⟧" if mark else words, "bold green" if mark else None)
    ending = (
        f"Its label is {labels}."
        if interface.head == "sequence"
        else f"{sum(scored)} are scored, in ⟦ ⟧."
    )
    terminal.say(f"Document {index} has {len(ids)} tokens. {ending}")
    Console().print(line, soft_wrap=True)
