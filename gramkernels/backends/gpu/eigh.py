"""Eigendecompositions of a batch of small symmetric matrices, one program for each.

With A = Uᵀ U, one-sided Jacobi rotations make the rows of U orthogonal, and the rows are then A's
eigenvectors times the roots of its eigenvalues. On the Cholesky factor this takes about 9 sweeps
whatever the spectrum, where A itself takes up to 17.
"""

from functools import partial

import torch
import triton
import triton.language as tl
from torch import Tensor

from gramkernels.backends.gpu import tiles
from gramkernels.backends.gpu.launch import INTERPRETED, Launch, cdiv
from gramkernels.backends.trials import passes, samples

#: Past this size one matrix is work enough for a whole GPU, and torch takes them in turn.
#: Triton's interpreter would need minutes for all but the smallest.
LARGEST = 8 if INTERPRETED else 256

_MOST_SWEEPS = tl.constexpr(40)
# A sweep that met no larger cosine than this has left them all near float64's rounding.
_CONVERGED = tl.constexpr(1e-12)


# Some rows are held as a tuple of RUNS tiles, each a short run of their columns. That makes the
# compiler give a row to a few threads, which then work out its angle only a few times over.


@triton.jit
def _load(places: tl.tensor, live: tl.tensor, RUNS: tl.constexpr) -> tl.tensor:
    rows = (tl.load(places, live, 0.0),)
    for i in tl.static_range(1, RUNS):
        rows += (tl.load(places + i * places.shape[1], live, 0.0),)  # type: ignore[assignment]
    return rows


@triton.jit
def _store(places: tl.tensor, rows: tl.tensor, live: tl.tensor) -> None:
    for i in tl.static_range(len(rows)):
        tl.store(places + i * places.shape[1], rows[i], live)


@triton.jit
def _dot(u: tl.tensor, v: tl.tensor) -> tl.tensor:
    total = u[0] * v[0]
    for i in tl.static_range(1, len(u)):
        total += u[i] * v[i]
    return tl.sum(total, 1)


@triton.jit
def _mix(u: tl.tensor, on_u: tl.tensor, v: tl.tensor, on_v: tl.tensor) -> tl.tensor:
    rows = (on_u * u[0] + on_v * v[0],)
    for i in tl.static_range(1, len(u)):
        rows += (on_u * u[i] + on_v * v[i],)  # type: ignore[assignment]
    return rows


