"""Where a job's tiles go: a table, a file, each query's best documents, or ridge scores."""

import itertools
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

import gramkernels
from gramkernels.memory import float64_device, to_device
from gramtorch.data.documents import Document
from gramtorch.files import gramfile
from gramtorch.files.drafts import drafted
from gramtorch.sources.features import check_range

_CPU = torch.device("cpu")


class Tile(NamedTuple):
    """A block of the result for each key of `by`. A `mirrored` one stands for its transpose too."""

    rows: list[int]
    cols: list[int]
    parts: dict[str, Tensor]
    mirrored: bool = False

    @classmethod
    def checked(
        cls,
        rows: Sequence[Document],
        cols: Sequence[Document],
        parts: dict[str, Tensor],
        mirrored: bool,
    ) -> "Tile":
        for part in parts.values():
            check_range(part, rows)
        return cls([doc.index for doc in rows], [doc.index for doc in cols], parts, mirrored)

    def on_cpu(self) -> "Tile":
        return self._replace(parts={name: part.cpu() for name, part in self.parts.items()})


class Shape(NamedTuple):
    rows: int
    cols: int
    keys: list[str]
    like: Tensor  # the result's type and device

    @property
    def nbytes(self) -> int:
        return self.rows * self.cols * len(self.keys) * self.like.itemsize


def _blocks(
    tiles: Iterable[Tile], device: torch.device
) -> Iterator[tuple[str, Tensor, Tensor, Tensor]]:
    """Yield each tile's key, row indices, column indices and values, and its mirror image's."""
    for tile in tiles:
        rows, cols = to_device(tile.rows, device), to_device(tile.cols, device)
        for key, part in tile.parts.items():
            part = part.to(device)
            yield key, rows, cols, part
            if tile.mirrored:
                yield key, cols, rows, part.T


def table(shape: Shape, tiles: Iterable[Tile]) -> dict[str, Tensor]:
    parts = {key: shape.like.new_empty(shape.rows, shape.cols) for key in shape.keys}
    for key, rows, cols, values in _blocks(tiles, shape.like.device):
        parts[key][rows[:, None], cols] = values
    return parts


def write(
    path: Path, facts: Mapping[str, Any], shape: Shape, tiles: Iterable[Tile], overwrite: bool
) -> None:
    """Write a Gram file a tile at a time, which the safetensors library cannot do."""
    size = shape.like.itemsize
    entry = {"dtype": f"F{8 * size}", "shape": shape[:2], "data_offsets": [0, shape.nbytes]}
    header = json.dumps({"__metadata__": gramfile.FORMAT.metadata(facts), "gram": entry}).encode()
    header += b" " * (-len(header) % 8)
    with drafted(path, overwrite=overwrite) as draft, draft.open("wb") as file:
        start = file.write(len(header).to_bytes(8, "little") + header)
        for _, rows, cols, values in _blocks(tiles, _CPU):
            cols, order = cols.sort()
            ends = [0, *((cols.diff() > 1).nonzero()[:, 0] + 1).tolist(), len(cols)]
            runs = [(int(cols[a]), slice(a, b)) for a, b in itertools.pairwise(ends)]
            for row, line in zip(rows.tolist(), values[:, order].numpy(), strict=True):
                for first, run in runs:
                    file.seek(start + (row * shape.cols + first) * size)
                    file.write(line[run].tobytes())


class TopK(NamedTuple):
    """Each query's best documents, the most extreme first. `values` and `indices` are (Q, k)."""

    values: Tensor
    indices: Tensor

    def _repr_html_(self) -> str:
        """A table for notebooks, of up to 20 queries and 20 documents each."""
        pairs = zip(self.indices[:20, :20].tolist(), self.values[:20, :20].tolist(), strict=True)
        rows = (
            f"<tr><th>query {query}</th>"
            + "".join(f"<td><b>{i}</b><br>{value:+.3g}</td>" for i, value in zip(*own, strict=True))
            for query, own in enumerate(pairs)
        )
        return f"<table><caption>Documents and their scores</caption>{''.join(rows)}</table>"


def top(k: int, signs: Sequence[int], shape: Shape, tiles: Iterable[Tile]) -> list[TopK]:
    """Return each column's k highest entries for a sign of 1, and its k lowest for -1."""
    starts = (shape.like.new_full((shape.cols, k), -sign * torch.inf) for sign in signs)
    found = [TopK(best, torch.zeros_like(best, dtype=torch.int64)) for best in starts]
    for _, rows, cols, block in _blocks(tiles, shape.like.device):
        for sign, (best, indices) in zip(signs, found, strict=True):
            values = torch.cat([best[cols], block.T.to(best)], 1)
            names = torch.cat([indices[cols], rows.expand(len(cols), -1)], 1)
            best[cols], chosen = values.topk(k, largest=sign > 0)
            indices[cols] = names.gather(1, chosen)
    return found


def copying(rows: Sequence[int], out: Tensor, tiles: Iterable[Tile]) -> Iterator[Tile]:
    """Yield the tiles of documents with queries, and on the way copy some `rows` to `out`."""
    places = {row: place for place, row in enumerate(rows)}
    for tile in tiles:
        if found := [(i, places[row]) for i, row in enumerate(tile.rows) if row in places]:
            sources, targets = to_device(found, out.device).T
            out[targets[:, None], to_device(tile.cols, out.device)] = tile.parts[""].to(out)[
                sources
            ]
        yield tile


def row_means(shape: Shape, tiles: Iterable[Tile]) -> list[Tile]:
    """Return a tile of one column, with the mean of each row that the tiles cover."""
    sums, seen = shape.like.new_zeros(shape.rows), set[int]()
    for _, rows, _, values in _blocks(tiles, sums.device):
        sums[rows] += values.sum(1)
        seen.update(rows.tolist())
    return [Tile(sorted(seen), [0], {"": sums[sorted(seen), None] / shape.cols})]


def ridge(
    members: Sequence[int],
    subsets: list[list[int]],
    lambda0: Tensor,
    shape: Shape,
    tiles: Iterable[Tile],
) -> Tensor:
    """Return (K, L, N) ridge scores from tiles whose columns are the subsets' `members`.

    Tiles are held only until all the members' own rows have come.
    """
    like = shape.like.to(float64_device(shape.like.device))
    places = torch.full((shape.rows,), -1, device=like.device)
    places[list(members)] = torch.arange(len(members), device=like.device)
    block, missing = like.new_empty(len(members), len(members)), len(members) ** 2
    blocks, waiting = _blocks(tiles, like.device), []
    for early in blocks:
        waiting.append(early)
        _, rows, cols, values = early
        inside = places[rows] >= 0
        block[places[rows[inside], None], cols] = values.to(block)[inside]
        if not (missing := missing - int(inside.sum()) * len(cols)):
            break
    x = block.new_zeros(len(subsets), len(lambda0), len(members), dtype=torch.float64)
    for weights, subset in zip(x, subsets, strict=True):
        own = places[subset]
        weights.index_add_(
            1, own, gramkernels.ridge_solve(block[own][:, own][None], lambda0)[0].double()
        )
    scores = block.new_zeros(len(subsets), len(lambda0), shape.rows)
    for _, rows, cols, values in itertools.chain(waiting, blocks):
        scores[:, :, rows] += (x[:, :, cols] @ values.T.to(x)).to(scores)
    return scores.to(shape.like.device)
