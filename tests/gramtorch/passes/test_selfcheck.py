"""A wrong shortcut is caught and reported, and the result stays right."""

import copy

import pytest
import torch

import gramtorch
from bench import models as bench_models
from gramkernels.backends import cpu
from tests.support.layers import error
from tests.support.models import base_model, documents, loop_gram, lora_model, with_lora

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


def test_rounding_over_a_large_vocabulary_does_not_fail_the_check(routes):
    """On these tokens, plain float32 autograd is itself 3e-4 from float64."""
    model = bench_models.with_adapter(bench_models.pretrained("distilbert/distilgpt2"))
    ids = [16725, 10724, 32692, 4996, 9687, 42039, 23756, 11]
    docs = [{"input_ids": ids}, {"input_ids": ids[:-1]}]
    found = gramtorch.gram(model, docs)
    assert routes[0].name == "packed"
    assert error(found, bench_models.loop(model.double(), docs)) < 3e-5


def test_the_check_costs_a_few_tokens():
    model, tokens = lora_model(), []
    embedding = model.get_input_embeddings()
    embedding.register_forward_pre_hook(lambda module, args: tokens.append(args[0].numel()))
    gramtorch.gram(model, documents((60, 50)))
    assert tokens == [7, 14, 108]


def ill_conditioned():
    """Rounding grows through it, as in a real model, until 16-bit gradients tell nothing."""
    return with_lora(base_model(num_hidden_layers=8, initializer_range=0.5).bfloat16())


@pytest.mark.cpu_default
def test_noise_does_not_excuse_a_kernel_that_writes_zeros(monkeypatch, routes):
    model = ill_conditioned()
    gramtorch.gram(model, DOCS)
    monkeypatch.setattr(cpu._C, "sweep", lambda *args: None)
    monkeypatch.setattr(torch.Tensor, "new_empty", torch.Tensor.new_zeros)
    with pytest.warns(gramtorch.SlowPathWarning, match="the kernel's outer products"):
        assert error(gramtorch.gram(model, DOCS), loop_gram(model, DOCS)) < 0.1
    assert [route.name for route in routes] == ["packed", "autograd"]


def test_noise_does_not_excuse_a_wrong_route(routes):
    model = ill_conditioned()
    mlp = model.base_model.model.model.layers[0].mlp
    mlp.register_forward_hook(lambda module, args, h: h + h.detach().mean((0, 1)))
    with pytest.warns(gramtorch.SlowPathWarning, match="away from autograd"):
        gramtorch.gram(model, DOCS)
    assert routes[0].name == "single"


@pytest.mark.filterwarnings("ignore:::peft")
def test_an_activated_lora_finds_its_invocation_in_each_document(routes):
    settings = {"alora_invocation_tokens": [7, 8], "modules_to_save": ["norm"]}
    model, docs = lora_model(task_type="CAUSAL_LM", **settings), documents((22, 24, 26, 25))
    for i, doc in enumerate(docs):
        doc["input_ids"][5 + i : 7 + i] = 7, 8
    assert error(gramtorch.gram(model, docs), loop_gram(model, docs)) < 1e-5


@pytest.mark.cpu_default
def test_an_8_bit_base_runs_one_document_at_a_time(routes):
    bitsandbytes = pytest.importorskip("bitsandbytes")
    model = base_model()
    for mlp in (layer.mlp for layer in model.model.layers):
        layer = bitsandbytes.nn.Linear8bitLt(48, 32, False, has_fp16_weights=False, threshold=0.5)
        layer.load_state_dict(mlp.down_proj.state_dict())
        mlp.down_proj = layer.to("cpu")
    model = with_lora(model, target_modules=["q_proj"])
    assert error(gramtorch.gram(model, DOCS), loop_gram(model, DOCS)) < 1e-3
    assert routes[0].name == "single"
