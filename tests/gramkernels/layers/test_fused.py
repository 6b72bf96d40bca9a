"""Norms, rotary embeddings and gates against their formulas in float64."""

import pytest
import torch
from torch.nn import functional

from gramkernels.layers.gates import gated
from gramkernels.layers.norms import rms_norm
from gramkernels.layers.rotary import rotate
from tests.support.layers import TOLERANCE, assert_same_gradients

pytestmark = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])


@pytest.mark.parametrize("offset", [0.0, 1.0])
@pytest.mark.parametrize(
    "view",
    [lambda x: x, lambda x: x.transpose(0, 1), lambda x: x[:, ::2], lambda x: x.transpose(1, 2)],
    ids=["dense", "heads first", "gaps", "columns"],
)
def test_norm(device, dtype, offset, view):
    x = torch.randn(37, 6, 203).to(device, dtype)
    weight = torch.randn(view(x).shape[-1])
    assert_same_gradients(
        lambda x: rms_norm(view(x), weight.to(device), 1e-2, offset),
        lambda x: functional.rms_norm(view(x), weight.shape, weight.double() + offset, 1e-2),
        [x],
        TOLERANCE[dtype],
    )


def test_a_norm_with_a_trainable_weight_gets_its_gradient(device, dtype):
    assert_same_gradients(
        lambda x, weight: rms_norm(x, weight, 1e-2),
        lambda x, weight: functional.rms_norm(x, (20,), weight, 1e-2),
        [torch.randn(shape).to(device, dtype) for shape in ((3, 20), (20,))],
        TOLERANCE[dtype],
    )


@pytest.mark.parametrize(("heads", "size"), [(1, 2), (3, 80), (2, 256)])
def test_rotary(device, dtype, heads, size):
    cos, sin = torch.randn(2, 37, size).to(dtype)

    def plain(x):
        u, v = x.transpose(0, 1).chunk(2, 2)
        return (x.transpose(0, 1) * cos[:, None] + torch.cat([-v, u], 2) * sin[:, None]).double()

    assert_same_gradients(
        lambda x: rotate(x.transpose(0, 1), cos.to(device), sin.to(device)),
        plain,
        [torch.randn(heads, 37, size).to(device, dtype)],
        TOLERANCE[dtype],
    )


@pytest.mark.parametrize("name", ["silu", "gelu_tanh"])
@pytest.mark.parametrize("width", [1, 608, 601])
def test_gate_on_the_halves_of_one_tensor(device, dtype, name, width):
    def plain(x):
        gates, ups = x.chunk(2, -1)
        if name == "silu":
            return functional.silu(gates) * ups
        return functional.gelu(gates, approximate="tanh") * ups

    x = (torch.randn(2, 7, 2 * width) * 4).to(device, dtype)
    assert_same_gradients(lambda x: gated(*x.chunk(2, -1), name), plain, [x], TOLERANCE[dtype])
