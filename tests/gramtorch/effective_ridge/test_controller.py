import math
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from torch import distributed, nn

from gramtorch import EffectiveRidge

SCALES = torch.logspace(-0.25, 0.25, 8)
TRUTH = torch.randn(3, 8, generator=torch.Generator(torch.get_default_device()).manual_seed(1)) / 2
SAMPLE = Path(__file__).parents[2] / "samples" / "effective-ridge-v1.safetensors"


def batch(offset=0.0, rows=128):
    h = torch.randn(rows, 8) * SCALES
    return h + offset, h @ TRUTH.T + 0.2 * torch.randn(rows, 3) + offset


def solution(ridge):
    return TRUTH * SCALES**2 / (SCALES**2 + ridge)


def weight_of(layer):
    return (layer(torch.eye(8)) - layer(torch.zeros(1, 8))).T


def train(layer, ridge, own, steps=1200, offset=0.0):
    """`own` is the ridge that training has by itself. Returns the late mean of the weight."""
    optimizer, late = torch.optim.SGD([p for p in layer.parameters() if p.requires_grad], 0.05), []
    for _ in range(steps):
        h, y = batch(offset)
        optimizer.zero_grad()
        (
            (layer(h) - y).square().sum(1).mean() / 2 + own / 2 * weight_of(layer).square().sum()
        ).backward()
        ridge.observe(h, y)
        ridge.correct()
        optimizer.step()
        late.append(weight_of(layer).detach())
    return torch.stack(late[-300:]).mean(0)


def ridge_of(weight):
    grid = torch.linspace(0.001, 1, 2000)
    return float(grid[(solution(grid[:, None, None]) - weight).square().sum((1, 2)).argmin()])


def adapted():
    model = get_peft_model(
        nn.Sequential(nn.Linear(8, 3)), LoraConfig(r=3, lora_alpha=4, target_modules=["0"])
    )
    model.base_model.model[0].base_layer.bias.requires_grad_()
    return model.base_model.model[0]


@pytest.mark.parametrize("own", [0.37, 0.01])
@pytest.mark.parametrize(
    ("make", "offset", "options"),
    [
        (lambda: nn.Linear(8, 3, bias=False), 0, {}),
        (lambda: nn.Linear(8, 3), 0.5, {}),
        (lambda: nn.Linear(8, 3), 0.5, {"diagonal": True}),
        (adapted, 0, {}),
    ],
)
def test_it_reaches_its_target_from_above_and_below(own, make, offset, options):
    layer = make()
    ridge = EffectiveRidge(layer, 0.1, **options)
    weight = train(layer, ridge, own, offset=offset)
    assert ridge_of(weight) == pytest.approx(0.1, rel=0.05)
    assert ridge.estimate == pytest.approx(0.1, rel=0.2 if options else 0.05)


def test_a_monitor_corrects_nothing():
    layer = nn.Linear(8, 3)
    ridge = EffectiveRidge(layer)
    assert math.isnan(ridge.estimate)
    assert ridge_of(train(layer, ridge, 0.37, 600)) == pytest.approx(0.37, rel=0.03)
    assert (ridge.estimate, ridge.strength) == (pytest.approx(0.37, rel=0.03), 0)
    assert not list(ridge.parameters())


def test_labels_are_one_hot_and_a_poor_fit_holds_the_correction():
    layer = nn.Linear(8, 3)
    by_label, by_row = EffectiveRidge(layer, 0.1), EffectiveRidge(layer, 0.1)
    optimizer = torch.optim.SGD(layer.parameters(), 0.5)
    for _ in range(400):
        h, y = batch()
        labels = y.argmax(1)
        optimizer.zero_grad()
        nn.functional.cross_entropy(layer(h), labels).backward()
        by_row.observe(h[1:], nn.functional.one_hot(labels[1:], 3))
        labels[0] = -100
        by_label.observe(h.view(4, 32, 8), labels.view(4, 32))
        optimizer.step()
    torch.testing.assert_close(by_label.state_dict(), by_row.state_dict())
    assert (by_label.misfit > 0.5, by_label.strength) == (True, 0)


