import copy

import pytest
import torch
from peft import LoraConfig, get_peft_model

import gramtorch
from gramtorch import predict, predictors, retrain
from gramtorch.passes.options import Settings
from gramtorch.prediction import replay, training
from tests.support.backends import GPU
from tests.support.layers import error
from tests.support.models import base_model, documents, lora_model
from tests.support.training import all_losses

DOCS = documents([9, 30, 12, 17, 24, 17, 8, 11, 20, 14])
SUBSETS = [[0, 3, 5], [1, 4, 4, 8]]
OPTIMIZERS = ["sgd", "adam", "muon", "riemannion"]


def fresh_model():
    return get_peft_model(base_model(), LoraConfig(r=4, target_modules="all-linear"))


@pytest.mark.parametrize(
    ("make", "optimizer"),
    [(lora_model, name) for name in OPTIMIZERS] + [(base_model, name) for name in OPTIMIZERS[:3]],
)
def test_a_gentle_run_takes_the_gram_and_is_right_in_nats(make, optimizer):
    model = make()
    state = copy.deepcopy(model.state_dict())
    run = {"optimizer": optimizer, "lr": 2e-5 if optimizer == "sgd" else 2e-6, "steps": 16}
    found = predict(model, DOCS, SUBSETS, details=True, **run)
    assert (found.methods, found.gradient_steps) == (["gram"] * 2, [optimizer != "riemannion"] * 2)
    assert all(torch.equal(value, state[name]) for name, value in model.state_dict().items())
    assert error(found.changes, retrain(model, DOCS, SUBSETS, **run)) < 0.01


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_a_long_run_is_replayed_within_its_budget(optimizer, monkeypatch):
    model, steps, backward = fresh_model(), [], training.FineTuner.backward
    run = {
        "optimizer": optimizer,
        "lr": {"sgd": 0.03, "muon": 1e-3}.get(optimizer, 4e-4),
        "steps": 64,
    }
    truth = retrain(model, DOCS, SUBSETS, **run)
    monkeypatch.setattr(training.FineTuner, "backward", lambda *a: steps.append(1) or backward(*a))
    alone = predict(model, DOCS, SUBSETS, budget=0, details=True, **run)
    assert (alone.methods, steps) == (["gram, unchecked"] * 2, [])
    found = predict(model, DOCS, SUBSETS, details=True, **run)
    assert found.summary() == "replay for 2 of 2 subsets, at up to 8 gradient steps each"
    assert len(steps) == 16
    assert error(found.changes, truth) < min(0.1, error(alone.changes, truth) / 6)


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_the_whole_budget_is_retraining(optimizer):
    run = {"optimizer": optimizer, "lr": 0.1 if optimizer == "sgd" else 5e-3, "steps": 6}
    found = predict(lora_model(), DOCS, SUBSETS, budget=1, **run)
    assert error(found, retrain(lora_model(), DOCS, SUBSETS, **run)) < 1e-4


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_under_autocast(optimizer):
    run = {"optimizer": optimizer, "lr": 0.03 if optimizer == "sgd" else 2e-3, "steps": 32}
    with torch.autocast(GPU, torch.bfloat16):
        found = predict(lora_model(), DOCS, SUBSETS, **run)
    assert error(found, predict(lora_model(), DOCS, SUBSETS, **run)) < 0.05


def test_riemannion_from_zero_is_never_linear():
    run = {"optimizer": "riemannion", "lr": 1e-5, "steps": 16}
    found = predict(fresh_model(), DOCS, SUBSETS, details=True, **run)
    assert found.methods == ["replay"] * 2
    assert error(found.changes, retrain(fresh_model(), DOCS, SUBSETS, **run)) < 0.015


