"""Finds each query's best and worst documents, and the tokens that their scores come from."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Unpack

import torch
from torch import Tensor, nn

from gramtorch.analysis import reports
from gramtorch.analysis.reports import Entry, Report, Section
from gramtorch.data import documents
from gramtorch.data.documents import Docs
from gramtorch.data.fields import IGNORED
from gramtorch.job import results, tokens
from gramtorch.job.index import Index
from gramtorch.job.options import JobOptions, JobSettings
from gramtorch.job.sinks import TopK
from gramtorch.models import structure
from gramtorch.passes.losses import Loss

_MAPPED = 64  # documents in a report's heat map


def explain(
    model: nn.Module,
    docs: Docs,
    queries: Docs,
    tokenizer: Any,
    k: int = 5,
    **options: Unpack[JobOptions],
) -> Report:
    """Return a report of each query's k most helpful and k most harmful documents.

    Their tokens are coloured by `token_scores`, and a heat map shows their own Gram. A document
    goes by its string field "id" if it has one. The options are those of `gram`.
    """
    settings = JobSettings.of("explain", JobOptions, options)
    items, columns = results.reusable(docs, settings), documents.listed("queries", queries)
    results.check_count(k, len(items))
    settings = results.with_fixed_precond(model, items, settings)
    ends = results.extremes(model, items, columns, k, [1, -1], settings)
    return report_of(model, items, columns, tokenizer, ends, settings)


def listed(ends: Sequence[TopK]) -> list[list[list[tuple[int, float]]]]:
    """Return each query's helpful and harmful documents as (index, score), by the score's sign."""

    def side(sign: int, end: TopK, query: int) -> list[tuple[int, float]]:
        pairs = zip(end.indices[query].tolist(), end.values[query].tolist(), strict=True)
        return [(i, score) for i, score in pairs if sign * score > 0]

    return [[side(1, ends[0], q), side(-1, ends[1], q)] for q in range(len(ends[0].values))]


def report_of(
    model: nn.Module,
    docs: Any,
    queries: Any,
    tokenizer: Any,
    ends: Sequence[TopK],
    settings: JobSettings,
) -> Report:
    """Return the report for each query's highest and lowest scores."""
    lists = listed(ends)
    wanted = [[i for side in sides for i, _ in side] for sides in lists]
    rows = list(dict.fromkeys(i for own in wanted for i in own)) or [0]
    places = {i: place for place, i in enumerate(rows)}
    settings = replace(settings, progress=None, project=None, storage=None)

    def compute(part: Docs, own: JobSettings) -> list[Any]:
        found = [results.square(model, _some(part, range(min(len(rows), _MAPPED))), own)]
        for query, chosen in zip(queries, wanted, strict=True):
            some = _some(part, [places[i] for i in chosen])
            found += tokens.scores_for(model, some, query, own) if chosen else []
        return found

    gram, *by_token = results.on_part(model, docs, rows, settings, compute)
    truncates = replace(settings, truncate=True)
    reader, parts = _Reader(Loss(structure.unwrap(model), truncates), tokenizer), iter(by_token)
    sections = [
        Section(
            _name(queries[q], q),
            "".join(reader.words("queries", queries[q])),
            *(
                [reader.entry(docs[i], i, score, next(parts)) for i, score in side]
                for side in sides
            ),
        )
        for q, sides in enumerate(lists)
    ]
    names = [
        f"{_name(docs[i], i)}: {''.join(reader.words('docs', docs[i]))}" for i in rows[:_MAPPED]
    ]
    return reports.page(sections, reports.clustered(gram, names, None))


def _some(docs: Any, rows: Sequence[int]) -> Docs:
    return docs.exactly(rows) if isinstance(docs, Index) else [docs[row] for row in rows]


def _name(doc: Mapping[str, Any], index: int) -> str:
    return doc["id"] if isinstance(doc.get("id"), str) and doc["id"] else str(index)


class _Reader(NamedTuple):
    """Turns documents back into text, with the tokens that the job has scored."""

    loss: Loss
    tokenizer: Any

    def words(self, source: str, doc: Mapping[str, Any]) -> list[str]:
        """Return each token's text. A character of several tokens goes to the last of them."""
        fields = documents.read(source, [doc], self.loss.rules(source))[0].fields
        key = "labels" if self.loss.caller.interface.head == "seq2seq" else "input_ids"
        if key not in fields or fields[key].is_floating_point() or self.tokenizer is None:
            return []
        ids = [token for token in fields[key].flatten().tolist() if token != IGNORED]
        words, start, done = list[str](), 0, 0
        for end in range(1, len(ids) + 1):
            # The tokens before show whether this one starts with a space.
            before, text = (self.tokenizer.decode(ids[start:stop]) for stop in (done, end))
            whole = not text.endswith("\ufffd") or end - done > 3 or end == len(ids)
            words.append(text[len(before) :] if whole else "")
            start, done = (done, end) if whole else (start, done)
        return words

    def entry(self, doc: Mapping[str, Any], index: int, score: float, parts: Tensor) -> Entry:
        """Return a document's entry. Its tokens' parts are scaled to its score, as for a cosine."""
        words = self.words("docs", doc)
        if len(words) != len(parts):
            words, parts = ["".join(words) or "(no text)"], torch.ones(1, device="cpu")
        shares = (parts * (score / parts.sum())).nan_to_num(0, 0, 0).tolist()
        return Entry(_name(doc, index), score, list(zip(words, shares, strict=True)))
