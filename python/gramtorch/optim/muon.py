"""torch's Muon, extended to convolution kernels."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor


class FlatMuon(torch.optim.Muon):
    """Steps each tensor as a matrix, flattened after its first dimension, with no weight decay."""

    def __init__(self, params: Sequence[Tensor], lr: float) -> None:
        self._copies = {p: p.detach().flatten(1).clone() for p in params if p.ndim > 2}
        super().__init__([self._copies.get(p, p) for p in params], lr, weight_decay=0)

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        for param, matrix in self._copies.items():
            matrix.copy_(param.flatten(1))
            matrix.grad = None if param.grad is None else param.grad.flatten(1)
        super().step(closure)
        for param, matrix in self._copies.items():
            param.copy_(matrix.view(param.shape))
