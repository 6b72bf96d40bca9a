"""The outer products of many layers in one launch, which a table describes."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial

import torch
import triton
import triton.language as tl
from torch import Tensor

from gramkernels.backends.gpu import products, tiles
from gramkernels.backends.gpu.kernels import load_tile
from gramkernels.backends.gpu.launch import TYPES, Launch, cdiv, shared_dtype
from gramkernels.backends.gpu.variants import mimic, spanning, variant
from gramkernels.backends.interface import Sweep
from gramkernels.backends.trials import passes, samples
from gramkernels.memory import to_device

_FIELDS = tl.constexpr(9)


@triton.jit
def _matrix(
    entry: tl.tensor, TYPE: tl.constexpr, STEP: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """An address, a row stride and a width. The table counts the last two in STEPs of elements.

    That is how the compiler learns that it may move STEP elements at once.
    """
    address = tl.load(entry).to(tl.pointer_type(TYPE))
    if STEP > 1:
        address = tl.multiple_of(address, 16)
    return address, tl.load(entry + 1) * STEP, tl.load(entry + 2).to(tl.int32) * STEP


@triton.jit(do_not_specialize=["cu_seqlens", "count", "tile_count"])
def grouped_kernel(
    cu_seqlens: tl.tensor, table: tl.tensor, count: tl.tensor, tile_count: tl.tensor,
    out: tl.tensor, out_doc: tl.tensor,
    WIDE: tl.constexpr, WIDE_STEP: tl.constexpr, THIN: tl.constexpr, THIN_STEP: tl.constexpr,
    ROWS: tl.constexpr, COLS: tl.constexpr, DEPTH: tl.constexpr,
    OPERAND: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    """One tile of one document's root * (thin.T @ wide), for one of `count` products.

    A row of `table` has the number of the product's first tile, the `_matrix` of wide and of thin,
    the root's address or zero, and the product's first column in `out`.
    """
    doc, number = tl.program_id(0) // tile_count, tl.program_id(0) % tile_count
    index = -1
    for first in range(0, count, 32):
        entries = first + tl.arange(0, 32)
        firsts = tl.load(table + entries * _FIELDS, entries < count, tile_count)
        index += tl.sum((firsts <= number).to(tl.int32))
    entry = table + index * _FIELDS
    number -= tl.load(entry).to(tl.int32)
    wide, wide_row, n = _matrix(entry + 1, WIDE, WIDE_STEP)
    thin, thin_row, m = _matrix(entry + 4, THIN, THIN_STEP)
    cols = number % tl.cdiv(n, COLS) * COLS + tl.arange(0, COLS)
    rows = number // tl.cdiv(n, COLS) * ROWS + tl.arange(0, ROWS)
    start = tl.load(cu_seqlens + doc)
    length = (tl.load(cu_seqlens + doc + 1) - start).to(tl.int32)
    thin, wide = thin + start * thin_row, wide + start * wide_row

    tile = tl.zeros((COLS, ROWS), tl.float32)  # It is transposed, as in the sweep kernel.
    for first in range(0, length, DEPTH):
        tokens = first + tl.arange(0, DEPTH)
        u = load_tile(thin, tokens, thin_row, length, rows, 1, m).to(OPERAND)
        v = load_tile(wide, tokens, wide_row, length, cols, 1, n).to(OPERAND)
        tile = tl.dot(tl.trans(v), u, tile, input_precision=PRECISION)

    tile, root = tl.trans(tile), tl.load(entry + 7)
    if root != 0:
        tile *= load_tile(root.to(tl.pointer_type(tl.float32)), rows, n, m, cols, 1, n)
    out += doc.to(tl.int64) * out_doc + tl.load(entry + 8) * WIDE_STEP
    inside = (rows[:, None] < m) & (cols[None, :] < n)
    tl.store(out + rows[:, None].to(tl.int64) * n + cols[None, :], tile, inside)


def grouped(cu_seqlens: Tensor, sweeps: Sequence[Sweep]) -> None:
    """Sweeps whose inputs have the same two types share a launch."""
    groups = defaultdict(list)
    for sweep in sweeps:
        assert sweep.thin is not None
        groups[sweep.wide.dtype, sweep.thin.dtype].append(sweep)
    for types, group in groups.items():
        launch = _Grouped(group)
        key = launch.plan.key(types, launch.steps, variant(launch.out))
        if passes("The grouped kernel", key, partial(_try, launch)):
            launch(cu_seqlens, group)
        else:
            products.sweep(cu_seqlens, group)


def _step(matrices: Sequence[Tensor], others: int = 0) -> int:
    """8 if every row of these starts and ends on a multiple of 8 elements, and otherwise 1."""
    for matrix in matrices:
        others |= matrix.data_ptr() // matrix.itemsize | matrix.stride(0) | matrix.shape[1]
    return 1 if others % 8 else 8


class _Grouped:
    """The variant of the kernel that a group of sweeps needs."""

    def __init__(self, sweeps: Sequence[Sweep]) -> None:
        wides, thins, _, outs, _, _ = zip(*sweeps, strict=True)
        self.types, self.rank = (wides[0].dtype, thins[0].dtype), max(t.shape[1] for t in thins)
        name = tiles.sized_name("grouped", self.rank, 16, 64)
        self.plan = Launch(name, wides[0], shared_dtype(wides[0], thins[0]))
        columns, self.out = 0, outs[0].as_strided((1, 0), (outs[0].stride(0), 1))
        for out in outs:
            columns |= out.storage_offset() - outs[0].storage_offset()
        self.steps = _step(wides, columns), _step(thins)

    def __call__(self, cu_seqlens: Tensor, sweeps: Sequence[Sweep]) -> None:
        tile, first, rows, tile_count = self.plan.tile, sweeps[0].out, [], 0
        assert first is not None
        for wide, thin, root, out, _, _ in sweeps:
            assert thin is not None
            assert out is not None
            row = [tile_count]
            for matrix, step in zip((wide, thin), self.steps, strict=True):
                row += matrix.data_ptr(), matrix.stride(0) // step, matrix.shape[1] // step
            column = out.storage_offset() - first.storage_offset()
            rows.append([*row, 0 if root is None else root.data_ptr(), column // self.steps[0]])
            tile_count += cdiv(thin.shape[1], tile.rows) * cdiv(wide.shape[1], tile.cols)
        self.plan(
            grouped_kernel,
            (len(first) * tile_count,),
            *(cu_seqlens, to_device(rows, first.device), len(rows), tile_count),
            *(first, first.stride(0)),
            WIDE=TYPES[self.types[0]],
            WIDE_STEP=self.steps[0],
            THIN=TYPES[self.types[1]],
            THIN_STEP=self.steps[1],
            **self.plan.arithmetic(split=True),
        )


def _try(launch: _Grouped) -> list[tuple[Tensor, Tensor]]:
    plan, tokens = launch.plan, launch.plan.filling_length + 2
    rank, width = plan.tile.rows, spanning(plan.tile.cols) // 8 * 8 + 8
    (wide,) = samples(plan.device, launch.types[0], (tokens, width))
    (thin,) = samples(plan.device, launch.types[1], (tokens, rank))
    (root,) = samples(plan.device, torch.float32, (rank, width))
    out = mimic(launch.out, 2, 2 * rank * width).unflatten(1, (2, rank, width))
    sweeps = [Sweep(wide, thin, None, out[:, 0]), Sweep(wide, thin, root, out[:, 1])]
    launch(to_device([0, 1, tokens], plan.device), sweeps)
    plain = torch.stack([thin[s].float().T @ wide[s].float() for s in (slice(1), slice(1, None))])
    return [(out[:, 0], plain), (out[:, 1], plain * root)]
