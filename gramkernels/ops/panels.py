"""Gram blocks from per-document outer products, a cache-sized panel at a time.

A panel holds one tile of every document's gradient. The sweep kernel fills it and the Gram
kernel reads it back from the cache, so the gradients never reach main memory whole.
"""

import math
from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor

from gramkernels.backends.interface import FusedSums, Kernels, Sums, Sweep
from gramkernels.memory import empty
from gramkernels.ops.batch import PackedSignals


def start_sums(kernels: Kernels, batches: Sequence[PackedSignals], width: int) -> Sums:
    """The zero block for documents with `width` features each."""
    cols = batches[1].docs if len(batches) > 1 else None
    return kernels.sums(batches[0].x, batches[0].docs, cols, width, batches[0].bounds[-1])


def panel_room(kernels: Kernels, batches: Sequence[PackedSignals]) -> int:
    """How many features of each document a panel can hold."""
    itemsize = kernels.panel_dtype(batches[0].x.dtype).itemsize
    return kernels.PANEL_BYTES // (itemsize * sum(batch.docs for batch in batches))


def new_panel(kernels: Kernels, batch: PackedSignals, width: int, *, exact: bool) -> Tensor:
    """(N, width), with rows an odd multiple of 16 apart: aligned, and spread over a cache's sets.

    An `exact` panel is float32, as a Kronecker factor applied to it would magnify rounding.
    """
    stride = (-(-width // 16) | 1) * 16
    dtype = torch.float32 if exact else kernels.panel_dtype(batch.x.dtype)
    return empty(batch.x, (batch.docs, stride), dtype)[:, :width]


def add_products(
    kernels: Kernels,
    sums: Sums,
    batches: Sequence[PackedSignals],
    sweeps: Sequence[Sweep],
    factor: Tensor | None = None,
) -> None:
    """Add the Gram of the sweeps' outer products (times `factor`, on the right) to `sums`.

    There is one sweep for each batch, with no `out`. Their projections are made on the way.
    """
    wide, thin = sweeps[0][:2]
    assert thin is not None
    m, n = thin.shape[1], wide.shape[1]
    if not m * n:
        return
    if sums.fuses and factor is None:
        cast(FusedSums, sums).add_sweep(batches[0].cu_seqlens, sweeps[0])
        return
    room = panel_room(kernels, batches)
    if factor is None:
        height, width = _tile(m, n, room, kernels.PANEL_COLUMNS)
    else:
        height, width = min(m, max(room // n, 1)), n
    panels = [
        new_panel(kernels, batch, height * width, exact=factor is not None) for batch in batches
    ]
    for row in range(0, m, height):
        for col in range(0, n, width):
            shape = min(height, m - row), min(width, n - col)
            filled = []
            for batch, sweep, panel in zip(batches, sweeps, panels, strict=True):
                out = panel[:, : shape[0] * shape[1]].unflatten(1, shape)
                kernels.sweep(batch.cu_seqlens, [_part(sweep, row, col, out)])
                filled.append(times(kernels, out, factor).flatten(1))
            sums.add(filled[0], filled[-1])


def times(kernels: Kernels, tensor: Tensor, factor: Tensor | None) -> Tensor:
    """tensor @ factor, over the last dimension."""
    if factor is None:
        return tensor
    return kernels.matmul(tensor.flatten(0, -2), factor.T).view(tensor.shape)


def _tile(m: int, n: int, room: int, step: int) -> tuple[int, int]:
    """A tile of about `room` entries of an (m, n) gradient. Square ones reread the least."""
    height = m if m <= 128 else min(m, max(math.isqrt(room) // 64, 1) * 64)
    widest = max(room // height // step, 1) * step
    panels = -(-n // widest)
    return height, min(n, -(-n // (panels * step)) * step)


def _part(sweep: Sweep, row: int, col: int, out: Tensor) -> Sweep:
    wide, thin, root, _, weight, projected = sweep
    assert thin is not None
    rows, cols = slice(row, row + out.shape[1]), slice(col, col + out.shape[2])
    root = None if root is None else root[rows, cols]
    if weight is None or row:
        return Sweep(wide[:, cols], thin[:, rows], root, out)
    return Sweep(wide[:, cols], thin[:, rows], root, out, weight[:, cols], projected)
