"""A kernel that is wrong on this device gives way, with a warning, and the result stays right."""

import pytest
import torch

import gramkernels as gk
from bench.configurations import configurations
from gramkernels.backends import trials
from tests.support.layers import error, psd


def stepped(device):
    tensors = [torch.randn(shape).to(device) for shape in [(2, 5), (6, 2)] * 2]
    gk.riemannion_step([gk.Layer(*tensors, *map(torch.zeros_like, tensors[:2]), 0.1)])
    return tensors[1] @ tensors[0]


LORA = (3, 12, 7), (3, 12, 9), (2, 7), (9, 2)
CALLS = {
    "dot32": lambda device: gk.gram(torch.randn(4, 50).to(device)),
    "sweep16": lambda device: gk.linear_features(*torch.randn(2, 3, 5, 7).to(device)),
    "project16": lambda device: gk.lora_gram(*(torch.randn(s).to(device) for s in LORA)),
    "fused": lambda device: gk.lora_gram(*(torch.randn(s).to(device) for s in LORA)),
    "reduce_few": lambda device: gk.gram(torch.randn(4, 50).to(device)),
    "jacobi32": lambda device: gk.ridge_solve(psd(5, device=device)[None], 0.1),
    "stack_gram32": stepped,
}


@pytest.mark.parametrize("tile", CALLS)
@pytest.mark.parametrize("fault", ["writes nothing", "does not compile"])
def test_a_faulty_kernel_gives_way(triton_device, monkeypatch, tile, fault):
    from gramkernels.backends.gpu import launch

    with gk.use_backend("reference"), torch.random.fork_rng([]):
        expected = CALLS[tile](triton_device)
    run, faults = launch.run, [fault]

    def first_launch_fails(plan, *rest):
        if plan.name != tile or not faults:
            run(plan, *rest)
        elif faults.pop() == "does not compile":
            raise RuntimeError("ptxas failed")

    monkeypatch.setattr(launch, "run", first_launch_fails)
    monkeypatch.setattr(trials, "verdicts", {})
    with pytest.warns(gk.SlowPathWarning, match="failed its check on"):
        assert error(CALLS[tile](triton_device), expected) < 1e-5
    assert list(trials.verdicts.values()).count(False) == 1


@pytest.fixture
def stubbed(monkeypatch):
    """No kernel runs, and every trial passes whatever it finds."""
    from gramkernels.backends.gpu import eigh, launch

    monkeypatch.setattr(eigh, "LARGEST", 256)
    monkeypatch.setattr(launch, "run", lambda *arguments: None)
    problem = trials._problem
    monkeypatch.setattr(trials, "_problem", lambda *arguments: problem(*arguments) and None)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_every_launch_has_had_a_trial(triton_device, stubbed, untried, monkeypatch, dtype):
    monkeypatch.setattr(torch.Tensor, "new_empty", torch.Tensor.new_zeros)
    for _, call, shape, own in configurations():
        if own == dtype:
            call(shape.layer(dtype, triton_device))
    assert trials.verdicts
    assert untried == set()


def test_the_check_of_launches_sees_one_with_no_trial(triton_device, untried, monkeypatch):
    monkeypatch.setattr("gramkernels.backends.gpu.products.passes", lambda *arguments: True)
    gk.gram(torch.randn(4, 50, device=triton_device))
    assert {key[0] for key in untried} == {"dot_kernel", "reduce_kernel"}
