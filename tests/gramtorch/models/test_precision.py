"""`precision="float32"` gives the float32 copy's answer, and float16 gets a loss scale."""

import copy

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import gramtorch
from gramkernels.backends import blas
from tests.support.layers import error
from tests.support.models import base_model, documents, loop_gram, lora_model, with_lora

DOCS = documents()
FLOAT32 = {"precision": "float32"}


@pytest.mark.parametrize("name", ["llama", "gemma3_text", "gpt2", "mixtral", "mamba", "bloom"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_it_is_the_float32_copys_gram(name, dtype):
    model = lora_model(name).to(dtype)
    expected, before = loop_gram(copy.deepcopy(model).float(), DOCS), list(model.parameters())
    with torch.autocast(model.device.type, torch.bfloat16):
        assert error(gramtorch.gram(model, DOCS, **FLOAT32), expected) < 1e-5
    assert all(a is b and a.dtype == dtype for a, b in zip(model.parameters(), before, strict=True))


def test_trained_and_tied_16_bit_weights():
    model = base_model(tie_word_embeddings=True).bfloat16()
    expected = loop_gram(copy.deepcopy(model).float(), DOCS)
    assert error(gramtorch.gram(model, DOCS, **FLOAT32), expected) < 1e-5


@pytest.mark.parametrize(
    "function",
    [
        lambda m, **o: gramtorch.gram(m, DOCS, precond="ekfac", **o),
        lambda m, **o: torch.cat(gramtorch.token_scores(m, DOCS, DOCS[0], **o)),
        lambda m, **o: gramtorch.retrain(m, DOCS, [[0, 1]], optimizer="sgd", lr=0.1, steps=2, **o),
        lambda m, **o: gramtorch.predict(m, DOCS, [[0, 1]], optimizer="sgd", lr=0.1, steps=8, **o),
    ],
    ids=["ekfac", "token_scores", "retrain", "predict"],
)
def test_other_functions_take_it(function):
    model = with_lora(base_model().bfloat16())
    assert error(function(model, **FLOAT32), function(copy.deepcopy(model).float())) < 1e-3


@pytest.mark.parametrize("precond", ["identity", "ekfac"])
def test_no_float32_copy_of_the_weights_outlives_its_layer(precond, monkeypatch):
    monkeypatch.setattr(blas, "OWN_ISAS", set())  # The C++ matmul makes no copy at all.
    model = with_lora(base_model(intermediate_size=53).bfloat16())
    copies, most = [], 0

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            nonlocal most
            result = op(*args, **(kwargs or {}))
            if type(result) is torch.Tensor and sorted(result.shape) == [32, 53]:
                if result.dtype == torch.float32:
                    copies.append(
                        torch.multiprocessing.reductions.StorageWeakRef(result.untyped_storage())
                    )
                most = max(most, len({own.cdata for own in copies if not own.expired()}))
            return result

    with Watch():
        gramtorch.gram(model, DOCS, precond=precond, **FLOAT32)
    assert 1 <= most <= 2


def test_a_store_keeps_the_precisions_apart(tmp_path):
    model = with_lora(base_model().bfloat16())
    gram = gramtorch.gram(model, DOCS, store=tmp_path, **FLOAT32)
    assert torch.equal(gramtorch.gram(model, DOCS, store=tmp_path, **FLOAT32), gram)
    with pytest.raises(ValueError, match="made from other inputs"):
        gramtorch.gram(model, DOCS, store=tmp_path)


def test_bad_input():
    model = lora_model()
    with pytest.raises(ValueError, match="precision: expected 'float32' or None, got 'bf16'"):
        gramtorch.gram(model, DOCS, precision="bf16")
    model.lm_head.weight = nn.Parameter(model.lm_head.weight.to(torch.int8), requires_grad=False)
    with pytest.raises(ValueError, match=r"lm_head\.weight, which is quantised"):
        gramtorch.gram(model, DOCS, **FLOAT32)


def scaled_problem(factor):
    """A float16 network whose loss has gradients of about `factor` at its output."""
    model = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 3).requires_grad_(False)).half()
    docs = [{"x": torch.randn(4, 6).half()} for _ in range(5)]

    def loss_fn(model, batch):
        return factor * model(batch["x"].to(model[0].weight)).float().sum((-2, -1))

    return model, docs, loss_fn


@pytest.mark.parametrize("factor", [1e-8, 100.0], ids=["underflow", "overflow"])
def test_float16_gradients_keep_their_digits(factor):
    model, docs, loss_fn = scaled_problem(factor)
    expected = loop_gram(copy.deepcopy(model).float(), docs, loss_fn)
    assert error(gramtorch.gram(model, docs, loss_fn=loss_fn), expected) < 5e-3


@pytest.mark.parametrize("factor", [1e-8, 100.0], ids=["underflow", "overflow"])
def test_retraining_under_float16_autocast(factor):
    model, docs, loss_fn = scaled_problem(factor)
    run = {"optimizer": "sgd", "lr": 0.02 / factor, "steps": 2, "loss_fn": loss_fn}
    expected = gramtorch.retrain(model.float(), docs, [[0, 1]], **run)
    with torch.autocast(expected.device.type, torch.float16):
        assert error(gramtorch.retrain(model, docs, [[0, 1]], **run), expected) < 2e-2
