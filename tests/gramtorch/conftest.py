import pytest

from gramtorch.passes import engine


@pytest.fixture
def routes(monkeypatch):
    """The routes that the self-check has chosen so far."""
    chosen, choose = [], engine.choose_route
    monkeypatch.setattr(engine, "choose_route", lambda *a: chosen.append(choose(*a)) or chosen[-1])
    return chosen
