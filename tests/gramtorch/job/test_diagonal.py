import pytest
import torch

import gramtorch
from tests.support.layers import error
from tests.support.models import base_model, documents, loop_gram, lora_model
from tests.support.training import all_losses

DOCS = documents()


@pytest.mark.parametrize("make", [lora_model, base_model])
@pytest.mark.parametrize("memory", [None, "0.6MB"])
def test_the_diagonal_and_the_losses(make, memory):
    model = make()
    scores, losses = gramtorch.self_influence(model, DOCS, details=True, memory=memory)
    assert error(scores, loop_gram(model, DOCS).diagonal()) < 1e-5
    assert error(losses, all_losses(model, DOCS)) < 1e-6


@pytest.mark.parametrize("precond", ["adam", "muon", "riemannion", "ekfac"])
def test_each_preconditioner(precond):
    model = lora_model()
    expected = gramtorch.gram(model, DOCS, precond=precond).diagonal()
    assert error(gramtorch.self_influence(model, DOCS, precond=precond), expected) < 1e-4


def test_a_corpus_whose_gram_would_not_fit():
    model, docs = torch.nn.Linear(8, 1, bias=False), [{"x": x} for x in torch.randn(1500, 8)]
    options = {"loss_fn": lambda model, batch: model(batch["x"]), "memory": "1MB"}
    expected = torch.stack([doc["x"] @ doc["x"] for doc in docs])
    assert error(gramtorch.self_influence(model, docs, **options), expected) < 1e-6
