import pytest

import gramkernels
from bench import baselines
from bench.inputs import Shape

SHAPES = [
    Shape(8, 512, 512, 16, 0),
    Shape(32, 576, 1536, (16, 192), 0),
    Shape(32, 2048, 2048, 32, 0),
    Shape(16, 1001, 1503, 512, 0),
    Shape(256, 768, 768, 32, 0),
    Shape(64, 1024, 1024, 128, 0),
    Shape(8, 4096, 4096, (64, 1024), 0),
]


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_gram(compare, shape):
    layer = shape.layer()
    x, dy = baselines.padded(layer)
    others = {
        "einsum": lambda: baselines.linear_einsum(x, dy),
        "token pairs": lambda: baselines.linear_token_pairs(x, dy),
    }
    ours = lambda: gramkernels.linear_gram(layer.x, layer.dy, layer.cu_seqlens)  # noqa: E731
    compare(
        "linear_gram", shape, ours, others, exact=baselines.linear_einsum(x.double(), dy.double())
    )


@pytest.mark.parametrize("shape", SHAPES[:4], ids=str)
def test_features(compare, shape):
    layer = shape.layer()
    x, dy = baselines.padded(layer)
    compare(
        "linear_features",
        shape,
        lambda: gramkernels.linear_features(layer.x, layer.dy, layer.cu_seqlens),
        {"einsum": lambda: baselines.linear_features_einsum(x, dy)},
    )
