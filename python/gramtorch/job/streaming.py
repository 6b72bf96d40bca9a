"""One side stays in memory, a group at a time, while the other's gradients stream past it."""

from collections.abc import Callable, Iterable, Iterator, Sequence

from gramtorch.data.documents import Document
from gramtorch.job.features import Features, Tile
from gramtorch.passes.budget import runs_within
from gramtorch.passes.gradients import Gradients


def in_memory(
    features: Features, held: Gradients, queries: Sequence[Document] | None
) -> Iterator[Tile]:
    """With all the documents' gradients `held`. Queries stream past them."""
    rows = features.prepare(held)
    if queries is None:
        yield _tile(features, rows, None, False)
    else:
        yield from (_tile(features, rows, cols, False) for cols in features.stream(queries))


def streamed(
    features: Features,
    rows: Sequence[Sequence[Document]],
    cols: Sequence[Document] | None,
    keep: Callable[[Tile], None] = lambda tile: None,
) -> Iterator[Tile]:
    """`rows` are runs of documents, taken in turn. With no `cols` there is one, against itself.

    Every rank holds the group, and streams its own share. It calls `keep` with its own tiles.
    """
    team, done = features.engine.team, 0

    def tiles(group: Sequence[Document], runs: Iterable[Sequence[Document]]) -> Iterator[Tile]:
        held = features.gather(group)
        if cols is None and team.rank == 0:
            yield _tile(features, held, None, False)
        for run in runs:
            for batch in features.stream(team.share(run, lambda doc: doc.length)):
                keep(tile := _tile(features, batch, held, cols is None))
                yield tile

    room = features.engine.budget.group_room
    for group in runs_within(cols or rows[0], room, features.schema.nbytes) if any(rows) else ():
        done += len(group)
        work = tiles(group, rows if cols else [rows[0][done:]])
        yield from team.collect(work if team.size == 1 else map(Tile.on_cpu, work))


def _tile(features: Features, rows: Gradients, cols: Gradients | None, mirrored: bool) -> Tile:
    return Tile.checked(rows.docs, (cols or rows).docs, features.products(rows, cols), mirrored)
