import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from gramkernels import Kron, linear_diagonal, linear_features, linear_gram
from gramkernels.ops import pairs
from gramkernels.ops.batch import Signals
from tests.support.layers import (
    DTYPES,
    KINDS,
    assert_close,
    error,
    expected_gram,
    linear_gradients,
    preconditioner,
    psd,
    signals,
)

LENGTHS = [0, 5, 0, 19, 0, 37, 1, 0]


def check(device, lengths, d_in, d_out, dtype=torch.float32, kind="diag", other=None):
    x, dy, cu = signals(lengths, d_in, d_out, dtype, device)
    precond, grads = preconditioner(kind, d_out, d_in, dtype, device), linear_gradients(x, dy, cu)
    if other:
        other = signals(other, d_in, d_out, dtype, device)
        expected = expected_gram(grads, [precond], linear_gradients(*other))
        assert_close(linear_gram(x, dy, cu, precond=precond, other=other), expected, dtype)
    else:
        expected = expected_gram(grads, [precond])
        assert_close(linear_gram(x, dy, cu, precond=precond), expected, dtype)
        features = linear_features(x, dy, cu, precond=precond)
        assert_close((features.double() @ features.double().T).to(features), expected, dtype)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("other", [None, [3, 20]])
def test_matches_autograd(device, dtype, kind, other):
    check(device, LENGTHS, 35, 21, dtype, kind, other)


@pytest.mark.parametrize("dtype", DTYPES[:2])
@pytest.mark.parametrize("other", [None, [3, 30]])
@pytest.mark.parametrize(("kind", "by_pairs"), [("none", True), ("kron", True), ("diag", False)])
def test_both_routes_in_pieces(device, small_panels, monkeypatch, dtype, other, kind, by_pairs):
    monkeypatch.setattr(pairs, "is_cheaper", lambda batches: by_pairs)
    check(device, LENGTHS, 53, 131, dtype, kind, other)


@pytest.mark.parametrize("kind", ["none", "diag"])
def test_large_layer(isa, kind):
    check(isa, [130, 2, 61, 900], 777, 1030, kind=kind)


def test_short_documents_take_token_pairs_and_long_ones_tiles():
    def by_pairs(length):
        x = torch.empty(1, 1, 1).expand(16, length, 1024)
        return pairs.is_cheaper([Signals(x, x, None).pack()])

    assert by_pairs(16)
    assert not by_pairs(1024)


@given(
    lengths=st.lists(st.integers(0, 30), min_size=1, max_size=5),
    widths=st.tuples(st.integers(1, 50), st.integers(1, 50)),
    kind=st.sampled_from(KINDS),
)
def test_any_shape(device, lengths, widths, kind):
    check(device, lengths, *widths, kind=kind)


def test_features_are_the_symmetric_root_times_the_gradient(device):
    x, dy = (
        torch.randn(3, 6, 9, device=device),
        torch.randn(7, 6, 3, device=device).permute(2, 1, 0),
    )
    left, right = psd(7, torch.float64), psd(9, torch.float64)
    (g,) = linear_gradients(x.flatten(0, 1), dy.flatten(0, 1), torch.arange(4) * 6)
    precond = Kron((left @ left).to(device), (right @ right).to(device))
    expected = (left @ g @ right).flatten(1)
    assert_close(linear_features(x, dy, precond=precond), expected, torch.float32)


def test_singular_factors(device):
    x, dy, cu = signals(LENGTHS, 12, 9, device=device)
    precond = Kron(psd(9, device=device, rank=2), psd(12, device=device, rank=5))
    expected = expected_gram(linear_gradients(x, dy, cu), [precond])
    assert_close(linear_gram(x, dy, cu, precond=precond), expected, torch.float32)


def test_a_factor_changed_behind_autograds_back_is_factorised_again(device):
    x, dy, cu = signals(LENGTHS, 12, 9, device=device)
    precond = Kron(right=psd(12, device=device))
    before = linear_gram(x, dy, cu, precond=precond)
    precond.right.data.mul_(4)
    assert_close(linear_gram(x, dy, cu, precond=precond), 4 * before, torch.float32)


@pytest.mark.parametrize("step", [1, 2])
def test_features_into_some_columns(device, step):
    x, dy, cu = signals(LENGTHS, 12, 9, device=device)
    wide = torch.ones(len(LENGTHS), 300, device=device)
    out = wide[:, 5 : 5 + 108 * step : step]
    assert linear_features(x, dy, cu, out=out) is out
    assert torch.equal(out, linear_features(x, dy, cu))
    assert (wide != 1).sum() == out.numel()
    with pytest.raises(ValueError, match=r"out: expected shape \(8, 108\), got \(8, 300\)"):
        linear_features(x, dy, cu, out=wide)
    with pytest.raises(ValueError, match="out: expected tensors that need no gradient"):
        linear_features(x.requires_grad_(), dy, cu, out=out)


@pytest.mark.parametrize(
    ("shift", "x_scale", "dy_scale"),
    [(1000, 1, 1), (30, 1, 1), (0, 1e20, 1e-20), (0, 1e-25, 1e15)],
    ids=["cancellation", "some cancellation", "overflow", "underflow"],
)
@pytest.mark.parametrize("square", [True, False])
def test_token_pairs_give_way_where_they_would_lose_digits(
    device, shift, x_scale, dy_scale, square
):
    """Only the last document cancels."""
    x, dy = torch.randn(2, 4, 8, 96).to(device)
    x[3] += shift
    x, dy = x * x_scale, (dy - dy.mean(1, keepdim=True)) * dy_scale
    features = (dy.double().mT @ x.double()).flatten(1)
    found = linear_gram(x, dy, other=None if square else (x, dy))
    assert error(found[3], features @ features[3]) < (1e-4 if shift > 100 else 1e-5)


@pytest.mark.parametrize("square", [True, False])
def test_ordinary_signals_keep_token_pairs(monkeypatch, square):
    monkeypatch.delattr("gramkernels.ops.panels.add_products")
    x, dy = torch.randn(2, 40, 8, 256)
    x, dy[0] = x + 1, 0
    features = (dy.double().mT @ x.double()).flatten(1)
    assert (
        error(linear_gram(x, dy, other=None if square else (x, dy)), features @ features.T) < 1e-5
    )


@pytest.mark.parametrize("lengths", [[3, 0, 90, 1, 80, 7, 0], [400, 2], [0, 0]], ids=str)
@pytest.mark.parametrize("cancels", [False, True])
def test_the_diagonal_alone(device, lengths, cancels):
    """Short documents take token pairs, unless most of their terms cancel."""
    x, dy = torch.randn(sum(lengths), 200), torch.randn(sum(lengths), 190)
    if cancels:
        x, dy = x[:1] + 1e-3 * x, torch.cat([own - own.mean(0) for own in dy.split(lengths)])
    parts = zip(x.double().split(lengths), dy.double().split(lengths), strict=True)
    expected = torch.stack([(own.T @ other).square().sum() for own, other in parts])
    bounds = torch.tensor([0, *lengths]).cumsum(0)
    found = linear_diagonal(x.to(device), dy.to(device), bounds).cpu().double()
    assert torch.allclose(found, expected, rtol=1e-3 if cancels else 1e-5, atol=0)
