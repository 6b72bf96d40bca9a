import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from gramkernels import Kron, gram, lora_features, lora_gram
from tests.support.layers import (
    DTYPES,
    KINDS,
    adapter,
    assert_close,
    expected_gram,
    lora_gradients,
    preconditioner,
    psd,
    signals,
)

LENGTHS = [5, 0, 37, 1, 18]


def check(
    device, lengths, d_in, d_out, rank, dtype=torch.float32, kinds=("diag", "diag"), other=None
):
    x, dy, cu = signals(lengths, d_in, d_out, dtype, device)
    a, b = adapter(rank, d_in, d_out, dtype, device)
    precond = [
        preconditioner(k, *w.shape, dtype, device) for k, w in zip(kinds, (a, b), strict=True)
    ]
    grads, settings = lora_gradients(x, dy, cu, a, b, 0.7), {"scale": 0.7, "precond": precond}
    if other:
        other = signals(other, d_in, d_out, dtype, device)
        expected = expected_gram(grads, precond, lora_gradients(*other, a, b, 0.7))
        assert_close(lora_gram(x, dy, a, b, cu, other=other, **settings), expected, dtype)
    else:
        expected = expected_gram(grads, precond)
        assert_close(lora_gram(x, dy, a, b, cu, **settings), expected, dtype)
        features = lora_features(x, dy, a, b, cu, **settings).double()
        assert_close((features @ features.T).to(a.dtype), expected, dtype)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("other", [None, [3, 20]])
def test_matches_autograd(device, dtype, kind, other):
    check(device, LENGTHS, 45, 70, 6, dtype, (kind, kind), other)


@pytest.mark.parametrize("dtype", DTYPES[:2])
@pytest.mark.parametrize("kinds", [("diag", "diag"), ("kron", "none"), ("none", "kron")])
@pytest.mark.parametrize("other", [None, [3, 20]])
def test_panel_by_panel(device, small_panels, dtype, kinds, other):
    check(device, LENGTHS, 110, 53, 5, dtype, kinds, other)


@pytest.mark.parametrize("rank", [1, 16, 27, 64, 133])
@pytest.mark.parametrize("dtype", DTYPES[:2])
def test_ranks(device, small_panels, rank, dtype):
    check(device, [9, 70], 50, 65, rank, dtype)


@pytest.mark.parametrize("docs", [1, 17, 35])
def test_numbers_of_documents(device, docs):
    check(device, [1 + i % 4 for i in range(docs)], 20, 17, 3)


@pytest.mark.parametrize("count", [1, 2, 5])
@pytest.mark.parametrize("lengths", [[700, 3], [100, 0, 215] * 14])
@pytest.mark.parametrize("dtype", DTYPES[:2])
def test_long_documents_and_wide_layers_on_any_threads(isa, threads, count, lengths, dtype):
    threads(count)
    check(isa, lengths, 1201, 614, 12, dtype)


def test_more_documents_than_fit_a_panel(isa):
    check(isa, [1 + i % 5 for i in range(230)], 400, 333, 16)


@given(
    lengths=st.lists(st.integers(0, 40), min_size=1, max_size=5),
    widths=st.tuples(st.integers(1, 60), st.integers(1, 60), st.integers(1, 20)),
    kinds=st.tuples(*[st.sampled_from(KINDS)] * 2),
)
def test_any_shape(device, lengths, widths, kinds):
    check(device, lengths, *widths, kinds=kinds)


def test_feature_order(device):
    x, dy, cu = signals(LENGTHS, 9, 7, device=device)
    a, b = adapter(3, 9, 7, device=device)
    g_a, g_b = lora_gradients(x, dy, cu, a, b)
    left = psd(7, torch.float64)
    precond = torch.full_like(a, 4.0), Kron(left=(left @ left).to(device))
    expected = torch.cat([2 * g_a.flatten(1), (left @ g_b).mT.flatten(1)], 1)
    assert_close(lora_features(x, dy, a, b, cu, precond=precond), expected, torch.float32)


@pytest.mark.parametrize("dtype", DTYPES[:2])
def test_dense_and_strided_input(device, dtype):
    x = torch.randn(11, 4, 40, device=device, dtype=dtype).permute(1, 0, 2)[:, :, ::2]
    dy = torch.randn(23, 44, device=device, dtype=dtype).T.view(4, 11, 23)
    b, a = (w.T for w in adapter(5, 23, 20, device=device))
    precond = torch.rand(20, 5, device=device).T, torch.rand(1, 5, device=device).expand(23, 5)
    cu = torch.arange(5) * 11
    expected = expected_gram(lora_gradients(x.flatten(0, 1), dy.flatten(0, 1), cu, a, b), precond)
    assert_close(lora_gram(x, dy, a, b, precond=precond), expected, dtype)
    packed = x.flatten(0, 1), dy.flatten(0, 1), cu.int().repeat_interleave(2)[::2]
    mixed = lora_gram(x, dy, a, b, precond=precond, other=packed)
    assert_close(mixed, expected, dtype)
    assert_close(gram(lora_features(x, dy, a, b, precond=precond)), expected, dtype)


@pytest.mark.parametrize("size", [1e-4, 1e3])
def test_float16_products_outside_its_range(device, size):
    x, dy, cu = signals(LENGTHS, 33, 40, device=device)
    x, dy = (x * size).half(), (dy * size).half()
    a, b = (w * size for w in adapter(4, 33, 40, device=device))
    expected = expected_gram(lora_gradients(x, dy, cu, a, b))
    assert_close(lora_gram(x, dy, a, b, cu), expected, torch.float16)


def test_adapters_and_preconditioners_of_other_dtypes(device):
    x, dy, cu = signals(LENGTHS, 12, 10, device=device)
    a, b = adapter(4, 12, 10, device=device)
    a, b, precond = a.bfloat16(), b.double(), (a.abs().half(), Kron(psd(10, torch.float64, device)))
    expected = expected_gram(lora_gradients(x, dy, cu, a, b), precond)
    assert_close(lora_gram(x, dy, a, b, cu, precond=precond), expected, torch.float32)


@pytest.mark.parametrize("lengths", [[], [0, 0]])
@pytest.mark.parametrize("rank", [0, 140])
def test_nothing_to_sum(device, lengths, rank):
    x, dy, cu = signals(lengths, 600, 4, device=device)
    a, b = adapter(rank, 600, 4, device=device)
    assert torch.equal(lora_gram(x, dy, a, b, cu).cpu(), torch.zeros(len(lengths), len(lengths)))
    assert torch.equal(lora_features(x, dy, a, b, cu).cpu(), torch.zeros(len(lengths), rank * 604))


def test_a_nan_stays_in_its_document(device):
    x, dy, cu = signals([3, 4, 5], 10, 12, device=device)
    x[3, 2] = torch.nan
    result = lora_gram(x, dy, *adapter(2, 10, 12, device=device), cu)
    assert result.isnan().tolist() == [[False, True, False], [True] * 3, [False, True, False]]


def test_accumulate_and_repeatability(device):
    x, dy, cu = signals(LENGTHS, 40, 30, device=device)
    a, b = adapter(4, 40, 30, device=device)
    block, total = lora_gram(x, dy, a, b, cu), torch.ones(5, 5, device=device)
    assert lora_gram(x, dy, a, b, cu, accumulate=total) is total
    assert torch.equal(total, block + 1)


def test_autocast_changes_nothing(device):
    with torch.autocast(device, torch.bfloat16):
        check(device, LENGTHS, 20, 24, 4, kinds=("kron", "kron"))
