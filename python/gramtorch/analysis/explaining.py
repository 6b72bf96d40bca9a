"""Finds each query's documents, and the tokens that their scores come from."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Unpack

import torch
from torch import Tensor, nn

from gramtorch.analysis import reports, tokens, tracing
from gramtorch.analysis.reports import Entry, Query, Report, Section
from gramtorch.analysis.turns import Splitter, Turn, words_of
from gramtorch.data import documents
from gramtorch.data.documents import Docs
from gramtorch.data.fields import IGNORED, Fields, pieces_of
from gramtorch.job import results, sinks
from gramtorch.job.run import Job
from gramtorch.models import structure
from gramtorch.options import JobOptions, JobSettings
from gramtorch.passes.calling import Caller
from gramtorch.passes.losses import Loss
from gramtorch.preparation.model import prepared

_MAPPED = 64  # documents in a report's heat map

Listing = list[tuple[int, float]]  # documents and their scores


def explain(
    model: nn.Module,
    docs: Docs,
    queries: Docs,
    tokenizer: Any,
    k: int = 5,
    *,
    pooled: bool = False,
    **options: Unpack[JobOptions],
) -> Report:
    """Return a report of the k likeliest sources of each query, as `trace` finds them.

    With a `precond`, `checkpoints` or `score="step"`, it shows the k documents that would lower the
    query's loss most, and the k that would raise it most. An index keeps its own score.

    Tokens are coloured by `token_scores`, and a heat map shows the documents' own Gram. A document
    goes by its string field "id" if it has one. The options are those of `gram`.

    Args:
        pooled: show one list, by the mean score, for queries that show one behaviour.
    """
    settings = JobSettings.of("explain", JobOptions, tracing.tracing_by_default(docs, options))
    items, columns = results.reusable(docs, settings), documents.listed("queries", queries)
    with prepared(model):
        found = find(model, items, columns, k, pooled, settings)
        return report_of(model, items, columns, tokenizer, found)


class Findings(NamedTuple):
    """A list for each query, or one for them all."""

    groups: list[Sequence[int]]  # each list's queries
    helping: list[Listing]  # documents with a positive score, the highest first
    hurting: list[Listing]  # The tracing score lists none.
    trace: tracing.Trace | None
    settings: JobSettings  # Under these, other jobs give the same scores.


def find(
    model: nn.Module, docs: Any, queries: Any, k: int, pooled: bool, settings: JobSettings
) -> Findings:
    groups: list[Sequence[int]] = (
        [range(len(queries))] if pooled else [[q] for q in range(len(queries))]
    )

    def lists(sign: int, end: Any) -> list[Listing]:
        rows = zip(end.indices.tolist(), end.values.tolist(), strict=True)
        return [[own for own in zip(*row, strict=True) if sign * own[1] > 0] for row in rows]

    if (settings.score or docs.score) == "trace":
        found, settings = tracing.traced(model, docs, queries, k, pooled, settings)
        return Findings(groups, lists(1, found), [[] for _ in groups], found, settings)
    results.check_count(k, len(docs))
    with results.open_result(model, docs, queries, settings, True) as job:
        ends = sinks.top(k, [1, -1], *results.contenders(job, k, [1, -1], pooled))
        settings = job.source.fixed() if isinstance(job, Job) else settings
    return Findings(groups, lists(1, ends[0]), lists(-1, ends[1]), None, settings)


def report_of(model: nn.Module, docs: Any, queries: Any, tokenizer: Any, found: Findings) -> Report:
    """Return the report of what `find` has found."""
    listed = [[i for i, _ in a + b] for a, b in zip(found.helping, found.hurting, strict=True)]
    rows = list(dict.fromkeys(i for own in listed for i in own)) or [0]
    places = {i: place for place, i in enumerate(rows)}
    wanted = [
        [places[i] for i in own] for own, qs in zip(listed, found.groups, strict=True) for _ in qs
    ]
    settings = replace(found.settings, progress=None, project=None, storage=None, seed=None)

    def compute(part: Any, own: JobSettings) -> list[Tensor]:
        mapped = range(min(len(rows), _MAPPED))

        return [
            results.square(model, part.part(mapped), own),
            *tokens.scores_for(model, part, queries, wanted, own),
        ]

    gram, *by_token = results.on_part(model, docs, rows, settings, compute)
    loss = Loss(Caller(structure.unwrap(model)), replace(settings, truncate=True))
    reader, parts, sections = _Reader(loss, tokenizer, Splitter(tokenizer)), iter(by_token), []
    summaries = dict[int, str]()
    for number, (group, own, helping, hurting) in enumerate(
        zip(found.groups, listed, found.helping, found.hurting, strict=True)
    ):
        each = [[next(parts) for _ in own] for _ in group]
        sums = dict(zip(own, map(sum, zip(*each, strict=True)), strict=True))
        asked = [
            Query(
                _name(queries[q], q),
                reader.query(queries[q]),
                tracing.remarks(found.trace, q) if found.trace else "",
                doubtful=bool(found.trace and not found.trace.learned[q]),
            )
            for q in group
        ]
        entries = [
            Entry(_name(docs[i], i), score, reader.document(docs[i], score, sums[i]))
            for i, score in helping + hurting
        ]
        summaries |= {i: reports.summary(e.turns) for i, e in zip(own, entries, strict=True)}
        warning = tracing.NOTHING_STANDS_OUT * bool(
            found.trace and not found.trace.stands_out[number]
        )
        sections.append(Section(asked, entries[: len(helping)], entries[len(helping) :], warning))
    names = [f"{_name(docs[i], i)}: {summaries.get(i, '')}" for i in rows[:_MAPPED]]
    heat = reports.clustered(gram, names, None)
    return reports.page(sections, heat, traced=found.trace is not None)


def _name(doc: Mapping[str, Any], index: int) -> str:
    return doc["id"] if isinstance(doc.get("id"), str) and doc["id"] else str(index)


class _Reader(NamedTuple):
    """Turns documents back into text, with the tokens that the job has read."""

    loss: Loss
    tokenizer: Any
    split: Splitter

    def query(self, doc: Mapping[str, Any]) -> list[Turn]:
        """Return a query's turns, in which a scored token has the value 1."""
        fields, head = self._read("queries", doc), self.loss.caller.interface.head
        words, labels = self._words(fields, "input_ids"), fields.get("labels")
        if head == "seq2seq":
            return self._between(words, [(word, 1.0) for word in self._words(fields, "labels")])
        if labels is None or head == "sequence" or labels.shape != (len(words),):
            return self.split(words, [0.0] * len(words)) + self._label(fields)
        scored = (labels != IGNORED).float().tolist()
        return self.split(words, [0.0, *scored[1:]] if head == "causal" else scored)

    def document(self, doc: Mapping[str, Any], score: float, parts: Any) -> list[Turn]:
        """Return a document's turns. Its tokens' `parts` are scaled to its score."""
        fields, seq2seq = self._read("docs", doc), self.loss.caller.interface.head == "seq2seq"
        words = self._words(fields, "labels" if seq2seq else "input_ids")
        if len(words) != len(parts):
            words, parts = ["".join(words) or "(no text)"], torch.ones(1, device="cpu")
        shares = (parts * (score / parts.sum())).nan_to_num(0, 0, 0).tolist()
        if seq2seq:
            return self._between(
                self._words(fields, "input_ids"), [*zip(words, shares, strict=True)]
            )
        if self.loss.rules("docs").user_task is None and "chosen_ids" in doc:
            cut = pieces_of(fields["position_ids"])[0]
            sides = ("chosen", slice(cut)), ("rejected", slice(cut, None))
            return [
                t
                for name, own in sides
                for t in (Turn(name, []), *self.split(words[own], shares[own]))
            ]
        return self.split(words, shares) + self._label(fields)

    def _read(self, source: str, doc: Mapping[str, Any]) -> Fields:
        return documents.read(source, [doc], self.loss.rules(source))[0].fields

    def _words(self, fields: Fields, key: str) -> list[str]:
        if key not in fields or fields[key].is_floating_point() or self.tokenizer is None:
            return []
        return words_of(self.tokenizer, [i for i in fields[key].flatten().tolist() if i != IGNORED])

    @staticmethod
    def _between(source: list[str], target: list[tuple[str, float]]) -> list[Turn]:
        return [Turn("input", [("".join(source), 0.0)]), Turn("output", target)]

    def _label(self, fields: Fields) -> list[Turn]:
        """Return a classifier's label as a turn of its own."""
        if (
            self.loss.caller.interface.head != "sequence"
            or "position_ids" in fields
            or "labels" not in fields
        ):
            return []
        label, names = (
            fields["labels"].tolist(),
            structure.transformer_of(self.loss.model).config.id2label,
        )
        return [
            Turn(
                "label", [(str(names.get(label, label) if isinstance(label, int) else label), 0.0)]
            )
        ]
