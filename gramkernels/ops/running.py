"""The Gram of one batch, summed as its layers' signals arrive in a backward pass."""

import torch
from torch import Tensor

from gramkernels.backends.interface import Sweep
from gramkernels.backends.selection import kernels_for
from gramkernels.memory import empty
from gramkernels.ops.gram import gram
from gramkernels.ops.linear import linear_gram
from gramkernels.precond import check_diagonal

_PANEL_ENTRIES = 2_000_000  # They stay in the last-level cache.
_SWEPT = (torch.float32, torch.bfloat16, torch.float16)


class RunningGram:
    """Small layers' gradients gather in a panel, and share one product.

    Between a model's matmuls the caches are cold, and an op's dispatch and checks cost more than
    the kernel of a LoRA factor. So this calls the kernel itself, and trusts its caller's shapes.
    """

    def __init__(self, like: Tensor) -> None:
        self._like, self._device, self._kernels = like, like.device, kernels_for(like)
        self._gram: Tensor | None = None
        self._panel: Tensor | None = None
        self._used = 0
        self._bounds: list[int] = []
        self._cu_seqlens = like

    def add(self, term: Tensor) -> None:
        self._gram = term if self._gram is None else self._gram.add_(term.to(self._gram.device))

    def add_layer(self, x: Tensor, dy: Tensor, bounds: list[int], diag: Tensor | None) -> None:
        """Add `linear_gram` of packed signals, each of which has bounds[-1] rows."""
        if x.dtype != dy.dtype:
            dtype = torch.promote_types(x.dtype, dy.dtype)
            x, dy = x.to(dtype), dy.to(dtype)
        count, m, n = len(bounds) - 1, dy.shape[1], x.shape[1]
        room = _PANEL_ENTRIES // count
        plain = type(x) is type(dy) is Tensor and x.dtype in _SWEPT and x.device == self._device
        if not (self._kernels and plain and 0 < m * n <= room):
            self.add(linear_gram(x, dy, torch.tensor(bounds), precond=diag))
            return
        if bounds != self._bounds or self._used + m * n > room:
            self._flush()
            self._bounds, self._cu_seqlens = bounds, torch.tensor(bounds, device=self._device)
        if self._panel is None or self._panel.shape[0] != count:
            self._panel = empty(self._like, (count, -(-room // 16) * 16))
        root = None
        if diag is not None:
            check_diagonal("precond", diag)
            root = (diag.T if m > n else diag).sqrt().contiguous()
        if m > n:  # The kernels write long rows fastest, and a Gram is blind to their order.
            x, dy, m, n = dy, x, n, m
        out = self._panel.as_strided((count, m, n), (self._panel.stride(0), n, 1), self._used)
        self._kernels.sweep(self._cu_seqlens, [Sweep(x, dy, root, out)])
        self._used += m * n

    def total(self) -> Tensor | None:
        """All that was added, or None if nothing was."""
        self._flush()
        self._panel = None
        return self._gram

    def _flush(self) -> None:
        if self._panel is not None and self._used:
            self.add(gram(self._panel[:, : self._used]))
            self._used = 0
