"""A layer's inputs and output gradients for a batch of documents, dense or packed."""

import itertools
from typing import NamedTuple

import torch
from torch import Tensor

from gramkernels.checks import (
    check_float,
    check_indices,
    check_like,
    read_bounds,
    require_tensors,
)
from gramkernels.memory import to_device

Other = tuple[Tensor, Tensor, Tensor | None] | tuple[Tensor, Tensor]


class PackedSignals(NamedTuple):
    """Packed and validated: document i is rows bounds[i] to bounds[i + 1]."""

    x: Tensor  # (tokens, d_in)
    dy: Tensor  # (tokens, d_out)
    cu_seqlens: Tensor  # the bounds as int64, on the device of x
    bounds: list[int]

    @property
    def docs(self) -> int:
        return len(self.bounds) - 1

    def part(self, start: int, stop: int) -> "PackedSignals":
        """Return a view of the documents from `start` up to `stop`."""
        first, last = self.bounds[start], self.bounds[stop]
        cu_seqlens, bounds = self.cu_seqlens[start : stop + 1], self.bounds[start : stop + 1]
        return PackedSignals(
            self.x[first:last], self.dy[first:last], cu_seqlens - first, [b - first for b in bounds]
        )


class Signals(NamedTuple):
    """A batch as the caller gave it. `suffix` ends the names of its arguments."""

    x: Tensor
    dy: Tensor
    cu_seqlens: Tensor | None
    suffix: str = ""

    def check(self, first: "Signals | None" = None) -> int:
        """Check shapes, dtypes and devices, and return the number of documents."""
        x, dy, cu_seqlens, suffix = self
        name, rows = f"x{suffix}", ["tokens"]
        if cu_seqlens is None:
            rows = ["N", "T"]
            name += f" (without cu_seqlens{suffix})"
        if first is None:
            check_float(name, x, (*rows, "d_in"))
            check_like("dy", dy, (*x.shape[:-1], "d_out"), x)
        else:
            check_like(name, x, (*rows, first.x.shape[-1]), first.x)
            check_like(f"dy{suffix}", dy, (*x.shape[:-1], first.dy.shape[-1]), x)
        if cu_seqlens is None:
            return x.shape[0]
        check_indices(f"cu_seqlens{suffix}", cu_seqlens, ("N + 1",), x.device)
        if cu_seqlens.shape[0] == 0:
            raise ValueError(f"cu_seqlens{suffix}: expected N + 1 entries, got none")
        return cu_seqlens.shape[0] - 1

    def pack(self) -> PackedSignals:
        """Check the values of `cu_seqlens`, which the kernels trust."""
        x, dy, cu_seqlens, suffix = self
        if cu_seqlens is None:
            docs, length = x.shape[:2]
            bounds = [length * doc for doc in range(docs + 1)]
            cu_seqlens = torch.arange(docs + 1, device=x.device).mul_(length)
            return PackedSignals(x.flatten(0, 1), dy.flatten(0, 1), cu_seqlens, bounds)
        bounds = read_bounds(f"cu_seqlens{suffix}", cu_seqlens, x.shape[0], "the number of tokens")
        cu_seqlens = to_device(cu_seqlens, x.device, torch.int64).contiguous()
        return PackedSignals(x, dy, cu_seqlens, bounds)


def both(
    first: Signals, x2: Tensor | None, dy2: Tensor | None, cu2: Tensor | None
) -> list[Signals]:
    """The one batch of a square block, or the two of a rectangular one."""
    if x2 is None and dy2 is None and cu2 is None:
        return [first]
    if x2 is None or dy2 is None:
        raise ValueError("other: expected both x2 and dy2, got None for one")
    return [first, Signals(x2, dy2, cu2, "2")]


def block_shape(signals: list[Signals]) -> tuple[int, int]:
    """Check one or two batches, and return the shape of their Gram block."""
    rows = signals[0].check()
    return rows, signals[1].check(signals[0]) if len(signals) > 1 else rows


def require_signals(
    x: Tensor, dy: Tensor, cu_seqlens: Tensor | None, other: Other | None = None
) -> tuple[Tensor | None, ...]:
    """Check the Python types of a public function's batches, and return `other` as three values."""
    require_tensors(x=x, dy=dy)
    if cu_seqlens is not None:
        require_tensors(cu_seqlens=cu_seqlens)
    if other is None:
        return None, None, None
    if not isinstance(other, tuple | list) or len(other) not in (2, 3):
        raise TypeError(f"other: expected (x2, dy2, cu_seqlens2), got {type(other).__name__}")
    x2, dy2, cu2 = (*other, None)[:3]
    require_tensors(x2=x2, dy2=dy2, **({} if cu2 is None else {"cu_seqlens2": cu2}))
    return x2, dy2, cu2


def outer_products(left: Tensor, right: Tensor, bounds: list[int]) -> Tensor:
    """left[i].T @ right[i] for each document, in plain torch: (N, m, n)."""
    lengths = [end - start for start, end in itertools.pairwise(bounds)]
    if len(set(lengths)) > 1:
        pairs = zip(left.split(lengths), right.split(lengths), strict=True)
        return torch.stack([u.T @ v for u, v in pairs])
    shape = len(lengths), max(lengths, default=0)
    return left.unflatten(0, shape).mT @ right.unflatten(0, shape)
