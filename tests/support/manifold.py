"""Riemannion's four steps on dense float64 matrices."""

import torch


class Dense:
    def __init__(self, a, b, scale=1.0):
        a, b = (factor.detach().double().cpu().flatten(1) for factor in (a, b))
        self.x, self.rank, self.momentum = scale * b @ a, len(a), 0
        self.u, self.v = _basis(b), _basis(a.T)

    def project(self, z):
        on_columns = self.u @ (self.u.T @ z)
        return on_columns + (z - on_columns) @ self.v @ self.v.T

    def step(self, gradient, lr, beta=0.9, decay=0.0):
        self.momentum = self.project(beta * self.momentum + gradient)
        u, values, vt = torch.linalg.svd(self.momentum, full_matrices=False)
        direction = self.project((u * (values > 1e-6 * values[0])) @ vt)
        u, values, vt = torch.linalg.svd((1 - lr * decay) * self.x - lr * direction)
        count = min(self.rank, len(values))
        self.u, self.v = u[:, :count], vt[:count].T
        self.x = (self.u * values[:count]) @ self.v.T


def _basis(factor):
    u, values, _ = torch.linalg.svd(factor, full_matrices=False)
    return u[:, values > 1e-6 * values[0]]


def product(a, b, scale=1.0):
    return scale * b.detach().double().cpu().flatten(1) @ a.detach().double().cpu().flatten(1)
