"""Preconditioners of one weight: their forms, checks and square roots."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from gramkernels.checks import check_finite, check_float, check_non_negative, require_tensors
from gramkernels.memory import to_float64


@dataclass(frozen=True, eq=False)
class Kron:
    """The preconditioner P(g) = left @ g @ right, for a gradient g of shape (m, n).

    `left` (m, m) and `right` (n, n) are positive semidefinite. None is the identity.
    """

    left: Tensor | None = None
    right: Tensor | None = None


class Root(NamedTuple):
    """A preconditioner given by a map T and weights, for gradients seen as (m, n) matrices.

    ⟨g, P h⟩ = Σ diag * T(g) * T(h), where T(g) = left.T @ (g - without @ without.T @ g) @ right.
    Any part may be absent. Its features are √diag * T(g).
    """

    diag: Tensor | None = None  # (m, n), non-negative
    left: Tensor | None = None  # (m, m)
    right: Tensor | None = None  # (n, n)
    without: Tensor | None = None  # (m, k), with orthonormal columns

    @property
    def has_matrices(self) -> bool:
        return not (self.left is None and self.right is None and self.without is None)

    def check(self, name: str, rows: int, cols: int, device: torch.device | None = None) -> None:
        shapes: list[Any] = [(rows, cols), (rows, rows), (cols, cols), (rows, "k")]
        for field, part, shape in zip(self._fields, self, shapes, strict=True):
            if part is not None:
                label = name if field == "diag" else f"{name}.{field}"
                require_tensors(**{label: part})
                check_float(label, part, shape, device)


Precond = Tensor | Kron | Root | None


def as_pair(precond: Any) -> tuple[Precond, Precond]:
    """Return a LoRA layer's two preconditioners: that of a, and that of b."""
    if precond is None:
        return None, None
    listed = isinstance(precond, tuple | list) and not isinstance(precond, Root)
    if not listed or len(precond) != 2:
        got = len(precond) if listed else f"a {type(precond).__name__}"
        raise ValueError(f"precond: expected a pair (for a, for b), got {got}")
    return precond[0], precond[1]


def flatten(name: str, precond: Precond) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    """Return a preconditioner as the optional tensors of an op's schema: diag, left and right."""
    if precond is None:
        return None, None, None
    if isinstance(precond, Tensor):
        require_tensors(**{name: precond})
        return precond, None, None
    if isinstance(precond, Root):  # Its matrices are applied outside the op.
        return precond.diag, None, None
    if not isinstance(precond, Kron):
        got = type(precond).__name__
        raise TypeError(f"{name}: expected a tensor, a Kron, a Root or None, got {got}")
    for factor in (precond.left, precond.right):
        if factor is not None and not isinstance(factor, Tensor):
            raise TypeError(f"{name}: expected tensors in a Kron, got {type(factor).__name__}")
        if factor is not None:
            require_tensors(**{name: factor})
    return None, precond.left, precond.right


class Argument(NamedTuple):
    """A diagonal or a `Kron` as a registered op receives it, with the name that errors give it."""

    name: str
    parts: Root  # These are P's own diagonal and factors, and not yet their roots.

    def check(self, rows: int, cols: int, device: torch.device) -> None:
        if self.parts.diag is not None and self.parts.has_matrices:
            raise ValueError(f"{self.name}: expected a diagonal or a Kron, got both")
        self.parts.check(self.name, rows, cols, device)

    def roots(self, dtype: torch.dtype, *, symmetric: bool, transposed: bool = False) -> Root:
        """Check the values, and return a square root C of each part, so that the part is C @ C.T.

        A Gram takes any such C. Features need the `symmetric` one, which costs more.
        A diagonal's root is contiguous, and `transposed` if so asked.
        """
        name, (diag, left, right, _) = self
        if diag is not None:
            diag = diagonal_root(name, diag, dtype, transposed)
        if left is not None:
            left = _root(f"{name}.left", left, symmetric, dtype)
        if right is not None:
            right = _root(f"{name}.right", right, symmetric, dtype)
        return Root(diag, left, right)


