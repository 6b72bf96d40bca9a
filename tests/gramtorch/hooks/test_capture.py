import copy

import pytest
import torch
import transformers

import gramtorch
from bench.models import collate, losses
from tests.support import models
from tests.support.backends import GPU
from tests.support.layers import error
from tests.support.models import base_model, documents, loop_gram, lora_model

DOCS = [{"input_ids": doc["input_ids"]} for doc in documents([9, 20, 4, 17])]
BATCH = collate(DOCS)


def checkpointed(reentrant):
    model = lora_model().train()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    model.enable_input_require_grads()
    return model


MODELS = {
    "lora": lora_model,
    "flattened rows": lambda: lora_model("opt"),
    "conv1d": lambda: lora_model("gpt2", modules_to_save=["ln_f"]),
    "full": lambda: base_model(attention_bias=True),
    "tied": lambda: base_model(tie_word_embeddings=True),
    "checkpointed": lambda: checkpointed(False),
    "reentrant": lambda: checkpointed(True),
}


def gradients(model):
    return [param.grad for param in model.parameters() if param.requires_grad]


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("kind", MODELS)
def test_the_gram_comes_from_the_users_pass_and_leaves_it_alone(kind):
    model, plain = MODELS[kind](), MODELS[kind]()
    losses(plain, BATCH).sum().backward()
    with gramtorch.capture(model) as batch:
        losses(model, BATCH).sum().backward()
    assert all(map(torch.equal, gradients(model), gradients(plain)))
    assert error(batch.gram, loop_gram(plain.eval(), DOCS)) < 1e-5
    assert not any(m._forward_pre_hooks for m in model.modules())
    assert not any(param._backward_hooks for param in model.parameters())


@pytest.mark.parametrize("kind", ["adam", "riemannion", "ekfac"])
def test_a_fixed_preconditioner(kind):
    model = lora_model(modules_to_save=["norm"])
    precond = gramtorch.fit_preconditioner(model, documents(), kind)
    with gramtorch.capture(model, precond=precond) as batch:
        losses(model, BATCH).sum().backward()
    assert error(batch.gram, gramtorch.gram(model, DOCS, precond=precond)) < 1e-4


def test_packed_rows_in_place_changes_and_a_reused_layer():
    layer = torch.nn.Linear(5, 5)
    model = torch.nn.Sequential(layer, torch.nn.ReLU(True), torch.nn.LayerNorm(5), layer)
    x, bounds = torch.randn(1, 9, 5), torch.tensor([0, 2, 7, 9])
    with gramtorch.capture(model, cu_seqlens=bounds) as batch:
        model(x).square().sum().backward()
    expected = loop_gram(model, x[0].split([2, 5, 2]), lambda m, rows: m(rows).square().sum())
    assert error(batch.gram, expected) < 1e-5


def test_autocast():
    model = lora_model()
    with gramtorch.capture(model) as batch:
        with torch.autocast(GPU, torch.bfloat16):
            loss = losses(model, BATCH).sum()
        loss.backward()
    assert error(batch.gram, loop_gram(model, DOCS)) < 0.05


def penalised(model):
    weight = next(p for p in model.parameters() if p.requires_grad)
    return losses(model, BATCH).sum() + 50 * weight.square().sum()


@pytest.mark.parametrize(
    ("make", "loss", "message"),
    [
        (lambda: lora_model(use_dora=True), None, "gets a gradient from outside its own module"),
        (lambda: base_model("gpt2"), None, "cannot be told apart in a Embedding"),
        (lora_model, lambda m: losses(m, BATCH).sum() + losses(m, BATCH)[0], "got several"),
        (lora_model, penalised, "do not add up"),
    ],
)
def test_what_it_cannot_attribute_is_refused_after_the_pass(make, loss, message):
    model, plain, loss = make(), make(), loss or (lambda model: losses(model, BATCH).sum())
    loss(plain).backward()
    with pytest.raises(ValueError, match=message), gramtorch.capture(model):
        loss(model).backward()
    assert all(map(torch.equal, gradients(model), gradients(plain)))


@pytest.mark.cpu_default
def test_the_trainer_callback(tmp_path):
    def train(*callbacks):
        model = copy.deepcopy(start)
        arguments = transformers.TrainingArguments(
            tmp_path,
            per_device_train_batch_size=2,
            gradient_accumulation_steps=2,
            max_steps=3,
            learning_rate=1e-2,
            save_strategy="no",
        )
        trainer = transformers.Trainer(model, arguments, collate, DOCS, callbacks=list(callbacks))
        trainer.train()
        return model

    start, callback = lora_model(lora_dropout=0.1), gramtorch.GramCallback(every=2)
    assert all(map(torch.equal, train(callback).parameters(), train().parameters()))
    assert [record.step for record in callback.records] == [0, 0, 2, 2]

    start, callback = lora_model(), gramtorch.GramCallback()
    train(callback)
    _, gram, ids = callback.records[0]
    docs = [{"input_ids": row[row > 0]} for row in ids]
    tokens = sum(len(doc["input_ids"]) for doc in DOCS)
    ratio = (gramtorch.gram(start, docs, reduction="sum") / gram).sqrt()
    assert error(ratio, ratio.mean().expand(2, 2)) < 1e-4
    assert tokens - len(DOCS) - 0.01 < ratio.mean() < tokens + 0.01


def test_the_gram_can_be_read_inside_the_context():
    model = torch.nn.Sequential(torch.nn.Linear(8, 12), torch.nn.Linear(12, 3))
    x = torch.randn(5, 7, 8)
    expected = loop_gram(model, x, lambda m, rows: m(rows).square().sum())
    with gramtorch.capture(model) as batch:
        model(x).square().sum().backward()
        assert error(batch.gram, expected) < 1e-5
    assert error(batch.gram, expected) < 1e-5


def test_a_model_that_is_already_compiled():
    model = torch.nn.Sequential(torch.nn.Linear(8, 12), torch.nn.Tanh(), torch.nn.Linear(12, 3))
    compiled, x = torch.compile(model, backend="aot_eager", fullgraph=True), torch.randn(5, 7, 8)
    compiled(x).square().sum().backward()
    with gramtorch.capture(compiled) as batch:
        compiled(x).square().sum().backward()
    assert error(batch.gram, loop_gram(model, x, lambda m, rows: m(rows).square().sum())) < 1e-5


def test_a_large_layer_passes_the_check():
    model, x = torch.nn.Linear(4096, 4096, False), torch.full((1, 4096), 0.1)
    with gramtorch.capture(model) as batch:
        model(x).sum().backward()
    assert batch.gram.item() == pytest.approx(4096**2 * 0.01, rel=1e-5)


class Linear(torch.nn.Linear):
    def forward(self, x):
        return 3 * super().forward(x)


def test_a_subclass_with_the_stock_name_and_its_own_forward():
    model, x = Linear(8, 3), torch.randn(5, 7, 8)
    with gramtorch.capture(model) as batch:
        model(x).square().sum().backward()
    assert error(batch.gram, loop_gram(model, x, lambda m, rows: m(rows).square().sum())) < 1e-5


@pytest.mark.parametrize("flash", [False, True], ids=["positions", "bounds"])
def test_the_examples_of_a_padding_free_batch_are_found(flash):
    model, docs = lora_model(), documents((9, 5, 13, 5, 7))[::2]
    collator = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=flash)
    with gramtorch.capture(model) as batch:
        model(**collator(docs), use_cache=False).loss.backward()
    shares = torch.tensor([8, 12, 6]) / 26
    assert error(batch.gram, models.loop_gram(model, docs) * shares.outer(shares)) < 1e-5
