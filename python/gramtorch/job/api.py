"""The main job: documents in, their preconditioned Gram out, whole or reduced as it is made."""

import os
from collections.abc import Mapping, Sized
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, Unpack, overload

from torch import Tensor, nn

from gramkernels import Lambdas, Subsets, subset_lists
from gramtorch.data.documents import Docs
from gramtorch.files import gramfile
from gramtorch.job import sinks
from gramtorch.job.options import JobOptions, JobSettings, RankOptions
from gramtorch.job.planner import Plan
from gramtorch.job.run import open_job
from gramtorch.preconditioners import PrecondSource, fit, needs_of, resolve
from gramtorch.preconditioners.frozen import Preconditioner
from gramtorch.scores.ridge import RidgePath

By = Literal["module", "layer"]


@overload
def gram(
    model: nn.Module,
    docs: Docs,
    queries: Docs | None = None,
    *,
    by: None = None,
    **options: Unpack[JobOptions],
) -> Tensor: ...
@overload
def gram(
    model: nn.Module,
    docs: Docs,
    queries: Docs | None = None,
    *,
    by: By,
    **options: Unpack[JobOptions],
) -> dict[str, Tensor]: ...
def gram(
    model: nn.Module,
    docs: Docs,
    queries: Docs | None = None,
    *,
    by: By | None = None,
    **options: Unpack[JobOptions],
) -> Tensor | dict[str, Tensor]:
    """Return G[i, j] = ⟨g_i, P g_j⟩, where g_i is the gradient of document i's loss.

    Gradients are over every parameter with `requires_grad`, with the model in eval mode. A positive
    entry means that a step on one document lowers the loss of the other.

    Args:
        model: a torch module, which comes back unchanged.
        docs: N mappings, each with the model's inputs for one document.
        queries: Q more such mappings, for the columns.
        by: "module" or "layer", for a dict of Grams that add up to the whole. A layer is a
            parameter's name up to its first number.

    Returns:
        (N, N), or (N, Q) with `queries`, on the model's device and on every rank.
    """
    settings = replace(JobSettings.of("gram", JobOptions, options), by=by)
    with open_job(model, docs, queries, settings, whole=True) as job:
        parts = sinks.table(job.shape, job.tiles(*job.plan(job.shape.nbytes)))
    return parts if by else parts[""]


def plan(
    model: nn.Module,
    docs: Docs,
    queries: Docs | None = None,
    *,
    by: By | None = None,
    **options: Unpack[JobOptions],
) -> Plan:
    """Return what `gram` would do with these arguments, or raise where it would refuse them."""
    settings = replace(JobSettings.of("plan", JobOptions, options), by=by)
    with open_job(model, docs, queries, settings, whole=True) as job:
        return job.plan(job.shape.nbytes)[0]


def top_k(
    model: nn.Module,
    docs: Docs,
    queries: Docs,
    k: int,
    *,
    largest: bool = True,
    **options: Unpack[JobOptions],
) -> sinks.TopK:
    """Return the k documents that help each query most, or with `largest=False` hurt it most.

    The other arguments are those of `gram`. Only these entries of the Gram are ever held.
    """
    if k < 1:
        raise ValueError(f"k: expected at least 1, got {k}")
    with open_job(model, docs, queries, JobSettings.of("top_k", JobOptions, options)) as job:
        planned = job.plan(36 * min(k, job.shape.rows) * job.shape.cols)
        return sinks.top(k, largest, job.shape, job.tiles(*planned))


def write_gram(
    path: str | os.PathLike[str],
    model: nn.Module,
    docs: Docs,
    queries: Docs | None = None,
    *,
    overwrite: bool = False,
    facts: Mapping[str, Any] | None = None,
    **options: Unpack[JobOptions],
) -> None:
    """Write `gram`'s result to a Gram file as it is made, without holding it.

    Rank 0 writes, and the file appears only once it is whole.

    Args:
        overwrite: replace a file of that name. Without it, an existing file is an error. If one
            appears while the job runs, the result gets another name, which the error gives.
        facts: JSON values for the file's metadata.
    """
    gramfile.FORMAT.metadata(facts or {})  # It refuses more than a file can hold.
    with open_job(model, docs, queries, JobSettings.of("write_gram", JobOptions, options)) as job:
        ranks, file = job.engine.ranks, Path(path)
        if ranks.on_first(file.exists) and not overwrite:
            raise FileExistsError(f"{file} exists. Choose another name, or pass overwrite=True.")
        known: dict[str, Any] = {} if queries is None else {"queries": {}}
        tiles = job.tiles(*job.plan(0, file))
        if ranks.rank == 0:
            sinks.write(file, {**known, **(facts or {})}, job.shape, tiles, overwrite)
        for _ in tiles:
            pass
        ranks.barrier()


def ridge_scores(
    model: nn.Module,
    docs: Docs,
    subsets: Subsets,
    lambda0: Lambdas = 40.0,
    **options: Unpack[JobOptions],
) -> Tensor:
    """Return `RidgePath(lambda0)(gram(model, docs), subsets)`, holding no Gram.

    Only the gradients of the subsets' members stay in memory.
    """
    settings = JobSettings.of("ridge_scores", JobOptions, options)
    if settings.query_loss_fn:
        raise ValueError("query_loss_fn: expected none, since ridge_scores has no queries")
    items: Any = docs if isinstance(docs, Sized) else list(docs)
    lists, lambdas = subset_lists(subsets, len(items)), RidgePath(lambda0).lambda0
    members = sorted({i for subset in lists for i in subset})
    with open_job(model, items, [items[i] for i in members], settings) as job:
        entries = len(lists) * lambdas.numel() * len(items) + 2 * len(members) ** 2
        tiles = job.tiles(*job.plan(entries * job.shape.like.itemsize), members)
        scores = sinks.ridge(members, lists, lambdas.reshape(-1), job.shape, tiles)
    return scores if lambdas.ndim else scores[:, 0]


def fit_preconditioner(
    model: nn.Module, docs: Docs | None, kind: PrecondSource, **options: Unpack[RankOptions]
) -> Preconditioner:
    """Return a fixed preconditioner, which can be saved and used for other documents.

    Args:
        docs: the documents to estimate it from. It may be None if `kind` is not an estimate.
        kind: anything that `gram` takes as `precond`.
    """
    settings = replace(JobSettings.of("fit_preconditioner", RankOptions, options), precond=kind)
    source = resolve(model, kind)
    if not isinstance(source, str):
        return source
    if docs is None:
        raise ValueError(f"docs: expected documents to estimate {source!r} from, got None")
    with open_job(model, docs, None, settings) as job:
        engine = job.engine
        return fit(engine.within(engine.budget.providing(needs_of(engine, source))), source)
