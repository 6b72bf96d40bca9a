"""Riemannion's two passes over the stacks T = [factor, momentum + gradient] of all layers at once.

Row s of `table` describes stack s: three addresses, its rows, and the two strides that all three
float32 tensors share.
"""

import triton
import triton.language as tl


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
    """One tile of one stack's T.T @ T, in float64."""
    stack, size = tl.program_id(0).to(tl.int64), 2 * rank
    entry = table + 6 * stack
    i = tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    j = tl.program_id(2) * COLS + tl.arange(0, COLS)
    total = tl.zeros((ROWS, COLS), tl.float64)
    for first in range(0, tl.load(entry + 3).to(tl.int32), DEPTH):
        rows = first + tl.arange(0, DEPTH)
        left, right = _tile(entry, rows, i, rank), _tile(entry, rows, j, rank)
        total += tl.sum(left.to(tl.float64)[:, :, None] * right.to(tl.float64)[:, None, :], 0)
    out += (stack * size + i[:, None]) * size + j[None, :]
    tl.store(out, total, (i[:, None] < size) & (j[None, :] < size))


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
