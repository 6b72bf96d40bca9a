"""Calls inside `prepared` share one self-check, and never give a stale answer."""

import peft
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

import gramtorch
from gramtorch.files.digests import _sums, checksum
from tests.gramtorch.models.test_patching import state
from tests.support.layers import error
from tests.support.models import base_model, documents, loop_gram, lora_model
from tests.support.tracing import trace_gram

DOCS = documents((9, 14, 5))


def block(model):
    return model.base_model.model.model.layers[0]


def first_pair(model):
    return next(gramtorch.lora_pairs(model))


def test_calls_share_one_self_check_and_leave_no_patch_between_them(routes):
    model = lora_model().train()
    before, expected = state(model), loop_gram(lora_model(), DOCS)
    with gramtorch.prepared(model):
        assert error(gramtorch.gram(model, DOCS), expected) < 1e-5
        assert state(model) == before
        assert error(gramtorch.self_influence(model, DOCS), expected.diagonal()) < 1e-5
        with gramtorch.prepared(model):
            gramtorch.token_scores(model, DOCS, DOCS[0])
        assert len(routes) == 1
    gramtorch.gram(model, DOCS)
    assert len(routes) == 2


@pytest.mark.parametrize("score", ["step", "trace"])
def test_a_report_has_one_self_check(routes, score):
    gramtorch.explain(lora_model(), DOCS, DOCS[:2], None, 2, score=score)
    assert len(routes) == 1


def test_scores_and_precisions_alternate():
    model = lora_model().bfloat16()
    wide = lora_model().bfloat16().float()
    steps, traces = loop_gram(wide, DOCS), trace_gram(wide, DOCS)
    with gramtorch.prepared(model):
        for _ in range(2):
            assert 1e-4 < error(gramtorch.gram(model, DOCS), steps) < 0.1
            assert error(gramtorch.gram(model, DOCS, precision="float32"), steps) < 1e-5
            found = gramtorch.gram(model, DOCS, precision="float32", score="trace")
            assert error(found, traces) < 1e-4


def _stepped(model):
    ids = torch.tensor([DOCS[0]["input_ids"]])
    model(input_ids=ids, labels=ids).loss.backward()
    torch.optim.SGD([p for p in model.parameters() if p.grad is not None], 0.5).step()


def _second_adapter(model):
    model.add_adapter("other", peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False))
    model.set_adapter("other")


CHANGES = {
    "a step": _stepped,
    "a write that leaves no trace": lambda m: first_pair(m).b.data.mul_(3),
    "a change of sign": lambda m: first_pair(m).a.data.neg_(),
    "a frozen weight": lambda m: block(m).mlp.up_proj.base_layer.weight.data.mul_(2),
    "new data": lambda m: setattr(first_pair(m).a, "data", first_pair(m).a.flip(0).detach()),
    "swapped columns": lambda m: first_pair(m).a.data.copy_(first_pair(m).a.flip(1)),
    "a frozen factor": lambda m: first_pair(m).a.requires_grad_(False),
    "a trained norm": lambda m: block(m).input_layernorm.weight.requires_grad_(True),
    "a scale": lambda m: block(m).mlp.up_proj.scaling.update(default=9.0),
    "an epsilon": lambda m: setattr(block(m).input_layernorm, "variance_epsilon", 0.1),
    "a module": lambda m: setattr(block(m).mlp, "act_fn", torch.nn.Tanh()),
    "a hook": lambda m: block(m).mlp.up_proj.lora_A.default.register_forward_hook(
        lambda module, args, y: 5 * y
    ),
    "a configuration": lambda m: setattr(m.config, "num_hidden_layers", 1),
    "another adapter": _second_adapter,
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_inside_the_block_shows(name):
    model = lora_model()
    with gramtorch.prepared(model):
        before = gramtorch.gram(model, DOCS)
        CHANGES[name](model.eval())
        found = gramtorch.gram(model.eval(), DOCS)
    assert error(found, loop_gram(model, DOCS)) < 1e-5 < 1e-4 < error(found, before)


def test_a_fresh_adapter_that_trains_inside_the_block():
    model = peft.get_peft_model(base_model(), peft.LoraConfig(target_modules="all-linear")).eval()
    with gramtorch.prepared(model):
        gramtorch.gram(model, DOCS)
        _stepped(model)
        assert error(gramtorch.gram(model, DOCS), loop_gram(model, DOCS)) < 1e-5


def test_an_index_is_checked_once_and_again_after_a_change(tmp_path):
    model, passes = lora_model(), []
    expected = loop_gram(model, DOCS * 2)
    gramtorch.build_index(tmp_path, model, DOCS[:2])
    model.get_input_embeddings().register_forward_pre_hook(lambda *arguments: passes.append(1))
    with gramtorch.prepared(model):
        gramtorch.gram(model, gramtorch.Index(tmp_path), DOCS[:1])
        passes.clear()
        found = gramtorch.gram(model, gramtorch.Index(tmp_path), DOCS[2:])
        assert (len(passes), error(found, expected[:2, 2:3]) < 1e-5) == (1, True)
        index = gramtorch.build_index(tmp_path, model, DOCS[2:])
        assert error(gramtorch.gram(model, index, DOCS), expected[:3, :3]) < 1e-5

        file = next(tmp_path.glob("features*"))
        data = file.read_bytes()
        file.write_bytes(data[:-3] + bytes([data[-3] ^ 1]) + data[-2:])
        with pytest.raises(ValueError, match="is damaged"):
            gramtorch.gram(model, index, DOCS)
        file.write_bytes(data)
        first_pair(model).b.data.add_(1e-4)
        with pytest.raises(ValueError, match="weights changed"):
            gramtorch.gram(model, index, DOCS)


@given(
    st.sampled_from([torch.float32, torch.bfloat16, torch.uint8]),
    st.integers(1, 5000),
    st.integers(0, 3),
    st.integers(0, 10**6),
)
def test_a_checksum_sees_any_one_entry(dtype, size, offset, place):
    tensor = torch.randint(100, (offset + size,)).to(dtype)[offset:]
    before = checksum([tensor, tensor[:0]])
    assert checksum([tensor, tensor[:0]]) == before
    tensor[place % size] += 1
    assert checksum([tensor, tensor[:0]]) != before


def test_a_classifiers_index_after_another_call(tmp_path):
    config = base_model().config
    model = transformers.AutoModelForSequenceClassification.from_config(config).eval()
    docs = [{"input_ids": doc["input_ids"], "labels": i % 2} for i, doc in enumerate(DOCS)]
    index = gramtorch.build_index(tmp_path, model, docs)
    with gramtorch.prepared(model):
        expected = gramtorch.gram(model, docs)
        assert error(gramtorch.gram(model, index), expected) < 1e-5
    assert config.problem_type is None


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_an_accelerators_sums_see_rows_and_columns_move(dtype):
    matrix = torch.randn(6, 8).to(dtype)
    others = matrix.flip(0), matrix.flip(1), -matrix, matrix.index_fill(0, torch.tensor(2), 0)
    assert not any(torch.cat(_sums(own)).equal(torch.cat(_sums(matrix))) for own in others)
