"""Rows go to their own documents, whatever a loss does to its batch."""

import warnings

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

import gramtorch
from tests.support.layers import error
from tests.support.models import loop_gram


def alone(loss_fn):
    return lambda model, doc: loss_fn(model, {k: torch.as_tensor(v)[None] for k, v in doc.items()})


def sorted_by_length(model, batch):
    order = batch["length"].argsort(descending=True, stable=True)
    real = torch.arange(10) < batch["length"][order, None]
    pooled = (model[0](batch["x"][order]).tanh() * real[..., None]).sum(1)
    return model[1](pooled[order.argsort()])[:, 0].square()


def sorted_in_python(model, batch):
    order = sorted(range(len(batch["x"])), key=batch["length"].tolist().__getitem__)
    losses = model[1](model[0](batch["x"][order]).tanh()).square().sum((1, 2))
    return torch.stack([losses[order.index(i)] for i in range(len(order))])


def sorted_by_slices(model, batch):
    order = batch["length"].argsort(stable=True).tolist()
    losses = model[1](model[0](batch["x"][order]).tanh()).square().sum((1, 2))
    return torch.cat([losses[(i := order.index(doc)) : i + 1] for doc in range(len(order))])


def flipped(model, batch):
    """The probe's document is the middle one, which stays where it is."""
    return model[1](model[0](batch["x"].flip(0)).tanh()).square().sum((1, 2)).flip(0)


def masked(model, batch):
    hidden, mask = model[0](batch["x"]).tanh(), torch.arange(10) < batch["length"][:, None]
    picked = model[1](hidden[mask])[:, 0].square()
    return hidden.new_zeros(len(hidden)).index_add(0, mask.nonzero()[:, 0], picked)


@pytest.mark.parametrize(
    "loss_fn", [sorted_by_length, sorted_in_python, sorted_by_slices, flipped, masked]
)
@settings(max_examples=8)
@given(rest=st.permutations([0, 0, 1, 1, 2, 2]))
def test_a_batch_may_be_sorted_or_masked(loss_fn, rest):
    """The probe takes the first two documents, on which nothing moves."""
    model = nn.ModuleList([nn.Linear(6, 16), nn.Linear(16, 1)])
    docs = [{"x": torch.randn(10, 6), "length": n} for n in [1, 1, *rest]]
    with warnings.catch_warnings(action="ignore", category=gramtorch.SlowPathWarning):
        found = gramtorch.gram(model, docs, loss_fn=loss_fn)
    assert error(found, loop_gram(model, docs, alone(loss_fn))) < 1e-5


@pytest.mark.parametrize("place", range(2, 8))
def test_one_pair_that_changes_places_is_noticed(place):
    model = nn.ModuleList([nn.Linear(6, 16), nn.Linear(16, 1)])
    lengths = [9, 9, 8, 7, 6, 5, 4, 3, 2]
    lengths[place : place + 2] = lengths[place + 1], lengths[place]
    docs = [{"x": torch.randn(10, 6), "length": n} for n in lengths]
    with pytest.warns(gramtorch.SlowPathWarning, match="moves documents about"):
        found = gramtorch.gram(model, docs, loss_fn=sorted_by_length)
    assert error(found, loop_gram(model, docs, alone(sorted_by_length))) < 1e-5


def test_harmless_indexing_keeps_its_batches():
    model, done = nn.Linear(6, 4), []
    docs = [{"x": torch.randn(6), "y": i % 4} for i in range(40)]

    def loss_fn(model, batch):
        return -model(batch["x"]).log_softmax(1).gather(1, batch["y"][:, None])[:, 0]

    found = gramtorch.gram(model, docs, loss_fn=loss_fn, precond="adam", progress=done.append)
    assert done == [40]
    loss_fn.unbatched = True
    assert error(found, gramtorch.gram(model, docs, loss_fn=loss_fn, precond="adam")) < 1e-4


@pytest.mark.parametrize("own_negatives", [False, True])
def test_in_batch_negatives_are_refused(own_negatives):
    def loss_fn(model, batch):
        others = torch.cat([batch["positive"], *[batch["negative"]] * own_negatives])
        scores = model(batch["anchor"]) @ model(batch["positive"]).T
        scores = torch.cat([scores, model(batch["anchor"]) @ others[len(scores) :].T], 1)
        return functional.cross_entropy(scores, torch.arange(len(scores)), reduction="none")

    docs = [{key: torch.randn(8) for key in ("anchor", "positive", "negative")} for _ in range(6)]
    with pytest.raises(ValueError, match="in-batch negatives"):
        gramtorch.gram(nn.Linear(8, 8), docs, loss_fn=loss_fn)


@pytest.mark.filterwarnings("ignore::gramtorch.SlowPathWarning")
def test_prototypes_that_all_documents_share_are_no_negatives():
    """There are as many of them as the probe has documents."""
    model, prototypes = nn.Linear(8, 8), torch.randn(3, 8)
    docs = [{"x": torch.randn(8)} for _ in range(5)]

    def loss_fn(model, batch):
        return -(model(batch["x"]) @ model(prototypes).T).log_softmax(1)[:, 0]

    found = gramtorch.gram(model, docs, loss_fn=loss_fn)
    assert error(found, loop_gram(model, docs, alone(loss_fn))) < 1e-5


def test_a_loss_on_near_identical_pairs_is_as_accurate_as_autograd():
    def loss_fn(model, batch):
        return functional.softplus(model(batch["x"])[..., 0].diff()[:, 0])

    model = nn.Sequential(nn.Linear(256, 256), nn.Tanh(), nn.Linear(256, 1))
    docs = [{"x": torch.randn(1, 256) + gap * torch.randn(2, 256)} for gap in [1] + [1e-3] * 11]
    found = gramtorch.gram(model, docs, loss_fn=loss_fn)
    assert error(found[1:, 1:], loop_gram(model, docs[1:], alone(loss_fn))) < 1e-3
