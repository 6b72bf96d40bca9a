"""Loads a command's model, turns its records into documents, and says what will be scored."""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from rich.console import Console
from rich.text import Text

from gramtorch.analysis.text import spelt
from gramtorch.cli import terminal
from gramtorch.cli.options import Source
from gramtorch.cli.reading import Files
from gramtorch.cli.records import Record
from gramtorch.data import documents, rows
from gramtorch.data.documents import DocumentError
from gramtorch.data.fields import IGNORED, Rules
from gramtorch.data.texts import Encoder, unused_line
from gramtorch.data.tokenising import Limit
from gramtorch.files.folder import MismatchError
from gramtorch.models import structure
from gramtorch.models.interface import interface_of
from gramtorch.models.loading import Choice, has_tokenizer
from gramtorch.recorded import runs
from gramtorch.recorded.runs import Run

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
        self.encoder, self._records = encoder, records

    def __len__(self) -> int:
        return len(self._records)

    def __getitem__(self, index: Any) -> Any:
        record = self._records[index]
        return self.encoder(record.fields) | ({"id": record.id} if record.id else {})


class Queries(list[dict[str, Any]]):
    """Encoded queries. If the documents are `chats`, a prompt alone is what the user says."""

    def __init__(self, encoder: Encoder, chats: bool, records: Sequence[Record]) -> None:
        self._encoder, self._chats = encoder, chats
        super().__init__(map(self.encode, records))

    def encode(self, record: Record) -> dict[str, Any]:
        row = record.fields
        if self._chats and rows.is_prompt(row) and isinstance(row.get("prompt"), str):
            rest = {key: value for key, value in row.items() if key != "completion"}
            row = rest | {"prompt": [{"role": "user", "content": row["prompt"]}]}
        try:
            return self._encoder(row) | ({"id": record.id} if record.id else {})
        except ValueError as error:
            raise ValueError(f"{record.place}: {error}") from None


class Inputs(NamedTuple):
    model: Any
    docs: Any  # `Encoded`, or an `Index`
    queries: Any  # `Queries`, or None
    facts: dict[str, Any]  # what a Gram file records about them
    processor: Any  # None if no row has text


@contextmanager
def open_inputs(
    source: Source,
    files: Files,
    *,
    fresh: bool = False,
    show: int | None = None,
    quiet: bool = False,
) -> Iterator[Inputs]:
    """Yield the inputs. A bad document's error then gets its file and line.

    Args:
        fresh: take the model's adapter as it was before its training.
        show: the index of a document whose tokens are printed.
    """
    sources, encoding, index = files.records, files.encoding, files.index
    if show is not None and show >= len(sources["docs"]):
        raise ValueError(
            f"--show: expected a document from 0 to {len(sources['docs']) - 1}, got {show}"
        )
    options = {name: getattr(source, name) for name in Choice._fields if hasattr(source, name)}
    run = runs.opened(
        Choice(source.model, fresh=fresh, **options), files.recipe, adapted=not files.tracing
    )
    model, facts = run.model, dict(run.facts)
    if not source.loss_type:
        run.check_experts()
    facts |= {"loss_on": encoding.loss_on, "eos": encoding.eos, "truncate": source.truncate}
    facts |= {"max_length": encoding.max_length, "loss_type": encoding.loss_type}
    facts |= {"query_loss_on": files.for_queries.loss_on, "beta": encoding.beta}
    facts |= {"columns": dict(encoding.columns)} if encoding.columns else {}
    encoded = [own for name, own in sources.items() if not (index and name == "docs")]
    fields = [record.fields for own in encoded for record in own]
    texts = show is not None or not all(map(rows.is_tokenised, fields))
    texts |= sources.get("queries") == [] and has_tokenizer(facts)
    images = any("images" in row and "input_ids" not in row for row in fields)
    processor = run.processor(images=images) if texts else None
    limit = Limit(structure.limits(model).context, source.truncate)
    encoders = {"docs": Encoder(processor, encoding, model, limit)}
    docs, queries = index or Encoded(encoders["docs"], sources["docs"]), None
    if "queries" in sources:
        encoders["queries"] = Encoder(processor, files.for_queries, model, limit)
        chats = any(rows.is_chat(record.fields) for record in sources["docs"])
        queries = Queries(encoders["queries"], chats, sources["queries"])
    for line in () if quiet else _lines(run, source, files, encoders):
        terminal.say(line)
    try:
        if show is not None:
            _show(model, processor, docs, show, source.truncate)
        yield Inputs(model, docs, queries, facts, processor)
    except DocumentError as error:
        raise ValueError(f"{sources[error.source][error.index].place}: {error}") from None
    except MismatchError as error:
        if not (encoding.eos and str(error).startswith("store") and "documents" in str(error)):
            raise
        raise ValueError(
            f"{error} If version 0.2.0 made it, its texts had no end token: "
            "pass --no-eos to go on with it."
        ) from None


