"""Against the real libraries, which `./run test` installs."""

import pytest
import torch

import gramtorch
from bench import embedded
from gramtorch import adapters
from tests.support.layers import error
from tests.support.models import base_model, documents, inner_products, loop_gradients, lora_model

DOCS, QUERIES = (
    [{"input_ids": doc["input_ids"]} for doc in own]
    for own in (documents(), documents([7, 12, 5], 3))
)


def biased():
    model = base_model(attention_bias=True).requires_grad_(False)
    model.model.layers[0].self_attn.requires_grad_(True)
    return model


def both(name, make=lora_model, **options):
    """Our scores, once they are known to match the library's own and to come from the kernels."""
    pytest.importorskip(name)
    way = getattr(embedded, name)
    theirs = way(make(), DOCS, QUERIES, False, **options)
    with torch.profiler.profile() as profile:
        ours = way(make(), DOCS, QUERIES, True, **options)
    assert any(event.name.startswith("gramkernels::") for event in profile.events())
    assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
    assert error(ours, theirs) < 1e-4
    return ours


def loop():
    return inner_products(loop_gradients(lora_model(), DOCS), loop_gradients(lora_model(), QUERIES))


def test_bergson():
    assert error(both("bergson"), loop()) < 1e-5
    both("bergson", unit_normalize=True)


def test_bergson_with_adams_normaliser():
    bergson = pytest.importorskip("bergson")
    layers = lora_model().base_model.named_modules()
    moments = {
        name: bergson.gradients.AdamNormalizer(torch.rand_like(module.weight) + 0.1)
        for name, module in layers
        if isinstance(module, torch.nn.Linear) and module.weight.requires_grad
    }
    assert error(both("bergson", processor=bergson.GradientProcessor(moments)), loop()) > 0.1


def test_dattri_llm():
    assert error(both("dattri_llm"), loop()) < 1e-5
    both("dattri_llm", normalized_grad=True)
    both("dattri_llm", biased)
    both("dattri_llm", base_model)


@pytest.mark.parametrize("batched", [False, True])
def test_dattri(batched):
    assert error(both("dattri", batched=batched), loop() / 2) < 1e-5
    both("dattri", batched=batched, cosine=True)


def test_kronfluence():
    assert error(both("kronfluence"), loop().T) < 1e-5
    both("kronfluence", biased, strategy="ekfac")


@pytest.mark.cpu_default
def test_fast_frozen_layers_keep_the_gradients():
    model = lora_model()
    with adapters.fast_frozen_layers(model):
        assert "forward" in vars(model.lm_head)
        found = inner_products(loop_gradients(model, DOCS))
    assert "forward" not in vars(model.lm_head)
    assert error(found, gramtorch.gram(model, DOCS)) < 1e-5
