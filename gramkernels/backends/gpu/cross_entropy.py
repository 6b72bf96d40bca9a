"""The margin loss of rows of logits, which it overwrites with their gradients."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from gramkernels.backends.gpu.attention import tanh
from gramkernels.backends.gpu.launch import Launch

# The gradient is stored times this, so that small probabilities stay within float16's range.
_GAIN = tl.constexpr(256.0)


@triton.jit
def _transformed(raw: tl.tensor, scale: tl.tensor, cap: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The logits as the softmax sees them, and the cap's derivative."""
    logits, slopes = raw.to(tl.float32) * scale, 1.0
    if cap is not None:
        squashed = tanh(logits / cap)
        logits, slopes = cap * squashed, 1 - squashed * squashed
    return logits, slopes


@triton.jit(do_not_specialize=["targets"])
def cross_entropy_kernel(
    logits: tl.tensor, width: tl.tensor, targets: tl.tensor, scale: tl.tensor, cap: tl.tensor,
    losses: tl.tensor, BACKWARD: tl.constexpr, COLS: tl.constexpr,
) -> None:  # fmt: skip
    """One row. The target is left out of the sum, so no digits cancel when it is all but sure."""
    row = tl.program_id(0).to(tl.int64)
    logits, target = logits + row * width, tl.load(targets + row).to(tl.int32)
    chosen = _transformed(tl.load(logits + target), scale, cap)[0]
    top, others = -1e30, 0.0
    for first in range(0, width, COLS):
        cols = first + tl.arange(0, COLS)
        values = _transformed(tl.load(logits + cols, cols < width, 0.0), scale, cap)[0]
        values = tl.where((cols < width) & (cols != target), values, -float("inf"))
        new = tl.maximum(top, tl.max(values))
        others, top = others * tl.exp(top - new) + tl.sum(tl.exp(values - new)), new
    tl.store(losses + row, tl.log(others) + (top - chosen))
    if BACKWARD:
        tl.debug_barrier()  # Every thread has read the target's logit before one overwrites it.
        gain = _GAIN / tl.maximum(others, 1.0)
        # From the end, which is the part that the cache still holds.
        for step in range(0, width, COLS):
            cols = (tl.cdiv(width, COLS) - 1) * COLS - step + tl.arange(0, COLS)
            values, slopes = _transformed(tl.load(logits + cols, cols < width, 0.0), scale, cap)
            pull = tl.where(cols == target, -_GAIN, tl.exp(values - top) * gain)
            tl.store(logits + cols, pull * slopes, cols < width)


def cross_entropy(
    logits: Tensor, targets: Tensor, scale: float, cap: float | None, *, backward: bool
) -> tuple[Tensor, float]:
    losses = logits.new_empty(len(logits), dtype=torch.float32)
    args = logits, logits.shape[1], targets, scale, cap, losses
    plan = Launch("cross_entropy", logits, torch.float32)
    plan(cross_entropy_kernel, (len(logits),), *args, BACKWARD=backward)
    return losses, scale / _GAIN.value
