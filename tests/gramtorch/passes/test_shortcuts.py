"""Work that cannot matter is left out, and the result stays that of plain autograd."""

import peft
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import gramtorch
from gramtorch.passes import budget
from gramtorch.shortcuts import interface, prefixes
from tests.support.layers import error
from tests.support.models import base_model, documents, loop_gram, lora_model, with_lora

SYSTEMS = [doc["input_ids"] for doc in documents((20, 14), seed=5)]


def chats(system, tails, prompt=3):
    rows = [system + doc["input_ids"] for doc in documents(tails)]
    hidden = len(system) + prompt
    return [{"input_ids": ids, "labels": [-100] * hidden + ids[hidden:]} for ids in rows]


@pytest.fixture
def small_batches(monkeypatch):
    monkeypatch.setattr(prefixes, "_FEWEST_SPARED", 1)
    for name in "_CPU_BATCH_TOKENS", "_GPU_BATCH_TOKENS":
        monkeypatch.setattr(budget, name, 100)


@pytest.fixture
def rows(monkeypatch):
    """The rows of each product of the layers, in the forward and the backward pass."""
    seen, affines = [], interface.affines
    record = lambda sums: seen.append(len(sums[0].layers[0][0])) or affines(sums)  # noqa: E731
    monkeypatch.setattr(interface, "affines", record)
    return seen


@pytest.mark.parametrize("name", ["llama", "gpt2", "gemma3_text", "mixtral"])
def test_a_shared_prefix_takes_one_forward_pass(name, small_batches, rows):
    model = lora_model(name)
    docs, marks = chats(SYSTEMS[0], [9] * 9), []
    gram = gramtorch.gram(model, docs, progress=lambda done: marks.append(len(rows)))
    assert error(gram, loop_gram(model, docs)) < 1e-5
    assert rows[marks[0]] == rows[marks[1]] == 3 * 8


@given(
    st.lists(
        st.tuples(st.integers(0, 1), st.integers(12, 20), st.integers(0, 9)),
        min_size=8,
        max_size=14,
    )
)
def test_any_mix_of_prefixes_and_labels(small_batches, shapes):
    model, docs = lora_model(), []
    for i, (system, shared, prompt) in enumerate(shapes):
        (tail,) = documents([i + 1], seed=i)
        ids = SYSTEMS[system][:shared] + tail["input_ids"] * (i % 5 > 0)
        labels = [-100] * prompt + ids[prompt : len(ids) - i % 3] + [-100] * (i % 3)
        docs.append({"input_ids": ids, "labels": labels})
    assert error(gramtorch.gram(model, docs), loop_gram(model, docs)) < 1e-5


def test_a_window_that_only_the_first_batches_exceed(small_batches):
    """Attention takes another path in those, so the later ones find none of its rows kept."""
    model = with_lora(base_model("mistral", sliding_window=30))
    docs = chats(SYSTEMS[0], [25, 24, 7, 6, 6, 5, 5, 5])
    assert error(gramtorch.gram(model, docs), loop_gram(model, docs)) < 1e-5


def test_a_prefix_is_not_kept_from_one_call_to_the_next(small_batches):
    model, docs = lora_model(), chats(SYSTEMS[0], [9] * 6)
    first = gramtorch.gram(model, docs)
    with torch.no_grad():
        next(gramtorch.lora_pairs(model)).b.mul_(3)
    second = gramtorch.gram(model, docs)
    assert error(second, loop_gram(model, docs)) < 1e-5 < 1e-2 < error(first, second)


def test_positions_that_cannot_reach_the_loss_are_left_out():
    model, seen = lora_model(), {}
    for i, block in enumerate(model.base_model.model.model.layers):
        watch = lambda _, args, i=i: seen.update({i: args[0].shape[1]})  # noqa: E731
        block.mlp.down_proj.register_forward_pre_hook(watch)
    ids = SYSTEMS[0]
    docs = [{"input_ids": ids, "labels": [-100] * 8 + ids[8:13] + [-100] * 7}] * 2
    gram = gramtorch.gram(model, docs)
    assert seen == {0: 2 * 12, 1: 2 * 5}
    assert error(gram, loop_gram(model, docs)) < 1e-5


def fresh_model():
    return peft.get_peft_model(base_model(), peft.LoraConfig(target_modules="all-linear")).eval()


@pytest.mark.parametrize("partly", [False, True])
def test_the_zero_half_of_a_fresh_adapter_takes_no_room(partly, tmp_path):
    model, docs = fresh_model(), documents()
    if partly:
        torch.nn.init.normal_(list(gramtorch.lora_pairs(model))[3].b)
    expected = loop_gram(model, docs)
    assert error(gramtorch.gram(model, docs), expected) < 1e-5
    assert error(sum(gramtorch.gram(model, docs, by="module").values()), expected) < 1e-5
    gramtorch.gram(model, docs[:3], store=tmp_path / "fresh")
    assert error(gramtorch.gram(model, docs, store=tmp_path / "fresh"), expected) < 1e-5
    gramtorch.gram(with_lora(base_model(), r=8), docs, store=tmp_path / "trained")
    fresh, trained = (
        sum(f.stat().st_size for f in (tmp_path / name).glob("features*"))
        for name in ("fresh", "trained")
    )
    assert fresh < 0.6 * trained


@pytest.mark.parametrize(
    "options",
    [{"precond": kind} for kind in ("adam", "muon", "riemannion", "ekfac")] + [{"project": 64}],
    ids=str,
)
def test_a_fresh_adapter_gives_what_it_does_with_no_shortcut(options, monkeypatch):
    model, docs = fresh_model(), documents()
    found = gramtorch.gram(model, docs, **options)
    monkeypatch.setattr("gramtorch.shortcuts.fresh.FreshAdapters.applying", lambda scope: None)
    assert error(found, gramtorch.gram(model, docs, **options)) < 1e-4


def test_a_norms_output_that_is_changed_in_place_is_kept():
    model, docs = lora_model(), documents()
    for block in model.base_model.model.model.layers:
        block.input_layernorm.register_forward_hook(lambda module, args, y: y.mul_(1.5))
    assert error(gramtorch.gram(model, docs), loop_gram(model, docs)) < 1e-5
