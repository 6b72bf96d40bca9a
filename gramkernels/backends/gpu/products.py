"""Launches the kernels of outer products and of Gram blocks.

Each variant of a kernel has a trial before its first use, over several tiles and enough steps to
fill its pipeline. Plain torch takes over from one that fails.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gramkernels.backends.gpu import kernels, launch, plain, tiles
from gramkernels.backends.gpu.launch import Launch, cdiv, shared_dtype
from gramkernels.backends.gpu.variants import mimic, near, spanning, variant
from gramkernels.backends.interface import Sweep
from gramkernels.backends.races import ENTRIES, wins
from gramkernels.backends.trials import passes, samples
from gramkernels.memory import to_device

_RACED_ROWS = 256


def panel_dtype(dtype: torch.dtype) -> torch.dtype:
    # Also for float16 input, whose products need bfloat16's range.
    return torch.bfloat16 if launch.half_operands and dtype != torch.float32 else torch.float32


def _strided(matrix: Tensor, axis: int) -> tuple[Any, ...]:
    return matrix, *matrix.stride(), matrix.shape[axis]


def _rows(matrix: Tensor | None) -> tuple[Tensor | None, int]:
    return matrix, 0 if matrix is None else matrix.stride(0)


def _aligned(*tensors: Tensor) -> bool:
    """Whether Triton can tell that whole rows move in 16-byte pieces."""
    return all(
        t.stride(-1) == 1 and not any(v % 16 for v in (t.data_ptr(), t.shape[-1], *t.stride()[:-1]))
        for t in tensors
    )


def _operand(first: Tensor, second: Tensor) -> torch.dtype:
    """Return the type to multiply in, which is 16-bit if either input is."""
    return panel_dtype(second.dtype if first.dtype == torch.float32 else first.dtype)


def sweep(cu_seqlens: Tensor, sweeps: Sequence[Sweep]) -> None:
    for wide, thin, root, out, weight, projected in sweeps:
        if weight is not None and (out is None or not _can_share(weight, out)):
            _project(wide, weight, projected)
            weight = projected = None
        if out is None or thin is None:
            continue
        own = Sweep(wide, thin, root, out, weight, projected)
        name = tiles.sweep_name(out.shape[1], aligned=_aligned(thin, wide, out))
        plan = Launch(name, wide, _operand(wide, thin))
        if passes(
            "The outer products' kernel", plan.key(variant(*own)), partial(_try_sweep, plan, own)
        ):
            _launch_sweep(plan, cu_seqlens, own)
        else:
            plain.sweep(cu_seqlens, own)


def _launch_sweep(plan: Launch, cu_seqlens: Tensor, sweep: Sweep) -> None:
    wide, thin, root, out, weight, projected = sweep
    assert thin is not None
    assert out is not None
    docs, m, n = out.shape
    col_tiles = cdiv(n, plan.tile.cols)
    shares = None if weight is None else weight.new_empty(col_tiles, wide.shape[0], m)
    plan(
        kernels.sweep_kernel,
        (docs * cdiv(m, plan.tile.rows) * col_tiles,),
        cu_seqlens,
        *_strided(thin, 1),
        *_strided(wide, 1),
        *_rows(root),
        *(out, out.stride(0), out.stride(1)),
        *_rows(weight),
        *(shares, wide.shape[0]),
        **plan.arithmetic(split=True),
    )
    if shares is not None and projected is not None:
        _reduce(shares, projected, lower=False, add=True)


def _mimicked(plan: Launch, like: Sweep) -> tuple[Tensor, Sweep]:
    """A short and a long document, in a sweep of the same variant."""
    assert like.thin is not None
    tokens, m = (
        plan.filling_length + 2,
        min(like.thin.shape[1], near(plan.tile.rows, like.thin.shape[1])),
    )
    n = near(spanning(plan.tile.cols), like.wide.shape[1])
    shapes = (tokens, n), (tokens, m), (m, n), (2, m, n), (m, n), (tokens, m)
    tensors = (mimic(tensor, *shape) for tensor, shape in zip(like, shapes, strict=True))
    return to_device([0, 1, tokens], plan.device), Sweep(*tensors)


def _try_sweep(plan: Launch, like: Sweep) -> list[tuple[Tensor, Tensor]]:
    (bounds, ours), (_, theirs) = _mimicked(plan, like), _mimicked(plan, like)
    _launch_sweep(plan, bounds, ours)
    plain.sweep(bounds, theirs)
    pairs = (ours.out, theirs.out), (ours.projected, theirs.projected)
    return [(a.to(plan.dtype), b.float()) for a, b in pairs if a is not None and b is not None]


def _can_share(weight: Tensor, out: Tensor) -> bool:
    return weight.shape[0] == out.shape[1] <= tiles.PROJECTING_RANK


def _project(wide: Tensor, weight: Tensor, projected: Tensor | None) -> None:
    assert projected is not None
    _dot(wide, weight, None, projected[None], _operand(wide, weight), lower=False)


def matmul(f: Tensor, g: Tensor) -> Tensor:
    out = f.new_zeros(1, f.shape[0], g.shape[0], dtype=torch.float32)
    _dot(f, g, None, out, shared_dtype(f, g), lower=False)
    return out[0]


def _dot(
    f: Tensor, g: Tensor, diag: Tensor | None, slots: Tensor, dtype: torch.dtype, *, lower: bool
) -> int:
    """Add (f * diag) @ g.T, split by columns, to the first few `slots`. Returns how many."""
    if not (f.numel() and g.numel()):
        return 0
    plan = Launch(tiles.dot_name(f.shape[0], g.shape[0], aligned=_aligned(f, g, slots)), f, dtype)
    what, key = "The Gram's kernel", plan.key(lower, variant(f, g, diag, slots[0]))
    # Six products of bfloat16 terms lose to one in float32 where the tensor cores are not far
    # faster. That matters only in large blocks, as small ones wait for memory.
    timed = plan.dtype == torch.float32 and min(len(f), len(g)) >= _RACED_ROWS
    if passes(what, key, partial(_try_dot, plan, f, g, diag, slots, lower)) and (
        not timed or wins(what, (f.device, plan.dtype), partial(_race_dot, f.device))
    ):
        return _launch_dot(plan, f, g, diag, slots, lower)
    return plain.dot(f, g, diag, slots)


def _launch_dot(
    plan: Launch, f: Tensor, g: Tensor, diag: Tensor | None, slots: Tensor, lower: bool
) -> int:
    tile, width = plan.tile, f.shape[1]
    span = max(cdiv(width, len(slots) * tile.depth), 4) * tile.depth
    grid = cdiv(f.shape[0], tile.rows) * cdiv(g.shape[0], tile.cols), cdiv(width, span)
    args = *_strided(f, 0), *_strided(g, 0), diag, width, span, slots, slots.shape[2]
    plan(kernels.dot_kernel, grid, *args, LOWER=lower, **plan.arithmetic(split=True))
    return grid[1]


def _try_dot(
    plan: Launch, f: Tensor, g: Tensor, diag: Tensor | None, slots: Tensor, lower: bool
) -> list[tuple[Tensor, Tensor]]:
    width, pitch = (
        near(plan.filling_length, f.shape[1]),
        near(spanning(plan.tile.cols), slots.shape[2]),
    )
    n, m = spanning(plan.tile.rows), min(spanning(plan.tile.cols), pitch)
    f, g, diag = mimic(f, n, width), mimic(g, m, width), mimic(diag, width)
    ours, theirs = (mimic(slots[0], n, pitch).zero_()[None] for _ in range(2))
    _launch_dot(plan, f, g, diag, ours, lower)
    plain.dot(f, g, diag, theirs)
    found, expected = (t.tril() if lower else t for t in (ours, theirs))
    return [(found.to(plan.dtype), expected)]


def _race_dot(device: torch.device) -> tuple[Callable[[], object], Callable[[], object]]:
    (f,) = samples(device, torch.float32, (2 * _RACED_ROWS, 2 * ENTRIES // _RACED_ROWS))
    slots, plan = Sums(f, len(f), len(f), f.shape[1]).slots, Launch("dot128", f, torch.float32)
    return partial(_launch_dot, plan, f, f, None, slots, False), partial(
        plain.dot, f, f, None, slots
    )


def _reduce(slots: Tensor, out: Tensor, *, lower: bool, add: bool) -> None:
    plan = Launch(tiles.reduce_name(len(slots)), slots, torch.float32)
    key = plan.key(lower, add, variant(slots[0], out))
    if passes(
        "The sum of a kernel's slots", key, partial(_try_reduce, plan, slots, out, lower, add)
    ):
        _launch_reduce(plan, slots, out, lower, add)
    else:
        plain.reduce(slots, out, lower=lower, add=add)


def _launch_reduce(plan: Launch, slots: Tensor, out: Tensor, lower: bool, add: bool) -> None:
    (count, _, pitch), (n, m) = slots.shape, out.shape
    grid = (cdiv(n, plan.tile.rows) * cdiv(m, plan.tile.cols),)
    plan(kernels.reduce_kernel, grid, slots, count, pitch, out, n, m, LOWER=lower, ADD=add)


def _try_reduce(
    plan: Launch, slots: Tensor, out: Tensor, lower: bool, add: bool
) -> list[tuple[Tensor, Tensor]]:
    m = near(spanning(plan.tile.cols), out.shape[1])
    n = m if lower else spanning(plan.tile.rows)
    (slots,) = samples(plan.device, slots.dtype, (plan.filling_length, n, near(m, slots.shape[2])))
    ours, theirs = mimic(out, n, m), mimic(out, n, m)
    _launch_reduce(plan, slots, ours, lower, add)
    plain.reduce(slots, theirs, lower=lower, add=add)
    return [(ours, theirs)]


def _launch_fused(plan: Launch, cu_seqlens: Tensor, sweep: Sweep, slots: Tensor) -> int:
    (wide, thin, root), (count, docs, pitch), side = sweep[:3], slots.shape, plan.tile.cols
    assert thin is not None
    programs = min(count, cdiv(thin.shape[1], side) * cdiv(wide.shape[1], side))
    args = cu_seqlens, *_strided(thin, 1), *_strided(wide, 1), *_rows(root)
    plan(kernels.fused_kernel, (programs,), *args, slots, docs, pitch, **plan.arithmetic())
    return programs


def _plain_fused(cu_seqlens: Tensor, sweep: Sweep, slots: Tensor) -> int:
    assert sweep.thin is not None
    out = slots.new_empty(slots.shape[1], sweep.thin.shape[1], sweep.wide.shape[1]).float()
    plain.sweep(cu_seqlens, sweep._replace(out=out))
    return plain.dot(out.flatten(1), out.flatten(1), None, slots)


def _try_fused(plan: Launch, like: Sweep, slots: Tensor) -> list[tuple[Tensor, Tensor]]:
    bounds, sweep = _mimicked(plan, like)
    ours, theirs = (slots.new_zeros(1, 2, slots.shape[2]) for _ in range(2))
    _launch_fused(plan, bounds, sweep, ours)
    _plain_fused(bounds, sweep, theirs)
    return [(ours.to(plan.dtype), theirs)]


class Sums:
    """A Gram block with a slot per split of the columns, enough for two programs per processor."""

    def __init__(
        self, like: Tensor, rows: int, cols: int | None, width: int, tokens: int | None = None
    ) -> None:
        self._lower, cols = cols is None, rows if cols is None else cols
        small = (
            tokens is not None and tokens * width <= tiles.FUSED_WORK and rows <= tiles.FUSED_DOCS
        )
        self.fuses = self._lower and small
        plan = Launch(tiles.dot_name(rows, cols, aligned=True), like, panel_dtype(like.dtype))
        down, across = cdiv(rows, plan.tile.rows), cdiv(cols, plan.tile.cols)
        programs = down * (down + 1) // 2 if self._lower else down * across
        count = max(2 * plan.chip.processors // programs, 1)
        dtype = torch.float64 if like.dtype == torch.float32 else torch.float32
        self.slots = like.new_zeros(count, rows, cdiv(cols, 16) * 16, dtype=dtype)
        self._shape, self._used = (rows, cols), 1

    def add(self, f: Tensor, g: Tensor, diag: Tensor | None = None) -> None:
        dtype = shared_dtype(f, g) if diag is None else _operand(f, g)
        self._used = max(self._used, _dot(f, g, diag, self.slots, dtype, lower=self._lower))

    def add_sweep(self, cu_seqlens: Tensor, sweep: Sweep) -> None:
        wide, thin, root, _, weight, projected = sweep
        assert thin is not None
        if weight is not None:
            _project(wide, weight, projected)
        plan, own = Launch("fused", wide, _operand(wide, thin)), Sweep(wide, thin, root)
        key, trial = (
            plan.key(variant(*own, self.slots[0])),
            partial(_try_fused, plan, own, self.slots),
        )
        way = partial(_launch_fused, plan) if passes("The fused Gram", key, trial) else _plain_fused
        self._used = max(self._used, way(cu_seqlens, own, self.slots))

    def result(self) -> Tensor:
        out = self.slots.new_empty(self._shape, dtype=torch.float32)
        _reduce(self.slots[: self._used], out, lower=self._lower, add=False)
        return out
