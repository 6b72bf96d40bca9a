"""From records to a Gram on disk, in one process or under torchrun."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import torch.distributed as dist

import gramkernels
from gramtorch.cli import outputs, terminal
from gramtorch.cli.inputs import Inputs, open_inputs
from gramtorch.cli.options import Source
from gramtorch.cli.reading import Files
from gramtorch.cli.records import Record, fingerprint, ids_of, stored_encoding
from gramtorch.job import api
from gramtorch.job.diagonal import self_influence
from gramtorch.models import structure
from gramtorch.options import JobSettings
from gramtorch.preparation.model import prepared
from gramtorch.sources.index import Index

# The options that a result depends on, which a Gram file records.
RECORDED = (
    "score",
    "precond",
    "reduction",
    "beta",
    "cosine",
    "precision",
    "storage",
    "project",
    "seed",
)


class Task(NamedTuple):
    """A command's loaded inputs, on one rank."""

    inputs: Inputs
    records: dict[str, list[Record]]  # "docs", and maybe "queries"
    options: Any
    first: bool  # whether this rank writes and speaks
    ranks: int

    def ids(self, source: str) -> list[str]:
        return ids_of(record.id for record in self.records[source])

    @contextmanager
    def watched(self) -> Iterator[Any]:
        """Yield the job's options with a progress bar."""
        share = -(-sum(map(len, self.records.values())) // self.ranks)
        with terminal.progress_bar(share, hidden=not self.first) as advance:
            yield self.options | {"progress": advance}


@contextmanager
def open_task(
    source: Source, files: Files, options: Any, *, show: int | None = None
) -> Iterator[Task]:
    with (
        _ranks(options.get("timeout", 600)) as (rank, size),
        open_inputs(source, files, show=show, quiet=rank > 0) as inputs,
        prepared(inputs.model),
    ):
        inputs.facts["seed"] = source.seed
        yield Task(inputs, files.records, options, rank == 0, size)


def save_gram(task: Task, out: Path, top: int | None = None, overwrite: bool = False) -> None:
    """Save the Gram, or each query's `top`."""
    model, docs, queries, *_ = task.inputs
    rows, cols = task.ids("docs"), task.ids(list(task.records)[-1])
    with task.watched() as options:
        if top is not None and queries is not None:
            best = api.top_k(model, docs, queries, top, **options)
            lists = zip(cols, best.indices.tolist(), best.values.tolist(), strict=True)
            found = (
                (query, place, i, rows[i], score)
                for query, indices, scores in lists
                for place, (i, score) in enumerate(zip(indices, scores, strict=True), 1)
            )
            if task.first:
                outputs.write_table(out, ["query", "rank", "doc", "id", "score"], found, overwrite)
        elif outputs.is_table(out):
            gram = api.gram(model, docs, queries, **options)
            if task.first:
                outputs.write_matrix(out, rows, cols, gram.tolist(), overwrite)
        else:
            facts = _facts(task)
            api.write_gram(out, model, docs, queries, overwrite=overwrite, facts=facts, **options)
    if task.first:
        what = f"each query's top {top}" if top else f"a {len(rows)} × {len(cols)} Gram"
        terminal.say(f"Saved {what} to {out}")


def save_diagonal(task: Task, out: Path, overwrite: bool) -> None:
    with task.watched() as options:
        scores, losses = self_influence(*task.inputs[:2], details=True, **options)
    if task.first:
        rows = zip(
            range(len(scores)), task.ids("docs"), scores.tolist(), losses.tolist(), strict=True
        )
        outputs.write_table(out, ["doc", "id", "self_influence", "loss"], rows, overwrite)
        terminal.say(f"Saved every document's self-influence and loss to {out}")


def _facts(task: Task) -> dict[str, Any]:
    model, docs, _, facts, _ = task.inputs
    facts = {name: getattr(JobSettings().settled(), name) for name in RECORDED} | facts
    facts |= {name: value for name, value in task.options.items() if name in RECORDED}
    if folders := task.options.get("checkpoints"):
        facts |= {"checkpoints": list(map(str, folders)), "precond": task.options.get("precond")}
    elif isinstance(docs, Index):
        facts |= docs.options | {"precond": docs.precond.kind}
        facts |= {} if stored_encoding(docs[-1]) else {"loss_on": None, "eos": None}
    if facts["score"] == "trace":
        facts |= {"precond": task.options.get("precond", "trace"), "cosine": True}
    facts["gramkernels"] = version("gramkernels")
    facts["backend"] = gramkernels.backend_for(structure.first_parameter(model))
    for name, own in task.records.items():
        facts[name] = {"sha256": fingerprint(own), "ids": [record.id for record in own]}
    return facts


@contextmanager
def _ranks(timeout: float) -> Iterator[tuple[int, int]]:
    """Join the other processes under torchrun. Yield this one's rank, and their number."""
    if not {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= os.environ.keys():
        yield 0, 1
        return
    dist.init_process_group("gloo", timeout=timedelta(seconds=max(timeout, 60)))
    try:
        yield dist.get_rank(), dist.get_world_size()
    finally:
        dist.destroy_process_group()
