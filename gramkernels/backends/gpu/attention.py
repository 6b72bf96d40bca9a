"""Causal attention within packed documents, and its gradients, with no scores kept.

Tiles cover the packed row without regard to where documents end, so nothing is padded. Query i
sees the keys from max(starts[i], i - window + 1) to i. The backward pass has one kernel for the
queries and one for the keys and values, so it needs no atomics and gives the same sums every time.
"""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from gramkernels.backends.gpu import tiles
from gramkernels.backends.gpu.launch import Launch, cdiv, power_of_two, shared_dtype
from gramkernels.backends.interface import Attention

_LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    """The series serves near zero, where the exponential's form would lose digits."""
    square = x * x
    series = x + x * square * (
        -1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * 62 / 2835))
    )
    return tl.where(square < 0.0625, series, 1 - 2 / (tl.exp(2 * x) + 1))


@triton.jit
def _rows(
    base: tl.tensor, stride: tl.tensor, rows: tl.tensor, count: tl.tensor,
    SIZE: tl.constexpr, PADDED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """The addresses of some tokens' vectors of one head, and their mask."""
    dims = tl.arange(0, PADDED)[None, :]
    inside = rows[:, None] < count
    if SIZE < PADDED:
        inside &= dims < SIZE
    return base + rows[:, None].to(tl.int64) * stride + dims, inside


@triton.jit
def _load(
    base: tl.tensor, stride: tl.tensor, rows: tl.tensor, count: tl.tensor,
    SIZE: tl.constexpr, PADDED: tl.constexpr, OPERAND: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    places, inside = _rows(base, stride, rows, count, SIZE, PADDED)
    return tl.load(places, inside, 0.0).to(OPERAND)


@triton.jit
def _scores(
    dots: tl.tensor, seen: tl.tensor, scale: tl.tensor, cap: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The scores divided by a gain, that gain in powers of two, and the cap's derivative.

    A row's top score is subtracted before the gain multiplies it, which would round large ones.
    """
    if cap is None:
        scores, gain, slopes = dots, scale, 1.0
    else:
        scores, gain = tanh(dots * (scale / cap)), cap
        slopes = 1 - scores * scores
    return tl.where(seen, scores, -float("inf")), gain * _LOG2_E, slopes


@triton.jit(do_not_specialize=["count", "window"])
def attend_kernel(
    q: tl.tensor, q_row: tl.tensor, k: tl.tensor, k_row: tl.tensor, v: tl.tensor, v_row: tl.tensor,
    starts: tl.tensor, count: tl.tensor, window: tl.tensor, scale: tl.tensor, cap: tl.tensor,
    out: tl.tensor, peaks: tl.tensor, log_sums: tl.tensor,
    HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, PADDED: tl.constexpr,
    ROWS: tl.constexpr, COLS: tl.constexpr, OPERAND: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    """ROWS queries of one head, against COLS keys at a time.

    `peaks` and `log_sums`, both (HEADS, count), let the backward pass form the weights again.
    """
    head, begin = tl.program_id(0) % HEADS, tl.program_id(0) // HEADS * ROWS
    rows = begin + tl.arange(0, ROWS)
    k, v = k + head // GROUP * SIZE, v + head // GROUP * SIZE
    queries = _load(q + head * SIZE, q_row, rows, count, SIZE, PADDED, OPERAND)
    firsts = tl.maximum(tl.load(starts + rows, rows < count, count), rows - window + 1)
    tops, sums = tl.full((ROWS,), -1e30, tl.float32), tl.zeros((ROWS,), tl.float32)
    mixed = tl.zeros((ROWS, PADDED), tl.float32)
    for first in range(tl.min(firsts), tl.minimum(begin + ROWS, count), COLS):
        cols = first + tl.arange(0, COLS)
        keys = _load(k, k_row, cols, count, SIZE, PADDED, OPERAND)
        seen = (cols[None, :] >= firsts[:, None]) & (cols[None, :] <= rows[:, None])
        dots = tl.dot(queries, tl.trans(keys), input_precision=PRECISION)
        scores, gain, _ = _scores(dots, seen, scale, cap)
        new = tl.maximum(tops, tl.max(scores, 1))
        weights, shrink = tl.exp2((scores - new[:, None]) * gain), tl.exp2((tops - new) * gain)
        tops, sums = new, sums * shrink + tl.sum(weights, 1)
        values = _load(v, v_row, cols, count, SIZE, PADDED, OPERAND)
        mixed *= shrink[:, None]
        mixed = tl.dot(weights.to(OPERAND), values, mixed, input_precision=PRECISION)
    sums = tl.where(rows < count, sums, 1.0)
    places, inside = _rows(out + head * SIZE, HEADS * SIZE, rows, count, SIZE, PADDED)
    tl.store(places, mixed / sums[:, None], inside)
    tl.store(peaks + head * count + rows, tops, rows < count)
    tl.store(log_sums + head * count + rows, tl.log2(sums), rows < count)


@triton.jit(do_not_specialize=["count", "window"])
def queries_kernel(
    q: tl.tensor, q_row: tl.tensor, k: tl.tensor, k_row: tl.tensor, v: tl.tensor, v_row: tl.tensor,
    starts: tl.tensor, count: tl.tensor, window: tl.tensor, scale: tl.tensor, cap: tl.tensor,
    grad: tl.tensor, peaks: tl.tensor, log_sums: tl.tensor, means: tl.tensor,
    out: tl.tensor, dq: tl.tensor,
    HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, PADDED: tl.constexpr,
    ROWS: tl.constexpr, COLS: tl.constexpr, OPERAND: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    """The gradient of ROWS queries of one head. It also stores their grad · out in `means`."""
    head, begin = tl.program_id(0) % HEADS, tl.program_id(0) // HEADS * ROWS
    rows = begin + tl.arange(0, ROWS)
    k, v = k + head // GROUP * SIZE, v + head // GROUP * SIZE
    queries = _load(q + head * SIZE, q_row, rows, count, SIZE, PADDED, OPERAND)
    pulls = _load(grad + head * SIZE, HEADS * SIZE, rows, count, SIZE, PADDED, OPERAND)
    outputs = _load(out + head * SIZE, HEADS * SIZE, rows, count, SIZE, PADDED, tl.float32)
    mean = tl.sum(pulls.to(tl.float32) * outputs, 1)
    tl.store(means + head * count + rows, mean, rows < count)
    peak = tl.load(peaks + head * count + rows, rows < count, 0.0)[:, None]
    log_sum = tl.load(log_sums + head * count + rows, rows < count, 0.0)[:, None]
    firsts = tl.maximum(tl.load(starts + rows, rows < count, count), rows - window + 1)
    total = tl.zeros((ROWS, PADDED), tl.float32)
    for first in range(tl.min(firsts), tl.minimum(begin + ROWS, count), COLS):
        cols = first + tl.arange(0, COLS)
        keys = _load(k, k_row, cols, count, SIZE, PADDED, OPERAND)
        values = _load(v, v_row, cols, count, SIZE, PADDED, OPERAND)
        seen = (cols[None, :] >= firsts[:, None]) & (cols[None, :] <= rows[:, None])
        dots = tl.dot(queries, tl.trans(keys), input_precision=PRECISION)
        scores, gain, slopes = _scores(dots, seen, scale, cap)
        at_weights = tl.dot(pulls, tl.trans(values), input_precision=PRECISION)
        at_dots = tl.exp2((scores - peak) * gain - log_sum) * (at_weights - mean[:, None]) * slopes
        total = tl.dot(at_dots.to(OPERAND), keys, total, input_precision=PRECISION)
    places, inside = _rows(dq + head * SIZE, HEADS * SIZE, rows, count, SIZE, PADDED)
    tl.store(places, total * scale, inside)


@triton.jit(do_not_specialize=["count", "window"])
def keys_kernel(
    q: tl.tensor, q_row: tl.tensor, k: tl.tensor, k_row: tl.tensor, v: tl.tensor, v_row: tl.tensor,
    ends: tl.tensor, count: tl.tensor, window: tl.tensor, scale: tl.tensor, cap: tl.tensor,
    grad: tl.tensor, peaks: tl.tensor, log_sums: tl.tensor, means: tl.tensor,
    dk: tl.tensor, dv: tl.tensor,
    HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, PADDED: tl.constexpr,
    ROWS: tl.constexpr, COLS: tl.constexpr, OPERAND: tl.constexpr, PRECISION: tl.constexpr,
    KEYS: tl.constexpr, VALUES: tl.constexpr,
) -> None:  # fmt: skip
    """The gradients of ROWS keys, values or both, from every query head that shares them."""
    own, begin = tl.program_id(0) % (HEADS // GROUP), tl.program_id(0) // (HEADS // GROUP) * ROWS
    rows = begin + tl.arange(0, ROWS)
    keys = _load(k + own * SIZE, k_row, rows, count, SIZE, PADDED, OPERAND)
    values = _load(v + own * SIZE, v_row, rows, count, SIZE, PADDED, OPERAND)
    stops = tl.minimum(tl.load(ends + rows, rows < count, 0), rows + window)
    at_keys, at_values = tl.zeros((ROWS, PADDED), tl.float32), tl.zeros((ROWS, PADDED), tl.float32)
    for step in range(0, tl.cdiv(tl.max(stops) - begin, COLS) * GROUP):
        head, cols = own * GROUP + step % GROUP, begin + step // GROUP * COLS + tl.arange(0, COLS)
        queries = _load(q + head * SIZE, q_row, cols, count, SIZE, PADDED, OPERAND)
        pulls = _load(grad + head * SIZE, HEADS * SIZE, cols, count, SIZE, PADDED, OPERAND)
        peak = tl.load(peaks + head * count + cols, cols < count, 0.0)[None, :]
        log_sum = tl.load(log_sums + head * count + cols, cols < count, 0.0)[None, :]
        seen = (cols[None, :] >= rows[:, None]) & (cols[None, :] < stops[:, None])
        dots = tl.dot(keys, tl.trans(queries), input_precision=PRECISION)
        scores, gain, slopes = _scores(dots, seen, scale, cap)
        weights = tl.exp2((scores - peak) * gain - log_sum)
        if VALUES:
            at_values = tl.dot(weights.to(OPERAND), pulls, at_values, input_precision=PRECISION)
        if KEYS:
            mean = tl.load(means + head * count + cols, cols < count, 0.0)
            at_weights = tl.dot(values, tl.trans(pulls), input_precision=PRECISION)
            at_dots = weights * (at_weights - mean[None, :]) * slopes
            at_keys = tl.dot(at_dots.to(OPERAND), queries, at_keys, input_precision=PRECISION)
    if KEYS:
        places, inside = _rows(dk + own * SIZE, HEADS // GROUP * SIZE, rows, count, SIZE, PADDED)
        tl.store(places, at_keys * scale, inside)
    if VALUES:
        places, inside = _rows(dv + own * SIZE, HEADS // GROUP * SIZE, rows, count, SIZE, PADDED)
        tl.store(places, at_values, inside)


def _launch(
    name: str, kernel: Any, call: Attention, limits: Tensor, *tensors: Tensor, **constants: Any
) -> None:
    q, k, v = call[:3]
    count, heads, size = q.shape
    plan = Launch(tiles.sized_name(name, size, 64, 256), q, shared_dtype(q, k))
    grid = (cdiv(count, plan.tile.rows) * (k if name == "keys" else q).shape[1],)
    strided = q, q.stride(0), k, k.stride(0), v, v.stride(0)
    settings = limits, count, min(call.window or count, count), call.scale, call.cap
    constants.update(HEADS=heads, GROUP=heads // k.shape[1], SIZE=size)
    constants.update(PADDED=max(power_of_two(size), 16), **plan.arithmetic(split=True))
    plan(kernel, grid, *strided, *settings, *tensors, **constants)


def attend(call: Attention) -> list[Tensor]:
    q = call.q
    sums = (q.new_empty(q.shape[1], len(q), dtype=torch.float32) for _ in range(2))
    results = [q.new_empty(q.shape), *sums]
    _launch("attend", attend_kernel, call, call.starts, *results)
    return results


def attend_backward(call: Attention, results: Sequence[Tensor], grad: Tensor) -> list[Tensor]:
    dq, dk, dv = (t.new_empty(t.shape) for t in call[:3])
    out, peaks, log_sums = results
    known = grad, peaks, log_sums, peaks.new_empty(peaks.shape)
    _launch("queries", queries_kernel, call, call.starts, *known, out, dq)
    # With wide heads, the registers hold one of the two gradients at a time.
    for keys, values in [(True, True)] if dk.shape[2] <= 128 else [(True, False), (False, True)]:
        _launch("keys", keys_kernel, call, call.ends, *known, dk, dv, KEYS=keys, VALUES=values)
    return [dq, dk, dv]
