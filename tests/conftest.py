import gc
import itertools
import os

import pytest
import torch
from hypothesis import HealthCheck, settings

from gramtorch.compat.transformers import limit_hub_timeout

# The libraries' millions of objects make each full collection slow, and imports start many.
gc.set_threshold(50_000, 20, 20)

# Without a GPU the Triton kernels run in the interpreter, which must be on before Triton loads.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)  # The workers have a core each. Tests of threads set their own.

if os.environ.get("GRAMKERNELS_STANDIN"):
    from tests.support import standin

    standin.install()

limit_hub_timeout()

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=25,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

pytest_plugins = ["tests.support.backends"]


def pytest_collection_modifyitems(items):
    """Long tests start first, a short one between each two, so that no worker ends long after."""
    long = [item for item in items if item.get_closest_marker("long")]
    short = [item for item in items if not item.get_closest_marker("long")]
    first = itertools.chain.from_iterable(itertools.zip_longest(long, short[: len(long)]))
    items[:] = [*filter(None, first), *short[len(long) :]]


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _no_races(monkeypatch):
    """Tests want the kernels, also at toy sizes where they would lose, and leave no verdicts."""
    monkeypatch.setattr("gramkernels.backends.races.is_timed", lambda device: False)


@pytest.fixture
def routes(monkeypatch):
    """The routes that the self-check has chosen so far."""
    from gramtorch.preparation import opening

    chosen, choose = [], opening.choose_route
    monkeypatch.setattr(opening, "choose_route", lambda *a: chosen.append(choose(*a)) or chosen[-1])
    return chosen
