"""Calls that together launch every Triton kernel with every tile, aligned and not.

The tests compile what they launch for each target, and the GPU report checks their values.
"""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

import gramkernels as gk
from bench.inputs import Layer, Shape

Call = Callable[[Layer], Tensor]


def lora_gram(layer: Layer) -> Tensor:
    return gk.lora_gram(*layer[:5], precond=layer.precond)


def _linear_features(layer: Layer) -> Tensor:
    return gk.linear_features(layer.x, layer.dy, layer.cu_seqlens)


def _gram(layer: Layer, weighted: bool = False) -> Tensor:
    return gk.gram(layer.x, precond=layer.precond[0][0] if weighted else None)


def configurations() -> Iterator[tuple[str, Call, Shape, torch.dtype]]:
    aligned, odd = (288, 512), (203, 301)
    for dtype, (d_in, d_out) in [
        (torch.bfloat16, aligned),
        (torch.bfloat16, odd),
        (torch.float16, aligned),
        (torch.float32, aligned),
        (torch.float32, odd),
    ]:
        less = 3 if (d_in, d_out) == odd else 0
        cases: list[tuple[str, Call, Shape]] = [
            ("lora_gram", lora_gram, Shape(docs, d_in, d_out, (4, 150), rank - less))
            for docs, rank in [(12, 16), (36, 16), (36, 32), (36, 64), (36, 128)]
        ]
        cases += [
            ("linear_features", _linear_features, Shape(3, d_in, d_out, (4, 150))),
            ("gram", _gram, Shape(20, 32 * d_in - less, 1, 1)),
            ("gram", _gram, Shape(300, d_in, 1, 1)),
            ("gram", _gram, Shape(100, d_in, 1, 1)),
            ("weighted gram", partial(_gram, weighted=True), Shape(300, d_in, 1, 1)),
        ]
        for name, call, shape in cases:
            yield name, call, shape, dtype
