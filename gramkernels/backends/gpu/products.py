"""Launches the kernels of outer products and of Gram blocks."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gramkernels.backends.gpu import kernels, launch, tiles
from gramkernels.backends.gpu.launch import Launch, cdiv, shared_dtype
from gramkernels.backends.interface import Sweep
from gramkernels.backends.trials import passes, samples
from gramkernels.memory import to_device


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
            weight = None
        if out is None or thin is None:
            continue
        name = tiles.sweep_name(out.shape[1], aligned=_aligned(thin, wide, out))
        plan = Launch(name, wide, _operand(wide, thin))
        split = plan.dtype == torch.float32 and passes(
            "The outer products on tensor cores", (wide.device, name), partial(_try_sweep, plan)
        )
        _launch_sweep(plan, cu_seqlens, Sweep(wide, thin, root, out, weight, projected), split)


def _launch_sweep(plan: Launch, cu_seqlens: Tensor, sweep: Sweep, split: bool) -> None:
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
        *_rows(shares),
        **plan.arithmetic(split=split),
    )
    if shares is not None and projected is not None:
        _reduce(shares, projected, lower=False, add=True)


def _try_sweep(plan: Launch) -> list[tuple[Tensor, Tensor]]:
    rows, cols = plan.tile.rows, plan.tile.cols + 16
    wide, thin = samples(plan.device, torch.float32, (50, cols), (50, rows))
    out = wide.new_zeros(1, rows, cols)
    _launch_sweep(plan, to_device([0, 50], plan.device), Sweep(wide, thin, None, out), True)
    return [(out[0], thin.T @ wide)]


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
    aligned = _aligned(f, g, slots)
    plan = Launch(tiles.dot_name(f.shape[0], g.shape[0], aligned=aligned), f, dtype)
    split = plan.dtype == torch.float32 and passes(
        "The Gram on tensor cores", (f.device, plan.name, aligned), partial(_try_dot, plan, aligned)
    )
    return _launch_dot(plan, f, g, diag, slots, LOWER=lower, **plan.arithmetic(split=split))


def _launch_dot(
    plan: Launch, f: Tensor, g: Tensor, diag: Tensor | None, slots: Tensor, **constants: Any
) -> int:
    tile, width = plan.tile, f.shape[1]
    span = max(cdiv(width, len(slots) * tile.depth), 4) * tile.depth
    grid = cdiv(f.shape[0], tile.rows) * cdiv(g.shape[0], tile.cols), cdiv(width, span)
    args = *_strided(f, 0), *_strided(g, 0), diag, width, span, slots, slots.shape[2]
    plan(kernels.dot_kernel, grid, *args, **constants)
    return grid[1]


def _try_dot(plan: Launch, aligned: bool) -> list[tuple[Tensor, Tensor]]:
    extra = 16 if aligned else 3
    shapes = (plan.tile.rows + extra, 256 + extra), (plan.tile.cols + extra, 256 + extra)
    f, g = samples(plan.device, torch.float32, *shapes)
    slots = f.new_zeros(1, len(f), len(g), dtype=torch.float64)
    _launch_dot(plan, f, g, None, slots, LOWER=False, **plan.arithmetic(split=True))
    return [(slots[0], f @ g.T)]


def _reduce(slots: Tensor, out: Tensor, *, lower: bool, add: bool) -> None:
    (count, _, pitch), (n, m) = slots.shape, out.shape
    plan = Launch(tiles.reduce_name(count), slots, torch.float32)
    grid = (cdiv(n, plan.tile.rows) * cdiv(m, plan.tile.cols),)
    plan(kernels.reduce_kernel, grid, slots, count, pitch, out, n, m, LOWER=lower, ADD=add)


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
        self._slots = like.new_zeros(count, rows, cdiv(cols, 16) * 16, dtype=dtype)
        self._shape, self._used = (rows, cols), 1

    def add(self, f: Tensor, g: Tensor, diag: Tensor | None = None) -> None:
        dtype = shared_dtype(f, g) if diag is None else _operand(f, g)
        self._used = max(self._used, _dot(f, g, diag, self._slots, dtype, lower=self._lower))

    def add_sweep(self, cu_seqlens: Tensor, sweep: Sweep) -> None:
        wide, thin, root, _, weight, projected = sweep
        assert thin is not None
        if weight is not None:
            _project(wide, weight, projected)
        count, docs, pitch = self._slots.shape
        plan = Launch("fused", wide, _operand(wide, thin))
        side = plan.tile.cols
        programs = min(count, cdiv(thin.shape[1], side) * cdiv(wide.shape[1], side))
        args = cu_seqlens, *_strided(thin, 1), *_strided(wide, 1), *_rows(root)
        plan(
            kernels.fused_kernel, (programs,), *args, self._slots, docs, pitch, **plan.arithmetic()
        )
        self._used = max(self._used, programs)

    def result(self) -> Tensor:
        out = self._slots.new_empty(self._shape, dtype=torch.float32)
        _reduce(self._slots[: self._used], out, lower=self._lower, add=False)
        return out
