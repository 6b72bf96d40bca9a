"""RMS norms, rotary embeddings and gated activations, each in one pass, computed in float32."""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from gramkernels.backends.gpu.kernels import load_tile
from gramkernels.backends.gpu.launch import Launch, cdiv, power_of_two
from gramkernels.backends.gpu.tiles import TileShape


def _whole_rows(name: str, like: Tensor, width: int, entries: int) -> Launch:
    """A launch whose tiles span rows of `width`, and have about so many `entries`."""
    return Launch(name, like, torch.float32, _spanning(power_of_two(width), entries))


@functools.cache
def _spanning(cols: int, entries: int) -> TileShape:
    return TileShape(max(entries // cols, 1), cols, 0, min(max(cols // 512, 4), 16), 1)


@triton.jit(do_not_specialize=["count"])
def rms_norm_kernel(
    x: tl.tensor, weight: tl.tensor, grad: tl.tensor, out: tl.tensor,
    count: tl.tensor, width: tl.tensor, eps: tl.tensor, offset: tl.tensor,
    ROWS: tl.constexpr, COLS: tl.constexpr,
) -> None:  # fmt: skip
    """Some rows of (offset + weight) * x / rms(x), or with a `grad`, of its gradient at x."""
    rows, cols = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.arange(0, COLS)
    values = load_tile(x, rows, width, count, cols, 1, width).to(tl.float32)
    gains = (tl.load(weight + cols, cols < width, 0.0).to(tl.float32) + offset)[None, :]
    inverse = tl.rsqrt(tl.sum(values * values, 1) / width + eps)[:, None]
    values *= inverse
    if grad is None:
        values *= gains
    else:
        pull = load_tile(grad, rows, width, count, cols, 1, width).to(tl.float32) * gains
        values = (pull - values * (tl.sum(pull * values, 1) / width)[:, None]) * inverse
    inside = (rows[:, None] < count) & (cols[None, :] < width)
    tl.store(out + rows[:, None].to(tl.int64) * width + cols[None, :], values, inside)


def rms_norm(
    x: Tensor, weight: Tensor, eps: float, offset: float, grad: Tensor | None, out: Tensor
) -> None:
    width = weight.shape[0]
    plan, count = _whole_rows("rms_norm", x, width, 2048), x.numel() // width
    args = x, weight, grad, out, count, width, eps, offset
    plan(rms_norm_kernel, (cdiv(count, plan.tile.rows),), *args)


@triton.jit(do_not_specialize=["count"])
def rotate_kernel(
    x: tl.tensor, x_token: tl.tensor, x_head: tl.tensor, cos: tl.tensor, sin: tl.tensor,
    out: tl.tensor, count: tl.tensor, HEADS: tl.constexpr, HALF: tl.constexpr,
    BACKWARD: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr,
) -> None:  # fmt: skip
    """Some of `count` head vectors [u, v], as [u, v] * cos + [-v, u] * sin, or its transpose."""
    rows = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None]
    cols = tl.arange(0, COLS)[None, :]
    inside, tokens = (rows < count) & (cols < HALF), (rows // HEADS).to(tl.int64)
    x += tokens * x_token + (rows % HEADS).to(tl.int64) * x_head + cols
    u, v = tl.load(x, inside).to(tl.float32), tl.load(x + HALF, inside).to(tl.float32)
    cos, sin = cos + tokens * (2 * HALF) + cols, sin + tokens * (2 * HALF) + cols
    to_u, to_v = -tl.load(sin, inside).to(tl.float32), tl.load(sin + HALF, inside).to(tl.float32)
    if BACKWARD:
        to_u, to_v = to_v, to_u
    out += rows.to(tl.int64) * (2 * HALF) + cols
    tl.store(out, u * tl.load(cos, inside).to(tl.float32) + v * to_u, inside)
    tl.store(out + HALF, v * tl.load(cos + HALF, inside).to(tl.float32) + u * to_v, inside)


def rotate(x: Tensor, cos: Tensor, sin: Tensor, *, backward: bool) -> Tensor:
    tokens, heads, size = x.shape
    plan, out = _whole_rows("rotate", x, size // 2, 1024), x.new_empty(x.shape)
    args = x, x.stride(0), x.stride(1), cos, sin, out, tokens * heads
    grid = (cdiv(tokens * heads, plan.tile.rows),)
    plan(rotate_kernel, grid, *args, HEADS=heads, HALF=size // 2, BACKWARD=backward)
    return out


@triton.jit(do_not_specialize=["count"])
def gate_kernel(
    gates: tl.tensor, gates_row: tl.tensor, ups: tl.tensor, ups_row: tl.tensor, grad: tl.tensor,
    out: tl.tensor, second: tl.tensor, count: tl.tensor, width: tl.tensor,
    ACTIVATION: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr,
) -> None:  # fmt: skip
    """A tile of activation(gates) * ups, or with a `grad`, of its gradients at both."""
    col_tiles = tl.cdiv(width, COLS)
    rows = tl.program_id(0) // col_tiles * ROWS + tl.arange(0, ROWS)
    cols = tl.program_id(0) % col_tiles * COLS + tl.arange(0, COLS)
    z = load_tile(gates, rows, gates_row, count, cols, 1, width).to(tl.float32)
    up = load_tile(ups, rows, ups_row, count, cols, 1, width).to(tl.float32)
    # Both activations are z * sigmoid(inner). `slope` is z times the derivative of `inner`.
    inner, slope = z, z
    if ACTIVATION == "gelu_tanh":
        inner = z * (1.5957691216057308 + 0.07135481627260025 * z * z)
        slope = z * (1.5957691216057308 + 0.21406444881780073 * z * z)
    share = tl.sigmoid(inner)
    places = rows[:, None].to(tl.int64) * width + cols[None, :]
    inside = (rows[:, None] < count) & (cols[None, :] < width)
    if grad is None:
        tl.store(out + places, z * share * up, inside)
    else:
        pull = tl.load(grad + places, inside).to(tl.float32) * share
        tl.store(out + places, pull * up * (1 + slope * (1 - share)), inside)
        tl.store(second + places, pull * z, inside)


def gate(gates: Tensor, ups: Tensor, activation: str, grad: Tensor | None) -> list[Tensor]:
    plan, (count, width) = Launch("gate", gates, torch.float32), gates.shape
    outs = [gates.new_empty(count, width) for _ in range(1 if grad is None else 2)]
    args = gates, gates.stride(0), ups, ups.stride(0), grad, outs[0], outs[-1], count, width
    grid = (cdiv(count, plan.tile.rows) * cdiv(width, plan.tile.cols),)
    plan(gate_kernel, grid, *args, ACTIVATION=activation)
    return outs
