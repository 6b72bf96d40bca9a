import itertools

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from gramkernels.layers.attention import causal_attention
from tests.support.layers import error


@pytest.mark.parametrize(("heads", "key_heads", "size"), [(1, 1, 1), (6, 2, 64), (3, 3, 21)])
@pytest.mark.parametrize("scale", [0.1, 5.0])
def test_matches_float64(isa, heads, key_heads, size, scale):
    bounds = [0, 1, 1, 34, 50, 211]
    inputs = [torch.randn(211, n, size, requires_grad=True) for n in (heads, key_heads, key_heads)]
    exact = [t.detach().double().transpose(0, 1).requires_grad_() for t in inputs]
    settings = {"is_causal": True, "scale": scale, "enable_gqa": True}
    parts = [
        scaled_dot_product_attention(*(t[:, start:end] for t in exact), **settings)
        for start, end in itertools.pairwise(bounds)
    ]
    actual = causal_attention(*inputs, torch.tensor(bounds), scale)
    expected, grad = torch.cat(parts, 1).transpose(0, 1), torch.randn_like(actual)
    actual.backward(grad)
    expected.backward(grad.double())
    assert error(actual, expected) < 1e-5
    for ours, theirs in zip(inputs, exact, strict=True):
        assert error(ours.grad, theirs.grad.transpose(0, 1)) < 1e-5


def test_bad_input():
    q = torch.ones(4, 3, 2)
    with pytest.raises(ValueError, match="a multiple of k's heads"):
        causal_attention(q, q[:, :2], q[:, :2], torch.tensor([0, 4]), 1.0)
    with pytest.raises(ValueError, match="last entry of 4"):
        causal_attention(q, q, q, torch.tensor([0, 5]), 1.0)
