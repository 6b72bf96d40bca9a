import pytest
import torch
from hypothesis import given, strategies

import gramkernels as gk


def problem(d=12, k=3, rows=200):
    h = torch.randn(rows, d, dtype=torch.float64) * torch.logspace(-0.5, 0.5, d)
    return h.T @ h / rows, torch.randn(k, rows, dtype=torch.float64) @ h / rows


def solution(cov, cross, ridge):
    cov = cov if cov.ndim == 2 else cov.diag()
    return torch.linalg.solve(cov + ridge * torch.eye(len(cov), dtype=cov.dtype), cross.T).T


@given(strategies.floats(-4, 3), strategies.booleans(), strategies.sampled_from([6, 200]))
def test_a_planted_ridge_is_recovered(exponent, diagonal, rows):
    cov, cross = problem(rows=rows)
    cov, ridge = cov.diagonal() if diagonal else cov, 10**exponent
    weight = solution(cov, cross, ridge)
    assert float(gk.fit_ridge(cov, cross, weight)) == pytest.approx(ridge, rel=1e-7)
    if rows > 12:
        found = gk.fit_ridge(cov.float(), cross.float(), weight.float())
        assert (found.dtype, float(found)) == (torch.float32, pytest.approx(ridge, rel=3e-4))


def test_off_the_path_it_finds_the_nearest_point():
    cov, cross = problem()
    weight = solution(cov, cross, 0.3) + 0.03 * torch.randn_like(cross)
    best = (solution(cov, cross, gk.fit_ridge(cov, cross, weight)) - weight).norm()
    assert all(
        best <= (solution(cov, cross, r) - weight).norm() for r in torch.logspace(-5, 5, 999)
    )


def test_the_ends_of_the_path():
    cov, cross = problem()
    assert gk.fit_ridge(cov, cross, 1.5 * solution(cov, cross, 0)) == 0
    assert gk.fit_ridge(cov, cross, 0 * cross) > 1e11


@pytest.mark.parametrize("diagonal", [False, True])
def test_it_is_a_differentiable_op(diagonal):
    cov, cross = problem(4, 2)
    cov = cov.diagonal().clone() if diagonal else cov
    weight = solution(cov, cross, 0.5) + 0.002 * torch.randn_like(cross)
    arguments = [tensor.requires_grad_() for tensor in (cov, cross, weight)]
    assert torch.autograd.gradcheck(gk.fit_ridge, arguments, eps=1e-4, atol=3e-4, rtol=3e-4)
    torch.library.opcheck(torch.ops.gramkernels.fit_ridge.default, arguments)
    compiled = torch.compile(gk.fit_ridge, fullgraph=True, backend="aot_eager")
    assert compiled(*arguments) == gk.fit_ridge(*arguments)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda s, c: (s[:, :5], c, c), r"cov: expected shape \(12, 12\)"),
        (lambda s, c: (s, c.T, c), r"cross: expected shape \(k, 12\)"),
        (lambda s, c: (s, c, c[:1]), r"weight: expected shape \(3, 12\)"),
        (lambda s, c: (s, c, c / 0), "weight: expected finite values"),
        (lambda s, c: (-s, c, c), "cov: expected a covariance"),
        (lambda s, c: (s, 0 * c, c), "cross: expected a non-zero entry"),
    ],
)
def test_bad_arguments(change, message):
    with pytest.raises(ValueError, match=message):
        gk.fit_ridge(*change(*problem()))
