"""Plans a job for GPUs that are elsewhere, from a model on the meta device."""

import math
from dataclasses import replace
from typing import NamedTuple

from torch import nn

from gramtorch.data.documents import Docs
from gramtorch.files.folder import Folder
from gramtorch.job import planner, tiling
from gramtorch.job.planner import Plan
from gramtorch.job.run import Job
from gramtorch.job.store import FORMAT
from gramtorch.options import JobSettings
from gramtorch.passes import available
from gramtorch.preconditioners import ESTIMATORS, resolve
from gramtorch.preparation.opening import open_engine
from gramtorch.sources.corpus import corpus_of
from gramtorch.sources.live import Source

#: With no `memory`, each GPU is taken to have so many bytes.
GPU_BYTES = 80 * 10**9


class Foresight(NamedTuple):
    plan: Plan
    ways: list[tuple[Plan, bool]]  # each way, and whether it fits
    memory: int  # the budget of each GPU
    weights: int  # the bytes of the model, which come on top of that
    tokens: int
    batch_tokens: int


def foresee(
    model: nn.Module,
    docs: Docs,
    queries: Docs | None,
    settings: JobSettings,
    gpus: int,
    *,
    whole: bool,
    count: int | None = None,
    weights: int | None = None,
) -> Foresight:
    """Plan a job on so many GPUs. Each has as much host memory as its budget, and any disk.

    Args:
        whole: whether the result is held in memory.
        count: the number of documents, if `docs` are a sample of them.
        weights: the model's bytes, if it will be quantised.
    """
    if not (isinstance(gpus, int) and gpus >= 1):
        raise ValueError(f"gpus: expected a number from 1, got {gpus!r}")
    if corpus_of(docs).layout:
        raise ValueError("docs: expected documents for a model with no weights, got an index")
    settings = settings.settled()
    weights = weights or sum(param.nbytes for param in model.parameters())
    if settings.memory is None:
        if weights >= GPU_BYTES:
            raise MemoryError(
                f"memory: expected a budget, since weights of {weights:,} bytes leave none on a "
                f"GPU of {GPU_BYTES:,}"
            )
        settings = replace(settings, memory=int(available.SHARE * (GPU_BYTES - weights)))
    # A saved preconditioner cannot be checked against no weights. It takes what Adam's does.
    named = isinstance(own := settings.precond, str) and own in ("identity", *ESTIMATORS)
    source = resolve(model, own) if named else settings.scoring.precond or "adam"
    with open_engine(model, docs, queries, settings, planning=True) as engine:
        folder = None if settings.store is None else Folder(settings.store, FORMAT)
        load, budget = Job(Source(engine, source, settings), folder).load(0), engine.budget
    count = count or load.docs.size
    side = planner.Side(*(math.ceil(size * count / load.docs.size) for size in load.docs))
    entries = count * (load.queries or side).size
    load = load._replace(docs=side, ranks=gpus, result=4 * entries * whole)
    load = load._replace(tile=max(load.tile, 4 * min(entries, tiling.BAND_DOCS**2)))
    load = load if named else load._replace(estimates=0, sample=None)
    budget = replace(budget, corpus=budget.corpus._replace(documents=count))
    plan, divided = planner.make_plan(load, budget, budget.total, 2**63)
    room = planner.Room(planner.for_features(load, budget).group_room, budget.total, 2**63)
    ways = [
        (plan, True)
        if way.keep == plan.keep
        else (way._replace(memory=way.memory + budget.total - room.device), planner.fits(way, room))
        for way in planner.ways(load, room, planner.SPEEDS["cuda"]).values()
        if gpus > 1 or way.keep != "device" or not load.whole
    ]
    return Foresight(plan, ways, budget.total, weights, side.tokens, divided.batch_tokens)
