import pytest
import torch

from gramtorch import RidgePath

GRAM = torch.tensor([[2.0, 0, 1], [0, 2, -3], [1, -3, 9]])


def test_one_lambda_and_several():
    # The block is 2 I, so x = 1 / (2 + 2 λ₀).
    assert torch.allclose(RidgePath()(GRAM, [[0, 1]]), torch.tensor([[2.0, 2, -2]]) / 82)
    path = RidgePath([0, 1e6]).half()(GRAM, [[0, 1], [2]])
    assert path.shape == (2, 2, 3)
    assert torch.allclose(path[0, 0], torch.tensor([1.0, 1, -1]))
    assert torch.allclose(path[1, 1] * 9 * (1e6 + 1), GRAM[2])


def test_a_negative_lambda_is_refused_at_once():
    with pytest.raises(ValueError, match="lambda0: expected finite values >= 0, got -1"):
        RidgePath(-1)