def test_a_path_that_bends_is_noticed_though_the_losses_are_linear():
    """The loss 1000 - b a x, from b = 0: it is linear in b, but then a starts to grow."""
    model = torch.nn.Sequential(*(torch.nn.Linear(1, 1, bias=False) for _ in "ab"))
    for layer, value in zip(model, (1, 0), strict=True):
        torch.nn.init.constant_(layer.weight, value)
    docs, run = [{"x": [1.0]}, {"x": [2.0]}], {"optimizer": "sgd", "lr": 0.01, "steps": 128}
    run["loss_fn"] = lambda model, batch: 1000 - model(batch["x"])
    found = predict(model, docs, [[0]], details=True, **run)
    assert found.methods == ["replay"]
    assert error(found.changes, retrain(model, docs, [[0]], **run)) < 0.1


@pytest.mark.parametrize(("steps", "tolerance"), [(256, 3e-4), (64, 1.2e-3)])
def test_strides_that_would_blow_up_are_held(steps, tolerance):
    """A quadratic with one direction six times too sharp for a stride of eight steps.

    At 64 steps the error is 2e4 with no implicit step, and 1.8e-3 with no look-ahead.
    """
    model = torch.nn.Linear(4, 1, bias=False)
    torch.nn.init.constant_(model.weight, 1)
    docs = [{"x": row} for row in torch.diag(torch.tensor([6, 0.1, 0.03, 0.01])).sqrt()]
    run = {"optimizer": "sgd", "lr": 0.5, "steps": steps}
    run["loss_fn"] = lambda model, batch: model(batch["x"]).square().sum(1)
    truth = retrain(model, docs, [range(4)], **run)
    assert error(predict(model, docs, [range(4)], **run), truth) < tolerance


def test_strides_start_short_and_take_their_gradients_a_little_way_in():
    """Under the loss -w, SGD at rate 1 moves w by one for each step."""
    model, points = torch.nn.Linear(1, 1, bias=False), []
    torch.nn.init.zeros_(model.weight)
    settings = Settings(loss_fn=lambda model, batch: -model(batch["x"]))
    recipe = training.Recipe("sgd", 1.0, 100)
    with training.open_fine_tuner(model, [{"x": [1.0]}], recipe, settings) as tuner:
        for _ in replay.replay(tuner, [0], -torch.ones(1), 6):
            points.append(model.weight.item())
        assert model.weight.item() == pytest.approx(100)
    lengths = torch.tensor(replay.strides(100, 7))
    assert ((lengths[1:] - 1) / (lengths[:-1] - 1)).tolist() == pytest.approx([1.18] * 4 + [1, 1])
    assert points == pytest.approx((lengths.cumsum(0)[:-1] + 0.15 * (lengths[1:] - 1)).tolist())


@pytest.mark.parametrize(("make", "memory"), [(lora_model, "0.3MB"), (base_model, "1MB")])
def test_sgd_on_the_gram_alone_is_the_flow_in_any_memory(make, memory):
    model, plan = make(), {"lr": 0.05, "steps": 40}
    losses, gram = all_losses(model, DOCS), gramtorch.gram(model, DOCS)
    expected = [predictors.flow(gram, [s], loss=float(losses[s].mean()), **plan) for s in SUBSETS]
    for limit in None, memory:
        found = predict(model, DOCS, SUBSETS, optimizer="sgd", budget=0, memory=limit, **plan)
        assert error(found, torch.cat(expected)) < 1e-5


@pytest.mark.parametrize(("steps", "count"), [(1, 1), (16, 3), (256, 33), (9, 9)])
def test_strides_cover_the_run(steps, count):
    lengths = replay.strides(steps, count)
    assert (len(lengths), sum(lengths)) == (count, pytest.approx(steps))
    assert min(lengths) >= 1


def test_no_steps_change_nothing_and_a_bad_budget_is_refused():
    assert not predict(lora_model(), DOCS, SUBSETS, optimizer="adam", lr=1, steps=0).any()
    with pytest.raises(ValueError, match="budget: expected a share from 0 to 1, got 8"):
        predict(lora_model(), DOCS, SUBSETS, optimizer="adam", lr=1, steps=8, budget=8)
