"""Times candidate tiles on a GPU, each on a workload that its kernel dominates.

    python -m bench.gpu_tune [PATTERN] [--workers 12]

The workers compile the candidates side by side, and one process then times them. A candidate whose
result differs from that of the current tile is marked.
"""

import argparse
import itertools
import multiprocessing
import re
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import astuple
from functools import lru_cache, partial
from typing import NamedTuple
from unittest import mock

import torch
from torch import Tensor
from triton.testing import do_bench

from bench.inputs import Shape
from bench.measure import relative_error
from gramkernels.backends import trials
from gramkernels.backends.gpu import backend, tiles
from gramkernels.backends.gpu.tiles import TileShape
from gramkernels.backends.interface import Attention, Sweep
from gramkernels.layers.attention import Packing

Work = Callable[[], Tensor]
HALF, FULL = torch.bfloat16, torch.float32
_BATCH = Shape(48, 1, 1, (64, 1024))


def _randn(dtype: torch.dtype, *shape: int) -> Tensor:
    return torch.randn(shape, dtype=dtype, device="cuda")


def _bounds(shape: Shape = _BATCH) -> Tensor:
    return torch.tensor([0, *itertools.accumulate(shape.lengths())])


def attention(dtype: torch.dtype, heads: int, shared: int, size: int, result: int) -> Work:
    """The forward pass for result 0. Otherwise the whole backward pass, and its dq or dk."""
    packing = Packing(bounds := _bounds(), int(bounds[-1]))
    q, k, v = (_randn(dtype, int(bounds[-1]), n, size) for n in (heads, shared, shared))
    call = Attention(q, k, v, *packing.limits(q.device), size**-0.5, None, None)
    if not result:
        return lambda: backend.attend(call)[0]
    results, grad = backend.attend(call), torch.randn_like(q)
    return lambda: backend.attend_backward(call, results, grad)[result - 1]


def sweep(dtype: torch.dtype, rank: int, way: str) -> Work:
    bounds = _bounds(Shape(128, 1, 1, (64, 1024))).cuda()
    wide, thin = (_randn(dtype, int(bounds[-1]), n) for n in (8192, rank))
    out, weight = _randn(FULL, 128, rank, 8192), _randn(FULL, rank, 8192)
    projected = torch.zeros_like(thin, dtype=FULL)

    def work() -> Tensor:
        if way == "grouped":
            backend.grouped(bounds, [Sweep(wide, thin, None, out)])
        elif way == "project":
            backend.sweep(bounds, [Sweep(wide, weight=weight, projected=projected.zero_())])
            return projected
        else:
            backend.sweep(bounds, [Sweep(wide, thin.float(), weight, out, weight, projected)])
        return out

    return work


def gram(dtype: torch.dtype, rows: int, cols: int | None, width: int) -> Work:
    f = _randn(dtype, rows, width)

    def work() -> Tensor:
        sums = backend.sums(f, rows, cols, width)
        sums.add(f, f[:cols])
        return sums.result()

    return work


def eigh(size: int) -> Work:
    factors = _randn(torch.float64, 210, size, size)
    matrices = factors @ factors.mT
    return lambda: backend.eigh(matrices)[0]


def gate() -> Work:
    gates, ups, grad = _randn(HALF, 3, 16384, 6912)
    return lambda: backend.gate(gates, ups, "gelu_tanh", grad)[0]


def cross_entropy() -> Work:
    logits, targets = _randn(HALF, 2048, 262144), torch.arange(2048, device="cuda")
    return lambda: backend.cross_entropy(logits.clone(), targets, 1.0, None, backward=True)[0]


class Study(NamedTuple):
    tile: str
    dtype: torch.dtype
    make: Callable[[], Work]
    candidates: list[TileShape]


def grid(*values: list[int]) -> list[TileShape]:
    """Every tile from lists of rows, columns, depths, warps and stages."""
    return list(itertools.starmap(TileShape, itertools.product(*values)))


