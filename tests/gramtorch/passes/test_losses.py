"""With `loss_fn`, any module works."""

import peft
import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import gramtorch
from tests.support.layers import error
from tests.support.models import documents, loop_gram, lora_model, shaken, with_lora


def check(model, docs, loss_fn, routes, route="padded"):
    def one(model, doc):
        return loss_fn(model, {key: torch.as_tensor(v)[None] for key, v in doc.items()})[0]

    expected = loop_gram(model.eval(), docs, one)
    assert error(gramtorch.gram(model.train(), docs, loss_fn=loss_fn), expected) < 1e-5
    assert routes[0].name == route


def classify(model, batch):
    labels = batch.pop("labels")
    return functional.cross_entropy(model(**batch).logits, labels, reduction="none")


def square(model, batch):
    return model(batch["x"]).flatten(1).square().sum(1)


@pytest.mark.parametrize("lora", [False, True])
def test_a_classifier(lora, routes):
    sizes = {"hidden_size": 32, "intermediate_size": 40, "num_attention_heads": 4}
    config = transformers.BertConfig(vocab_size=97, num_hidden_layers=2, num_labels=3, **sizes)
    model = transformers.BertForSequenceClassification(config)
    model = with_lora(model, task_type="SEQ_CLS") if lora else model
    docs = [doc | {"labels": i % 3} for i, doc in enumerate(documents())]
    check(model, docs, classify, routes)


@pytest.mark.parametrize("lora", [False, True])
def test_an_encoder_decoder(lora, routes):
    def loss_fn(model, batch):
        losses = functional.cross_entropy(
            model(**batch).logits.mT, batch["labels"], reduction="none"
        )
        return losses.sum(1) / (batch["labels"] != -100).sum(1)

    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 40, "num_layers": 2, "num_heads": 4}
    config = transformers.T5Config(vocab_size=97, decoder_start_token_id=0, **sizes)
    model = transformers.T5ForConditionalGeneration(config)
    pairs = zip(documents(), documents((4, 5, 2, 9, 3, 17), seed=3), strict=True)
    docs = [{"input_ids": a["input_ids"], "labels": b["input_ids"]} for a, b in pairs]
    check(with_lora(model) if lora else model, docs, loss_fn, routes)


def test_padding_side_under_a_loss_fn():
    def loss_fn(model, batch):
        logits = model(**batch).logits
        return (logits.square().mean(2) * batch["attention_mask"]).sum(1)

    model, docs = lora_model("gpt2"), documents()
    docs = [{"input_ids": doc["input_ids"]} for doc in docs]
    padded = [
        {"input_ids": [0, 0, *ids], "attention_mask": [0, 0] + [1] * len(ids), "text": "words"}
        for ids in (doc["input_ids"] for doc in docs)
    ]
    plain, moved = (gramtorch.gram(model, own, loss_fn=loss_fn) for own in (docs, padded))
    assert error(moved, plain) < 1e-5


def test_convolution_adapters_and_batch_norm(routes):
    model = nn.Sequential(
        nn.Conv2d(2, 4, 3),
        nn.BatchNorm2d(4),
        nn.ReLU(True),
        nn.Flatten(),
        nn.Linear(36, 5),
        nn.ReLU(True),
    )
    config = peft.LoraConfig(r=2, target_modules=["0", "4"], modules_to_save=["1"])
    docs = [{"x": torch.randn(2, 5, 5)} for _ in range(5)]
    check(shaken(peft.get_peft_model(model, config)), docs, square, routes)


class Routed(nn.Module):
    """Flattens the batch, and sends each token to one of three experts."""

    def __init__(self):
        super().__init__()
        self.router, self.experts = (
            nn.Linear(6, 3),
            nn.ModuleList(nn.Linear(6, 6) for _ in range(3)),
        )

    def forward(self, x):
        rows = x.flatten(0, 1)
        weights, chosen = self.router(rows).softmax(1).max(1)
        out = torch.zeros_like(rows)
        for number, expert in enumerate(self.experts):
            out[chosen == number] = expert(rows[chosen == number])
        return (out * weights[:, None]).view_as(x)


class Checkpointed(nn.Module):
    def __init__(self, reentrant):
        super().__init__()
        self.inner, self.reentrant = nn.Sequential(nn.Linear(6, 6), nn.LayerNorm(6)), reentrant

    def forward(self, x):
        return checkpoint(self.inner, x, use_reentrant=self.reentrant)


class Borrower(nn.Module):
    """Uses its child's weight behind the child's back."""

    def __init__(self):
        super().__init__()
        self.child = nn.Linear(6, 6)

    def forward(self, x):
        return self.child(x).tanh() @ self.child.weight


class TimeFirst(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.TransformerEncoderLayer(6, 2, 8)

    def forward(self, x):
        return self.inner(x.transpose(0, 1)).transpose(0, 1)


@pytest.mark.parametrize(
    "make",
    [
        Routed,
        Borrower,
        TimeFirst,
        lambda: Checkpointed(True),
        lambda: Checkpointed(False),
        lambda: nn.utils.parametrizations.weight_norm(nn.Linear(6, 6)),
    ],
)
def test_awkward_layers(make, routes):
    model = nn.Sequential(nn.Linear(4, 6), make(), nn.Linear(6, 2))
    check(model, [{"x": torch.randn(7, 4)} for _ in range(7)], square, routes)


@pytest.mark.parametrize("width", [2, 50])
def test_a_loss_that_uses_a_weight_itself(width, routes):
    def loss_fn(model, batch):
        return square(model, batch) + model[0].weight.square().sum()

    docs = [{"x": torch.randn(i % 2 + 1, 40)} for i in range(4)]
    with pytest.warns(gramtorch.SlowPathWarning, match="cannot be told apart"):
        check(nn.Sequential(nn.Linear(40, width)), docs, loss_fn, routes, "single")


def test_one_loss_for_the_whole_batch_is_refused():
    with pytest.raises(ValueError, match=r"one loss per document, \(3,\), got shape \(\)"):
        gramtorch.gram(
            nn.Linear(2, 2), [{"x": [1.0, 2.0]}] * 3, loss_fn=lambda *a: square(*a).mean()
        )
