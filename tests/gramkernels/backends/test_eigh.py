import pytest
import torch

from gramkernels.backends.selection import kernels_for
from tests.support.backends import GPU
from tests.support.layers import error


def spectra(size):
    steps = torch.linspace(0, 1, size, dtype=torch.float64)
    low_rank = torch.where(steps < 0.3, 1 + steps, 0)
    return torch.stack(
        [1e-30 * 1e-9**steps, 1e30 * low_rank, steps - 0.4, 1 + 0 * steps, 0 * steps]
    )


@pytest.mark.parametrize("size", [1, 2, 7, 8] + [33, 64, 100, 128, 203, 256] * (GPU == "cuda"))
def test_any_spectrum(triton_device, size):
    """Graded, of low rank, indefinite, repeated and zero."""
    basis, wanted = torch.linalg.qr(torch.randn(size, size).double()).Q, spectra(size)
    matrices = (basis * wanted[:, None]) @ basis.T
    kernels = kernels_for(torch.empty(0, device=triton_device))
    values, vectors = (part.cpu() for part in kernels.eigh(matrices.to(triton_device)))
    for own, turn, matrix, spectrum in zip(values, vectors, matrices, wanted, strict=True):
        assert error(own, spectrum.sort().values) < 1e-13
        assert error(turn.T @ turn, torch.eye(size)) < 1e-12
        assert error((turn * own) @ turn.T, matrix) < 1e-12
