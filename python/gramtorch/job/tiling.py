"""Writes features to shards once, and then multiplies them a pair of bands at a time.

A band is up to 1,024 documents. It is read a panel at a time, which is a few columns of all its
documents, so a band may be far larger than memory. Across ranks, each panel goes to one rank, which
multiplies it for all the band's documents.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from torch import Tensor

from gramkernels.memory import float64_device, release, to_float64
from gramtorch.data.documents import Document
from gramtorch.job.sinks import Tile
from gramtorch.job.store import Store
from gramtorch.passes.budget import runs_within
from gramtorch.passes.gradients import Factors, Part
from gramtorch.sources.features import Features
from gramtorch.sources.shards import Shards

Band = Sequence[Document]

#: At this size a product does 500 operations for each byte that it reads.
BAND_DOCS = 1024


def tiled(features: Features, shards: Shards, store: Store | None) -> Iterator[Tile]:
    """Yield the store's tiles, and then compute the others. Existing shards are used."""
    engine, ranks, square = features.engine, features.engine.ranks, features.engine.queries is None
    finished = list[tuple[set[int], set[int]]]()
    for tile in store.tiles() if store else ():
        pair = set(tile.rows), set(tile.cols)
        finished += [pair, pair[::-1]] if tile.mirrored else [pair]
        yield tile
    rows = cols = _bands(features, engine.docs, [pair[0] for pair in finished])
    if engine.queries:
        cols = _bands(features, engine.queries, [pair[1] for pair in finished])
    todo: list[tuple[Band, Band]] = []
    for i, band in enumerate(rows):
        done = set[int]().union(*(others for own, others in finished if band[0].index in own))
        # The bands of many small appends share one tile, so files grow only with the appends.
        others = [d for own in (cols[:i] if square else cols) for d in own if d.index not in done]
        todo += [(band, own) for own in _runs(features, others)]
        todo += [(band, band)] * (square and band[0].index not in done)

    sharded = set().union(*ranks.all_gather(lambda: set(map(shards.id_of, shards.places))))
    wanted = {
        doc for pair in todo for band in pair for doc in band if shards.id_of(doc) not in sharded
    }
    missing = ([doc for doc in band if doc in wanted] for band in (rows if square else rows + cols))
    shares = map(features.share, missing)
    ranks.for_each((batch for docs in shares for batch in features.stream(docs)), shards.put)
    ranks.all_gather(shards.wait)
    release()
    for left, right in todo:
        other = None if left is right else right
        tile = _multiply(features, shards, left, other, square and other is not None)
        if store:
            ranks.on_first(partial(store.add, tile))
        yield tile


def _bands(features: Features, docs: list[Document], old: list[set[int]]) -> list[Band]:
    """Split documents into bands, so that each stored tile covers a band wholly or not at all."""
    sides = defaultdict(list)
    for number, side in enumerate(old):
        for index in side:
            sides[index].append(number)
    groups = defaultdict(list)
    for doc in docs:
        groups[tuple(sides[doc.index])].append(doc)
    new = groups.pop((), [])
    return [*groups.values(), *_runs(features, new)]


def _runs(features: Features, docs: list[Document]) -> Iterator[Band]:
    """Split new documents into bands. A factored block is read whole, which limits their tokens."""
    widths = [sum(block.shape) for block in features.schema.factored]
    token = max(widths, default=0) * features.schema.dtype.itemsize
    room = features.engine.budget.band_bytes
    return runs_within(docs, room, lambda doc: doc.length * token, BAND_DOCS)


def _multiply(
    features: Features, shards: Shards, rows: Band, cols: Band | None, mirrored: bool
) -> Tile:
    """Return the tile of two bands, or of one band with itself, on every rank."""
    ranks, schema = features.engine.ranks, features.schema
    sides = [rows] if cols is None else [rows, cols]
    own = [shards.own(side) for side in sides]
    orders = []
    for side, docs in zip(sides, own, strict=True):
        known = {doc.index: doc for doc in side}
        indices: list[list[int]] = ranks.all_gather(partial(list, [doc.index for doc in docs]))
        orders.append([known[i] for part in indices for i in part])

    panel = features.engine.budget.panel_bytes(ranks.size, shards.on_device)
    width = panel // (max(map(len, sides)) * schema.dtype.itemsize)
    width = min(width, -(-schema.width // ranks.size) + 15)
    parts: list[Any] = features.products.parts(max(width // 16 * 16, 16))
    parts += [None] * (-len(parts) % ranks.size)
    device, buffers = schema.like.device, 1 + shards.transfers.overlaps
    turns = [parts[start : start + ranks.size] for start in range(0, len(parts), ranks.size)]

    def read(i: int) -> list[list[tuple[Tensor, Tensor]]]:
        return [
            [shards.read(docs, part, (i % buffers, side, j)) for j, part in enumerate(turns[i])]
            for side, docs in enumerate(own)
        ]

    sums: dict[str, Tensor] = {}
    reads = shards.transfers.ahead(partial(read, i) for i in range(len(turns)))
    for turn, sides_pieces in zip(turns, reads, strict=True):
        panels = [[ranks.all_to_all(kind) for kind in zip(*p, strict=True)] for p in sides_pieces]
        if part := turn[ranks.rank]:
            term = features.products.of(part, *(_held(part, *p) for p in panels))
            total = sums.get(part.key)
            sums[part.key] = (
                to_float64(term) if total is None else total.add_(term.to(total.device))
            )
    ranks.all_reduce(sums, float64_device(device))
    tile = {name: total.to(schema.dtype).to(device) for name, total in sums.items()}
    return Tile.checked(orders[0], orders[-1], tile, mirrored)


def _held(part: Part, data: Tensor, lengths: Tensor) -> Tensor | Factors:
    if part.block is None:
        return data
    left, right = data.split(list(part.block.shape), 1)
    return Factors(left, right, [0, *lengths.flatten().cumsum(0).tolist()])
