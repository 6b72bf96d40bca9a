"""The Triton back end: picks tiles and operand types, and launches the kernels."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from gramkernels.backends.gpu import kernels, tiles
from gramkernels.backends.gpu.stacks import stack_gram_kernel, stack_update_kernel
from gramkernels.backends.interface import Stack, Sweep

INTERPRETED = not isinstance(kernels.dot_kernel, triton.JITFunction)

#: Triton's interpreter multiplies and rounds bfloat16 wrongly, so under it operands are float32.
half_operands = not INTERPRETED

PANEL_BYTES = 32 << 20
PANEL_COLUMNS = 256
PAIR_TOKENS = 4096

# The most columns in one float32 sum, for float32 and for 16-bit operands.
_SPAN = {False: 4096, True: 65536}


@functools.cache
def chip_of(device: torch.device) -> tiles.Chip:
    if device.type != "cuda":
        return tiles.Chip("interpreter", 2)
    found = torch.cuda.get_device_properties(device)
    arch = (
        found.gcnArchName.split(":")[0] if torch.version.hip else f"sm_{found.major}{found.minor}"
    )
    return tiles.Chip(arch, found.multi_processor_count)


def panel_dtype(dtype: torch.dtype) -> torch.dtype:
    # Also for float16 input, whose products need bfloat16's range.
    return torch.bfloat16 if half_operands and dtype != torch.float32 else torch.float32


class _Plan:
    """The tile and the arithmetic of one launch."""

    def __init__(self, name: str, like: Tensor, dtype: torch.dtype) -> None:
        self.name, self.device, self.chip = name, like.device, chip_of(like.device)
        self.tile = tiles.lookup(name, self.chip, half=dtype != torch.float32)
        self.dtype = dtype

    def arithmetic(self) -> dict[str, Any]:
        allowed = self.chip.arch.startswith("sm") and torch.backends.cuda.matmul.fp32_precision
        operand = {torch.bfloat16: tl.bfloat16, torch.float16: tl.float16}.get(self.dtype)
        return {
            "OPERAND": operand or tl.float32,
            "PRECISION": "tf32" if allowed == "tf32" and operand is None else "ieee",
        }

    def launch(self, kernel: Any, grid: tuple[int, ...], *args: Any, **constants: Any) -> None:
        tile = self.tile
        constants.update(ROWS=tile.rows, COLS=tile.cols, DEPTH=tile.depth)
        constants.update(num_warps=tile.warps, num_stages=tile.stages, enable_fp_fusion=True)
        if all(grid):
            run(self, kernel, grid, args, constants)


def run(
    plan: _Plan, kernel: Any, grid: tuple[int, ...], args: Sequence[Any], constants: dict[str, Any]
) -> None:
    """Every launch passes through here."""
    with torch.cuda.device(plan.device if plan.device.type == "cuda" else -1):
        kernel[grid](*args, **constants)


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
    """16-bit if either is."""
    return panel_dtype(second.dtype if first.dtype == torch.float32 else first.dtype)


def _cdiv(a: int, b: int) -> int:
    return -(-a // b)


def sweep(cu_seqlens: Tensor, sweeps: Sequence[Sweep]) -> None:
    for wide, thin, root, out, weight, projected in sweeps:
        if weight is not None and (out is None or not _can_share(weight, out)):
            _project(wide, weight, projected)
            weight = None
        if out is None or thin is None:
            continue
        docs, m, n = out.shape
        plan = _Plan(
            tiles.sweep_name(m, aligned=_aligned(thin, wide, out)), wide, _operand(wide, thin)
        )
        col_tiles, shares = _cdiv(n, plan.tile.cols), None
        if weight is not None:
            shares = weight.new_empty(col_tiles, wide.shape[0], m)
        plan.launch(
            kernels.sweep_kernel,
            (docs * _cdiv(m, plan.tile.rows) * col_tiles,),
            cu_seqlens,
            *_strided(thin, 1),
            *_strided(wide, 1),
            *_rows(root),
            *(out, out.stride(0), out.stride(1)),
            *_rows(weight),
            *_rows(shares),
            **plan.arithmetic(),
        )
        if shares is not None and projected is not None:
            _reduce(shares, projected, lower=False, add=True)


def _can_share(weight: Tensor, out: Tensor) -> bool:
    return weight.shape[0] == out.shape[1] <= tiles.PROJECTING_RANK


def _project(wide: Tensor, weight: Tensor, projected: Tensor | None) -> None:
    assert projected is not None
    _dot(wide, weight, None, projected[None], _operand(wide, weight), lower=False)


def matmul(f: Tensor, g: Tensor) -> Tensor:
    out = f.new_zeros(1, f.shape[0], g.shape[0], dtype=torch.float32)
    _dot(f, g, None, out, _native(f, g), lower=False)
    return out[0]


def _native(f: Tensor, g: Tensor) -> torch.dtype:
    """The operand type that rounds neither."""
    return f.dtype if f.dtype == g.dtype and half_operands else torch.float32


def _dot(
    f: Tensor, g: Tensor, diag: Tensor | None, slots: Tensor, dtype: torch.dtype, *, lower: bool
) -> int:
    """Add (f * diag) @ g.T, split by columns, to the first few `slots`. Returns how many."""
    count, n, m = slots.shape[0], f.shape[0], g.shape[0]
    plan = _Plan(tiles.dot_name(n, m, aligned=_aligned(f, g, slots)), f, dtype)
    tile, step, used = plan.tile, count * _SPAN[dtype != torch.float32], 0
    for start in range(0, f.shape[1], step):
        left, right, weights = f, g, diag
        if f.shape[1] > step:
            left, right = f[:, start : start + step], g[:, start : start + step]
            weights = None if diag is None else diag[start : start + step]
        width = left.shape[1]
        span = max(_cdiv(width, count * tile.depth), 4) * tile.depth
        grid = _cdiv(n, tile.rows) * _cdiv(m, tile.cols), _cdiv(width, span)
        args = *_strided(left, 0), *_strided(right, 0), weights, width, span, slots, slots.shape[2]
        plan.launch(kernels.dot_kernel, grid, *args, LOWER=lower, **plan.arithmetic())
        used = max(used, grid[1])
    return used


def _reduce(slots: Tensor, out: Tensor, *, lower: bool, add: bool) -> None:
    (count, _, pitch), (n, m) = slots.shape, out.shape
    plan = _Plan(tiles.reduce_name(count), slots, torch.float32)
    grid = (_cdiv(n, plan.tile.rows) * _cdiv(m, plan.tile.cols),)
    plan.launch(kernels.reduce_kernel, grid, slots, count, pitch, out, n, m, LOWER=lower, ADD=add)


class Sums:
    """Has a slot for each split of the columns: enough for two programs on every processor."""

    def __init__(
        self, like: Tensor, rows: int, cols: int | None, width: int, tokens: int | None = None
    ) -> None:
        self._lower, cols = cols is None, rows if cols is None else cols
        small = (
            tokens is not None and tokens * width <= tiles.FUSED_WORK and rows <= tiles.FUSED_DOCS
        )
        self.fuses = self._lower and small
        plan = _Plan(tiles.dot_name(rows, cols, aligned=True), like, panel_dtype(like.dtype))
        down, across = _cdiv(rows, plan.tile.rows), _cdiv(cols, plan.tile.cols)
        programs = down * (down + 1) // 2 if self._lower else down * across
        count = max(2 * plan.chip.processors // programs, 1)
        dtype = torch.float64 if like.dtype == torch.float32 else torch.float32
        self._slots = like.new_zeros(count, rows, _cdiv(cols, 16) * 16, dtype=dtype)
        self._shape, self._used = (rows, cols), 1

    def add(self, f: Tensor, g: Tensor, diag: Tensor | None = None) -> None:
        dtype = _native(f, g) if diag is None else _operand(f, g)
        self._used = max(self._used, _dot(f, g, diag, self._slots, dtype, lower=self._lower))

    def add_sweep(self, cu_seqlens: Tensor, sweep: Sweep) -> None:
        wide, thin, root, _, weight, projected = sweep
        assert thin is not None
        if weight is not None:
            _project(wide, weight, projected)
        count, docs, pitch = self._slots.shape
        plan = _Plan("fused", wide, _operand(wide, thin))
        side = plan.tile.cols
        programs = min(count, _cdiv(thin.shape[1], side) * _cdiv(wide.shape[1], side))
        args = cu_seqlens, *_strided(thin, 1), *_strided(wide, 1), *_rows(root)
        plan.launch(
            kernels.fused_kernel, (programs,), *args, self._slots, docs, pitch, **plan.arithmetic()
        )
        self._used = max(self._used, programs)

    def result(self) -> Tensor:
        out = self._slots.new_empty(self._shape, dtype=torch.float32)
        _reduce(self._slots[: self._used], out, lower=self._lower, add=False)
        return out


sums = Sums


def _table(stacks: Sequence[Stack]) -> Tensor:
    rows = [
        (*(t.data_ptr() for t in stack), len(stack.factor), *stack.factor.stride())
        for stack in stacks
    ]
    return torch.tensor(rows, device="cpu").to(stacks[0].factor.device, non_blocking=True)


def stack_grams(stacks: Sequence[Stack]) -> Tensor:
    like = stacks[0].factor
    plan, rank = _Plan("stack_gram", like, torch.float32), like.shape[1]
    out = like.new_empty(len(stacks), 2 * rank, 2 * rank, dtype=torch.float64)
    grid = len(stacks), _cdiv(2 * rank, plan.tile.rows), _cdiv(2 * rank, plan.tile.cols)
    plan.launch(stack_gram_kernel, grid, _table(stacks), rank, out)
    return out


def stack_update(stacks: Sequence[Stack], mixes: Tensor) -> None:
    rank = stacks[0].factor.shape[1]
    plan = _Plan(tiles.stack_name(rank), mixes, torch.float32)
    grid = _cdiv(max(len(stack.factor) for stack in stacks), plan.tile.rows), len(stacks)
    plan.launch(stack_update_kernel, grid, _table(stacks), rank, mixes)


eigh = torch.linalg.eigh
