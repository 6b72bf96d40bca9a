import copy
import io
import math
from pathlib import Path

import peft
import pytest
import torch
import transformers
from torch import nn

import gramtorch
from gramtorch import Riemannion
from tests.support.layers import error
from tests.support.manifold import Dense, product
from tests.support.models import base_model, documents, lora_model, mean_loss, shaken

DOCS = documents()
SAMPLE = Path(__file__).parents[2] / "samples" / "riemannion-v1.pt"


def train(model, optimizer, steps, first=0):
    for step in range(first, first + steps):
        optimizer.zero_grad()
        mean_loss(model, DOCS[step % 2]).backward()
        optimizer.step()


def weights(model):
    return torch.cat([p.detach().flatten() for p in model.parameters() if p.requires_grad])


def reloaded(state):
    file = io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


@pytest.mark.parametrize("fresh", [False, True])
def test_every_kind_of_peft_layer_follows_the_dense_steps(fresh):
    layers = (
        nn.Conv2d(2, 9, 3),
        nn.Flatten(),
        transformers.Conv1D(20, 81),
        nn.Tanh(),
        nn.Linear(20, 5),
    )
    config = peft.LoraConfig(
        r=4, lora_alpha=6, use_rslora=True, target_modules=["0", "2", "4"], rank_pattern={"2": 3}
    )
    with pytest.warns(UserWarning, match="fan_in_fan_out"):
        model = peft.get_peft_model(nn.Sequential(*layers), config).double()
    model = model if fresh else shaken(model)
    pairs, inputs = list(gramtorch.lora_pairs(model)), torch.randn(40, 2, 5, 5).double()
    twins = [Dense(*pair) for pair in pairs]
    optimizer = Riemannion(model, 1e-2, weight_decay=0.1)
    for layer in layers[::2]:  # The gradient at the product is the one at the base weight.
        layer.weight.requires_grad_()
    for _ in range(20):
        model.zero_grad()
        (model(inputs) - inputs[:, 0, 0]).square().sum().backward()
        optimizer.step()
        grads = layers[0].weight.grad.flatten(1), layers[2].weight.grad.T, layers[4].weight.grad
        for twin, grad in zip(twins, grads, strict=True):
            twin.step(grad, 1e-2 * 0.2 * math.sqrt(grad.numel() / twin.rank), decay=0.1)
    assert [pair.scale for pair in pairs] == [3, 6 / math.sqrt(3), 3]
    assert (
        max(error(product(*pair), twin.x) for pair, twin in zip(pairs, twins, strict=True)) < 1e-9
    )


def test_building_keeps_the_function_and_embedding_adapters_learn():
    config = peft.LoraConfig(r=4, target_modules=["embed_tokens"])
    for model in lora_model(), peft.get_peft_model(base_model(), config).eval():
        before = mean_loss(model, DOCS[0]).item()
        optimizer = Riemannion(model, 1e-2)
        assert mean_loss(model, DOCS[0]).item() == pytest.approx(before, rel=1e-6)
        train(model, optimizer, 6)
        assert mean_loss(model, DOCS[0]).item() < before - 0.05


def test_groups_of_bare_pairs_and_adamw_for_the_rest():
    a, b, c, d, bias = (
        nn.Parameter(torch.randn(*s).double()) for s in [(2, 7), (6, 2)] * 2 + [(6,)]
    )
    other, twins = nn.Parameter(bias.detach().clone()), [Dense(a, b), Dense(c, d, 3)]
    groups = [{"params": [(a, b), bias]}, {"params": [(c, d, 3)], "lr": 0.3, "momentum": 0.5}]
    optimizer = Riemannion(groups, 0.1, weight_decay=0.2, adjust_lr=False)
    adamw = torch.optim.AdamW([other], 0.1, weight_decay=0.2)
    for _ in range(3):
        gradient = torch.randn(6, 7).double()

        def closure(gradient=gradient):
            optimizer.zero_grad()
            for half in range(2):  # Gradients accumulate.
                loss = ((b @ a + 3 * d @ c + bias[:, None]) * gradient)[half::2].sum()
                loss.backward()
            return loss

        assert optimizer.step(closure).ndim == 0
        other.grad = bias.grad
        adamw.step()
        twins[0].step(gradient, 0.1, 0.9, 0.2)
        twins[1].step(gradient, 0.3, 0.5, 0.2)
    assert max(error(product(a, b), twins[0].x), error(product(c, d, 3), twins[1].x)) < 1e-10
    assert error(bias, other) < 1e-12


