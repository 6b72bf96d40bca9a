import pytest
import torch

from gramkernels.backends import split
from gramkernels.layers import matmul
from tests.support.layers import error


@pytest.mark.parametrize(
    ("stored", "terms"),
    [
        (lambda w: w, 3),
        (lambda w: w.T.contiguous().T, 3),
        (lambda w: w.bfloat16(), 2),
        (lambda w: w.half().T.contiguous().T, 2),
        (lambda w: w.bfloat16().float(), 2),
    ],
    ids=["float32", "transposed", "bfloat16", "float16", "exact in 16 bits"],
)
@pytest.mark.parametrize("size", [1e-25, 1.0, 1e25])
def test_split_products_keep_float32s_accuracy(triton_device, monkeypatch, stored, terms, size):
    monkeypatch.setattr(split, "_LONGEST_SUM", 48)
    monkeypatch.setattr(split, "_THINNEST", 1)
    matrix = stored(torch.randn(9, 131, device=triton_device))
    rows = size * torch.logspace(-6, 6, 5)[:, None]
    x, bias, total = ((torch.randn(5, n) * rows).to(triton_device) for n in (131, 9, 9))
    weight = matmul.Weight.of(matrix, torch.float32, frozen=True)
    assert (weight.terms, weight.matrix.data_ptr()) == (terms, matrix.data_ptr())
    expected = x.double() @ matrix.double().T
    found = matmul.linear(x, weight), matmul.linear(x, weight, bias[0], add=total.clone())
    for ours, theirs in zip(found, (expected, expected + total + bias[0]), strict=True):
        assert max(map(error, ours, theirs)) < 1e-6


def test_a_split_product_keeps_zeros_and_spreads_nan_to_its_own_row(triton_device):
    x = torch.ones(3, 100, device=triton_device)
    x[0], x[1, 5] = 0, torch.nan
    y = matmul.linear(x, matmul.Weight.of(x[2].repeat(100, 1), torch.float32, frozen=True))
    assert (y[0] == 0).all()
    assert y[1].isnan().all()
    assert (y[2] == 100).all()
