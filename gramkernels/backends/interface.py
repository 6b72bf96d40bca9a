"""What a back end provides. The ops build every Gram from these few kernels."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor


class Sweep(NamedTuple):
    """One pass over `wide` that does either or both of, for each document i:

        out[i] = root * (thin[i].T @ wide[i])
        projected[i] += wide[i] @ weight.T

    `wide` and `thin` may have any float type and strides. The rest have contiguous rows, and
    all but `out` are float32.
    """

    wide: Tensor  # (tokens, n)
    thin: Tensor | None = None  # (tokens, m)
    root: Tensor | None = None  # (m, n), the square root of a diagonal preconditioner
    out: Tensor | None = None  # (N, m, n)
    weight: Tensor | None = None  # (k, n)
    projected: Tensor | None = None  # (tokens, k)


class Stack(NamedTuple):
    """T = [factor, momentum + gradient], in float32.

    `momentum` and `gradient` are read from their first element with the strides of `factor`,
    one of which is 1.
    """

    factor: Tensor  # (rows, r)
    momentum: Tensor
    gradient: Tensor


class Sums(Protocol):
    """An (N, M) Gram block that is summed a panel of columns at a time, in a fixed order."""

    fuses: bool  # whether it is a `FusedSums`

    def add(self, f: Tensor, g: Tensor, diag: Tensor | None = None) -> None:
        """Add (f * diag) @ g.T. In a symmetric block g is f."""

    def result(self) -> Tensor:
        """The whole block, in float32."""


class FusedSums(Sums, Protocol):
    """A block so small that all its documents fit one tile, which needs no panel."""

    def add_sweep(self, cu_seqlens: Tensor, sweep: Sweep) -> None:
        """Add the Gram of a sweep's outer products straight from registers."""


class Kernels(Protocol):
    """A back end: a module with these members."""

    PANEL_BYTES: int  # a panel of this size stays in the last-level cache
    PANEL_COLUMNS: int  # panels are a multiple of this wide
    PAIR_TOKENS: int  # the side of a block of token pairs

    def panel_dtype(self, dtype: torch.dtype) -> torch.dtype:
        """The type in which features of `dtype` inputs wait for the Gram kernel."""

    def sweep(self, cu_seqlens: Tensor, sweeps: Sequence[Sweep]) -> None:
        """Run sweeps in order. `cu_seqlens` is int64, on the device of the data."""

    def matmul(self, f: Tensor, g: Tensor) -> Tensor:
        """f @ g.T in float32."""

    def sums(
        self, like: Tensor, rows: int, cols: int | None, width: int, tokens: int | None = None
    ) -> Sums:
        """A zero block for inputs like `like`. With no `cols` it is symmetric.

        Each document has `width` features, which are outer products over `tokens` if that is given.
        """

    def stack_grams(self, stacks: Sequence[Stack]) -> Tensor:
        """T.T @ T in float64 for stacks of one rank: (stacks, 2r, 2r)."""

    def stack_update(self, stacks: Sequence[Stack], mixes: Tensor) -> None:
        """[factor, momentum] = T @ mix in place. `mixes` is contiguous, (stacks, 2r, 2r)."""

    def eigh(self, matrices: Tensor) -> tuple[Tensor, Tensor]:
        """As `torch.linalg.eigh`, for a batch of positive semidefinite float64 matrices."""
