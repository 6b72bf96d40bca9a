"""Launches a Triton kernel with the tile and the arithmetic that suit its chip."""

import functools
from collections.abc import Hashable, Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from gramkernels.backends.gpu import kernels, tiles
from gramkernels.backends.trials import allows_tf32

INTERPRETED = not isinstance(kernels.dot_kernel, triton.JITFunction)

#: Triton's interpreter multiplies and rounds bfloat16 wrongly, so under it operands are float32.
half_operands = not INTERPRETED

TYPES = {torch.bfloat16: tl.bfloat16, torch.float16: tl.float16, torch.float32: tl.float32}


@functools.cache
def chip_of(device: torch.device) -> tiles.Chip:
    if device.type != "cuda":
        return tiles.Chip("interpreter", 2)
    found = torch.cuda.get_device_properties(device)
    arch = (
        found.gcnArchName.split(":")[0] if torch.version.hip else f"sm_{found.major}{found.minor}"
    )
    return tiles.Chip(arch, found.multi_processor_count)


def has_tensor_cores(device: torch.device) -> bool:
    return chip_of(device).has_bfloat16_units


def shared_dtype(first: Tensor, second: Tensor) -> torch.dtype:
    """Return the operand type that holds both types exactly."""
    return first.dtype if first.dtype == second.dtype and half_operands else torch.float32


def cdiv(a: int, b: int) -> int:
    return -(-a // b)


def power_of_two(size: int) -> int:
    """Return the least power of two that is at least `size`."""
    return 1 << max(size - 1, 0).bit_length()


class Launch:
    """The tile and the arithmetic of one launch, on operands of `dtype`.

    The tile is the entry `name` of `tiles.TILES`, unless one is given.
    """

    def __init__(
        self, name: str, like: Tensor, dtype: torch.dtype, tile: tiles.TileShape | None = None
    ) -> None:
        self.name, self.device = name, like.device
        self.chip = chip_of(self.device)
        self.dtype = dtype if self.chip.has_bfloat16_units else torch.float32
        self.tile = tile or tiles.lookup(name, self.chip, half=self.dtype != torch.float32)

    @property
    def filling_length(self) -> int:
        """A summed length that fills the pipeline twice. The interpreter has none, and is slow."""
        return 3 if INTERPRETED else (2 * self.tile.stages + 1) * self.tile.depth

    def key(self, *variant: Hashable) -> tuple[Any, ...]:
        """The key of a trial of this launch, with what else selects the kernel's `variant`."""
        return self.device, self.name, self.dtype, allows_tf32(self.device), *variant

    def arithmetic(self, *, split: bool = False) -> dict[str, Any]:
        """With `split`, float32 operands go to the matrix units as three bfloat16 terms each."""
        precision = "ieee"
        if self.dtype == torch.float32 and self.chip.arch != "interpreter":
            if allows_tf32(self.device) and self.chip.arch.startswith("sm"):
                precision = "tf32"
            elif split and self.chip.has_bfloat16_units:
                precision = SPLIT
        return {"OPERAND": TYPES[self.dtype], "PRECISION": precision}

    def __call__(self, kernel: Any, grid: tuple[int, ...], *args: Any, **constants: Any) -> None:
        tile = self.tile
        for name, size in ("ROWS", tile.rows), ("COLS", tile.cols), ("DEPTH", tile.depth):
            if name in kernel.arg_names:
                constants[name] = size
        constants.update(num_warps=tile.warps, num_stages=tile.stages, enable_fp_fusion=True)
        if all(grid):
            run(self, kernel, grid, args, constants)


SPLIT = "bf16x6"


def run(
    launch: Launch,
    kernel: Any,
    grid: tuple[int, ...],
    args: Sequence[Any],
    constants: dict[str, Any],
) -> None:
    """Launch a kernel. Every launch passes through here, so that tests and reports can watch."""
    if launch.device.type != "cuda" or launch.device.index == torch.cuda.current_device():
        kernel[grid](*args, **constants)
        return
    with torch.cuda.device(launch.device):
        kernel[grid](*args, **constants)
