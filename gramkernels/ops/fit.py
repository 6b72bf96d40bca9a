"""The ridge that a weight implies:

λ̂ = argmin ‖w - w(λ)‖        w(λ) = c (Σ + λ I)⁻¹
"""

from typing import Any

import torch
from torch import Tensor

from gramkernels.checks import check_finite, check_float, require_tensors, result_dtype
from gramkernels.ops.registry import register

_DECADES, _POINTS, _ROUNDS = 12, 97, 6


def fit_ridge(cov: Tensor, cross: Tensor, weight: Tensor) -> Tensor:
    """Return the λ >= 0 whose ridge solution, cross (cov + λ I)⁻¹, is nearest to `weight`.

    It is 0 for a weight beyond least squares, and 1e12 mean eigenvalues for a zero one.

    Args:
        cov: Σ = E[h hᵀ], (d, d), or its diagonal, (d,).
        cross: c = E[y hᵀ], (k, d).
        weight: (k, d), like that of nn.Linear.

    Returns:
        A scalar, in float32 (float64 for a float64 `cov`).
    """
    require_tensors(cov=cov, cross=cross, weight=weight)
    return _fit_ridge(cov, cross, weight)


class Spectrum:
    """The ridge solutions for one `cov` and `cross` of `fit_ridge`, factorised once in float64."""

    def __init__(self, cov: Tensor, cross: Tensor) -> None:
        cov, cross = cov.double(), cross.double()
        self._vectors: Tensor | None = None  # A diagonal Σ has none.
        values = cov
        if cov.ndim == 2:
            values, self._vectors = torch.linalg.eigh((cov + cov.T) / 2)
        self.lowest, self.highest = map(float, values.aminmax())
        self._values, self._cross = values.clamp(min=0), self._turned(cross)
        self.mean = float(self._values.mean()) or 1.0
        self._sizes = self._cross.square().sum(0)
        self._duals = (self._cross / self._sizes).nan_to_num(0, 0, 0)
        steps = torch.linspace(-_DECADES, _DECADES, _POINTS, dtype=cov.dtype, device=cov.device)
        # Each grid spans the neighbours of the best point of the one before.
        self._grids = [10 ** (steps[:, None] * (2 / (_POINTS - 1)) ** i) for i in range(_ROUNDS)]

    def solution(self, ridge: float) -> Tensor:
        """Return the ridge solution w(λ)."""
        return self._along(ridge) if self._vectors is None else self._along(ridge) @ self._vectors.T

    def fit(self, weight: Tensor, rounds: int = _ROUNDS) -> tuple[float, float]:
        """Return the λ that fits a weight w best, and the misfit ‖w - w(λ)‖ / ‖w‖.

        Two rounds find λ to 0.6%, and each further round is 48 times finer.
        """
        weight, ridge = self._turned(weight.double()), self.mean
        # ‖w - w(λ)‖² = constant + Σ sizes · (1 / (values + λ) - wanted)², in which nothing cancels.
        wanted = (weight * self._duals).sum(0)
        for turn, grid in enumerate(self._grids[:rounds]):
            gaps = torch.add(self._values, grid, alpha=ridge).reciprocal_().sub_(wanted)
            best = int(gaps.square_().mv(self._sizes).argmin())
            ridge *= float(grid[best]) if turn or best else 0
            if turn == 0 and best in (0, _POINTS - 1):
                break
        return ridge, float(self._along(ridge).dist(weight) / weight.norm())

    def _turned(self, rows: Tensor) -> Tensor:
        return rows if self._vectors is None else rows @ self._vectors

    def _along(self, ridge: float) -> Tensor:
        return (self._cross / (self._values + ridge)).nan_to_num_(0, 0, 0)


class _FitRidge:
    schema = "fit_ridge(Tensor cov, Tensor cross, Tensor weight) -> Tensor"

    def __init__(self, cov: Tensor, cross: Tensor, weight: Tensor) -> None:
        self.cov, self.cross, self.weight = cov, cross, weight

    def shape(self) -> tuple[()]:
        cov = self.cov
        check_float("cov", cov, cov.shape[:1] * min(cov.ndim, 2) or ("d", "d"))
        check_float("cross", self.cross, ("k", cov.shape[0]), cov.device)
        check_float("weight", self.weight, self.cross.shape, cov.device)
        return ()

    def reference(self) -> Tensor:
        tensors = {"cov": self.cov, "cross": self.cross, "weight": self.weight}
        for name, tensor in tensors.items():
            check_finite(name, tensor)
        if not self.cross.any():
            raise ValueError("cross: expected a non-zero entry, without which all ridges fit alike")
        with torch.no_grad():
            spectrum = Spectrum(self.cov, self.cross)
            if spectrum.lowest < -0.02 * spectrum.highest or spectrum.highest <= 0:
                raise ValueError(
                    f"cov: expected a covariance, got the eigenvalue {spectrum.lowest:g}"
                )
            ridge = self.cov.new_tensor(spectrum.fit(self.weight)[0], dtype=torch.float64)
        inside = 0 < ridge < 0.9 * 10**_DECADES * spectrum.mean
        if inside and torch.is_grad_enabled() and any(t.requires_grad for t in tensors.values()):
            ridge = ridge - self._drift(ridge)
        return ridge.to(result_dtype(self.cov))

    def _drift(self, ridge: Tensor) -> Tensor:
        """Zero, with the gradient by which the distance's slope in λ stays zero."""
        cov, ridge = self.cov.double(), ridge.clone().requires_grad_()

        def solve(rows: Tensor) -> Tensor:
            if cov.ndim == 1:
                return rows / (cov + ridge)
            eye = torch.eye(len(cov), device=cov.device)
            return torch.linalg.solve((cov + cov.T) / 2 + ridge * eye, rows, left=False)

        solution = solve(self.cross.double())
        slope = ((self.weight.double() - solution) * solve(solution)).sum()
        (curvature,) = torch.autograd.grad(slope, ridge, retain_graph=True)
        return (slope - slope.detach()) / curvature

    def run(self, kernels: Any) -> Tensor:
        """The work is one eigendecomposition, which torch has on every device."""
        return self.reference()


_fit_ridge = register(_FitRidge)
