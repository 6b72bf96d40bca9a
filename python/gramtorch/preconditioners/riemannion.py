"""Riemannion's preconditioner: the tangent projection Π of the gradient G at scale · b @ a.

With U and V orthonormal bases of b's columns and a's rows, Π G has the two orthogonal parts
    Uᵀ G = (bᵀ b)^(-1/2) g_a / scale    and    (I - U Uᵀ) G V = (I - U Uᵀ) g_b (a aᵀ)^(-1/2) / scale
"""

from collections.abc import Iterable

import torch
from torch import Tensor

from gramkernels import Root
from gramkernels.memory import to_float64
from gramtorch.compat import peft
from gramtorch.preconditioners.adam import diagonal, squares
from gramtorch.preconditioners.sample import Sample


def riemannion(sample: Sample) -> dict[str, Root]:
    schema = sample.engine.schema
    tangents = tangent_roots(peft.lora_pairs(sample.engine.model))
    means = sample.means({block: squares for block in schema if block.param not in tangents})
    return {b.name: diagonal(means[b]) if b in means else tangents[b.param] for b in schema}


def tangent_roots(pairs: Iterable[peft.LoraPair]) -> dict[Tensor, Root]:
    roots = {}
    for a, b, scale in pairs:
        dtype = torch.promote_types(a.dtype, torch.float32)
        basis, for_a = _whiten(b.detach().flatten(1), scale)
        _, for_b = _whiten(a.detach().flatten(1).T, scale)
        roots[a] = Root(left=for_a.to(dtype))
        roots[b] = Root(right=for_b.to(dtype), without=basis.to(dtype))
    return roots


def _whiten(factor: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    """Return an orthonormal basis of the columns, and W with scale · factor @ W equal to it.

    Directions under 1e-6 of the largest do not count, so a zero factor has an empty basis.
    """
    factor = to_float64(factor)
    values, vectors = torch.linalg.eigh(factor.T @ factor)
    whitener = vectors * torch.where(values > 1e-12 * values[-1], values.rsqrt(), 0)
    return factor @ whitener, whitener / scale if scale else whitener * 0
