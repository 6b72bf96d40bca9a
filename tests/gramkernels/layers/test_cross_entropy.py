import pytest
import torch
from torch.nn import functional

from gramkernels.layers.cross_entropy import Squash, cross_entropy
from gramkernels.layers.matmul import Weight
from tests.support.layers import assert_same_gradients


def check(device, hidden, matrix, bias, targets, squash, tolerance):
    def plain(hidden):
        logits = squash.scale * (hidden @ matrix.double().T + bias.double())
        logits = squash.cap * (logits / squash.cap).tanh() if squash.cap else logits
        return functional.cross_entropy(logits, targets, reduction="none")

    weight = Weight.of(matrix.to(device), hidden.dtype, frozen=True)
    rest = bias.to(device), targets.to(device), squash
    assert_same_gradients(
        lambda hidden: cross_entropy(hidden, weight, *rest), plain, [hidden.to(device)], tolerance
    )


@pytest.mark.parametrize("squash", [Squash(), Squash(0.3), Squash(2.0, 3.0)], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("vocabulary", [2, 9001])
def test_matches_float64(device, squash, dtype, vocabulary):
    hidden, matrix, bias = (torch.randn(s).to(dtype) for s in ((7, 6), (vocabulary, 6), vocabulary))
    targets = torch.randint(vocabulary, (7,)).index_fill(0, torch.tensor(0), vocabulary - 1)
    tolerance = 1e-5 if dtype == torch.float32 else 2e-2
    check(device, hidden, matrix / 2, bias, targets, squash, tolerance)


def test_rows_in_several_parts(device):
    hidden, matrix, targets = torch.randn(131, 4), torch.randn(9, 4), torch.randint(9, (131,))
    check(device, hidden, matrix, torch.zeros(9), targets, Squash(), 1e-5)


def test_a_target_that_is_all_but_sure_keeps_its_gradient(device):
    matrix, targets = torch.eye(5), torch.tensor([2])
    hidden = (20 * matrix[targets]).to(device).requires_grad_()
    weight = Weight(matrix.to(device))
    cross_entropy(hidden, weight, None, targets.to(device), Squash()).backward()
    expected = torch.tensor([1.0, 1, -4, 1, 1]) * torch.tensor(-20.0).exp()
    assert torch.allclose(hidden.grad[0].cpu(), expected, rtol=1e-5, atol=0)
