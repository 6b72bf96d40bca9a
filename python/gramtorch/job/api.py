"""The main job: documents in, their preconditioned Gram out, whole or reduced as it is made."""

import os
from collections.abc import Mapping, Sized
from pathlib import Path
from typing import Any, Literal, overload

from torch import Tensor, nn

from gramkernels.ops.ridge import Lambdas, Subsets
from gramtorch.data.documents import Docs
from gramtorch.files import gramfile
from gramtorch.job import sinks
from gramtorch.job.options import Options
from gramtorch.job.planner import Plan
from gramtorch.job.run import open_job
from gramtorch.passes.engine import Progress
from gramtorch.passes.losses import LossFn
from gramtorch.preconditioners import Precond, make_room, resolve
from gramtorch.preconditioners.frozen import Preconditioner
from gramtorch.scores.ridge import RidgePath
from gramtorch.scores.subsets import as_lists


@overload
def gram(
    model: nn.Module, docs: Docs, queries: Docs | None = None, *, by: None = None, **options: Any
) -> Tensor: ...
@overload
def gram(
    model: nn.Module,
    docs: Docs,
    queries: Docs | None = None,
    *,
    by: Literal["module", "layer"],
    **options: Any,
) -> dict[str, Tensor]: ...
def gram(  # type: ignore[misc]
    model: nn.Module,
    docs: Docs,
    queries: Docs | None = None,
    *,
    precond: Precond = "identity",
    reduction: str = "mean",
    loss_fn: LossFn | None = None,
    memory: int | str | None = None,
    store: str | os.PathLike[str] | None = None,
    by: str | None = None,
    cosine: bool = False,
    truncate: bool = False,
    precision: str | None = None,
    storage: str | None = None,
    project: int | None = None,
    seed: int = 0,
    distributed: bool = True,
    timeout: float = 600.0,
    progress: Progress | None = None,
) -> Tensor | dict[str, Tensor]:
    """G[i, j] = ⟨g_i, P g_j⟩ over every trainable parameter, with the model in eval mode.

    A positive entry means that a step on one document lowers the loss of the other.

    Args:
        model: a causal language model, or any module with `loss_fn`. It comes back unchanged.
        docs: N mappings with `input_ids` and, optionally, `labels` and `attention_mask`.
        queries: Q more such mappings, for the columns.
        precond: "identity", "adam", "muon", "riemannion" or "ekfac" (estimated from `docs`), a
            `Preconditioner` or its file, a live optimizer, or a Trainer checkpoint's folder.
        reduction: "mean" or "sum" of the next-token cross-entropy over the labelled positions.
        loss_fn: `loss_fn(model, batch)` gives one loss a document from a dict of padded tensors.
        memory: bytes beyond the model, or a size like "4GiB". The default is 70% of what is free.
            Gradients that do not fit go to a temporary folder, or are computed again.
        store: a folder that makes the job resumable, and lets documents be added later.
        by: "module" or "layer", for a dict of Grams that add up to the whole.
        cosine: divide each entry by the two documents' whole norms under P.
        truncate: cut documents to the model's context instead of refusing them.
        precision: "float32" gives the answer of `model.float()` while frozen weights stay in 16
            bits. By default the model computes in its own types.
        storage: "bfloat16" rounds the gradients that are shelved, which halves their size.
        project: dimensions of a random projection, drawn from `seed`. The result is then inexact.
        distributed: share the job among all ranks, if torch.distributed is initialised.
        timeout: seconds after which the ranks give up on one that is silent.
        progress: called with the number of documents in each batch that this rank finishes.

    Returns:
        (N, N), or (N, Q) with `queries`, on the model's device, on every rank.
    """
    options = Options(**{k: v for k, v in locals().items() if k in Options.__annotations__})
    with open_job(model, docs, queries, options, whole=True) as job:
        job.plan(job.shape.nbytes)
        parts = sinks.table(job.shape, job.tiles())
    return parts if by else parts[""]


def plan(model: nn.Module, docs: Docs, queries: Docs | None = None, **options: Any) -> Plan:
    """What `gram` would do with these arguments. It raises where `gram` would refuse them."""
    with open_job(model, docs, queries, Options(**options), whole=True) as job:
        return job.plan(job.shape.nbytes)


def top_k(
    model: nn.Module, docs: Docs, queries: Docs, k: int, *, largest: bool = True, **options: Any
) -> sinks.TopK:
    """For each query, the k documents that help it most, or with `largest=False` hurt it most.

    The options are those of `gram`. Only these entries are ever held.
    """
    if k < 1:
        raise ValueError(f"k: expected at least 1, got {k}")
    with open_job(model, docs, queries, Options(by=None, **options)) as job:
        job.plan(36 * min(k, job.shape.rows) * job.shape.cols)
        return sinks.top(k, largest, job.shape, job.tiles())


def write_gram(
    path: str | os.PathLike[str],
    model: nn.Module,
    docs: Docs,
    queries: Docs | None = None,
    *,
    overwrite: bool = False,
    facts: Mapping[str, Any] | None = None,
    **options: Any,
) -> None:
    """Write `gram`'s result to a Gram file as it is made, with `facts` in its metadata.

    The options are those of `gram`. Rank 0 writes, and the file appears only once it is whole.
    """
    gramfile.FORMAT.metadata(facts or {})  # It refuses more than a file can hold.
    with open_job(model, docs, queries, Options(by=None, **options)) as job:
        team, file = job.engine.team, Path(path)
        if team.first(file.exists) and not overwrite:
            raise FileExistsError(f"{file} exists. Choose another name, or pass overwrite=True.")
        job.plan(0, file)
        known: dict[str, Any] = {} if queries is None else {"queries": {}}
        tiles = job.tiles()
        if team.rank == 0:
            sinks.write(file, {**known, **(facts or {})}, job.shape, tiles, overwrite)
        for _ in tiles:
            pass
        team.each(lambda: None)


def ridge_scores(
    model: nn.Module, docs: Docs, subsets: Subsets, lambda0: Lambdas = 40.0, **options: Any
) -> Tensor:
    """`RidgePath(lambda0)(gram(model, docs), subsets)`, holding only the subsets' gradients."""
    items: Any = docs if isinstance(docs, Sized) else list(docs)
    lists, lambdas = as_lists(subsets, len(items)), RidgePath(lambda0).lambda0
    members = sorted({i for subset in lists for i in subset})
    with open_job(model, items, [items[i] for i in members], Options(by=None, **options)) as job:
        entries = len(lists) * lambdas.numel() * len(items) + 2 * len(members) ** 2
        job.plan(entries * job.shape.like.itemsize)
        scores = sinks.ridge(members, lists, lambdas.reshape(-1), job.shape, job.tiles(members))
    return scores if lambdas.ndim else scores[:, 0]


def fit_preconditioner(
    model: nn.Module, docs: Docs | None, kind: Precond, **options: Any
) -> Preconditioner:
    """Freeze a preconditioner for reuse. `kind` is any `precond` of `gram`.

    It takes `gram`'s options that concern the loss, memory, ranks and progress. `docs` may be None
    for a kind that is not estimated from documents.
    """
    settings = Options(kind, store=None, **options)
    source = resolve(model, kind)
    if not isinstance(source, str):
        return source
    if docs is None:
        raise ValueError(f"docs: expected documents to estimate {source!r} from, got None")
    with open_job(model, docs, None, settings) as job:
        make_room(job.engine, source)
        return job.preconditioner()
