import pytest
import torch

import gramkernels
from bench import baselines
from bench.configurations import lora_gram
from bench.inputs import Shape, draw_shapes

RAGGED = (16, 192)
TYPICAL = [
    Shape(32, 576, 1536, RAGGED),
    Shape(256, 576, 1536, RAGGED),
    Shape(64, 1152, 6912, RAGGED),
    Shape(1024, 576, 576, RAGGED),
]


def race(compare, suite, shape, ceilings=None, dtype=torch.float32):
    layer = shape.layer(dtype)
    args = *baselines.padded(layer), layer.a, layer.b, *layer.precond
    others = {
        "einsum": lambda: baselines.lora_einsum(*args),
        "loop": lambda: baselines.lora_loop(layer),
    }
    if dtype == torch.float32:
        torch.compiler.reset()
        compiled = torch.compile(baselines.lora_einsum, dynamic=False)
        compiled(*args)
        others["compiled einsum"] = lambda: compiled(*args)
        others["oneDNN loop"] = lambda: baselines.lora_loop(layer, baselines.onednn)
    checks = {
        "exact": baselines.lora_loop(layer.double()),
        "tolerance": 1e-5 if dtype == torch.float32 else 1e-2,
        "floor": ceilings and ceilings.lora_floor(layer),
    }
    compare(suite, shape, lambda: lora_gram(layer), others, **checks)


@pytest.mark.parametrize("shape", TYPICAL, ids=str)
def test_typical(compare, ceilings, shape):
    race(compare, "lora_gram, typical", shape, ceilings)


@pytest.mark.parametrize("index", range(12))
@pytest.mark.parametrize("lengths", ["ragged", "equal"])
def test_grid(compare, ceilings, pytestconfig, lengths, index):
    shape = draw_shapes(12, pytestconfig.getoption("seed"), ragged=lengths == "ragged")[index]
    race(compare, f"lora_gram, {lengths}", shape, ceilings)


@pytest.mark.parametrize("index", range(4))
@pytest.mark.parametrize("lengths", ["ragged", "equal"])
def test_bfloat16(compare, pytestconfig, lengths, index):
    shape = draw_shapes(4, pytestconfig.getoption("seed"), ragged=lengths == "ragged")[index]
    race(compare, f"lora_gram, bfloat16, {lengths}", shape, dtype=torch.bfloat16)


@pytest.mark.parametrize("shape", [Shape(1024, 2048, d, 128) for d in (2048, 4096)], ids=str)
def test_memory(compare, ceilings, shape):
    race(compare, "lora_gram, memory", shape, ceilings)


@pytest.mark.parametrize("shape", TYPICAL, ids=str)
def test_features(compare, shape):
    layer = shape.layer()
    args = *baselines.padded(layer), layer.a, layer.b, *layer.precond
    compare(
        "lora_features",
        shape,
        lambda: gramkernels.lora_features(*layer[:5], precond=layer.precond),
        {"einsum": lambda: baselines.lora_features_einsum(*args)},
    )