def multiply(parts: Root, g: Tensor) -> Tensor:
    """Return left @ (diag * g) @ right for gradients (N, m, n), in plain torch."""
    diag, left, right, _ = parts
    if diag is not None:
        g = g * diag.to(g.dtype)
    if left is not None:
        g = left.to(g.dtype) @ g
    return g if right is None else g @ right.to(g.dtype)


# Results that last as long as the tensor that they were worked out from.
_checked_versions = WeakTensorKeyDictionary()
_diagonal_roots = WeakTensorKeyDictionary()
_roots = WeakTensorKeyDictionary()


def check_diagonal(name: str, diag: Tensor) -> None:
    """Require non-negative entries. A GPU's tensor is checked again only once it has changed.

    For a view, its whole base is checked first, since the other parts are likely to follow.
    """
    if diag.is_cpu or diag.is_inference():
        check_non_negative(name, diag)
        return
    for tensor in (diag,) if diag._base is None else (diag._base, diag):
        version, valid = _checked_versions.get(tensor, (None, False))
        if version != tensor._version:
            valid = tensor.dtype == diag.dtype and bool(((tensor >= 0) & tensor.isfinite()).all())
            _checked_versions[tensor] = tensor._version, valid
        if valid:
            return
    check_non_negative(name, diag)


def diagonal_root(name: str, diag: Tensor, dtype: torch.dtype, transposed: bool = False) -> Tensor:
    """Return the contiguous square root of a diagonal. A GPU keeps it until `diag` changes."""
    lasting = not (diag.is_cpu or diag.is_inference() or diag.requires_grad)
    kind = (diag._version, dtype, transposed) if lasting else None
    known, root = _diagonal_roots.get(diag, (None, None)) if lasting else (None, None)
    if root is None or known != kind:
        check_diagonal(name, diag)
        root = (diag.T if transposed else diag).to(dtype).sqrt().contiguous()
        if lasting:
            _diagonal_roots[diag] = kind, root
    return root


def _root(name: str, matrix: Tensor, symmetric: bool, dtype: torch.dtype) -> Tensor:
    if matrix.requires_grad and torch.is_grad_enabled():
        return _SymmetricRoot.apply(name, matrix).to(dtype)
    # A factorisation costs more than most ops, so it is kept while the values stay the same.
    seen, kind, root = _roots.get(matrix, (None, None, None))
    if kind != (symmetric, dtype) or not torch.equal(seen, matrix):
        root = _factorise(name, matrix, symmetric).to(dtype).to(matrix.device)
        _roots[matrix] = matrix.detach().clone(), (symmetric, dtype), root
    return root


def _factorise(name: str, matrix: Tensor, symmetric: bool) -> Tensor:
    precise = _symmetrised(name, matrix)
    if not symmetric:
        factor, failed = torch.linalg.cholesky_ex(precise)
        if not failed:
            return factor
    roots, vectors = _root_spectrum(name, precise, matrix.dtype)
    return (vectors * roots) @ vectors.T


def _rounding(dtype: torch.dtype) -> float:
    """How far, relative to its scale, rounding may take a matrix from being semidefinite."""
    return max(2 * torch.finfo(dtype).eps, 1e-5)


def _symmetrised(name: str, matrix: Tensor) -> Tensor:
    check_finite(name, matrix)
    precise = to_float64(matrix)
    skew = (precise - precise.T).norm()
    if skew > 10 * _rounding(matrix.dtype) * precise.norm():
        raise ValueError(
            f"{name}: expected a symmetric matrix, got one that differs from its transpose by "
            f"{skew / precise.norm():.2g} of its norm"
        )
    return (precise + precise.T) / 2


def _root_spectrum(name: str, precise: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    values, vectors = torch.linalg.eigh(precise)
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
