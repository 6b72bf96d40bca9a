import dataclasses
import os

import pytest
import torch

import gramtorch
from gramtorch.options import JobOptions, JobSettings
from gramtorch.passes.options import PassOptions, Settings
from tests.support.models import documents, lora_model

DOCS = documents((5, 7))
RUN = {"optimizer": "sgd", "lr": 0.1, "steps": 1}
CALLS = {
    "gram": lambda m, **o: gramtorch.gram(m, DOCS, **o),
    "plan": lambda m, **o: gramtorch.plan(m, DOCS, **o),
    "top_k": lambda m, **o: gramtorch.top_k(m, DOCS, DOCS, 1, **o),
    "write_gram": lambda m, **o: gramtorch.write_gram("never-written", m, DOCS, **o),
    "ridge_scores": lambda m, **o: gramtorch.ridge_scores(m, DOCS, [[0]], **o),
    "token_scores": lambda m, **o: gramtorch.token_scores(m, DOCS, DOCS[0], **o),
    "fit_preconditioner": lambda m, **o: gramtorch.fit_preconditioner(m, DOCS, "adam", **o),
    "select": lambda m, **o: gramtorch.select(m, DOCS, DOCS, 1, **o),
    "self_influence": lambda m, **o: gramtorch.self_influence(m, DOCS, **o),
    "build_index": lambda m, **o: gramtorch.build_index("never-written", m, DOCS, **o),
    "explain": lambda m, **o: gramtorch.explain(m, DOCS, DOCS, None, 1, **o),
    "predict": lambda m, **o: gramtorch.predict(m, DOCS, [[0]], **RUN, **o),
    "retrain": lambda m, **o: gramtorch.retrain(m, DOCS, [[0]], **RUN, **o),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_misspelt_option_is_named_with_the_right_one(name):
    with pytest.raises(
        TypeError, match=rf"{name}\(\) has no option 'memry'. Did you mean 'memory'"
    ):
        CALLS[name](lora_model(), memry="1GB")


@pytest.mark.parametrize(
    ("name", "option"),
    [
        ("top_k", "by"),
        ("fit_preconditioner", "cosine"),
        ("fit_preconditioner", "project"),
        ("fit_preconditioner", "precond"),
        ("token_scores", "store"),
        ("self_influence", "cosine"),
        ("build_index", "checkpoints"),
        ("predict", "distributed"),
    ],
)
def test_an_option_that_would_be_ignored_is_named(name, option):
    with pytest.raises(TypeError, match=f"has no option '{option}'"):
        CALLS[name](lora_model(), **{option: True})


@pytest.mark.parametrize(
    "options",
    [
        {"reduction": "sum", "loss_fn": print},
        {"cosine": "no"},
        {"truncate": 512},
        {"timeout": 0},
        {"seed": 3},
        {"precision": "bfloat16"},
        {"loss_fn": "mse"},
    ],
)
def test_a_wrong_value_is_named(options):
    with pytest.raises((TypeError, ValueError), match=f"^{next(iter(options))}: expected"):
        CALLS["gram"](lora_model(), **options)


def test_each_option_has_a_setting():
    for kind, settings, more in (
        (PassOptions, Settings, {"query_loss_fn", "score"}),
        (JobOptions, JobSettings, {"by"}),
    ):
        assert {f.name for f in dataclasses.fields(settings)} == {*kind.__annotations__, *more}


def test_the_limits_on_caches_last_only_for_the_call(monkeypatch):
    monkeypatch.delenv("LRU_CACHE_CAPACITY", raising=False)
    monkeypatch.setenv("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "7")
    names, seen = ("LRU_CACHE_CAPACITY", "ONEDNN_PRIMITIVE_CACHE_CAPACITY"), set()
    gram = CALLS["gram"](lora_model(), progress=lambda _: seen.add(tuple(map(os.getenv, names))))
    assert torch.isfinite(gram).all()
    assert seen == {("64", "7")}
    assert tuple(map(os.getenv, names)) == (None, "7")
