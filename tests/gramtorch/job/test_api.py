"""The options of `gram`, the caller's settings, and the model's state afterwards."""

import copy

import datasets
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

import gramtorch
from gramtorch.passes import budget
from tests.support.backends import GPU
from tests.support.layers import error
from tests.support.models import (
    base_model,
    documents,
    inner_products,
    loop_gradients,
    loop_gram,
    lora_model,
    token_losses,
)

DOCS, QUERIES = documents(), documents((6, 11, 4), seed=2)
MODELS = [lora_model, base_model]


@pytest.mark.parametrize("make", MODELS)
def test_queries(make):
    model = make()
    expected = inner_products(loop_gradients(model, DOCS), loop_gradients(model, QUERIES))
    assert error(gramtorch.gram(model, DOCS, QUERIES), expected) < 1e-5


def test_the_mean_counts_labelled_positions_and_prompts_carry_gradient():
    model = lora_model()
    counts = torch.tensor([token_losses(model, doc)[1].sum() for doc in DOCS])
    expected = loop_gram(model, DOCS, lambda model, doc: token_losses(model, doc)[0].sum())
    assert counts.tolist() == [8, 15, 1, 9, 23, 9]
    assert error(gramtorch.gram(model, DOCS, reduction="sum"), expected) < 1e-5
    assert error(gramtorch.gram(model, DOCS), expected / counts / counts[:, None]) < 1e-5


@settings(max_examples=8)
@given(order=st.permutations(range(len(DOCS))), left=st.integers(0, 5), tokens=st.integers(1, 120))
def test_order_padding_and_batching_change_nothing(monkeypatch, order, left, tokens):
    model, right = lora_model("gpt2"), 5 - left
    padded = [
        {
            "input_ids": [0] * left + doc["input_ids"] + [0] * right,
            "labels": [0] * left + doc.get("labels", doc["input_ids"]) + [0] * right,
            "attention_mask": [0] * left + [1] * len(doc["input_ids"]) + [0] * right,
        }
        for doc in (DOCS[i] for i in order)
    ]
    monkeypatch.setattr(budget, "_CPU_BATCH_TOKENS", tokens)
    monkeypatch.setattr(budget, "_GPU_BATCH_TOKENS", tokens)
    assert error(gramtorch.gram(model, padded), loop_gram(model, DOCS)[order][:, order]) < 1e-5


def test_data_sets_and_tensors():
    model = lora_model()
    expected = loop_gram(model, DOCS)
    rows = [{"text": "words", "labels": None, **doc} for doc in DOCS]
    tensors = [{key: torch.tensor([value]) for key, value in doc.items()} for doc in DOCS]
    assert error(gramtorch.gram(model, datasets.Dataset.from_list(rows)), expected) < 1e-5
    assert error(gramtorch.gram(model, tensors), expected) < 1e-5


