"""Exact extremes from a sketched index: estimate every entry, and rescore those that could count.

A sketch of width w estimates ⟨g, q⟩ with a standard error of about ‖g‖ ‖q‖ / √w.
"""

import logging
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from gramkernels import gram
from gramtorch.job.run import Job
from gramtorch.job.sinks import Tile

# A document is rescored if it is within so many standard errors of the k-th best exact score. One
# that belongs among the best is then missed less than once in 160 times.
_ERRORS = 2.5


def rescored(
    job: Job, k: int, signs: Sequence[int], pooled: bool, also: Sequence[int]
) -> Iterator[Tile]:
    """Yield exact tiles for every document that may be among a query's k best.

    Args:
        signs: 1 for the highest scores, -1 for the lowest, or both.
        pooled: rank by the mean over the queries instead.
        also: more documents to yield.
    """
    nbytes = 5 * job.shape.nbytes
    estimates, errors = _estimate(job, nbytes, pooled)
    estimates = torch.cat([sign * estimates for sign in signs], 1)
    bounds = estimates + _ERRORS * errors.repeat(1, len(signs))
    exact = torch.zeros(job.shape[:2], dtype=estimates.dtype, device="cpu")

    def noted(tile: Tile) -> Tile:
        exact[torch.tensor(tile.rows, device="cpu")[:, None], tile.cols] = tile.parts[""].cpu()
        return tile

    def tiles(rows: Tensor) -> Iterator[Tile]:
        if not len(rows):
            return
        if job.ranks.rank == 0:
            logging.getLogger("gramtorch").info("Rescoring %d documents exactly.", len(rows))
        part = Job(job.source.exactly(rows.tolist()))
        with part.resources:
            yield from map(noted, part.tiles(*part.plan(nbytes)))

    # The first round finds a k-th score to beat, and the second takes all that might beat it.
    first = estimates.topk(min(2 * k, len(exact)), 0).indices.flatten()
    first = torch.cat([first, first.new_tensor(also)]).unique()
    yield from tiles(first)
    known = exact[first].mean(1, keepdim=True) if pooled else exact[first]
    to_beat = torch.cat([sign * known for sign in signs], 1).topk(k, 0).values[-1]
    yield from tiles((bounds > to_beat).any(1).index_fill_(0, first, False).nonzero()[:, 0])


def _estimate(job: Job, nbytes: int, pooled: bool) -> tuple[Tensor, Tensor]:
    """Return the sketches' estimates and their standard errors, on the CPU and on every rank."""
    features, queries = job.source.features(job.plan(nbytes)[1]), job.engine.queries or []
    assert features.sketch
    held, dtype = features.gather(queries), features.schema.dtype
    order = torch.tensor([doc.index for doc in held.docs], device="cpu").argsort()
    columns = held.dense.mean(0, keepdim=True) if pooled else held.dense[order]
    estimates = torch.empty(job.shape.rows, len(columns), dtype=dtype, device="cpu")
    norms = torch.empty(job.shape.rows, dtype=dtype, device="cpu")
    parts = (
        (
            [doc.index for doc in own.docs],
            gram(own.dense, columns).cpu(),
            own.dense.norm(dim=1).cpu(),
        )
        for own in features.stream(features.share(job.engine.docs))
    )
    for rows, products, lengths in job.ranks.gather_stream(parts):
        estimates[rows], norms[rows] = products, lengths
    variances = norms.outer(columns.norm(dim=1).cpu()).square_().addcmul_(estimates, estimates)
    return estimates, variances.div_(columns.shape[1]).sqrt_().mul_(features.sketch.error)
