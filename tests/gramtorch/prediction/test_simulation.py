import copy
import itertools

import pytest

from gramtorch import UnreliableWarning, lora_pairs, predict, retrain
from gramtorch.prediction.training import FineTuner
from tests.support.layers import error
from tests.support.models import base_model, documents, lora_model

pytestmark = pytest.mark.filterwarnings("error::gramtorch.UnreliableWarning")
DOCS, QUERIES = documents([9, 30, 12, 17, 24, 17, 8, 11, 20, 14]), documents([7, 12, 15], 5)
SUBSETS = [[0, 3, 5, 9], [1, 4, 4, 8, 2, 6]]


def run(rate, epochs):
    args = {"per_device_train_batch_size": 2, "weight_decay": 0.1, "warmup_steps": 1}
    return {"args": args | {"learning_rate": rate, "num_train_epochs": epochs}}


@pytest.mark.parametrize("make", [lora_model, base_model])
@pytest.mark.parametrize("queries", [None, QUERIES])
def test_a_gentle_run_steps_on_the_starting_gradients(make, queries):
    model, own = make(), run(2e-5, 3) | {"queries": queries}
    state = copy.deepcopy(model.state_dict())
    found = predict(model, DOCS, SUBSETS, details=True, **own)
    assert (found.methods, found.gradient_steps) == (["frozen"] * 2, [0, 0])
    assert all(value.equal(state[name]) for name, value in model.state_dict().items())
    assert error(found.changes, retrain(model, DOCS, SUBSETS, **own)) < 0.02


@pytest.mark.parametrize("make", [lora_model, base_model])
@pytest.mark.parametrize("options", [{}, {"queries": QUERIES}, {"leave_out": True}])
def test_many_subsets_share_one_pass_over_the_queries(make, options, monkeypatch):
    model, own, passes, losses = make(), run(2e-5, 2) | options, [], FineTuner.losses
    subsets = [*itertools.combinations(range(10), 4)][::15]
    truth = retrain(model, DOCS, subsets, **own)
    monkeypatch.setattr(FineTuner, "losses", lambda *a: passes.append(1) or losses(*a))
    found = predict(model, DOCS, subsets, **own)
    assert len(passes) <= 5 < len(subsets)
    assert max(map(error, found, truth)) < 0.05


def test_drift_brings_a_refresh_or_a_warning():
    model, own = lora_model(), run(1.3e-3, 6)
    truth, found = (
        retrain(model, DOCS, SUBSETS, **own),
        predict(model, DOCS, SUBSETS, details=True, **own),
    )
    assert (found.methods, found.gradient_steps) == (["refreshed"] * 2, [2, 3])
    with pytest.warns(UnreliableWarning, match="2 of 2 runs are outside"):
        frozen = predict(model, DOCS, SUBSETS, budget=0, details=True, **own)
    assert frozen.methods == ["frozen, unreliable"] * 2
    assert error(found.changes, truth) < min(0.1, error(frozen.changes, truth) / 2)


def fresh_model():
    """Its a is small, so that a run moves it by a large share, as in a wide model."""
    model = lora_model()
    for a, b, _ in lora_pairs(model):
        a.data *= 0.1
        b.data.zero_()
    return model


def test_a_fresh_adapters_gradients_are_extrapolated():
    model, own = fresh_model(), run(5e-4, 6) | {"queries": QUERIES}
    truth = retrain(model, DOCS, SUBSETS, **own)
    found = predict(model, DOCS, SUBSETS, details=True, **own)
    assert (found.methods, found.gradient_steps) == (["extrapolated"] * 2, [0, 0])
    with pytest.warns(UnreliableWarning):
        frozen = predict(model, DOCS, SUBSETS, budget=0, **own)
    assert error(found.changes, truth) < min(0.2, error(frozen, truth) / 2)


def test_it_retrains_if_that_costs_no_more_or_the_gradients_do_not_fit():
    model, own = lora_model(), run(3e-2, 1)
    for docs, subsets, options in (
        (DOCS, SUBSETS, {"budget": 1}),
        (DOCS * 20, [range(200)], {"memory": "2MB"}),
    ):
        own["args"]["max_steps"] = 2
        found = predict(model, docs, subsets, details=True, **own, **options)
        assert set(found.methods) == {"retrain"}
        assert error(found.changes, retrain(model, docs, subsets, **own)) < 1e-3


@pytest.mark.parametrize("memory", [None, "0.6MB"])
def test_leaving_documents_out(memory):
    model, own = lora_model(), run(1e-4, 3) | {"queries": QUERIES, "leave_out": True}
    subsets = [[0], [3, 4], range(10)]
    found = predict(model, DOCS, subsets, memory=memory, **own)
    for row, truth in zip(found, retrain(model, DOCS, subsets, **own), strict=True):
        assert error(row, truth) < 0.1


@pytest.mark.parametrize("leave_out", [False, True])
def test_a_steep_run_gets_a_warning(leave_out):
    with pytest.warns(UnreliableWarning, match="Use retrain"):
        predict(lora_model(), DOCS, [[0, 1]], leave_out=leave_out, **run(2e-2, 9))
