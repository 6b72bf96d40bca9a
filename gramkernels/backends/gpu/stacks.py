"""Riemannion's two passes over the stacks T = [factor, momentum + gradient] of all layers at once.

Row s of `table` describes stack s: three addresses, its rows, and the two strides that all three
float32 tensors share.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from gramkernels.backends.gpu import tiles
from gramkernels.backends.gpu.launch import Launch, cdiv
from gramkernels.backends.interface import Stack
from gramkernels.memory import to_device


@triton.jit
def _places(
    entry: tl.tensor, rows: tl.tensor, cols: tl.tensor, rank: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """For a tile of T: its addresses and their mask, then those of the gradient."""
    first = cols[None, :] < rank
    own = tl.where(first, cols[None, :], cols[None, :] - rank)
    offsets = 4 * (rows[:, None] * tl.load(entry + 4) + own * tl.load(entry + 5))
    inside = (rows[:, None] < tl.load(entry + 3)) & (own < rank)
    held = tl.where(first, tl.load(entry), tl.load(entry + 1)) + offsets
    gradient = tl.load(entry + 2) + offsets
    held, gradient = held.to(tl.pointer_type(tl.float32)), gradient.to(tl.pointer_type(tl.float32))
    return held, inside, gradient, inside & (cols[None, :] >= rank)


@triton.jit
def _tile(entry: tl.tensor, rows: tl.tensor, cols: tl.tensor, rank: tl.tensor) -> tl.tensor:
    held, inside, gradient, added = _places(entry, rows, cols, rank)
    return tl.load(held, inside, 0.0) + tl.load(gradient, added, 0.0)


@triton.jit
def stack_gram_kernel(
    table: tl.tensor, rank: tl.tensor, out: tl.tensor,
    ROWS: tl.constexpr, COLS: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    """One tile of the lower triangle of one stack's T.T @ T, in float64, and its mirror image."""
    stack, size = tl.program_id(0).to(tl.int64), 2 * rank
    entry = table + 6 * stack
    if tl.program_id(2) > tl.program_id(1):
        return
    i = tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    j = tl.program_id(2) * COLS + tl.arange(0, COLS)
    total = tl.zeros((ROWS, COLS), tl.float64)
    for first in range(0, tl.load(entry + 3).to(tl.int32), DEPTH):
        rows = first + tl.arange(0, DEPTH)
        left, right = _tile(entry, rows, i, rank), _tile(entry, rows, j, rank)
        left, right = tl.trans(left.to(tl.float64)), right.to(tl.float64)
        total = tl.dot(left, right, total, input_precision="ieee", out_dtype=tl.float64)
    out += stack * size * size
    inside = (i[:, None] < size) & (j[None, :] <= i[:, None])
    tl.store(out + i[:, None] * size + j[None, :], total, inside)
    tl.store(out + j[None, :] * size + i[:, None], total, inside)


@triton.jit
def stack_update_kernel(
    table: tl.tensor, rank: tl.tensor, mixes: tl.tensor,
    ROWS: tl.constexpr, COLS: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    """Some whole rows of one stack's [factor, momentum] = T @ mix, in place."""
    stack, size = tl.program_id(1).to(tl.int64), 2 * rank
    entry = table + 6 * stack
    if tl.program_id(0) * ROWS >= tl.load(entry + 3):
        return
    rows, cols = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.arange(0, COLS)
    mixed = tl.zeros((ROWS, COLS), tl.float32)
    for first in range(0, size, DEPTH):
        shared = first + tl.arange(0, DEPTH)
        within = (shared[:, None] < size) & (cols[None, :] < size)
        mix = tl.load(mixes + (stack * size + shared[:, None]) * size + cols[None, :], within, 0.0)
        mixed = tl.dot(_tile(entry, rows, shared, rank), mix, mixed, input_precision="ieee")
    tl.debug_barrier()  # Every thread has read these rows before any overwrites them.
    held, inside, _, _ = _places(entry, rows, cols, rank)
    tl.store(held, mixed, inside)


def _table(stacks: Sequence[Stack]) -> Tensor:
    rows = [
        (*(t.data_ptr() for t in stack), len(stack.factor), *stack.factor.stride())
        for stack in stacks
    ]
    return to_device(rows, stacks[0].factor.device)


def stack_grams(stacks: Sequence[Stack]) -> Tensor:
    like = stacks[0].factor
    plan, rank = Launch(tiles.stack_gram_name(like.shape[1]), like, torch.float32), like.shape[1]
    out = like.new_empty(len(stacks), 2 * rank, 2 * rank, dtype=torch.float64)
    grid = len(stacks), cdiv(2 * rank, plan.tile.rows), cdiv(2 * rank, plan.tile.cols)
    plan(stack_gram_kernel, grid, _table(stacks), rank, out)
    return out


def stack_update(stacks: Sequence[Stack], mixes: Tensor) -> None:
    rank = stacks[0].factor.shape[1]
    plan = Launch(tiles.stack_name(rank), mixes, torch.float32)
    grid = cdiv(max(len(stack.factor) for stack in stacks), plan.tile.rows), len(stacks)
    plan(stack_update_kernel, grid, _table(stacks), rank, mixes)
