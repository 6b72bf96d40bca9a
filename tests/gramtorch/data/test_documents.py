import re

import pytest
import torch

import gramtorch
from tests.support.layers import error
from tests.support.models import base_model, documents, loop_gram, lora_model

DOCS = documents()


@pytest.mark.parametrize(
    ("doc", "message"),
    [
        ({"input_ids": [5]}, "got no labelled token among 1"),
        ({"input_ids": []}, "got no labelled token among 0"),
        ({"input_ids": [5, 6], "labels": [5, -100]}, "no labelled token"),
        ({"input_ids": [5, 97]}, "input_ids within the vocabulary, 0 to 96, got 97"),
        ({"input_ids": [-1, 5]}, "input_ids within the vocabulary, 0 to 96, got -1"),
        ({"input_ids": [5, 6], "labels": [5, -1]}, "labels within the vocabulary"),
        ({"input_ids": [5, 6], "labels": [5]}, "expected 2 entries in labels"),
        ({"input_ids": [5] * 65}, "at most 64 tokens, the model's context length, got 65"),
        ({"input_ids": [5.5, 6]}, "a list of integers"),
        ({"text": "words"}, "expected the key 'input_ids', got ['text']"),
        ("words", "expected a mapping with input_ids, got str"),
    ],
)
def test_a_bad_document_is_named(doc, message):
    with pytest.raises(ValueError, match=rf"document 2 .*{re.escape(message)}"):
        gramtorch.gram(lora_model(), [*DOCS[:2], doc])
    with pytest.raises(ValueError, match="query 0"):
        gramtorch.gram(lora_model(), DOCS, [doc])


def test_truncation_on_request():
    model, (doc,) = lora_model(), documents([70])
    expected = loop_gram(model, [{"input_ids": doc["input_ids"][:64]}])
    assert error(gramtorch.gram(model, [doc], truncate=True), expected) < 1e-5


@pytest.mark.parametrize("culprit", [1, 3])
def test_a_non_finite_loss_is_named(culprit):
    model, docs = lora_model(), documents()
    docs[culprit]["input_ids"][1] = 2
    model.get_input_embeddings().weight.data[2] = torch.nan
    with pytest.raises(ValueError, match=f"document {culprit} .* finite loss"):
        gramtorch.gram(model, docs)


@pytest.mark.filterwarnings("ignore::gramtorch.SlowPathWarning")
def test_a_non_finite_gradient_is_named():
    def loss_fn(model, batch):
        return model(batch["x"]).abs().sqrt()[:, 0]

    docs = [{"x": [1.0]}, {"x": [2.0]}, {"x": [0.0]}]
    with pytest.raises(ValueError, match=r"document 2 .* finite gradient"):
        gramtorch.gram(torch.nn.Linear(1, 1, bias=False), docs, loss_fn=loss_fn)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"docs": []}, "docs: expected at least one document"),
        ({"docs": DOCS[0]}, "docs: expected a sequence with one mapping per document, got dict"),
        ({"reduction": "max"}, "reduction: expected 'mean' or 'sum', got 'max'"),
        ({"precond": "shampoo"}, "precond: expected one of ['identity', 'adam'"),
        ({"by": "head"}, "by: expected 'module', 'layer' or None, got 'head'"),
        ({"model": base_model().requires_grad_(False)}, "expected trainable parameters, got none"),
        (
            {"model": base_model().model},
            "expected a loss from the model, got none from this LlamaModel",
        ),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises((ValueError, TypeError), match=re.escape(message)):
        gramtorch.gram(**{"model": lora_model(), "docs": DOCS} | arguments)