def _lines(run: Run, source: Source, files: Files, encoders: dict[str, Encoder]) -> Iterator[str]:
    """Say what was read of the run, what will be scored, and which columns play no part."""
    name, index = run.facts["model"], files.index
    if adapter := run.facts.get("fresh_adapter"):
        yield (
            f"{name} has no adapter, so it gets a fresh one of rank {adapter['rank']}. "
            "For the gradients of its own weights, pass --full."
        )
    if not index:
        yield _read_line(name, files)
    what = (
        f"the {len(index)} documents of an index" if index else _describe(run.model, files, source)
    )
    yield f"Scoring {what}.{' Queries are scored as written.' * ('queries' in encoders)}"
    unused = {
        column: None
        for kind, encoder in encoders.items()
        for record in (() if index and kind == "docs" else files.records[kind])
        for column in (*record.unused, *encoder.ignored(record.fields))
    }
    if unused:
        yield unused_line(unused)


def _read_line(name: str, files: Files) -> str:
    own = files.settings or {"trainer": "Trainer"}
    home = "--args" if files.recipe else name
    if own["trainer"] == "Trainer" and "max_length" not in own:
        return f"{home} records no loss, so --loss-on, --max-length and --beta are taken as given."
    keys: tuple[str, ...] = (
        "max_length",
        "assistant_only_loss",
        "completion_only_loss",
        "loss_type",
        "beta",
    )
    usual = {"dataset_text_field": "text", "router_aux_loss_coef": None, "packing": False}
    usual |= {"load_in_4bit": False, "load_in_8bit": False}
    keys += tuple(usual)
    read = [f"{key}={own[key]}" for key in keys if own.get(key) not in (None, usual.get(key))]
    template = "the recipe's" if own.get("chat_template") else "the tokenizer's"
    if named := own.get("template") or own.get("chat_template_path"):
        template += f", which stands for {named!r}"
    line = f"Read the {own['trainer']} run of {home}: {', '.join(read)}."
    return f"{line} The chat template is {template}."


def _describe(model: Any, files: Files, source: Source) -> str:
    head, parts, encoding = interface_of(model).head, [], files.encoding
    forms = Counter(str(rows.form_of(record.fields)) for record in files.records["docs"])
    for form, count in forms.items():
        loss, what = (
            _LOSSES.get(head, "the model's own loss"),
            f"{count} {_NOUNS.get(form, form + 's')}",
        )
        if "pair" in form:
            beta = source.beta or encoding.beta or 0.1
            loss = "DPO's loss" if head == "causal" else "the reward model's loss"
            what += f" ({encoding.loss_type or 'sigmoid'}, beta {beta:g})" * (head == "causal")
        elif head == "causal" and form != "tokens":
            loss_on = "all" if form == "text" else encoding.loss_on
            if form == "completion" and encoding.trainer:
                loss_on = "all" if encoding.completion_only is False else "assistant"
            what = _PARTS[loss_on][form != "chat"] + what
            if form in ("text", "completion"):
                what += ", with the end token" if encoding.eos else ", with no end token added"
        parts.append(f"{loss} on {what}")
    return "; ".join(parts) + (
        f", up to {encoding.max_length} tokens each" if encoding.max_length else ""
    )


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
