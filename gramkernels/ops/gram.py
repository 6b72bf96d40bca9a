"""The Gram of rows of features."""

import torch
from torch import Tensor

from gramkernels.backends.interface import Kernels
from gramkernels.checks import check_float, check_like, require_tensors, result_dtype
from gramkernels.ops.registry import register
from gramkernels.precond import check_diagonal

_PANEL = 8192


def gram(f: Tensor, g: Tensor | None = None, *, precond: Tensor | None = None) -> Tensor:
    """Return f @ g.T, or f @ f.T from one triangle, accurate over millions of columns.

    Args:
        f: (N, D).
        g: (M, D), of f's dtype.
        precond: (D,) non-negative weights of the columns, for (f * precond) @ g.T.

    Returns:
        (N, M) or (N, N), in float32 (float64 for float64 input).
    """
    require_tensors(f=f)
    if g is not None:
        require_tensors(g=g)
    if precond is not None:
        require_tensors(precond=precond)
    return _gram(f, g, precond)


def reference_gram(f: Tensor, g: Tensor) -> Tensor:
    """f @ g.T over all but the first dimension. Long float32 sums lose digits, so add panels."""
    f, g = f.flatten(1), g.flatten(1)
    if f.dtype == torch.float64 or f.shape[1] <= _PANEL:
        return f @ g.T
    # Kahan's sum needs no float64, which some devices lack.
    total = lost = f.new_zeros(())
    for left, right in zip(f.split(_PANEL, 1), g.split(_PANEL, 1), strict=True):
        term = left @ right.T + lost
        total, before = total + term, total
        lost = (term - (total - before)).detach().nan_to_num(0, 0, 0)
    return total


class _Gram:
    schema = "gram(Tensor f, Tensor? g=None, Tensor? precond=None) -> Tensor"

    def __init__(self, f: Tensor, g: Tensor | None = None, precond: Tensor | None = None) -> None:
        self.f, self.g, self.precond = f, g, precond

    def shape(self) -> tuple[int, int]:
        f, g, precond = self.f, self.g, self.precond
        check_float("f", f, ("N", "D"))
        if g is not None:
            check_like("g", g, ("M", f.shape[1]), f)
        if precond is not None:
            check_float("precond", precond, f.shape[1:], f.device)
        return f.shape[0], (f if g is None else g).shape[0]

    def reference(self) -> Tensor:
        dtype = result_dtype(self.f)
        f, diag = self.f.to(dtype), self._diagonal(dtype)
        g = f if self.g is None else self.g.to(dtype)
        return reference_gram(f if diag is None else f * diag, g)

    def run(self, kernels: Kernels) -> Tensor:
        f, g = self.f, self.g
        sums = kernels.sums(f, f.shape[0], None if g is None else g.shape[0], f.shape[1])
        sums.add(f, f if g is None else g, self._diagonal(torch.float32))
        return sums.result()

    def _diagonal(self, dtype: torch.dtype) -> Tensor | None:
        if self.precond is None:
            return None
        check_diagonal("precond", self.precond)
        return self.precond.to(dtype).contiguous()


_gram = register(_Gram)
