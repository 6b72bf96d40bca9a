"""Calls that together launch every Triton kernel with every tile, aligned and not.

The tests compile what they launch for each target, and the GPU report checks their values.
"""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

import gramkernels as gk
from bench.inputs import Layer, Shape
from gramkernels.layers.attention import Packing, causal_attention
from gramkernels.layers.cross_entropy import LogitTransform, linear_cross_entropy
from gramkernels.layers.gates import gated
from gramkernels.layers.matmul import Weight
from gramkernels.layers.norms import rms_norm
from gramkernels.layers.rotary import rotate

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


def _with_gradients(function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    """The result and its gradients along a fixed direction, as one vector."""
    inputs = tuple(tensor.detach().requires_grad_() for tensor in inputs)
    result = function(*inputs)
    signs = (torch.arange(result.numel(), device=result.device) % 3 - 1).view(result.shape)
    grads = torch.autograd.grad(result, inputs, signs.to(result.dtype))
    return torch.cat([part.detach().double().flatten() for part in (result, *grads)])


def _grouped(layer: Layer) -> Tensor:
    x, dy, a, _, cu_seqlens, precond = layer
    thin = (side[:, : len(a)].contiguous() for side in (x, dy))
    return gk.grouped_features([gk.LoraSignals(x, dy, *thin, precond)], cu_seqlens)


def _attention(layer: Layer, cap: float | None = None) -> Tensor:
    """x holds four query heads, and dy a key and a value."""
    q, (k, v) = layer.x.unflatten(1, (4, -1)), layer.dy.unflatten(1, (2, -1)).chunk(2, 1)
    packing, scale = Packing(layer.cu_seqlens, len(q)), q.shape[2] ** -0.5
    attend = partial(causal_attention, packing=packing, scale=scale, window=100, cap=cap)
    return _with_gradients(attend, q, k, v)


def _pointwise(layer: Layer) -> Tensor:
    x, dy = layer.x, layer.dy
    heads = x.unflatten(1, (4, -1))
    cos, sin = (dy[:, i : i + heads.shape[2]].contiguous() for i in (0, 16))
    steps = [
        (partial(rms_norm, weight=dy[0], eps=1e-6), x),
        (partial(rotate, cos=cos, sin=sin), heads),
        *((partial(gated, activation=name), x, dy) for name in ("silu", "gelu_tanh")),
    ]
    return torch.cat([_with_gradients(*step) for step in steps])


def _head(layer: Layer, transform: LogitTransform) -> Tensor:
    """In float32 its products are split."""
    weight = Weight.of(layer.dy.T @ layer.x / len(layer.x), layer.x.dtype, frozen=False)
    targets = torch.arange(len(layer.x), device=layer.x.device) % layer.dy.shape[1]
    return _with_gradients(
        lambda x: linear_cross_entropy(x, weight, None, targets, transform), layer.x
    )


def _ridge(layer: Layer) -> Tensor:
    return gk.ridge_solve((layer.x.double().T @ layer.x.double()).to(layer.x.dtype)[None], 1.0)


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
        lengths = 4, 150
        if dtype != torch.float16:
            ranks = 8, 32, 64
            cases += [
                ("grouped", _grouped, Shape(3, d_in, d_out, lengths, r - less)) for r in ranks
            ]
            head = partial(_head, transform=LogitTransform(0.5, 3.0) if less else LogitTransform())
            cases += [("head", head, Shape(3, d_in, 30 * d_out, lengths))]
            width = 4096 - 8 * less
            cases += [("pointwise", _pointwise, Shape(3, width, width, lengths))]
            attention = partial(_attention, cap=3.0 if less else None)
            sizes = [80] if less else [64, 128, 256]
            cases += [("attention", attention, Shape(5, 4 * d, 2 * d, lengths)) for d in sizes]
        if dtype == torch.float32 and not less:
            cases += [("ridge", _ridge, Shape(1, size, 1, 300)) for size in (50, 100, 200)]
        if dtype == torch.float32:
            ranks = 16 - less, 64 - less, 80 - less
            cases += [("riemannion", _riemannion, Shape(1, d_in, d_out, 1, r)) for r in ranks]
        if dtype == torch.float32 and less:  # Triton compiles an argument of 1 as a constant.
            cases += [("lora_gram", lora_gram, Shape(docs, 1, 1, 1, 1)) for docs in (1, 17)]
            cases += [("gram", _gram, Shape(1, 1, 1, 1))]
            cases += [("riemannion", _riemannion, Shape(1, 5, 7, 1, 1))]
        for name, call, shape in cases:
            yield name, call, shape, dtype
