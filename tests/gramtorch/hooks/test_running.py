import itertools

import pytest
import torch

from gramtorch.hooks.running import RunningGram
from tests.support.layers import error

BOUNDS = [0, 5, 5, 12, 31]
SIZES = (3, 40), (40, 3), (7, 7), (1, 19), (33, 34), (0, 4)


@pytest.mark.parametrize("entries", [1, 700, 10**4])
@pytest.mark.parametrize("weighted", [False, True])
def test_it_sums_layers_of_any_shape(device, monkeypatch, entries, weighted):
    monkeypatch.setattr("gramtorch.hooks.running._CPU_ENTRIES", entries)
    monkeypatch.setattr("gramtorch.hooks.running._GPU_ENTRIES", entries)
    running, expected = RunningGram(torch.empty(0, device=device)), 0
    assert running.total() is None
    for i, (m, n) in enumerate(SIZES):
        bounds = [0, 1, 2, 3, 4] if i == 2 else BOUNDS
        x, dy = torch.randn(n, bounds[-1]).T, torch.randn(bounds[-1], m)
        dy, diag = dy.bfloat16() if i == 1 else dy, torch.rand(m, n) if weighted else None
        pairs = itertools.pairwise(bounds)
        g = torch.stack([dy[a:b].double().T @ x[a:b].double() for a, b in pairs])
        expected += g.flatten(1) @ (g * diag if weighted else g).flatten(1).T
        running.add_layer(
            x.to(device), dy.to(device), bounds, diag.to(device) if weighted else None
        )
        if i in (3, len(SIZES) - 1):
            assert error(running.total().cpu(), expected) < 1e-5


def test_a_negative_diagonal_is_refused():
    x = torch.ones(2, 3)
    (running := RunningGram(x)).add_layer(x, x, [0, 2], -torch.ones(3, 3))
    with pytest.raises(ValueError, match="precond"):
        running.total()
