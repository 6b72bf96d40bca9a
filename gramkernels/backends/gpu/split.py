"""Writes a float32 matrix as float16 terms, hi + lo, which together keep 22 of its 24 bits."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from gramkernels.backends.gpu.launch import Launch, chip_of


@triton.jit
def split_kernel(
    x: tl.tensor, x_row: tl.tensor, width: tl.tensor, largest: tl.tensor, units: tl.tensor,
    out: tl.tensor, out_row: tl.tensor, out_term: tl.tensor,
    TERMS: tl.constexpr, LOW: tl.constexpr, COLS: tl.constexpr,
) -> None:  # fmt: skip
    """One row, divided by the power of two that brings its largest entry into [2^14, 2^15).

    Term number LOW is the low one, and the others are copies of the high one.
    """
    row = tl.program_id(0).to(tl.int64)
    x, out = x + row * x_row, out + row * out_row
    if largest is None:
        tops = tl.zeros((COLS,), tl.float32)
        for first in range(0, width, COLS):
            cols = first + tl.arange(0, COLS)
            tops = tl.maximum(tops, tl.abs(tl.load(x + cols, cols < width, 0.0).to(tl.float32)))
        top = tl.max(tops)
    else:
        top = tl.load(largest).to(tl.float32)
    exponent = tl.maximum(((top.to(tl.int32, bitcast=True) >> 23) & 255) - 14, 1)
    tl.store(units + row, (exponent << 23).to(tl.float32, bitcast=True))
    scale = ((254 - exponent) << 23).to(tl.float32, bitcast=True)
    for first in range(0, width, COLS):
        cols = first + tl.arange(0, COLS)
        values = tl.load(x + cols, cols < width, 0.0).to(tl.float32) * scale
        high = values.to(tl.float16)
        places = out + cols
        for term in tl.static_range(TERMS):
            if term == LOW:
                tl.store(places, (values - high.to(tl.float32)).to(tl.float16), cols < width)
            else:
                tl.store(places, high, cols < width)
            places += out_term


def can_split(device: torch.device) -> bool:
    return chip_of(device).has_bfloat16_units


def split(x: Tensor, out: Tensor, low: int, largest: Tensor | None = None) -> Tensor:
    units = x.new_empty(len(x), 1, dtype=torch.float32)
    args = x, x.stride(0), x.shape[1], largest, units, out, out.stride(1), out.stride(0)
    Launch("split", x, torch.float32)(split_kernel, (len(x),), *args, TERMS=len(out), LOW=low)
    return units
