import copy
import shutil
from pathlib import Path

import pytest
import torch

import gramtorch
from gramtorch import Runs, retrain
from tests.support.backends import GPU
from tests.support.layers import error
from tests.support.models import base_model, documents, lora_model
from tests.support.training import plain_retrain

DOCS, SUBSETS = documents(), [[0, 3], [1, 4, 4]]
RUN = {"optimizer": "adam", "lr": 1e-3, "steps": 5}
SAMPLE = Path(__file__).parents[2] / "samples" / "runs-v1"
MODELS = {
    "lora": lora_model,
    "conv1d": lambda: lora_model("gpt2"),
    "dora": lambda: lora_model(use_dora=True),
    "padded": lambda: lora_model("bloom"),
    "full": base_model,
    "tied": lambda: base_model("gpt2"),
}


@pytest.mark.parametrize(
    ("kind", "optimizer"),
    [(kind, "sgd") for kind in MODELS]
    + [(kind, name) for kind in ("lora", "full") for name in ("adam", "muon")]
    + [("lora", "riemannion")],
)
def test_it_is_plain_training(kind, optimizer):
    model = MODELS[kind]().train()
    state = copy.deepcopy(model.state_dict())
    run = {"optimizer": optimizer, "lr": 0.02 if optimizer == "sgd" else 1e-3, "steps": 3}
    found = retrain(model, DOCS, SUBSETS, **run)
    assert model.training
    assert all(torch.equal(value, state[name]) for name, value in model.state_dict().items())
    assert all(param.grad is None for param in model.parameters())
    # Muon works in bfloat16, which magnifies any rounding.
    tolerance = 2e-2 if optimizer == "muon" else 1e-3
    assert error(found, plain_retrain(model.eval(), DOCS, SUBSETS, **run)) < tolerance
    assert torch.equal(found, retrain(model, DOCS, SUBSETS, **run))


def test_training_under_autocast_sees_each_step():
    model = lora_model()
    with torch.autocast(GPU, torch.bfloat16):
        found = retrain(model, DOCS, SUBSETS, **RUN | {"steps": 12})
    assert error(found, retrain(model, DOCS, SUBSETS, **RUN | {"steps": 12})) < 0.05


def test_losses_are_kept_at_each_power_of_two():
    runs = retrain(lora_model(), DOCS, SUBSETS, details=True, **RUN)
    assert runs.steps == [1, 2, 4, 5]
    assert torch.equal(runs.at(2), retrain(lora_model(), DOCS, SUBSETS, **RUN | {"steps": 2}))
    assert runs.learned.all()


def test_decay_pulls_toward_the_start():
    model = lora_model()
    start = {name: p.detach().clone() for name, p in model.named_parameters()}

    def pull(own):
        for name, param in own.named_parameters():
            param.data.lerp_(start[name], 0.2)

    expected = plain_retrain(model, DOCS, SUBSETS, after_step=pull, **RUN)
    assert error(retrain(model, DOCS, SUBSETS, decay=200, **RUN), expected) < 1e-3


def test_riemannions_decay_acts_on_the_product():
    run = {"optimizer": "riemannion", "lr": 1e-4, "steps": 4}
    free = retrain(lora_model(), DOCS, SUBSETS, **run)
    held = retrain(lora_model(), DOCS, SUBSETS, decay=5000, **run)
    assert error(held, free * (1 / 2 + 1 / 4 + 1 / 8 + 1 / 16) / 4) < 0.05


def test_noise_depends_on_the_seed_and_the_subset_alone():
    a, b, c = (
        retrain(lora_model(), DOCS, subsets, noise=1e-3, seed=seed, **RUN)[-1]
        for subsets, seed in [(SUBSETS, 0), (SUBSETS[1:], 0), (SUBSETS, 1)]
    )
    assert torch.equal(a, b)
    assert not torch.equal(a, c)


def test_an_interrupted_job_resumes(tmp_path, monkeypatch):
    def interrupt(count):
        raise KeyboardInterrupt

    model = lora_model()
    with pytest.raises(KeyboardInterrupt):
        retrain(model, DOCS, SUBSETS, store=tmp_path, progress=interrupt, **RUN)
    assert Runs.load(tmp_path).subsets == SUBSETS[:1]
    expected, steps, step = retrain(model, DOCS, SUBSETS, **RUN), [], torch.optim.Adam.step
    monkeypatch.setattr(torch.optim.Adam, "step", lambda self: steps.append(step(self)))
    assert torch.equal(retrain(model, DOCS, SUBSETS, store=tmp_path, **RUN), expected)
    assert len(steps) == RUN["steps"]


def test_configurations_are_never_pooled(tmp_path):
    first = retrain(lora_model(), DOCS, SUBSETS, store=tmp_path, details=True, **RUN)
    with pytest.raises(ValueError, match=r"other inputs: lr was 0\.001, and is now 0\.002"):
        retrain(lora_model(), DOCS, SUBSETS, store=tmp_path, **RUN | {"lr": 2e-3})
    with pytest.raises(ValueError, match="other inputs: documents changed"):
        retrain(lora_model(), DOCS[::-1], SUBSETS, store=tmp_path, **RUN)
    other = retrain(lora_model(r=2), DOCS, SUBSETS, details=True, **RUN)
    with pytest.raises(ValueError, match="one configuration, got weights"):
        Runs.pool([first, other])
    assert Runs.pool([first, Runs.load(tmp_path)]).subsets == SUBSETS * 2


@pytest.mark.parametrize("lr", [0, 1e30])
def test_a_run_that_did_not_learn_is_flagged(lr):
    with pytest.warns(gramtorch.NotLearnedWarning, match=r"subsets \[0, 1\] did not learn"):
        runs = retrain(base_model(), DOCS, SUBSETS, optimizer="sgd", lr=lr, steps=3, details=True)
    assert not runs.learned[:, -1].any()


def test_format_version_1(tmp_path):
    runs = Runs.load(shutil.copytree(SAMPLE, tmp_path / "runs"))
    assert (runs.subsets, runs.steps, runs.config["lr"]) == ([[0], [1]], [1, 2], 0.25)
    # Each step halves the weight, which starts at 1, on the loss (w x)² with x = 1 or -1.
    assert runs.changes.tolist() == [[[-0.75, -0.75], [-0.9375, -0.9375]]] * 2


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"optimizer": "lion"}, "optimizer: expected one of"),
        ({"lr": -1}, "lr: expected a finite number"),
        ({"steps": 2.5}, "steps: expected a whole number"),
        ({"noise": torch.nan}, "noise: expected a finite number"),
        ({"subsets": [[0, 6]]}, r"subsets\[0\]: expected indices from 0 to 5"),
        ({"subsets": [[0], []]}, r"subsets\[1\]: expected at least one index"),
    ],
)
def test_bad_arguments(change, message):
    with pytest.raises(ValueError, match=message):
        retrain(lora_model(), DOCS, **{"subsets": SUBSETS} | RUN | change)
