"""A job's result from checked settings, which the public functions and the analyses share."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from torch import Tensor, nn

from gramtorch.data.documents import Docs, DocumentError, listed
from gramtorch.job import shortlist, sinks
from gramtorch.job.checkpoints import summed
from gramtorch.job.run import Job, open_job
from gramtorch.job.sinks import Tile
from gramtorch.models import structure
from gramtorch.options import JobSettings
from gramtorch.preconditioners import ESTIMATORS, fit, needs_of
from gramtorch.preconditioners.frozen import Preconditioner
from gramtorch.ranks import Ranks, open_ranks
from gramtorch.sources.corpus import Corpus, corpus_of


class Sum(NamedTuple):
    """A sum over checkpoints, which stands in for a `Job`. It is one tile."""

    shape: sinks.Shape
    ranks: Ranks
    parts: dict[str, Tensor]

    def run(
        self, result: int, file: Path | None = None, first: Sequence[int] = ()
    ) -> Iterator[Tile]:
        yield Tile(list(range(self.shape.rows)), list(range(self.shape.cols)), self.parts)


def reusable(docs: Docs, settings: JobSettings) -> Corpus:
    """Return documents that several jobs can read. No stored gradients are those of checkpoints."""
    return corpus_of(docs) if settings.checkpoints is None else corpus_of(docs).documents


def table(
    model: nn.Module, docs: Docs, queries: Docs | None, settings: JobSettings
) -> dict[str, Tensor]:
    """Return the whole result, for each key of `by`."""
    if settings.checkpoints is not None:
        docs = reusable(docs, settings)
        queries = None if queries is None else listed("queries", queries)
        return summed(model, settings, lambda own: table(model, docs, queries, own))
    with open_job(model, docs, queries, settings, whole=True) as job:
        return sinks.table(job.shape, job.run(job.shape.nbytes))


@contextmanager
def open_result(
    model: nn.Module,
    docs: Docs,
    queries: Docs | None,
    settings: JobSettings,
    estimates: bool = False,
) -> Iterator[Job | Sum]:
    """Yield something whose `run` gives the result's tiles."""
    if settings.checkpoints is None:
        with open_job(model, docs, queries, settings, estimates=estimates) as job:
            yield job
        return
    (whole,) = (parts := table(model, docs, queries, settings)).values()
    shape = sinks.Shape(len(whole), whole.shape[1], [""], whole.new_empty(0, 0).flatten())
    with open_ranks(settings.distributed, structure.device_of(model), settings.timeout) as ranks:
        yield Sum(shape, ranks, parts)


def check_count(k: int, documents: int) -> None:
    if documents and not (hasattr(k, "__index__") and 1 <= k <= documents):
        raise ValueError(f"k: expected 1 to {documents}, the number of documents, got {k!r}")


def extremes(
    model: nn.Module,
    docs: Docs,
    queries: Docs,
    k: int,
    signs: Sequence[int],
    settings: JobSettings,
    *,
    pooled: bool = False,
) -> list[sinks.TopK]:
    """Return each query's k highest scores for a sign of 1, and its lowest for -1, all exact.

    If `pooled`, there is one row instead, for the mean over the queries.
    """
    items = listed("docs", docs)
    check_count(k, len(items))
    with open_result(model, items, listed("queries", queries), settings, True) as job:
        return sinks.top(k, signs, *contenders(job, k, signs, pooled))


def contenders(
    job: Job | Sum, k: int, signs: Sequence[int], pooled: bool, also: Sequence[int] = ()
) -> tuple[sinks.Shape, Iterable[Tile]]:
    """Return exact tiles that hold the `extremes`, and `also` some other rows, with their shape."""
    if isinstance(job, Job) and job.sketched:
        tiles = shortlist.rescored(job, k, signs, pooled, also)
    else:
        held = (36 * k * len(signs) + 8 * len(also)) * job.shape.cols
        tiles = job.run(held + 16 * pooled * job.shape.rows)
    if pooled:
        return job.shape._replace(cols=1), sinks.row_means(job.shape, tiles)
    return job.shape, tiles


def estimate(model: nn.Module, docs: Docs, settings: JobSettings) -> Preconditioner:
    """Return the preconditioner that `settings` names, estimated from the documents."""
    plain = corpus_of(docs).documents
    with open_job(model, plain, None, replace(settings, store=None, query_loss_fn=None)) as job:
        budget = job.engine.budget.providing(needs_of(job.engine, job.source.precond))
        return fit(job.engine.within(budget), job.source.precond)


def with_fixed_precond(model: nn.Module, docs: Corpus, settings: JobSettings) -> JobSettings:
    """Estimate the preconditioner now if it takes an estimate, so that several jobs share it."""
    if settings.checkpoints is not None:
        return settings
    kind = docs.settle(model, settings).precond
    if not (isinstance(kind, str) and kind in ESTIMATORS):
        return settings
    return replace(settings, precond=estimate(model, docs.part(range(len(docs))), settings))


def on_part[T](
    model: nn.Module,
    docs: Docs,
    rows: Sequence[int],
    settings: JobSettings,
    compute: Callable[[Corpus, JobSettings], T],
) -> T:
    """Return `compute` for some of the documents, under the preconditioner of them all."""
    items = reusable(docs, settings)

    def one(own: JobSettings) -> T:
        own = replace(with_fixed_precond(model, items, own), store=None)
        try:
            return compute(items.part(rows), own)
        except DocumentError as error:
            index = rows[error.index] if error.source == "docs" else error.index
            raise DocumentError(error.source, index, error.problem) from None

    return summed(model, settings, one)


def square(model: nn.Module, docs: Docs, settings: JobSettings) -> Tensor:
    """Return the documents' Gram with themselves, whatever loss the queries have."""
    return table(model, docs, None, replace(settings, query_loss_fn=None))[""]
