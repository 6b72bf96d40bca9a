"""Writes a float32 matrix as float16 terms, hi + lo, which together keep 22 of its 24 bits."""

from functools import partial

import torch
import triton
import triton.language as tl
from torch import Tensor

from gramkernels.backends.gpu import plain
from gramkernels.backends.gpu.kernels import load_tile
from gramkernels.backends.gpu.launch import Launch, cdiv
from gramkernels.backends.gpu.variants import mimic, near, spanning, variant
from gramkernels.backends.trials import passes


@triton.jit(do_not_specialize=["count"])
def split_kernel(
    x: tl.tensor, x_row: tl.tensor, count: tl.tensor, width: tl.tensor,
    largest: tl.tensor, units: tl.tensor, out: tl.tensor, out_row: tl.tensor, out_term: tl.tensor,
    TERMS: tl.constexpr, LOW: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr,
) -> None:  # fmt: skip
    """Some rows, each divided by the power of two that brings its largest entry into [2^14, 2^15).

    Term number LOW is the low one, and the others are copies of the high one.
    """
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    tops = tl.zeros((ROWS, COLS), tl.float32)
    if largest is None:
        for first in range(0, width, COLS):
            values = load_tile(x, rows, x_row, count, first + tl.arange(0, COLS), 1, width)
            tops = tl.maximum(tops, tl.abs(values.to(tl.float32)))
        top = tl.max(tops, 1)
    else:
        top = tl.zeros((ROWS,), tl.float32) + tl.load(largest)
    exponents = tl.maximum(((top.to(tl.int32, bitcast=True) >> 23) & 255) - 14, 1)
    tl.store(units + rows, (exponents << 23).to(tl.float32, bitcast=True), rows < count)
    scales = ((254 - exponents) << 23).to(tl.float32, bitcast=True)[:, None]
    for first in range(0, width, COLS):
        cols = first + tl.arange(0, COLS)
        scaled = load_tile(x, rows, x_row, count, cols, 1, width).to(tl.float32) * scales
        high, inside = scaled.to(tl.float16), (rows[:, None] < count) & (cols[None, :] < width)
        places = out + rows[:, None].to(tl.int64) * out_row + cols[None, :]
        for term in tl.static_range(TERMS):
            if term == LOW:
                tl.store(places, (scaled - high.to(tl.float32)).to(tl.float16), inside)
            else:
                tl.store(places, high, inside)
            places += out_term


def split(x: Tensor, out: Tensor, low: int, largest: Tensor | None = None) -> Tensor:
    plan = Launch("split", x, torch.float32)
    key = plan.key(len(out), low, variant(x, out[0]), variant(out[:, 0]), largest is None)
    if passes("The split's kernel", key, partial(_try, plan, x, out, low, largest)):
        return _launch(plan, x, out, low, largest)
    return plain.split(x, out, low, largest)


def _launch(plan: Launch, x: Tensor, out: Tensor, low: int, largest: Tensor | None) -> Tensor:
    units = x.new_empty(len(x), 1, dtype=torch.float32)
    args = x, x.stride(0), *x.shape, largest, units, out, out.stride(1), out.stride(0)
    plan(split_kernel, (cdiv(len(x), plan.tile.rows),), *args, TERMS=len(out), LOW=low)
    return units


def _try(
    plan: Launch, x: Tensor, out: Tensor, low: int, largest: Tensor | None
) -> list[tuple[Tensor, Tensor]]:
    shape = spanning(plan.tile.rows), near(spanning(plan.tile.cols), x.shape[1])
    x, ours, theirs = mimic(x, *shape), mimic(out, len(out), *shape), mimic(out, len(out), *shape)
    largest = None if largest is None else x.abs().max().float()
    units = _launch(plan, x, ours, low, largest), plain.split(x, theirs, low, largest)
    return [units, (ours.float().sum(0), theirs.float().sum(0))]
