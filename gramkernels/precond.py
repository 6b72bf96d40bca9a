"""Preconditioners of one weight: their forms, checks and square roots."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from gramkernels.checks import check_finite, check_float, check_non_negative


@dataclass(frozen=True, eq=False)
class Kron:
    """The preconditioner P(g) = left @ g @ right, for a gradient g of shape (m, n).

    `left` (m, m) and `right` (n, n) are positive semidefinite. None is the identity.
    """

    left: Tensor | None = None
    right: Tensor | None = None


Precond = Tensor | Kron | None


def flatten(name: str, precond: Precond) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    """A preconditioner as the three optional tensors of an op's schema: diag, left, right."""
    if precond is None or isinstance(precond, Tensor):
        return precond, None, None
    if not isinstance(precond, Kron):
        raise TypeError(f"{name}: expected a tensor, a Kron or None, got {type(precond).__name__}")
    for factor in (precond.left, precond.right):
        if factor is not None and not isinstance(factor, Tensor):
            raise TypeError(f"{name}: expected tensors in a Kron, got {type(factor).__name__}")
    return None, precond.left, precond.right


class Parts(NamedTuple):
    """A preconditioner inside an op, with the name that errors give it."""

    name: str
    diag: Tensor | None
    left: Tensor | None
    right: Tensor | None

    def check(self, rows: int, cols: int, device: torch.device) -> None:
        name, diag, left, right = self
        if diag is not None:
            if left is not None or right is not None:
                raise ValueError(f"{name}: expected a diagonal or a Kron, got both")
            check_float(name, diag, (rows, cols), device)
        if left is not None:
            check_float(f"{name}.left", left, (rows, rows), device)
        if right is not None:
            check_float(f"{name}.right", right, (cols, cols), device)

    def roots(self, dtype: torch.dtype, *, symmetric: bool) -> "Parts":
        """Check the values, and return parts C with P = C @ C.T each.

        A Gram takes any such C. Features need the `symmetric` one, which costs more.
        """
        name, diag, left, right = self
        if diag is not None:
            check_diagonal(name, diag)
            diag = diag.to(dtype).sqrt()
        if left is not None:
            left = _root(f"{name}.left", left, symmetric, dtype)
        if right is not None:
            right = _root(f"{name}.right", right, symmetric, dtype)
        return Parts(name, diag, left, right)

    def apply(self, g: Tensor) -> Tensor:
        """These parts on gradients (N, m, n), in plain torch."""
        _, diag, left, right = self
        if diag is not None:
            g = g * diag.to(g.dtype)
        if left is not None:
            g = left.to(g.dtype) @ g
        return g if right is None else g @ right.to(g.dtype)


# Results that last as long as the tensor that they were worked out from.
_checked_versions = WeakTensorKeyDictionary()
_roots = WeakTensorKeyDictionary()


def check_diagonal(name: str, diag: Tensor) -> None:
    """A check waits for a GPU, so there a tensor is checked again only once it changes."""
    if diag.is_cpu or diag.is_inference():
        check_non_negative(name, diag)
    elif _checked_versions.get(diag) != diag._version:
        check_non_negative(name, diag)
        _checked_versions[diag] = diag._version


def _root(name: str, matrix: Tensor, symmetric: bool, dtype: torch.dtype) -> Tensor:
    if matrix.requires_grad and torch.is_grad_enabled():
        return _SymmetricRoot.apply(name, matrix).to(dtype)
    # A factorisation costs more than most ops, so it is kept while the values stay the same.
    seen, kind, root = _roots.get(matrix, (None, None, None))
    if kind != (symmetric, dtype) or not torch.equal(seen, matrix):
        root = _factorise(name, matrix, symmetric).to(dtype)
        _roots[matrix] = matrix.detach().clone(), (symmetric, dtype), root
    return root


def _factorise(name: str, matrix: Tensor, symmetric: bool) -> Tensor:
    wide = _symmetrised(name, matrix)
    if not symmetric:
        factor, failed = torch.linalg.cholesky_ex(wide)
        if not failed:
            return factor
    roots, vectors = _root_spectrum(name, wide, matrix.dtype)
    return (vectors * roots) @ vectors.T


def _rounding(dtype: torch.dtype) -> float:
    """How far, relative to its scale, rounding may take a matrix from being semidefinite."""
    return max(2 * torch.finfo(dtype).eps, 1e-5)


def _symmetrised(name: str, matrix: Tensor) -> Tensor:
    check_finite(name, matrix)
    wide = matrix.double()
    skew = (wide - wide.T).norm()
    if skew > 10 * _rounding(matrix.dtype) * wide.norm():
        raise ValueError(
            f"{name}: expected a symmetric matrix, got one that differs from its transpose by "
            f"{skew / wide.norm():.2g} of its norm"
        )
    return (wide + wide.T) / 2


def _root_spectrum(name: str, wide: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    values, vectors = torch.linalg.eigh(wide)
    if len(values) and values[0] < -_rounding(dtype) * values[-1]:
        raise ValueError(
            f"{name}: expected a positive semidefinite matrix, got the negative eigenvalue "
            f"{values[0]:g}"
        )
    return values.clamp(min=0).sqrt(), vectors


class _SymmetricRoot(torch.autograd.Function):
    """The root with a gradient that, unlike that of `eigh`, is finite at repeated eigenvalues."""

    @staticmethod
    def forward(ctx: Any, name: str, matrix: Tensor) -> Tensor:
        roots, vectors = _root_spectrum(name, _symmetrised(name, matrix), matrix.dtype)
        ctx.save_for_backward(roots, vectors)
        return (vectors * roots) @ vectors.T

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor]:
        roots, vectors = ctx.saved_tensors
        sums = roots[:, None] + roots
        rotated = vectors.T @ (grad + grad.T) @ vectors / 2
        return None, vectors @ torch.where(sums > 0, rotated / sums, 0) @ vectors.T
