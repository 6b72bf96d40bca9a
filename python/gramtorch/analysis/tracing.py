"""Finds the documents that taught an output, and says how far to trust the list."""

import logging
import math
from typing import NamedTuple, Unpack

from torch import Tensor, nn

from gramtorch.analysis.probabilities import probabilities
from gramtorch.data.documents import Docs, listed
from gramtorch.job import results, sinks
from gramtorch.job.run import open_job
from gramtorch.options import JobOptions, JobSettings
from gramtorch.sources.corpus import Corpus

# Outputs that the tuning tasks' models gave had 0.48 or more a token, and most others under 0.05.
_LEARNED = 0.1
# How far the best score must exceed the largest that so many normal draws would have, in their
# deviations. 29 of 32 outputs that had nothing to do with those tasks stayed below.
_STANDS_OUT = 3.0
# The documents that show what an ordinary score is. From a sketched index, each takes a pass.
_ORDINARY, _ORDINARY_IN_SKETCHES = 1024, 32


class Trace(NamedTuple):
    """The result of `trace`. With `pooled`, the first three have one row for all the queries.

    Attributes:
        values: (Q, k) cosines, the highest first.
        indices: (Q, k), the documents that have them.
        stands_out: (Q,), whether the first document scores far above the corpus's usual range.
        probability: (Q,), the model's probability of each whole output. It is NaN if the loss has
            none, as with a regression or a `loss_fn`.
        learned: (Q,), False if the model gives the output's tokens less than 0.1 each, as a
            geometric mean, or does no better than a guess.
    """

    values: Tensor
    indices: Tensor
    stands_out: Tensor
    probability: Tensor
    learned: Tensor

    def _repr_html_(self) -> str:
        return sinks.TopK(self.values, self.indices)._repr_html_()


def trace(
    model: nn.Module,
    docs: Docs,
    queries: Docs,
    k: int = 10,
    *,
    pooled: bool = False,
    **options: Unpack[JobOptions],
) -> Trace:
    """Return the k documents that most likely taught the model each query's output.

    The score is the cosine of whitened gradients of the margin loss, over the whole weights of the
    attention output projections. It needs no optimizer state and no trainable parameter. The log
    says so if the model has not learned an output, or if no document stands out.

    Args:
        docs: the training documents, or an `Index` of them with `score="trace"`.
        queries: the outputs to explain, each with labels on the output alone.
        k: how many documents to list. A corpus of fewer than the default is listed whole.
        pooled: return one list, by the mean score, for queries that show one behaviour.
    """
    if options.setdefault("score", "trace") != "trace":
        raise ValueError(f"score: expected 'trace', got {options['score']!r}. top_k takes others.")
    settings, items = JobSettings.of("trace", JobOptions, options), listed("docs", docs)
    found, _ = traced(model, items, queries, min(k, len(items)) if k == 10 else k, pooled, settings)
    for flags, message in (
        (
            found.learned,
            "The model has not learned the outputs of queries %s, so they may have no source.",
        ),
        (found.stands_out, "No document stands out in lists %s, so their order may be noise."),
    ):
        if doubtful := (~flags).nonzero()[:, 0].tolist():
            logging.getLogger("gramtorch").warning(message, f"{doubtful!s:.100}")
    return found


def tracing_by_default(docs: Docs, options: JobOptions) -> JobOptions:
    """Return the options with the score "trace", unless they or an index call for another."""
    stored = isinstance(docs, Corpus) and docs.score
    if stored or options.get("precond") is not None or options.get("checkpoints"):
        return options
    return {"score": "trace", **options}


def traced(
    model: nn.Module, docs: Docs, queries: Docs, k: int, pooled: bool, settings: JobSettings
) -> tuple[Trace, JobSettings]:
    """Return the result of `trace`, and settings under which other jobs give the same scores."""
    results.check_count(k, len(items := listed("docs", docs)))
    with open_job(model, items, listed("queries", queries), settings, estimates=True) as job:
        count = job.shape.rows
        size = min(count, _ORDINARY_IN_SKETCHES if job.sketched else _ORDINARY)
        # A sample by hashes does not follow any pattern in the corpus's order.
        rows = [doc.index for doc in sorted(job.engine.docs, key=lambda doc: doc.key)[-size:]]
        shape, tiles = results.contenders(job, k, [1], pooled, rows)
        ordinary = shape.like.new_empty(size, shape.cols)
        (best,) = sinks.top(k, [1], shape, sinks.copying(rows, ordinary, tiles))
        whole, each, chance = probabilities(job.engine, job.engine.queries or [])
        fixed = job.source.fixed()
    middle = ordinary.median(0).values
    deviation = 1.4826 * (ordinary - middle).abs().median(0).values
    bar = middle + (math.sqrt(2 * math.log(count)) + _STANDS_OUT) * deviation
    stands_out = best.values[:, 0] > bar.clamp(min=0)
    return Trace(*best, stands_out, whole, ~(each < chance.clamp(min=_LEARNED))), fixed


def remarks(found: Trace, query: int) -> str:
    """Return a sentence or two on whether the model gives a query's output."""
    if math.isnan(probability := float(found.probability[query])):
        return "Its loss has no probability, so check that the model really gives this output."
    said = f"The model gives this output a probability of {probability:.2g}."
    if found.learned[query]:
        return said
    return f"{said} It has not learned this output, so there may be no source to find."


NOTHING_STANDS_OUT = "No document stands out from the rest, so this order may be noise."
