"""What a back end provides. The ops build every Gram from these few kernels."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

Eigh = Callable[[Tensor], tuple[Tensor, Tensor]]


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

    def grouped(self, cu_seqlens: Tensor, sweeps: Sequence[Sweep]) -> None:
        """Run sweeps that do not project, in any order.

        Their inputs have contiguous rows, their roots are contiguous, and their outs are runs of
        columns of one float32 matrix.
        """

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
        """As `torch.linalg.eigh`, for a batch of symmetric float64 matrices."""


class Attention(NamedTuple):
    """One call of causal attention. Each token's heads are contiguous in q, k and v."""

    q: Tensor  # (tokens, heads, d)
    k: Tensor  # (tokens, key heads, d)
    v: Tensor
    starts: Tensor  # (tokens,) int32: the first token of each token's document
    ends: Tensor  # (tokens,) int32: one past its last token
    scale: float
    window: int | None
    cap: float | None


class RowKernels(Protocol):
    """The elementwise layers of both back ends. `gramkernels.layers` gives each formula."""

    def rms_norm(
        self, x: Tensor, weight: Tensor, eps: float, offset: float, grad: Tensor | None, out: Tensor
    ) -> None:
        """Write the norm, or with a `grad` its gradient at x. All lie densely in one order."""

    def rotate(self, x: Tensor, cos: Tensor, sin: Tensor, *, backward: bool) -> Tensor:
        """x (tokens, heads, d) rotated by contiguous (tokens, d) tables, or the transposed map."""

    def gate(
        self, gates: Tensor, ups: Tensor, activation: str, grad: Tensor | None
    ) -> list[Tensor]:
        """The gated product of two matrices, or with a contiguous `grad` its two gradients."""


class LayerKernels(RowKernels, Protocol):
    """What the Triton back end adds to those."""

    def attend(self, call: Attention) -> list[Tensor]:
        """The output, followed by what else `attend_backward` needs."""

    def attend_backward(
        self, call: Attention, results: Sequence[Tensor], grad: Tensor
    ) -> list[Tensor]:
        """The gradients at q, k and v, from a contiguous `grad`."""

    def cross_entropy(
        self, logits: Tensor, targets: Tensor, scale: float, cap: float | None, *, backward: bool
    ) -> tuple[Tensor, float]:
        """Each row's margin loss, whose softplus is the cross-entropy, and a factor.

        With `backward`, the contiguous `logits` become their gradient divided by that factor.
        """

    def has_tensor_cores(self, device: torch.device) -> bool:
        """Whether the device's matrix units make `split` worth its while."""

    def split(self, x: Tensor, out: Tensor, low: int, largest: Tensor | None = None) -> Tensor:
        """Write x (rows, width) to `out` (terms, rows, width) in float16, and return its units.

        Term `low` is lo and the others are hi, where x = units * (hi + lo). The units (rows, 1)
        are powers of two, chosen for each row's largest entry, or for `largest` in all rows.
        """
