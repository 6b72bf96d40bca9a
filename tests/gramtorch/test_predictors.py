import pytest
import torch

from gramtorch import predictors
from gramtorch.scores.subsets import sample
from tests.support.layers import error

MEMBERS = [1, 4, 5]


def gram(size=8, width=6):
    features = torch.randn(size, width, dtype=torch.float64)
    return features @ features.T


def descend(grams, times, loss):
    """The model, in 4,000 small steps a segment."""
    changes = torch.zeros(8, dtype=torch.float64)
    for own, time in zip(grams, times, strict=True):
        for _ in range(4000):
            changes -= time / 4000 * own[:, MEMBERS] @ (1 + changes[MEMBERS] / loss) / 3
    return changes[None]


def test_flow_and_segments_solve_the_model():
    grams = [gram(), gram()]
    found = predictors.flow(grams[0], [MEMBERS], lr=0.01, steps=70, loss=2)
    assert error(found, descend(grams[:1], [0.7], 2)) < 1e-3
    found = predictors.source(grams, [MEMBERS], lr=[0.01, 0.03], steps=20, loss=2)
    assert error(found, descend(grams, [0.2, 0.6], 2)) < 1e-3


def test_sums():
    first, second = gram(), gram()
    assert error(predictors.column_sum(first, [MEMBERS])[0], -first[:, MEMBERS].mean(1)) < 1e-12
    found = predictors.tracin([first, second], [MEMBERS], lr=0.1, steps=[2, 3])
    assert error(found[0], -(0.2 * first + 0.3 * second)[:, MEMBERS].mean(1)) < 1e-12


def test_the_horizon_sets_lambda():
    own = gram()
    lambda0 = 3 * 2 / 0.5 / own.diagonal()[MEMBERS].mean()
    found = predictors.horizon_ridge(own, [MEMBERS], lr=0.05, steps=10, loss=2)
    assert error(found, 2 * predictors.ridge(own, [MEMBERS], lambda0)) < 1e-9


def test_a_planted_lambda_is_chosen():
    own, subsets = gram(60, 10), sample(60, 6, 8)
    observed = predictors.ridge(own, subsets, 0.1)
    assert predictors.choose_lambda(own, subsets, observed) == pytest.approx(0.1)


def test_bad_arguments():
    with pytest.raises(ValueError, match="steps: expected one number, or one for each of 2"):
        predictors.tracin([gram(), gram()], [MEMBERS], lr=1, steps=[1, 2, 3])
    with pytest.raises(ValueError, match=r"gram: expected shape \(8, 8\)"):
        predictors.flow(gram()[:, :6], [MEMBERS], lr=1, steps=1)
