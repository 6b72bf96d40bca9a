"""Launch parameters, as pure functions of the shape and the chip."""

from dataclasses import dataclass, replace
from functools import cached_property


@dataclass(frozen=True)
class Chip:
    arch: str  # "sm_90", "gfx942", ...
    processors: int

    @cached_property
    def has_bfloat16_units(self) -> bool:
        """NVIDIA's chips before Ampere have none, and their 16-bit tiles would spill."""
        return not self.arch.startswith("sm_") or int(self.arch[3:]) >= 80


@dataclass(frozen=True)
class TileShape:
    rows: int
    cols: int
    depth: int  # how much of the summed dimension one step takes
    warps: int = 4
    stages: int = 3


# name: (for 16-bit operands, for float32). Every entry fits 99 KiB of shared memory, the least
# among NVIDIA's chips since Ampere, and all but attention's compile with no spills.
TILES = {
    "sweep16": (TileShape(16, 256, 32, 8), TileShape(16, 64, 16, 4)),
    "sweep32": (TileShape(32, 128, 64, 8), TileShape(32, 64, 16, 8)),
    "sweep64": (TileShape(64, 128, 32, 8), TileShape(64, 64, 32, 8, 2)),
    "sweep128": (TileShape(128, 128, 32, 8), TileShape(64, 64, 32, 8, 2)),
    "fused": (TileShape(16, 16, 16, 8, 2), TileShape(16, 16, 16, 16, 1)),
    "project16": (TileShape(64, 16, 64), TileShape(64, 16, 16)),
    "project32": (TileShape(64, 32, 32), TileShape(64, 32, 16)),
    "dot32": (TileShape(32, 32, 64), TileShape(32, 32, 32, 8)),
    "dot64": (TileShape(64, 64, 64, 8, 3), TileShape(64, 64, 16, 8)),
    "dot128": (TileShape(128, 128, 32, 8, 4), TileShape(64, 64, 16, 8)),
    "grouped16": (TileShape(16, 256, 32, 8), TileShape(16, 128, 16, 8)),
    "grouped32": (TileShape(32, 128, 64, 8), TileShape(32, 64, 16, 8)),
    "grouped64": (TileShape(64, 128, 32, 8), TileShape(64, 64, 16, 8)),
    "attend64": (TileShape(64, 64, 0, 4, 2), TileShape(32, 32, 0, 4, 1)),
    "attend128": (TileShape(64, 64, 0, 4, 2), TileShape(32, 32, 0, 4, 1)),
    "attend256": (TileShape(64, 32, 0, 4, 2), TileShape(16, 16, 0, 4, 1)),
    "queries64": (TileShape(64, 64, 0, 4, 2), TileShape(32, 32, 0, 4, 1)),
    "queries128": (TileShape(64, 32, 0, 4, 2), TileShape(32, 16, 0, 4, 1)),
    "queries256": (TileShape(32, 32, 0, 8, 1), TileShape(16, 16, 0, 8, 1)),
    "keys64": (TileShape(64, 32, 0, 4, 2), TileShape(32, 16, 0, 4, 1)),
    "keys128": (TileShape(64, 32, 0, 4, 2), TileShape(32, 16, 0, 8, 1)),
    "keys256": (TileShape(32, 32, 0, 8, 1), TileShape(16, 16, 0, 8, 1)),
    "gate": (TileShape(4, 512, 0, 4, 1),) * 2,
    "split": (TileShape(2, 1024, 0, 4, 1),) * 2,
    "cross_entropy": (TileShape(1, 4096, 0, 8, 1),) * 2,
    "jacobi32": (TileShape(8, 32, 8, 1, 1),) * 2,
    "jacobi64": (TileShape(16, 64, 16, 4, 1),) * 2,
    "jacobi128": (TileShape(16, 128, 16, 4, 1),) * 2,
    "jacobi256": (TileShape(16, 256, 32, 8, 1),) * 2,
    "stack_gram32": (TileShape(32, 32, 16, 4, 1),) * 2,
    "stack_gram64": (TileShape(64, 64, 16, 8, 1),) * 2,
    "stack32": (TileShape(32, 32, 16, 4, 1),) * 2,
    "stack128": (TileShape(16, 128, 16, 4, 1),) * 2,
    "stack256": (TileShape(16, 256, 16, 16, 1),) * 2,
    "reduce_few": (TileShape(32, 32, 1, 4, 1),) * 2,
    "reduce_many": (TileShape(4, 16, 16, 4, 1),) * 2,
}

#: On Hopper, each four warps need 64 rows of their own, and there is the shared memory for those.
HOPPER = {
    "dot64": (TILES["dot64"][0], TileShape(64, 64, 16, 4)),
    "dot128": (TILES["dot128"][0], TileShape(128, 128, 16, 8)),
    "queries256": (TileShape(64, 32, 0, 4, 2), TILES["queries256"][1]),
    "keys256": (TileShape(64, 32, 0, 4, 2), TILES["keys256"][1]),
}

#: Up to this rank a sweep also projects. Beyond it the shares would outweigh a second read.
PROJECTING_RANK = 32
#: The fused kernel takes up to this many documents, and multiplications in their outer products.
FUSED_DOCS, FUSED_WORK = 16, 1 << 28


def lookup(name: str, chip: Chip, *, half: bool) -> TileShape:
    tile = (HOPPER if chip.arch == "sm_90" and name in HOPPER else TILES)[name][0 if half else 1]
    if chip.arch.startswith("gfx"):  # 64 KiB of shared memory
        return replace(tile, stages=min(tile.stages, 2))
    return tile


def sweep_name(rows: int, *, aligned: bool) -> str:
    """Tiles of 128 need `aligned` operands: with an address for each element, they would spill."""
    return f"sweep{_bucket(rows, 128 if aligned else 64)}"


def dot_name(rows: int, cols: int, *, aligned: bool) -> str:
    if rows <= 32:
        return "dot32"
    if cols <= 32:
        return f"project{_bucket(cols, 32)}"
    return "dot128" if aligned and min(rows, cols) > 64 and rows * cols > 256 * 256 else "dot64"


def stack_name(rank: int) -> str:
    """A tile spans a stack's whole width."""
    return "stack32" if rank <= 16 else "stack128" if rank <= 64 else "stack256"


def stack_gram_name(rank: int) -> str:
    return "stack_gram32" if rank <= 32 else "stack_gram64"


def sized_name(kernel: str, size: int, least: int, most: int) -> str:
    """The kernel's tile for the next power of two of `size`, within these limits."""
    return f"{kernel}{max(_bucket(size, most), least)}"


def reduce_name(slots: int) -> str:
    return "reduce_many" if slots > 16 else "reduce_few"


def _bucket(size: int, most: int) -> int:
    return min(max(1 << (size - 1).bit_length(), 16), most)
