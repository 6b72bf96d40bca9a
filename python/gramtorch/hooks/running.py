"""The Gram of one batch, summed as its layers' signals arrive in a backward pass."""

import torch
from torch import Tensor

import gramkernels
from gramkernels.memory import empty
from gramtorch.passes.grouping import FeatureWriter

# A CPU's panel stays in its last-level cache. A GPU's is large, so that there are few launches.
_CPU_ENTRIES, _GPU_ENTRIES = 2_000_000, 1 << 25


class RunningGram:
    """Sums layers' Grams on the device of `like`. Small layers share a panel and one product."""

    def __init__(self, like: Tensor) -> None:
        self._like, self._entries = like, _CPU_ENTRIES if like.is_cpu else _GPU_ENTRIES
        self._gram: Tensor | None = None
        self._panel: FeatureWriter | None = None
        self._used = 0

    def add(self, term: Tensor) -> None:
        self._gram = term if self._gram is None else self._gram.add_(term)

    def add_layer(self, x: Tensor, dy: Tensor, bounds: list[int], diag: Tensor | None) -> None:
        """Add `linear_gram` of packed signals, each of which has bounds[-1] rows."""
        count, m, n = len(bounds) - 1, dy.shape[1], x.shape[1]
        room = self._entries // count
        if not (type(x) is type(dy) is Tensor and 0 < m * n <= room):
            dtype, cu_seqlens = torch.result_type(x, dy), torch.tensor(bounds, device="cpu")
            self.add(gramkernels.linear_gram(x.to(dtype), dy.to(dtype), cu_seqlens, precond=diag))
            return
        if self._used + m * n > room:
            self._flush()
        if self._panel is None:
            shape = count, -(-room // 16) * 16
            self._panel = FeatureWriter(empty(self._like, shape, self._like.dtype))
        # The kernels write long rows fastest, and a Gram is blind to their order.
        self._panel.add(gramkernels.LinearSignals(x, dy, diag, m > n), bounds, self._used)
        self._used += m * n

    def total(self) -> Tensor | None:
        """Return the sum, or None if nothing was added."""
        self._flush()
        self._panel = None
        return self._gram

    def _flush(self) -> None:
        if self._panel is not None and self._used:
            self._panel.flush()
            self.add(gramkernels.gram(self._panel.out[:, : self._used]))
            self._used = 0
