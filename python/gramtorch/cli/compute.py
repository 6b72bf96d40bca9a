"""From records to a Gram on disk, in one process or under torchrun."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch.distributed as dist

import gramkernels
from gramtorch.cli import models, outputs, terminal
from gramtorch.cli.encoding import Encoded, placed_errors
from gramtorch.cli.records import Record, fingerprint, ids_of
from gramtorch.job import api


def run(
    choice: models.Choice,
    sources: dict[str, list[Record]],
    out: Path,
    recorded: dict[str, Any],
    top: int | None = None,
    overwrite: bool = False,
    **options: Any,
) -> dict[str, Any]:
    """`sources` has "docs" and maybe "queries". Returns the facts, `recorded` options included."""
    with _ranks(options.get("timeout", 600)) as (rank, size):
        model, tokenizer, facts = models.load(choice)
        facts |= recorded | {"gramkernels": version("gramkernels")}
        facts["backend"] = gramkernels.backend_for(next(model.parameters()))
        for name, own in sources.items():
            facts[name] = {"sha256": fingerprint(own), "ids": [record.id for record in own]}
        sides: Any = [
            Encoded(tokenizer, own, model, recorded.get("truncate", False))
            for own in sources.values()
        ]
        rows, cols = ids_of(facts["docs"]["ids"]), ids_of(facts[list(sources)[-1]]["ids"])
        share = -(-sum(map(len, sides)) // size)
        with placed_errors(sources), terminal.progress_bar(share, hidden=rank > 0) as advance:
            options |= recorded | {"progress": advance}
            if top is not None:
                best = api.top_k(model, sides[0], sides[1], top, **options)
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
                gram = api.gram(model, *sides, **options)
                if rank == 0:
                    outputs.write_matrix(out, rows, cols, gram.tolist(), overwrite)
            else:
                api.write_gram(out, model, *sides, overwrite=overwrite, facts=facts, **options)
    if rank == 0:
        what = f"each query's top {top}" if top else f"a {len(rows)} × {len(cols)} Gram"
        terminal.say(f"Saved {what} to {out}")
    return facts


@contextmanager
def _ranks(timeout: float) -> Iterator[tuple[int, int]]:
    """This process's rank, and their number."""
    if not {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= os.environ.keys():
        yield 0, 1
        return
    dist.init_process_group("gloo", timeout=timedelta(seconds=max(timeout, 60)))
    try:
        yield dist.get_rank(), dist.get_world_size()
    finally:
        dist.destroy_process_group()
