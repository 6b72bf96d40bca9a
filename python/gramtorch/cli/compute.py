"""From records to a Gram on disk, in one process or under torchrun."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from importlib.metadata import version
from pathlib import Path

import torch.distributed as dist

import gramkernels
from gramtorch.cli import outputs, terminal
from gramtorch.cli.inputs import Encoding, open_inputs
from gramtorch.cli.records import Record, fingerprint, ids_of
from gramtorch.job import api
from gramtorch.job.options import JobOptions
from gramtorch.models.loading import Choice

# The options that a result depends on, which a Gram file records.
_RECORDED = {"precond", "reduction", "beta", "cosine", "precision", "storage", "project", "seed"}


def run(
    choice: Choice,
    sources: dict[str, list[Record]],
    encoding: Encoding,
    options: JobOptions,
    out: Path,
    *,
    top: int | None = None,
    show: int | None = None,
    overwrite: bool = False,
) -> None:
    """Save the Gram of `sources`, which has "docs" and maybe "queries", or each query's `top`."""
    with (
        _ranks(options.get("timeout", 600)) as (rank, size),
        open_inputs(choice, sources, encoding, show=show, quiet=rank > 0) as inputs,
    ):
        model, docs, queries, facts = inputs
        facts |= {name: value for name, value in options.items() if name in _RECORDED}
        facts["gramkernels"] = version("gramkernels")
        facts["backend"] = gramkernels.backend_for(
            next(p for p in model.parameters() if p.requires_grad)
        )
        for name, own in sources.items():
            facts[name] = {"sha256": fingerprint(own), "ids": [record.id for record in own]}
        rows, cols = ids_of(facts["docs"]["ids"]), ids_of(facts[list(sources)[-1]]["ids"])
        share = -(-sum(map(len, sources.values())) // size)
        with terminal.progress_bar(share, hidden=rank > 0) as advance:
            options = options | {"progress": advance}
            if top is not None and queries is not None:
                best = api.top_k(model, docs, queries, top, **options)
                lists = zip(cols, best.indices.tolist(), best.values.tolist(), strict=True)
                found = (
                    (query, place, i, rows[i], score)
                    for query, indices, scores in lists
                    for place, (i, score) in enumerate(zip(indices, scores, strict=True), 1)
                )
                if rank == 0:
                    outputs.write_table(
                        out, ["query", "rank", "doc", "id", "score"], found, overwrite
                    )
            elif outputs.is_table(out):
                gram = api.gram(model, docs, queries, **options)
                if rank == 0:
                    outputs.write_matrix(out, rows, cols, gram.tolist(), overwrite)
            else:
                api.write_gram(
                    out, model, docs, queries, overwrite=overwrite, facts=facts, **options
                )
    if rank == 0:
        what = f"each query's top {top}" if top else f"a {len(rows)} × {len(cols)} Gram"
        terminal.say(f"Saved {what} to {out}")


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
