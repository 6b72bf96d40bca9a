"""One side stays in memory, a group at a time, while the other's gradients stream past it."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence

from gramkernels.memory import release
from gramtorch.data.documents import Document
from gramtorch.job import tiling
from gramtorch.job.sinks import Tile
from gramtorch.passes.budget import runs_within
from gramtorch.passes.gradients import Gradients
from gramtorch.sources.features import Features


def in_memory(
    features: Features, held: Gradients, queries: Sequence[Document] | None
) -> Iterator[Tile]:
    """Yield the tiles when all the documents' gradients are `held`. Queries stream past them."""
    rows = features.prepare(held)
    if queries is None:
        yield from _square(features, rows)
    else:
        for cols in features.stream(queries):
            yield from _strips(features, rows, cols, False)


def streamed(
    features: Features,
    rows: Sequence[Sequence[Document]],
    cols: Sequence[Document] | None,
    keep: Callable[[Tile], None] = lambda tile: None,
) -> Iterator[Tile]:
    """Hold the columns a group at a time, and yield their tiles as the rows stream past.

    `rows` are runs of documents, taken in turn. With no `cols` there is one run, which is
    multiplied with itself. Every rank holds the group, streams its own share of the rows, and calls
    `keep` with its own tiles.
    """
    ranks, done = features.engine.ranks, 0

    def tiles(group: Sequence[Document], runs: Iterable[Sequence[Document]]) -> Iterator[Tile]:
        held = features.gather(group)
        release()
        if cols is None and ranks.rank == 0:
            yield from _square(features, held)
        for run in runs:
            for batch in features.stream(features.share(run)):
                for tile in _strips(features, batch, held, cols is None):
                    keep(tile)
                    yield tile

    room = features.engine.budget.group_room
    for group in runs_within(cols or rows[0], room, features.schema.nbytes) if any(rows) else ():
        done += len(group)
        work = tiles(group, rows if cols else [rows[0][done:]])
        yield from ranks.gather_stream(work if ranks.size == 1 else map(Tile.on_cpu, work))


def _square(features: Features, held: Gradients) -> Iterator[Tile]:
    """Yield the tiles of these documents with themselves, a pair of bands at a time."""
    for rows, cols in itertools.combinations_with_replacement(held.bands(tiling.BAND_DOCS), 2):
        yield _tile(features, rows, None if cols is rows else cols, cols is not rows)


def _strips(features: Features, rows: Gradients, cols: Gradients, mirrored: bool) -> Iterator[Tile]:
    """Yield tiles that span all of `cols`, each no larger than that of two bands."""
    for band in rows.bands(max(tiling.BAND_DOCS**2 // len(cols.docs), 1)):
        yield _tile(features, band, cols, mirrored)


def _tile(features: Features, rows: Gradients, cols: Gradients | None, mirrored: bool) -> Tile:
    return Tile.checked(rows.docs, (cols or rows).docs, features.products(rows, cols), mirrored)