def studies() -> Iterator[Study]:
    for heads in (32, 8, 128), (4, 1, 256):
        for result, name in enumerate(["attend", "queries", "keys"]):
            half = grid([64], [32, 64], [0], [4], [1, 2]) + grid([128], [32, 64], [0], [8], [2])
            full = grid([64], [16, 32], [0], [4], [1]) + grid([32], [16, 32], [0], [4, 8], [1])
            for dtype, candidates in (HALF, half), (FULL, [*full, TileShape(128, 16, 0, 8, 1)]):
                make = partial(attention, dtype, *heads, result)
                yield Study(f"{name}{heads[2]}", dtype, make, candidates)
    for way, rank in itertools.product(["grouped", "sweep"], [16, 64]):
        half = grid([rank], [128], [32, 64], [4], [3, 4]) + grid(
            [rank], [256], [32, 64], [4, 8], [3]
        )
        yield Study(f"{way}{rank}", HALF, partial(sweep, HALF, rank, way), half)
    full = grid([16], [64, 128], [16, 32], [4], [3])
    yield Study("grouped16", FULL, partial(sweep, FULL, 16, "grouped"), full)
    half = grid([64, 128], [16], [64, 128], [4], [3, 4])
    yield Study("project16", HALF, partial(sweep, HALF, 16, "project"), half)
    half = grid([128], [128], [32, 64], [4, 8], [3, 4])
    yield Study("dot128", HALF, partial(gram, HALF, 1024, None, 1 << 16), half)
    full = grid([128], [128], [16, 32], [8], [2, 3]) + grid([64], [64], [32], [4], [2, 3])
    yield Study("dot128", FULL, partial(gram, FULL, 1024, None, 1 << 18), full)
    full = grid([64], [64], [16, 32, 64], [4], [3])
    yield Study("dot64", FULL, partial(gram, FULL, 128, None, 1 << 22), full)
    full = grid([32], [32], [32, 64], [1, 2, 4], [3])
    yield Study("dot32", FULL, partial(gram, FULL, 24, 8, 1 << 24), full)
    for size in 32, 64, 128:
        shapes = itertools.product([size // 8, size // 4], [size // 8, size // 4])
        candidates = [
            TileShape(rows, size, depth, max(rows * depth // 64, 1), 1) for rows, depth in shapes
        ]
        yield Study(f"jacobi{size}", FULL, partial(eigh, size), candidates)
    yield Study("gate", FULL, gate, grid([2, 8], [256, 1024], [0], [4], [1]))
    yield Study("cross_entropy", FULL, cross_entropy, grid([1], [8192, 16384], [0], [8, 32], [1]))


@lru_cache(1)
def _work(index: int) -> tuple[Study, Work]:
    study = list(studies())[index]
    torch.manual_seed(0)
    return study, study.make()


def _with_tile(index: int, tile: TileShape, action: Callable[[Work], object]) -> object:
    with mock.patch.object(trials, "_problem", return_value=None):
        study, work = _work(index)
        entry = {study.tile: (tile, tile)}
        with mock.patch.dict(tiles.TILES, entry), mock.patch.dict(tiles.HOPPER, entry):
            try:
                return action(work)
            except Exception as error:  # A tile may not fit the chip.
                return type(error).__name__


def _compile(task: tuple[int, TileShape]) -> None:
    _with_tile(*task, lambda work: work())


def _timed(expected: Tensor, work: Work) -> str:
    differs = " DIFFERS" * (not relative_error(work(), expected) < 1e-2)
    return f"{do_bench(work, warmup=1, rep=10, return_mode='median'):.3f}{differs}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("pattern", nargs="?", default="", help="for 'TILE DTYPE'")
    parser.add_argument("--workers", type=int, default=12)
    args = parser.parse_args()
    chosen = {
        index: list(
            dict.fromkeys([(tiles.TILES | tiles.HOPPER)[s.tile][s.dtype == FULL], *s.candidates])
        )
        for index, s in enumerate(studies())
        if re.search(args.pattern, f"{s.tile} {s.dtype}")
    }
    with ProcessPoolExecutor(args.workers, multiprocessing.get_context("spawn")) as pool:
        list(pool.map(_compile, [(index, tile) for index, own in chosen.items() for tile in own]))
    for index, own in chosen.items():
        expected = _with_tile(index, own[0], lambda work: work().clone())
        found = (f"{astuple(t)} {_with_tile(index, t, partial(_timed, expected))}" for t in own)
        print(*_work(index)[0][:2], "ms:", "; ".join(found).replace(", ", ","), flush=True)


if __name__ == "__main__":
    main()