@triton.jit
def _rotate(
    u: tl.tensor, v: tl.tensor, uu: tl.tensor, vv: tl.tensor, worst: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Make each row of u orthogonal to that of v. `uu` and `vv` are their squared norms.

    The angle needs only float32, as long as its cosine and sine fit each other in float64.
    """
    uv = _dot(u, v)
    dot = uv.to(tl.float32)
    cosine = tl.abs(dot) * tl.rsqrt(uu.to(tl.float32) + 1e-30) * tl.rsqrt(vv.to(tl.float32) + 1e-30)
    turns = cosine > 1e-15
    ratio = (vv - uu).to(tl.float32) / tl.where(turns, 2 * dot, 1.0)
    size = tl.abs(ratio)
    root = tl.maximum(size, tl.sqrt(1 + tl.minimum(size, 1e9) * tl.minimum(size, 1e9)))
    tan = tl.where(turns, tl.where(ratio < 0, -1.0, 1.0) / (size + root), 0.0)
    cos, tan = tl.rsqrt(1 + tan * tan).to(tl.float64), tan.to(tl.float64)
    error = 1 - (1 + tan * tan) * cos * cos
    cos += cos * error * (0.5 + 0.375 * error)
    c, s = cos[:, None], (cos * tan)[:, None]
    u, v = _mix(u, c, v, -s), _mix(u, s, v, c)
    return u, v, uu - tan * uv, vv + tan * uv, tl.maximum(worst, cosine)


@triton.jit(do_not_specialize=["slots"])
def jacobi_kernel(
    work: tl.tensor, slots: tl.tensor, ROWS: tl.constexpr, COLS: tl.constexpr, DEPTH: tl.constexpr
) -> None:
    """Make the rows of one (4 * slots, COLS) matrix orthogonal, in place.

    Pairs of rows meet in a round-robin tournament. A slot holds the four rows of one meeting.
    """
    work += tl.program_id(0).to(tl.int64) * slots * 4 * COLS
    cols = tl.arange(0, DEPTH)[None, :]
    RUNS: tl.constexpr = COLS // DEPTH
    rounds, sweeps, largest = 2 * slots - 1, 0, 1.0
    while (sweeps < _MOST_SWEEPS) & (largest > _CONVERGED):
        worst = tl.zeros((ROWS,), tl.float32)
        for turn in range(0, rounds):
            for first in range(0, slots, ROWS):
                slot = (first + tl.arange(0, ROWS))[:, None]
                rival = tl.where(slot == 0, rounds, (turn + rounds - slot) % rounds)
                p = work + (turn + slot) % rounds * (2 * COLS) + cols
                q, live = work + rival * (2 * COLS) + cols, slot < slots
                a, b = _load(p, live, RUNS), _load(p + COLS, live, RUNS)
                c, d = _load(q, live, RUNS), _load(q + COLS, live, RUNS)
                aa, bb, cc, dd = _dot(a, a), _dot(b, b), _dot(c, c), _dot(d, d)
                if turn == 0:
                    a, b, aa, bb, worst = _rotate(a, b, aa, bb, worst)
                    c, d, cc, dd, worst = _rotate(c, d, cc, dd, worst)
                a, c, aa, cc, worst = _rotate(a, c, aa, cc, worst)
                b, d, bb, dd, worst = _rotate(b, d, bb, dd, worst)
                a, d, aa, dd, worst = _rotate(a, d, aa, dd, worst)
                b, c, bb, cc, worst = _rotate(b, c, bb, cc, worst)
                _store(p, a, live)
                _store(p + COLS, b, live)
                _store(q, c, live)
                _store(q + COLS, d, live)
            tl.debug_barrier()  # The next round reads rows that other threads have just written.
        sweeps, largest = sweeps + 1, tl.max(worst)


def eigh(matrices: Tensor) -> tuple[Tensor, Tensor]:
    size = matrices.shape[1]
    if size <= LARGEST:
        plan = Launch(tiles.sized_name("jacobi", size, 32, 256), matrices, torch.float32)
        if passes("The eigensolver", (plan.device, plan.name), partial(_try, plan, size)):
            return _jacobi(plan, matrices)
    return torch.linalg.eigh(matrices)


def _jacobi(plan: Launch, matrices: Tensor) -> tuple[Tensor, Tensor]:
    count, size, _ = matrices.shape
    # The norm is at least every eigenvalue's size.
    norms = torch.linalg.matrix_norm(matrices, keepdim=True)
    scaled = matrices / norms.clamp(min=1e-300)
    eye = torch.eye(size, dtype=matrices.dtype, device=matrices.device)
    upper, failed = torch.linalg.cholesky_ex(scaled.add(eye, alpha=1e-14), upper=True)
    work = matrices.new_zeros(count, cdiv(size, 4) * 4, plan.tile.cols)
    rows = work[:, :size, :size]
    # An indefinite matrix has no such factor. Shifted, its own rows lead to the same vectors.
    rows.copy_(torch.where(failed[:, None, None] > 0, scaled.add_(eye, alpha=1.5), upper))
    plan(jacobi_kernel, (count,), work, cdiv(size, 4))
    rows = rows / torch.linalg.vector_norm(rows, dim=2, keepdim=True)
    values, order = (rows @ matrices).mul_(rows).sum(2).sort(dim=1, stable=True)
    return values, rows.gather(1, order[:, :, None].expand_as(rows)).mT


def _try(plan: Launch, size: int) -> list[tuple[Tensor, Tensor]]:
    (factor,) = samples(plan.device, torch.float64, (1, size, size))
    values, vectors = _jacobi(plan, matrix := factor @ factor.mT)
    eye = torch.eye(size, dtype=matrix.dtype, device=matrix.device)
    return [((vectors * values[:, None]) @ vectors.mT, matrix), (vectors[0].T @ vectors[0], eye)]
