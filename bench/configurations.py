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


def _riemannion(layer: Layer) -> Tensor:
    """The change of the product in one step."""
    a, b, *grads = (t.to(layer.x.dtype, copy=True) for t in (layer.a, layer.b, *layer.precond))
    before = b @ a
    gk.riemannion_step([gk.Layer(a, b, *grads, torch.zeros_like(a), torch.zeros_like(b), lr=1.0)])
    return b @ a - before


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
        if dtype == torch.float32:
            ranks = 16 - less, 64 - less, 80 - less
            cases += [("riemannion", _riemannion, Shape(1, d_in, d_out, 1, r)) for r in ranks]
        if dtype == torch.float32 and less:  # Triton compiles an argument of 1 as a constant.
            cases += [("lora_gram", lora_gram, Shape(docs, 1, 1, 1, 1)) for docs in (1, 17)]
            cases += [("gram", _gram, Shape(1, 1, 1, 1))]
            cases += [("riemannion", _riemannion, Shape(1, 5, 7, 1, 1))]
        for name, call, shape in cases:
            yield name, call, shape, dtype
