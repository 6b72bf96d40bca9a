"""Layers that share an input, adapters that switch, and logits that are changed after the head."""

import pytest
import torch
from torch import nn

import gramtorch
from tests.support.layers import error
from tests.support.models import documents, loop_gram, lora_model

DOCS = documents()


class Siblings(nn.Module):
    def __init__(self, use):
        super().__init__()
        self.first, self.use = nn.Linear(5, 5), use
        self.q_proj, self.k_proj, self.v_proj = (nn.Linear(5, 5) for _ in range(3))

    def forward(self, x):
        return self.use(self, self.first(x).tanh() * 1)


def changed_in_place(m, x):
    with torch.no_grad():
        gain = m.q_proj(x)
    return m.k_proj(x.mul_(2)) * gain


def detached_first(m, x):
    with torch.no_grad():
        gain = m.q_proj(x)
    return m.k_proj(x) * gain


@pytest.mark.parametrize(
    "use",
    [
        lambda m, x: m.v_proj(x) * m.q_proj(x) + m.k_proj(x),
        lambda m, x: m.q_proj(x) * m.k_proj(x.sin()) + m.v_proj(x),
        lambda m, x: m.q_proj(m.q_proj(x)) * m.k_proj(x),
        lambda m, x: m.k_proj(x),
        changed_in_place,
        detached_first,
    ],
)
def test_siblings_are_exact_however_they_are_called(use, routes):
    model, docs = Siblings(use), [{"x": torch.randn(7, 5)} for _ in range(4)]

    def loss_fn(model, batch):
        return model(batch["x"]).square().sum((-2, -1))

    assert (
        error(gramtorch.gram(model, docs, loss_fn=loss_fn), loop_gram(model, docs, loss_fn)) < 1e-5
    )
    assert routes[0].name == "padded"


def test_a_loss_that_disables_the_adapter_for_its_reference(routes):
    model, docs = lora_model(), documents((6, 6, 6))[::2]

    def loss_fn(model, batch):
        ids = torch.as_tensor(batch["input_ids"], device=model.device).view(-1, 6)
        with torch.no_grad(), model.disable_adapter():
            reference = model(input_ids=ids).logits
        return (model(input_ids=ids).logits - reference).square().mean((1, 2))

    expected = loop_gram(model, docs, lambda model, doc: loss_fn(model, doc).sum())
    assert error(gramtorch.gram(model, docs, loss_fn=loss_fn), expected) < 1e-5
    assert routes[0].name == "padded"


@pytest.mark.parametrize(
    ("change", "fused"),
    [
        (lambda z: 0.7 * torch.tanh(z * 3 / 0.7), True),
        (lambda z: z / 3, True),
        (lambda z: z.clamp(-30, 30), False),
        (lambda z: z.clamp(min=-1e3), False),
        (lambda z: -z, False),
        (lambda z: z + 1, False),
    ],
)
def test_logits_that_the_model_changes(change, fused, routes):
    model = lora_model()

    def forward(own=model.base_model.model.forward, **arguments):
        output = own(**arguments)
        output.logits = change(output.logits)
        if (labels := arguments.get("labels")) is not None:
            output.loss = model.loss_function(output.logits, labels, model.config.vocab_size)
        return output

    model.base_model.model.forward = forward
    assert error(gramtorch.gram(model, DOCS), loop_gram(model, DOCS)) < 1e-5
    assert routes[0].takes("head") == fused
