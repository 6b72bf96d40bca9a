"""The main job: documents in, their preconditioned Gram out, whole or reduced as it is made."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, Unpack, overload

from torch import Tensor, nn

from gramkernels import Lambdas, Subsets, subset_lists
from gramtorch.data.documents import Docs, listed
from gramtorch.files import gramfile
from gramtorch.job import results, sinks
from gramtorch.job.foresight import foresee
from gramtorch.job.planner import Plan
from gramtorch.job.run import open_job
from gramtorch.models import structure
from gramtorch.options import JobOptions, JobSettings, RankOptions
from gramtorch.passes.scores import SCORES
from gramtorch.preconditioners import PrecondSource, resolve
from gramtorch.preconditioners.frozen import Preconditioner
from gramtorch.ranks import open_ranks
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
        docs: N mappings, each with the model's inputs for one document, or an `Index`.
        queries: Q more such mappings, for the columns.
        by: "module" or "layer", for a dict of Grams that add up to the whole. A layer is a
            parameter's name up to its first number.

    Returns:
        (N, N), or (N, Q) with `queries`, on the model's device and on every rank.
    """
    settings = replace(JobSettings.of("gram", JobOptions, options), by=by)
    parts = results.table(model, docs, queries, settings)
    return parts if by else parts[""]


def plan(
    model: nn.Module,
    docs: Docs,
    queries: Docs | None = None,
    *,
    by: By | None = None,
    gpus: int | None = None,
    **options: Unpack[JobOptions],
) -> Plan:
    """Return what `gram` would do with these arguments, or raise where it would refuse them.

    With `checkpoints`, it is the plan for each one of them.

    Args:
        model: it may be on the meta device, with no weights. The plan is then one for GPUs, each
            with the budget `memory`, or else with 80 GB in all.
        gpus: the number of those GPUs, which is 1 by default.
    """
    settings = replace(JobSettings.of("plan", JobOptions, options), by=by)
    docs, settings = results.reusable(docs, settings), replace(settings, checkpoints=None)
    if structure.device_of(model).type == "meta":
        count = 1 if gpus is None else gpus
        return foresee(model, docs, queries, settings, count, whole=True).plan
    if gpus is not None:
        raise ValueError("gpus: expected a model on the meta device, got one that has its device")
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

    The other arguments are those of `gram`. Only these entries of the Gram are ever held. From a
    sketched `Index` the scores are exact, since a shortlist goes through the model again.
    """
    settings = JobSettings.of("top_k", JobOptions, options)
    return results.extremes(model, docs, queries, k, [1 if largest else -1], settings)[0]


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
    settings, file = JobSettings.of("write_gram", JobOptions, options), Path(path)
    with open_ranks(settings.distributed, structure.device_of(model), settings.timeout) as ranks:
        if ranks.on_first(file.exists) and not overwrite:
            raise FileExistsError(f"{file} exists. Choose another name, or pass overwrite=True.")
    with results.open_result(model, docs, queries, settings) as job:
        known: dict[str, Any] = {} if queries is None else {"queries": {}}
        tiles = job.run(0, file)
        if job.ranks.rank == 0:
            sinks.write(file, {**known, **(facts or {})}, job.shape, tiles, overwrite)
        for _ in tiles:
            pass
        job.ranks.barrier()


def ridge_scores(
    model: nn.Module,
    docs: Docs,
    subsets: Subsets,
    lambda0: Lambdas = 40.0,
    *,
    queries: Docs | None = None,
    **options: Unpack[JobOptions],
) -> Tensor:
    """Return `RidgePath(lambda0)(gram(model, docs), subsets)`, holding no Gram.

    Only the gradients of the subsets' members stay in memory. With `queries`, the scores are
    theirs, and no other documents than those members pass through the model.
    """
    settings = JobSettings.of("ridge_scores", JobOptions, options)
    items, path = results.reusable(docs, settings), RidgePath(lambda0)
    lists, lambdas = subset_lists(subsets, len(items)), path.lambda0
    members = sorted({i for subset in lists for i in subset})
    if queries is not None:
        if settings.store is not None:
            raise ValueError("store: expected none with queries, since only the members pass")
        columns, places = listed("queries", queries), {i: row for row, i in enumerate(members)}

        def both(part: Docs, own: JobSettings) -> list[Tensor]:
            return [results.square(model, part, own), results.table(model, part, columns, own)[""]]

        block, cross = results.on_part(model, items, members, settings, both)
        return path(block, [[places[i] for i in subset] for subset in lists], cross)
    if settings.query_loss_fn:
        raise ValueError("query_loss_fn: expected queries for it to act on, got none")
    with results.open_result(model, items, [items[i] for i in members], settings) as job:
        entries = len(lists) * lambdas.numel() * len(items) + 2 * len(members) ** 2
        tiles = job.run(entries * job.shape.like.itemsize, first=members)
        scores = sinks.ridge(members, lists, lambdas.reshape(-1), job.shape, tiles)
    return scores if lambdas.ndim else scores[:, 0]


def fit_preconditioner(
    model: nn.Module, docs: Docs | None, kind: PrecondSource, **options: Unpack[RankOptions]
) -> Preconditioner:
    """Return a fixed preconditioner, which can be saved and used for other documents.

    Args:
        docs: the documents to estimate it from. It may be None if `kind` is not an estimate.
        kind: anything that `gram` takes as `precond`. "trace" gives that of the tracing score.
    """
    settings = replace(JobSettings.of("fit_preconditioner", RankOptions, options), precond=kind)
    source = resolve(model, kind)
    owner = next((name for name, score in SCORES.items() if score.precond == source), None)
    settings = replace(settings, score=owner)
    if not isinstance(source, str):
        return source
    if docs is None:
        raise ValueError(f"docs: expected documents to estimate {source!r} from, got None")
    return results.estimate(model, docs, settings)
