import math

import pytest
import torch
from torch.nn import functional

from gramkernels.layers import LogitTransform, linear_cross_entropy, linear_margin
from gramkernels.layers.matmul import Weight
from tests.support.layers import assert_same_gradients


def check(device, hidden, matrix, bias, targets, transform, tolerance):
    def plain(hidden):
        logits = transform.scale * (hidden @ matrix.double().T + bias.double())
        logits = transform.cap * (logits / transform.cap).tanh() if transform.cap else logits
        return functional.cross_entropy(logits, targets, reduction="none")

    weight = Weight.of(matrix.to(device), hidden.dtype, frozen=True)
    rest = bias.to(device), targets.to(device), transform
    assert_same_gradients(
        lambda hidden: linear_cross_entropy(hidden, weight, *rest),
        plain,
        [hidden.to(device)],
        tolerance,
    )


@pytest.mark.parametrize(
    "transform", [LogitTransform(), LogitTransform(0.3), LogitTransform(2.0, 3.0)], ids=str
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("vocabulary", [2, 9001])
def test_matches_float64(device, transform, dtype, vocabulary):
    hidden, matrix, bias = (torch.randn(s).to(dtype) for s in ((7, 6), (vocabulary, 6), vocabulary))
    targets = torch.randint(vocabulary, (7,)).index_fill(0, torch.tensor(0), vocabulary - 1)
    tolerance = 1e-5 if dtype == torch.float32 else 2e-2
    check(device, hidden, matrix / 2, bias, targets, transform, tolerance)


def test_rows_in_several_parts(device):
    hidden, matrix, targets = torch.randn(131, 4), torch.randn(9, 4), torch.randint(9, (131,))
    check(device, hidden, matrix, torch.zeros(9), targets, LogitTransform(), 1e-5)


def test_a_target_that_is_all_but_sure_keeps_its_gradient(device):
    matrix, targets = torch.eye(5), torch.tensor([2])
    hidden = (20 * matrix[targets]).to(device).requires_grad_()
    weight = Weight(matrix.to(device))
    linear_cross_entropy(hidden, weight, None, targets.to(device), LogitTransform()).backward()
    expected = torch.tensor([1.0, 1, -4, 1, 1]) * torch.tensor(-20.0).exp()
    assert torch.allclose(hidden.grad[0].cpu(), expected, rtol=1e-5, atol=0)


@pytest.mark.parametrize("gap", [20.0, 200.0])
def test_the_margin_keeps_its_gradient_however_sure_the_target_is(device, gap):
    matrix, targets = torch.eye(5).to(device), torch.tensor([2]).to(device)
    hidden = (gap * matrix[targets]).requires_grad_()
    (loss := linear_margin(hidden, Weight(matrix), None, targets, LogitTransform())).backward()
    assert float(loss.detach()) == pytest.approx(math.log(4) - gap)
    assert hidden.grad[0].tolist() == pytest.approx([0.25, 0.25, -1, 0.25, 0.25])
