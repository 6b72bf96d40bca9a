"""The step's small algebra, in float64 and batched over layers of one rank r.

The stacks [b, m_b] = Q_u R_u and [aᵀ, m_aᵀ] = Q_v R_v give orthonormal bases of 2r columns.
In those the momentum, its polar factor and the new product are all 2r by 2r.
"""

import torch
from torch import Tensor

from gramkernels.backends.interface import Eigh
from gramkernels.memory import to_float64

_EPS = torch.finfo(torch.float64).eps
_NEGLIGIBLE = 1e-6


def mixes(grams: Tensor, rows: Tensor, settings: Tensor, eigh: Eigh) -> Tensor:
    """What to multiply each stack by, to get its new factor and its new momentum.

    Args:
        grams: (layers, 2, 2r, 2r), TᵀT of b's stack and of a's.
        rows: (layers, 2), the stacks' heights.
        settings: (layers, 3), each layer's η / scale, 1 - ηγ and β.
        eigh: the back end's eigendecomposition.

    Returns:
        (layers, 2, 2r, 2r).
    """
    r = grams.shape[-1] // 2
    step, keep, beta = settings[:, :, None, None].unbind(1)
    upper, inverse = _factorise(grams, rows)
    (r_u, r_v), (i_u, i_v) = upper.unbind(1), inverse.unbind(1)

    momentum = torch.zeros_like(r_u)
    momentum[:, :, :r] = r_u[:, :, r:] @ i_v[:, :r, :r]
    momentum[:, :r, r:] = (r_v[:, r:, r:] @ i_u[:, :r, :r]).mT
    moved = _polar(momentum, eigh).mul_(-step)
    moved[:, r:, r:] = 0
    moved[:, :r, :r] += keep * (r_u[:, :r, :r] @ r_v[:, :r, :r].mT)

    square = moved.mT @ moved
    diagonal = square.diagonal(dim1=1, dim2=2)
    diagonal[:, :r] += 8 * _EPS * diagonal.amax(1, keepdim=True) + 1e-30  # Ties keep a's rows.
    new_a = eigh(square)[1][:, :, r:].flip(2)
    new_b = moved @ new_a
    result = torch.empty_like(grams)
    result[:, 0, :, :r], result[:, 0, :, r:] = new_b, (momentum @ new_a).mul_(beta)
    result[:, 1, :, :r], result[:, 1, :, r:] = new_a, (momentum.mT @ new_b).mul_(beta)
    result = inverse @ result

    # With nothing to do, the factors stay as they are. Checkpoint loaders rely on such a step.
    idle = (momentum.abs().amax((1, 2), keepdim=True) == 0) & (keep == 1)
    eye = torch.eye(2 * r, dtype=grams.dtype, device=grams.device)
    return torch.where(idle[:, None], eye, result)


def _factorise(grams: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
    """R and its inverse. A column that adds no direction gets a zero row and a zero column."""
    r = grams.shape[-1] // 2
    norms = grams.diagonal(dim1=-2, dim2=-1).sqrt()
    live = norms > 0
    live[..., :r] = norms[..., :r] > _NEGLIGIBLE * norms[..., :r].amax(-1, keepdim=True)
    scales = torch.where(live, 1 / norms, 0)
    cosines = (grams * scales[..., None]).mul_(scales[..., None, :])
    shift = torch.full_like(norms[..., :1], 1e-15)
    while True:
        cosines.diagonal(dim1=-2, dim2=-1).copy_(1 + shift)
        upper, failed = torch.linalg.cholesky_ex(cosines, upper=True)
        if not failed.any():
            break
        shift = torch.where(failed[..., None] > 0, 10 * shift, shift)
    eye = torch.eye(2 * r, dtype=grams.dtype, device=grams.device)
    inverse = torch.linalg.solve_triangular(upper, eye, upper=True)
    # A narrow layer has fewer directions than columns: the weakest pivots are the shift alone.
    pivots = upper.diagonal(dim1=-2, dim2=-1) * live
    real = pivots.argsort(dim=-1, descending=True).argsort(dim=-1) < rows[..., None]
    upper.mul_(real[..., None].double()).mul_((norms * live)[..., None, :])
    return upper, inverse.mul_(scales[..., None]).mul_(real[..., None, :].double())


def _polar(matrix: Tensor, eigh: Eigh) -> Tensor:
    """The singular values set to 1, or to 0 where they are negligible."""
    values, vectors = eigh(matrix.mT @ matrix)
    weights = torch.where(values > _NEGLIGIBLE**2 * values[:, -1:], values.rsqrt(), 0)
    return (matrix @ vectors).mul_(weights[:, None]) @ vectors.mT


def normal_form(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor] | None:
    """The same product b @ a with orthonormal rows in a and orthogonal columns in b.

    None if the factors are that already: momentum lives in their basis, which must then stay.
    """
    a, b = to_float64(a), to_float64(b)
    rank = min(a.shape)
    wanted = (torch.arange(len(a), device=a.device) < rank).diag().double()
    norms = b.norm(dim=0)
    columns = b[:, norms > 1e-3 * norms.max()]
    cosines = (columns.T @ columns).triu(1) / columns.norm(dim=0) / columns.norm(dim=0)[:, None]
    if ((a @ a.T - wanted).abs() < 0.02).all() and (cosines.abs() < 0.02).all():
        return None
    # The noise completes a's rows at random if they span too little, as when a starts at zero.
    noise = torch.randn(a.shape, generator=torch.Generator().manual_seed(0), device="cpu").to(a)
    basis = torch.linalg.qr((a + 1e-14 * (float(a.abs().max()) or 1) * noise).T).Q
    core = b @ (a @ basis)
    rotation = torch.linalg.eigh(core.T @ core)[1].flip(1)
    new_a, new_b = torch.zeros_like(a), torch.zeros_like(b)
    new_a[:rank], new_b[:, :rank] = (basis @ rotation).T, core @ rotation
    return new_a, new_b