def test_warm_up_from_zero_at_a_zero_start():
    a, b = nn.Parameter(torch.randn(3, 9).double()), nn.Parameter(torch.zeros(8, 3).double())
    twin, gradients = Dense(a, b), torch.randn(2, 8, 9).double()
    optimizer = Riemannion([(a, b)], 0.1, adjust_lr=False)
    schedule = transformers.get_constant_schedule_with_warmup(optimizer, 1)
    for gradient in gradients:
        optimizer.zero_grad()
        (b @ a * gradient).sum().backward()
        optimizer.step()
        schedule.step()
    twin.step(0.9 * gradients[0] + gradients[1], 0.1)
    assert error(product(a, b), twin.x) < 1e-10


def test_missing_and_zero_gradients_leave_pairs_alone():
    model = lora_model()
    optimizer = Riemannion(model, 1e-2)
    before, (first, second, *_) = weights(model), gramtorch.lora_pairs(model)
    first.a.grad, first.b.grad = torch.zeros_like(first.a), torch.zeros_like(first.b)
    optimizer.step()
    assert torch.equal(weights(model), before)
    second.b.grad = torch.randn_like(second.b)
    optimizer.step()
    assert 0 < (weights(model) != before).sum() <= second.a.numel() + second.b.numel()


def test_grad_scaler_and_clipping():
    plain, scaled = lora_model(), lora_model()
    train(plain, Riemannion(plain, 1e-2, momentum=0), 2)
    optimizer, scaler = Riemannion(scaled, 1e-2, momentum=0), torch.amp.GradScaler("cpu")
    for doc, factor in (DOCS[0], 1), (DOCS[2], torch.inf), (DOCS[1], 1):
        optimizer.zero_grad()
        scaler.scale(factor * mean_loss(scaled, doc)).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(scaled.parameters(), 1e-3)
        scaler.step(optimizer)
        scaler.update()
    pairs = zip(gramtorch.lora_pairs(plain), gramtorch.lora_pairs(scaled), strict=True)
    assert max(error(product(*ours), product(*theirs)) for ours, theirs in pairs) < 1e-3


