"""A live or saved optimizer's P is the scale of its own last step."""

from functools import partial

import pytest
import torch
import transformers
from torch import optim

import gramtorch
from tests.support.layers import error
from tests.support.models import (
    base_model,
    documents,
    inner_products,
    loop_gradients,
    lora_model,
    mean_loss,
)

DOCS = documents()


def trainable(model):
    return [param for param in model.parameters() if param.requires_grad]


@pytest.mark.parametrize(
    "make",
    [
        partial(optim.Adam, betas=(0.0, 0.9), eps=1e-3),
        partial(optim.AdamW, betas=(0.0, 0.5), weight_decay=0, amsgrad=True, eps=1e-4),
        partial(optim.RMSprop, eps=1e-3),
        partial(optim.RMSprop, centered=True, alpha=0.5, eps=1e-3),
        optim.SGD,
    ],
)
def test_live(make):
    """With no momentum a step is -lr · P g, which gives P with no formula of ours."""
    model = base_model("gpt2").double()
    params = trainable(model)[::-1]
    optimizer = make([{"params": params[::2]}, {"params": params[1::2]}], lr=1e-3)
    for _ in range(3):
        for param in params:
            param.grad = torch.randn_like(param)
        before = {name: param.detach().clone() for name, param in model.named_parameters()}
        optimizer.step()
    scales = {n: (before[n] - p.detach()) / (1e-3 * p.grad) for n, p in model.named_parameters()}
    grads = loop_gradients(model, DOCS)
    pushed = {name: grads[name] * scales[name] for name in grads}
    assert (
        error(gramtorch.gram(model, DOCS, precond=optimizer), inner_products(grads, pushed)) < 1e-7
    )


@pytest.mark.cpu_default
def test_a_trainer_checkpoint(tmp_path):
    model = lora_model("gpt2", r=32, bias="all")
    arguments = transformers.TrainingArguments(
        tmp_path,
        max_steps=2,
        save_steps=2,
        per_device_train_batch_size=1,
        report_to=[],
    )
    docs = [{"labels": doc["input_ids"], **doc} for doc in DOCS]
    trainer = transformers.Trainer(model, arguments, train_dataset=docs)
    trainer.train()
    live = gramtorch.gram(model, DOCS, precond=trainer.optimizer)
    assert error(gramtorch.gram(model, DOCS, precond=tmp_path / "checkpoint-2"), live) < 1e-6
    assert error(gramtorch.gram(model, DOCS), live) > 0.5
    with pytest.raises(ValueError, match="Trainer's two groups"):
        gramtorch.gram(lora_model("gpt2"), DOCS, precond=tmp_path / "checkpoint-2")


def test_a_checkpoint_with_objects_is_not_unpickled(tmp_path):
    torch.save({"state": {}, "param_groups": [partial(print, "ran")]}, tmp_path / "optimizer.pt")
    with pytest.raises(ValueError, match="tensors and plain data"):
        gramtorch.gram(lora_model(), DOCS, precond=tmp_path)


def test_unusable_optimizers():
    model = lora_model()
    partly = optim.Adam(trainable(model))
    mean_loss(model, DOCS[0]).backward()
    trainable(model)[0].grad = None
    partly.step()
    for optimizer, message in [
        (optim.AdamW(trainable(model)), "got one that has not stepped"),
        (partly, "q_proj.lora_A.default.weight, which has a gradient here, but the"),
        (optim.Adam(trainable(lora_model())), "got one without base_model"),
        (optim.Adagrad(trainable(model)), "got Adagrad"),
    ]:
        with pytest.raises(ValueError, match=message):
            gramtorch.gram(model, DOCS, precond=optimizer)


@pytest.mark.parametrize("prefix", ["", "module._orig_mod."])
def test_state_that_is_keyed_by_name_is_matched_by_name(tmp_path, prefix):
    """As FSDP saves it, and in another order than the model's."""
    model = lora_model()
    named = [(name, p) for name, p in model.named_parameters() if p.requires_grad][::-1]
    optimizer = torch.optim.AdamW([{"params": [p for _, p in named]}, {"params": []}])
    for _, param in named:
        param.grad = torch.randn_like(param)
    optimizer.step()
    saved = optimizer.state_dict()
    saved["state"] = {prefix + name: saved["state"][i] for i, (name, _) in enumerate(named)}
    saved["param_groups"][0]["params"] = list(saved["state"])
    torch.save(saved, tmp_path / "optimizer.pt")
    found, expected = (gramtorch.gram(model, DOCS, precond=own) for own in (tmp_path, optimizer))
    assert error(found, expected) < 1e-6


def test_a_misspelt_option_is_refused_also_with_nothing_to_estimate():
    with pytest.raises(TypeError, match="memroy"):
        gramtorch.fit_preconditioner(lora_model(), DOCS, "identity", memroy="1GiB")
