"""A job leaves the model as it found it: after Ctrl-C, beside another thread, and under FSDP."""

import random
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import distributed
from torch.distributed.fsdp import fully_shard

import gramtorch
from gramtorch.models import patching
from tests.support.layers import error
from tests.support.models import base_model, documents, loop_gram, lora_model, with_lora

DOCS = documents((5, 8, 3))


def state(model):
    modules = [(list(vars(module)), module.training) for module in model.modules()]
    return modules, model.config._attn_implementation, list(map(id, model.parameters()))


def test_ctrl_c_on_any_line_of_the_patching():
    model = with_lora(base_model(num_hidden_layers=1).bfloat16(), target_modules=["q_proj"]).train()
    before, lines = state(model), 0

    def run(stop):
        def trace(frame, event, argument):
            nonlocal lines
            if frame.f_code.co_name not in ("replaced", "_undo"):
                return None
            lines += event == "line"
            if lines == stop:
                raise KeyboardInterrupt
            return trace

        nonlocal lines
        lines = 0
        sys.settrace(trace)
        try:
            gramtorch.gram(model, DOCS, precision="float32")
        finally:
            sys.settrace(None)

    run(-1)
    for stop in random.Random(0).sample(range(1, lines - 20), 25):
        with pytest.raises(KeyboardInterrupt):
            run(stop)
        assert state(model) == before
    assert not patching._owners


@pytest.mark.cpu_default
def test_two_threads_take_turns_on_one_model():
    model = lora_model()
    before, expected = state(model), loop_gram(model, DOCS)
    with ThreadPoolExecutor(3) as pool:
        grams = list(pool.map(lambda _: gramtorch.gram(model, DOCS), range(6)))
    assert max(error(gram, expected) for gram in grams) < 1e-5
    assert state(model) == before


@pytest.mark.cpu_default
def test_a_sharded_model_is_refused_and_trains_on():
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    try:
        model = lora_model()
        fully_shard(model, mesh=distributed.init_device_mesh("cpu", (1,)))
        params = [param for param in model.parameters() if param.requires_grad]
        with pytest.raises(ValueError, match="a model that FSDP has sharded"):
            gramtorch.gram(model, DOCS, distributed=False)
        ids = torch.tensor([DOCS[0]["input_ids"]])
        model(input_ids=ids, labels=ids).loss.backward()
        assert all(param.grad.full_tensor().any() for param in params)
    finally:
        distributed.destroy_process_group()
