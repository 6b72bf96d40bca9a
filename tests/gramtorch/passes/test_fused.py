"""The fused pass's stand-ins for each family's layers, with plain torch behind them on a CPU."""

import pytest

import gramtorch
from gramkernels import layers
from gramtorch.passes import route
from tests.support.layers import error
from tests.support.models import ARCHITECTURES, documents, loop_gram, lora_model

DOCS = documents()


@pytest.mark.parametrize("name", ARCHITECTURES)
@pytest.mark.parametrize("eager", [False, True], ids=["default", "eager"])
def test_every_family_keeps_its_route(name, eager, monkeypatch, routes):
    monkeypatch.setattr(route, "backend_for", lambda tensor: "triton")
    monkeypatch.setattr(layers, "has_attention_kernel", lambda *tensors, **limits: True)
    model = lora_model(name)
    if eager:
        model.set_attn_implementation("eager")
    assert error(gramtorch.gram(model, DOCS), loop_gram(model, DOCS)) < 1e-5
    assert routes[0].name == ARCHITECTURES[name][0]
    assert routes[0].name != "packed" or routes[0].fast