def test_one_pass_a_document_through_the_kernels():
    ops, done = set(), []

    class Record(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            ops.add(op.name())
            return op(*args, **(kwargs or {}))

    with Record():
        gramtorch.gram(lora_model(), DOCS, QUERIES, precond="adam", progress=done.append)
    assert sum(done) == len(DOCS) + len(QUERIES)
    assert {"gramkernels::grouped_features_into", "gramkernels::gram"} <= ops


def test_a_budget_that_cannot_work_is_refused():
    with pytest.raises(MemoryError, match=r"memory: expected at least [\d,]+ bytes, got 2,048"):
        gramtorch.gram(lora_model(), DOCS, memory="2 KiB")
    with pytest.raises(ValueError, match=r"memory: expected a number .* got 'lots'"):
        gramtorch.gram(lora_model(), DOCS, memory="lots")


def test_a_batch_that_runs_out_of_memory_is_halved():
    model = lora_model()
    expected = loop_gram(model, DOCS)

    def refuse(module, args):
        if args[0].shape[1] > 40:
            raise torch.OutOfMemoryError

    model.get_input_embeddings().register_forward_pre_hook(refuse)
    assert error(gramtorch.gram(model, DOCS), expected) < 1e-5


@pytest.mark.parametrize(
    ("make", "by", "name"),
    [
        (lora_model, "module", "base_model.model.model.layers.1.mlp.up_proj"),
        (lora_model, "layer", "base_model.model.model.layers.0"),
        (base_model, "module", "model.layers.1.mlp.up_proj"),
        (base_model, "layer", "model.layers.1"),
        (base_model, "layer", "model.norm"),
    ],
)
def test_parts(make, by, name):
    model = make()
    grads, parts = loop_gradients(model, DOCS), gramtorch.gram(model, DOCS, by=by)
    own = {key: value for key, value in grads.items() if key.startswith(f"{name}.")}
    assert error(parts[name], inner_products(own)) < 1e-5
    assert error(sum(parts.values()), inner_products(grads)) < 1e-5


@pytest.mark.parametrize("make", MODELS)
def test_cosine(make):
    model, both = make(), DOCS + QUERIES
    precond = gramtorch.fit_preconditioner(model, both, "adam")
    whole = gramtorch.gram(model, both, precond=precond)
    expected = whole / whole.diagonal().sqrt() / whole.diagonal().sqrt()[:, None]
    assert error(gramtorch.gram(model, both, precond=precond, cosine=True), expected) < 1e-5
    crossed = gramtorch.gram(model, DOCS, QUERIES, precond=precond, cosine=True)
    assert error(crossed, expected[: len(DOCS), len(DOCS) :]) < 1e-5


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("reentrant", [False, True])
def test_training_settings_do_not_matter(context, reentrant):
    model = lora_model("gpt2", lora_dropout=0.5)
    expected = loop_gram(model, DOCS)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    model.enable_input_require_grads()
    with context():
        assert error(gramtorch.gram(model.train(), DOCS), expected) < 1e-5


@pytest.mark.parametrize("make", MODELS)
@pytest.mark.parametrize("precond", ["identity", "muon"])
def test_autocast(make, precond, routes):
    model = make()
    expected = gramtorch.gram(model, DOCS, precond=precond)
    with torch.autocast(GPU, torch.bfloat16):
        with torch.no_grad():
            model(input_ids=torch.tensor([[3, 4]]))
        result = gramtorch.gram(model, DOCS, precond=precond)
    assert 1e-5 < error(result, expected) < 3e-2
    assert (result.dtype, routes[-1].name) == (torch.float32, "packed")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("make", MODELS)
def test_16_bit_weights(make, dtype, routes):
    model = make()
    for name, param in model.named_parameters():
        param.data = param.data if "lora_" in name else param.data.to(dtype)
    assert error(gramtorch.gram(model, DOCS), loop_gram(copy.deepcopy(model).float(), DOCS)) < 3e-2
    assert routes[0].name == "packed"


def snapshot(model):
    return (
        [(id(p), p.requires_grad, p.tolist(), id(p.grad)) for p in model.parameters()],
        [(m.training, list(vars(m)), len(m._forward_hooks)) for m in model.modules()],
        copy.deepcopy(vars(model.config)),
    )


@pytest.mark.parametrize("precond", ["identity", "ekfac"])
def test_the_model_comes_back_as_it_went_in(precond):
    model = lora_model(modules_to_save=["norm"]).train()
    model.get_input_embeddings().eval()
    first, stepped = next(p for p in model.parameters() if p.requires_grad), []
    first.grad = grad = torch.ones_like(first)
    first.register_post_accumulate_grad_hook(stepped.append)

    def fail(module, args):
        if failing and args[0].shape[1] > 30:
            raise KeyboardInterrupt

    model.get_input_embeddings().register_forward_pre_hook(fail)
    before, random_state, failing = snapshot(model), torch.get_rng_state(), False
    gramtorch.gram(model, DOCS, precond=precond)
    assert snapshot(model) == before
    failing = True
    with pytest.raises(KeyboardInterrupt):
        gramtorch.gram(model, DOCS, precond=precond)
    assert snapshot(model) == before
    assert (grad == 1).all()
    assert torch.equal(torch.get_rng_state(), random_state)
    assert not stepped
    first.sum().backward()
    assert len(stepped) == 1
