"""A kernel that is wrong on this device gives way, with a warning, and the result stays right."""

import pytest
import torch

import gramkernels as gk
from gramkernels.backends import trials
from tests.support.layers import error, psd


def stepped(device):
    tensors = [torch.randn(shape).to(device) for shape in [(2, 5), (6, 2)] * 2]
    gk.riemannion_step([gk.Layer(*tensors, *map(torch.zeros_like, tensors[:2]), 0.1)])
    return tensors[1] @ tensors[0]


CALLS = {
    "dot32": lambda device: gk.gram(torch.randn(4, 50).to(device)),
    "sweep16": lambda device: gk.linear_features(*torch.randn(2, 3, 5, 7).to(device)),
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
