import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from gramkernels import ridge_path, ridge_solve
from tests.support.layers import DTYPES, assert_close, error, psd

LAMBDAS = torch.logspace(-6, 6, 13, dtype=torch.float64)


def solve(block, lambdas):
    block = block.double().cpu()
    ones = torch.ones(len(block), dtype=torch.float64)
    ridge = block.trace() / len(block) * ones.diag()
    return torch.stack([torch.linalg.solve(block + value * ridge, ones) for value in lambdas])


def path(gram, subsets, lambdas):
    gram = gram.double().cpu()
    return torch.stack([solve(gram[s][:, s], lambdas) @ gram[:, s].T for s in subsets])


def assert_each_close(actual, expected, tolerance=1e-5):
    assert actual.shape == expected.shape
    for row, wanted in zip(actual.flatten(0, 1), expected.flatten(0, 1), strict=True):
        assert error(row, wanted) <= tolerance


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("size", [1, 2, 7, 33, 150])
def test_solve(device, dtype, size):
    blocks = torch.stack([psd(size, dtype, device) * scale for scale in (1e-2, 1, 1e3)])
    x, expected = ridge_solve(blocks, LAMBDAS), torch.stack([solve(b, LAMBDAS) for b in blocks])
    assert_close(x, expected, dtype)
    assert_each_close(x, expected)


@given(st.lists(st.lists(st.integers(0, 139), min_size=1, max_size=40), min_size=1, max_size=6))
def test_any_subsets_even_with_repeats(device, subsets):
    gram = psd(140, device=device)
    assert_each_close(ridge_path(gram, subsets, LAMBDAS), path(gram, subsets, LAMBDAS))


def test_tensor_subsets_and_a_single_lambda(device):
    gram, subsets = psd(60, device=device)[::2, ::2], torch.randperm(30).view(5, 6)
    assert_each_close(ridge_path(gram, subsets.int().to(device), 40), path(gram, subsets, [40]))


def test_scores_use_columns(device):
    gram = psd(9, device=device)
    gram[5:, :4] *= 2
    assert_each_close(ridge_path(gram, [[0, 2, 3]], [1.0]), path(gram, [[0, 2, 3]], [1.0]))


@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_scores_do_not_depend_on_scale(device, scale):
    gram, subsets = psd(20, device=device), [[1, 5, 7, 9]]
    assert_each_close(ridge_path(gram * scale, subsets, LAMBDAS), path(gram, subsets, LAMBDAS))


def test_low_rank_gram(device):
    gram, subsets = psd(50, device=device, rank=6), [list(range(25))]
    assert_each_close(ridge_path(gram, subsets, LAMBDAS[1:]), path(gram, subsets, LAMBDAS[1:]))


def test_zero_ridge_gives_the_least_norm_solution(device):
    blocks = torch.stack([psd(12, rank=4), psd(12), torch.zeros(12, 12), torch.ones(12, 12)])
    expected = torch.linalg.pinv(blocks.double(), rtol=1e-6).sum(2)[:, None]
    assert_each_close(ridge_solve(blocks.to(device), [0.0]), expected)


def test_negative_eigenvalues_from_rounding_do_not_flip_the_solution(device):
    block = torch.tensor([[2.0, 0], [0, -1e-6]], device=device)
    x = ridge_solve(block[None], [1e-7, 1e-6, 1.0])
    assert (x > 0).all()
    assert x.isfinite().all()
    assert error(x[0, 2:], solve(block, [1.0])) < 1e-6


def test_empty_documents_score_zero(device):
    gram = psd(6, device=device)
    gram[:2] = gram[:, :2] = 0
    scores = ridge_path(gram, [[0, 1], [1, 3, 4]], [1.0])
    assert not scores[0].any()
    assert_each_close(scores[1:], path(gram, [[1, 3, 4]], [1.0]))


def test_no_subsets_or_lambdas(device):
    assert ridge_path(psd(4, device=device), [], [1.0]).shape == (0, 1, 4)
    assert ridge_path(psd(4, device=device), [[1]], []).shape == (1, 0, 4)
