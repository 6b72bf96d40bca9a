import pytest

from gramtorch.job import planner, tiling
from gramtorch.passes import budget


@pytest.fixture
def force(monkeypatch):
    """Makes the planner choose one way, with bands and panels so small that there are several."""

    def choose(keep):
        plan = planner.Plan(keep, 1, 0, 0, 0, 0)
        monkeypatch.setattr(planner, "choose", lambda *arguments: plan)

    monkeypatch.setattr(tiling, "BAND_DOCS", 4)
    monkeypatch.setattr(budget, "_PANEL_BYTES", 20_000)
    monkeypatch.setattr(budget, "_GPU_PANEL_BYTES", 20_000)
    return choose