@pytest.mark.parametrize("steps", [0, 2])
@pytest.mark.parametrize("victim", ["layers.1.mlp.up_proj.lora_A", "norm.modules_to_save"])
def test_a_non_finite_gradient_changes_nothing(steps, victim):
    model = lora_model(modules_to_save=["norm"], rank_pattern={"up_proj": 2})
    optimizer = Riemannion(model, 1e-2)
    train(model, optimizer, steps)
    mean_loss(model, DOCS[0]).backward()
    next(p for name, p in model.named_parameters() if victim in name).grad.view(-1)[3] = torch.nan
    before, state = weights(model), copy.deepcopy(optimizer.state_dict()["state"])
    with pytest.raises(ValueError, match="non-finite"):
        optimizer.step()
    assert torch.equal(weights(model), before)
    torch.testing.assert_close(optimizer.state_dict()["state"], state, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("weights_first", [False, True])
def test_resuming_is_bit_for_bit(dtype, weights_first):
    model, resumed = (lora_model(modules_to_save=["norm"]).to(dtype) for _ in range(2))
    optimizer = Riemannion(model, 1e-2, weight_decay=0.1)
    train(model, optimizer, 3)
    saved, state = reloaded((model.state_dict(), optimizer.state_dict()))
    train(model, optimizer, 3, 3)
    if weights_first:
        resumed.load_state_dict(saved)
    optimizer = Riemannion(resumed, 1.0)
    if not weights_first:
        resumed.load_state_dict(saved)
    optimizer.load_state_dict(state)
    train(resumed, optimizer, 3, 3)
    assert torch.equal(weights(resumed), weights(model))


def test_bfloat16_masters_keep_small_steps_and_see_outside_changes():
    a, b = (nn.Parameter(torch.randn(*shape).bfloat16()) for shape in [(2, 9), (8, 2)])
    optimizer, gradient = Riemannion([(a, b)], 1e-3, adjust_lr=False), torch.randn(8, 9)
    twin = Dense(a, b)
    first = twin.x

    def step():
        optimizer.zero_grad()
        (b.float() @ a.float() * gradient).sum().backward()
        optimizer.step()

    for _ in range(30):
        step()
        twin.step(gradient.double(), 1e-3)
    masters = (optimizer.state[factor]["master"] for factor in (a, b))
    assert error(product(*masters) - first, twin.x - first) < 0.02
    b.data.mul_(2)
    step()
    assert error(product(a, b), 2 * twin.x) < 0.02


def test_state_is_one_tensor_a_factor_and_version_1_still_opens():
    a, b = nn.Parameter(torch.eye(1, 2)), nn.Parameter(torch.zeros(2, 1))
    optimizer, state = Riemannion([(a, b)], 1.0), torch.load(SAMPLE, weights_only=True)
    optimizer.load_state_dict(state)
    b.grad = torch.zeros_like(b)
    optimizer.step()
    # The sample has lr 0.5, scale 2, no adjustment, and the momentum (3, 4) for b.
    assert error(product(a, b, 2), torch.tensor([[-0.3, 0], [-0.4, 0]])) < 1e-6
    assert [list(own) for own in optimizer.state.values()] == [["momentum"]] * 2
    state["param_groups"][0]["format_version"] = 2
    with pytest.raises(ValueError, match="expected format version 1"):
        optimizer.load_state_dict(state)


@pytest.mark.cpu_default
def test_trainer_resumes(tmp_path):
    def run(folder, resume=None):
        model = peft.get_peft_model(base_model(), peft.LoraConfig(r=4, target_modules="all-linear"))
        arguments = transformers.TrainingArguments(
            tmp_path / folder, max_steps=6, save_steps=3, warmup_steps=2, report_to=[]
        )
        docs = [{"labels": doc["input_ids"], **doc} for doc in documents([12] * 16)]
        optimizers = Riemannion(model, 1e-2), None
        trainer = transformers.Trainer(model, arguments, train_dataset=docs, optimizers=optimizers)
        trainer.train(resume_from_checkpoint=resume)
        return model

    whole = run("whole")
    assert all(pair.b.any() for pair in gramtorch.lora_pairs(whole))
    assert torch.equal(weights(run("resumed", tmp_path / "whole" / "checkpoint-3")), weights(whole))


def test_as_a_preconditioner():
    model = lora_model(modules_to_save=["norm"])
    optimizer = Riemannion(model, 1e-2)
    train(model, optimizer, 2)
    live, named = (
        gramtorch.gram(model, DOCS, precond=p, by="module") for p in (optimizer, "riemannion")
    )
    for name in live:
        assert (error(live[name], named[name]) < 1e-6) == ("proj" in name)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((lora_model().parameters(), 1e-3), "Pass a PEFT model or its parameters"),
        ((base_model(), 1e-3), "expected trainable LoRA pairs, got none"),
        (([(torch.ones(2, 5), torch.ones(2, 4))], 1e-3), r"got \(2, 5\), \(2, 4\)"),
        ((lora_model(), -1), "lr: expected a number from 0"),
        ((lora_model(), 1e-3, 1.0), "momentum: expected a number from 0 to below 1"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        Riemannion(*arguments)


def test_a_compiled_step_is_the_plain_one():
    models = [lora_model(), lora_model()]
    plain, compiled = (Riemannion(model, 1e-2) for model in models)
    compiled.step = torch.compile(compiled.step, backend="aot_eager")
    for model, optimizer in zip(models, (plain, compiled), strict=True):
        train(model, optimizer, 2)
    assert torch.equal(*map(weights, models))
