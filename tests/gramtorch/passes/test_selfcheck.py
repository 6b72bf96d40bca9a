"""A wrong shortcut is caught and reported, and the result stays right."""

import copy

import pytest
import torch

import gramtorch
from gramkernels.backends import cpu
from tests.support.layers import error
from tests.support.models import documents, loop_gram, lora_model

DOCS = documents()


def check(model, routes, route, reason):
    with pytest.warns(gramtorch.SlowPathWarning, match=reason):
        assert error(gramtorch.gram(model, DOCS), loop_gram(model, DOCS)) < 1e-5
    assert routes[0].name == route


def hooked(hook, dtype=torch.float32):
    model = lora_model().to(dtype)
    model.base_model.model.model.layers[0].mlp.register_forward_hook(lambda m, args, out: hook(out))
    return model


def test_tokens_mixed_outside_attention(routes):
    check(hooked(lambda h: h + 0.1 * h.cumsum(1)), routes, "padded", "affect each other")


def test_a_leak_smaller_than_bfloat16_rounding(routes):
    model = hooked(lambda h: h + 1e-3 * h.cumsum(1), torch.bfloat16)
    with pytest.warns(gramtorch.SlowPathWarning, match="affect each other"):
        gramtorch.gram(model, DOCS)
    assert routes[0].name == "padded"


def test_a_statistic_of_the_batch(routes):
    check(hooked(lambda h: h + h.detach().mean((0, 1))), routes, "single", "away from autograd")


def test_a_hook_on_one_parameters_gradient(routes):
    model = lora_model()
    next(p for p in model.parameters() if p.requires_grad).register_hook(lambda grad: 1.05 * grad)
    check(model, routes, "autograd", "plain autograd")


@pytest.mark.cpu_default
@pytest.mark.parametrize("kernel", ["sweep", "dot"])
def test_a_kernel_that_returns_zeros(kernel, monkeypatch, routes):
    monkeypatch.setattr(cpu._C, kernel, lambda *args: None)
    monkeypatch.setattr(torch.Tensor, "new_empty", torch.Tensor.new_zeros)
    check(lora_model(), routes, "autograd", "away from autograd")


def test_an_ill_conditioned_model_keeps_the_fast_path(routes):
    model = hooked(lambda h: h + 3e4)
    model.base_model.model.model.layers[1].register_forward_hook(lambda m, args, out: out - 3e4)
    exact = loop_gram(copy.deepcopy(model).double(), DOCS)
    noise = error(loop_gram(model, DOCS), exact)
    assert noise > 1e-4
    assert error(gramtorch.gram(model, DOCS), exact) < 10 * noise
    assert routes[0].name == "packed"


def test_the_check_costs_a_few_tokens():
    model, tokens = lora_model(), []
    embedding = model.get_input_embeddings()
    embedding.register_forward_pre_hook(lambda module, args: tokens.append(args[0].numel()))
    gramtorch.gram(model, documents((60, 50)))
    assert tokens == [7, 19, 110]
