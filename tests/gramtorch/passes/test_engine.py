"""Batches that do not fit: smaller ones, and blocks that run again."""

import pytest
import torch
from torch import nn

import gramtorch
from gramtorch.passes import footprint
from tests.support.layers import error
from tests.support.models import base_model, documents, loop_gram, lora_model, with_lora

DOCS = documents()
RUN = {"optimizer": "sgd", "lr": 0.1, "steps": 8}


def calls_of_the_first_block(model):
    """The lengths on which it has run. A last token is only a target, and does not count."""
    lengths, block = [], next(m for m in model.modules() if isinstance(m, nn.ModuleList))[0]
    block.mlp.register_forward_pre_hook(lambda module, args: lengths.append(args[0].shape[1]))
    return lengths


@pytest.mark.parametrize("name", ["llama", "gemma3_text", "gpt2"])
@pytest.mark.parametrize("adapt", [with_lora, lambda model: model], ids=["lora", "full"])
def test_a_document_too_long_for_the_budget_has_its_blocks_recomputed(name, adapt, monkeypatch):
    model = adapt(base_model(name))
    expected, lengths = loop_gram(model, DOCS), calls_of_the_first_block(model)
    needs = footprint.Footprint(10**8, 0, 32, 1, 0)
    monkeypatch.setattr(footprint.Footprint, "measured", lambda *args, **kwargs: needs)
    assert error(gramtorch.gram(model, DOCS, memory=27 * 10**8), expected) < 1e-5
    assert [lengths.count(length) for length in (29, 23, 16)] == [2, 2, 2]  # Two have 17 tokens.


def test_a_document_that_runs_out_of_memory_alone_is_recomputed():
    model = lora_model()
    expected, lengths = loop_gram(model, DOCS), calls_of_the_first_block(model)

    def refuse(module, args):
        if args[0].shape[1] > 29 or (args[0].shape[1] == 29 and 29 not in lengths[:-1]):
            raise torch.OutOfMemoryError

    model.base_model.model.model.norm.register_forward_pre_hook(refuse)
    assert error(gramtorch.gram(model, DOCS), expected) < 1e-5
    assert lengths.count(29) == 3


def test_a_document_that_never_fits_raises():
    model = lora_model()

    def refuse(module, args):
        if args[0].shape[1] >= 29:
            raise torch.OutOfMemoryError

    model.get_input_embeddings().register_forward_pre_hook(refuse)
    with pytest.raises(torch.OutOfMemoryError):
        gramtorch.gram(model, DOCS)


@pytest.mark.parametrize("function", [gramtorch.retrain, gramtorch.predict])
@pytest.mark.parametrize("stage", ["forward", "backward"])
def test_training_goes_on_after_running_out_of_memory(function, stage):
    """In the backward pass, the later block has already added to `.grad`."""
    model, subsets = lora_model(), [[0, 1, 3, 4]]
    expected = function(model, DOCS, subsets, **RUN)

    def refuse(tensor):
        if tensor.shape[1] > 40:
            raise torch.OutOfMemoryError

    def watch(module, args, output):
        if stage == "forward":
            refuse(output)
        elif output.requires_grad:
            output.register_hook(refuse)

    model.base_model.model.model.layers[0].mlp.register_forward_hook(watch)
    assert error(function(model, DOCS, subsets, **RUN), expected) < 1e-3


def test_a_packed_4_bit_weight_counts_by_its_layers_widths():
    model = with_lora(base_model().bfloat16())
    expected = footprint.estimate(model, keeps_logits=False)
    for name, module in model.named_modules():
        if name.endswith("base_layer"):
            packed = torch.zeros(module.weight.numel() // 2, 1, dtype=torch.uint8)
            module.weight = nn.Parameter(packed, requires_grad=False)
    assert footprint.estimate(model, keeps_logits=False) == expected
