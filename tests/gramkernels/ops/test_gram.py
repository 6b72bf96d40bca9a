import pytest
import torch

from gramkernels import gram
from gramkernels.backends import cpu
from tests.support.layers import DTYPES, assert_close


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("n", "m", "width"), [(1, 1, 1), (7, 33, 301), (70, 5, 50), (270, 260, 19)]
)
def test_matches_float64(device, dtype, n, m, width):
    f, g = torch.randn(n, width).to(device, dtype), torch.randn(width, m).to(device, dtype).T
    weights = torch.rand(width, device=device)
    square = gram(f)
    assert_close(square, f.double() @ f.double().T, dtype)
    assert_close(gram(f, g), f.double() @ g.double().T, dtype)
    assert_close(gram(f, precond=weights), (f.double() * weights) @ f.double().T, dtype)
    assert torch.equal(square, gram(f))


def test_is_exactly_symmetric(isa):
    result = gram(torch.randn(203, 1777), precond=torch.rand(1777))
    assert torch.equal(result, result.T)


def test_long_rows_keep_their_digits(device, request):
    interpreted = device == "cpu" and "triton" in request.node.name
    f = torch.rand(3, 40_001 if interpreted else 5_000_001, device=device) + 1
    assert_close(gram(f), f.double() @ f.double().T, torch.float32)


@pytest.mark.parametrize("count", [1, 3, 16])
def test_any_threads(isa, threads, count):
    threads(count)
    f, g = torch.randn(100, 30_011), torch.randn(9, 30_011)
    assert_close(gram(f), f.double() @ f.double().T, torch.float32)
    assert_close(gram(f, g), f.double() @ g.double().T, torch.float32)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_every_16_bit_value_widens_exactly(isa, dtype):
    values = torch.arange(-(2**15), 2**15).short().view(dtype)[:, None]
    if cpu.isa == "avx512_bf16" and dtype == torch.bfloat16:  # It takes subnormals for zero.
        values = values[~(values.abs() < torch.finfo(dtype).tiny)][:, None]
    widened = gram(values, torch.ones(1, 1, dtype=dtype))
    torch.testing.assert_close(widened, values.float(), rtol=0, atol=0, equal_nan=True)


def test_no_columns(device):
    assert torch.equal(gram(torch.ones(3, 0, device=device)).cpu(), torch.zeros(3, 3))