def test_the_sweep_picks_the_best_target():
    ridge = EffectiveRidge(nn.Linear(8, 3))
    for _ in range(50):
        ridge.observe(*batch(2.0))
    h = torch.randn(500, 8) + 2
    wanted = (h - 2) @ solution(0.3).T + 2

    def loss(weight, bias):
        return (h @ weight.T + bias - wanted).square().mean()

    assert ridge.pick_target(loss, [0.03, 0.1, 0.3, 1]) == ridge.target == 0.3
    assert 0.2 < ridge.pick_target(loss) < 0.45


def test_it_resumes_from_its_state():
    layer, twin = nn.Linear(8, 3), nn.Linear(8, 3)
    ridge, resumed = EffectiveRidge(layer, 0.1), EffectiveRidge(twin)
    train(layer, ridge, 0.37, 260)
    nn.ModuleList([twin, resumed]).load_state_dict(
        nn.ModuleList([layer, ridge.half()]).state_dict()
    )
    for own in (layer, ridge), (twin, resumed):
        torch.manual_seed(5)
        train(*own, 0.37, 60)
    assert torch.equal(layer.weight, twin.weight)
    assert resumed.strength == ridge.strength < 0


def test_format_version_1():
    ridge, state = EffectiveRidge(nn.Linear(1, 1, bias=False)), load_file(SAMPLE)
    ridge.load_state_dict(state)
    # One batch with Σ = 1 and c = 2, at a weight of 1/2.
    assert (ridge.target, ridge.estimate) == (0.25, pytest.approx(3, rel=1e-3))
    torch.testing.assert_close(dict(ridge.state_dict()), state)
    with pytest.raises(ValueError, match="expected format version 1, got 2"):
        ridge.load_state_dict(state | {"format_version": torch.tensor(2)})


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda h, y: (h[:, :5], y), r"h: expected shape \(\.\.\., 8\), got \(128, 5\)"),
        (lambda h, y: (h, y[:9]), r"y: expected shape \(128, 3\)"),
        (lambda h, y: (h, y[:, 0]), "or integer labels"),
        (lambda h, y: (h, torch.full((128,), 3)), "y: expected labels from 0 to 2"),
        (lambda h, y: (h / 0, y), "h: expected finite features"),
        (lambda h, y: (h, y / 0), "y: expected finite targets"),
        (lambda h, y: (h * 1e30, y), "h: expected finite squares"),
    ],
)
def test_bad_input_leaves_the_state(spoil, message):
    ridge = EffectiveRidge(nn.Linear(8, 3), 0.1)
    ridge.observe(*batch())
    before = ridge.state_dict()
    with pytest.raises(ValueError, match=message):
        ridge.observe(*spoil(*batch()))
    with pytest.raises(ValueError, match="target: expected a finite ridge >= 0"):
        ridge.target = -1
    torch.testing.assert_close(ridge.state_dict(), before, rtol=0, atol=0)


def observed(rows):
    torch.manual_seed(0)
    ridge = EffectiveRidge(nn.Linear(8, 3), 0.1, tolerance=9)
    for _ in range(130):
        ridge.observe(*(part[rows] for part in batch(1.0)))
    return dict(ridge.state_dict())


def test_ranks_agree_with_one_process(tmp_path):
    command = [sys.executable, "-m", "tests.gramtorch.effective_ridge.test_controller", tmp_path]
    ranks = [subprocess.Popen([*command, rank]) for rank in "01"]
    assert [rank.wait(120) for rank in ranks] == [0, 0]
    first, second = (torch.load(tmp_path / rank) for rank in "01")
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    torch.testing.assert_close(first, observed(slice(None)), rtol=1e-3, atol=1e-4)


if __name__ == "__main__":
    folder, rank = sys.argv[1], int(sys.argv[2])
    distributed.init_process_group("gloo", f"file://{folder}/meeting", rank=rank, world_size=2)
    torch.save(observed(slice(40, None) if rank else slice(40)), f"{folder}/{rank}")
    distributed.destroy_process_group()
