"""Tapped linear layers that read one input, such as q, k and v, as one step of autograd.

They share one product for their adapters' x aᵀ, and their gradients at x add up inside the matmuls.
The thin products x aᵀ and dy b, which the passes need anyway, go on to the grouped kernel.
"""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gramkernels.layers import Affine, affines, compute_dtype, linear
from gramtorch.compat.peft import LoraPair
from gramtorch.models.patching import own_forward
from gramtorch.models.precision import stored
from gramtorch.passes.collector import Receiver
from gramtorch.passes.linear import LinearTap
from gramtorch.shortcuts.interface import Products, Recipe, Setup


class _Adapter(NamedTuple):
    pair: LoraPair
    place: int  # among the thin products of all the layers
    b: Tensor  # transposed
    scaled_b: Tensor


class _Factors:
    """The adapters of some layers in the type of their products, with all their a stacked."""

    def __init__(self, pairs: Sequence[Sequence[LoraPair]], dtype: torch.dtype) -> None:
        self.by_layer: list[list[_Adapter]] = [[] for _ in pairs]
        self.ranks, self.dtype, plain, scaled = list[int](), dtype, list[Tensor](), []
        for own, adapters in zip(pairs, self.by_layer, strict=True):
            for pair in own:
                (a, scaled_a), (b, scaled_b) = (self._cast(f, pair.scale) for f in pair[:2])
                adapters.append(_Adapter(pair, len(plain), b.T, scaled_b))
                plain.append(a)
                scaled.append(scaled_a)
                self.ranks.append(len(a))
        if plain:
            self.a, self.scaled_a = (torch.cat(p) if len(p) > 1 else p[0] for p in (plain, scaled))

    def split(self, thin: Any) -> Sequence[Tensor]:
        """Return each adapter's columns of a thin product."""
        return thin.split_with_sizes(self.ranks, 1) if len(self.ranks) > 1 else [thin]

    def _cast(self, factor: Tensor, scale: float) -> tuple[Tensor, Tensor]:
        factor = stored(factor).detach()
        plain = factor.to(self.dtype)
        wide = max(factor, plain, key=lambda own: own.itemsize)
        return plain, plain if scale == 1 else (wide * scale).to(self.dtype)


class _Call(NamedTuple):
    taps: Sequence[LinearTap]
    factors: _Factors
    receiver: Receiver
    bounds: list[int] | None  # each document's rows; None if there is nothing to record
    products: Products


class Projection:
    """The first layer to be called computes the outputs of all, and the others collect theirs.

    A layer that is then called on another input computes its own, and the sharing ends.
    """

    def __init__(self, taps: Sequence[LinearTap]) -> None:
        self.taps, self._shares = taps, len(taps) > 1
        self._own = {tap: own_forward(tap.module) for tap in taps}
        self._factors: dict[LinearTap, tuple[Any, _Factors]] = {}

    def forwards(self, receiver: Receiver, setup: Setup) -> dict[Any, Callable[..., Tensor]]:
        waiting: dict[LinearTap, tuple[Tensor, Any, Tensor]] = {}
        return {
            tap.module: partial(self._forward, tap, receiver, setup, waiting) for tap in self.taps
        }

    def _forward(
        self,
        tap: LinearTap,
        receiver: Receiver,
        setup: Setup,
        waiting: Any,
        x: Tensor,
        *args: Any,
        **kwargs: Any,
    ) -> Tensor:
        state = None if x.is_inference() else (x._version, torch.is_grad_enabled())
        if tap in waiting:
            seen, then, y = waiting.pop(tap)
            if seen is x and then == state:
                return y
            self._shares = False
        taps = self.taps if self._shares and state else [tap]
        pairs: list[Any] = [own.adapters() for own in taps]
        if None in pairs:
            return self._own[tap](x, *args, **kwargs)
        outputs = dict(zip(taps, self._project(taps, pairs, receiver, setup, x), strict=True))
        waiting.update((own, (x, state, y)) for own, y in outputs.items() if own is not tap)
        return outputs[tap]

    def _project(
        self,
        taps: Sequence[LinearTap],
        pairs: list[list[LoraPair]],
        receiver: Receiver,
        setup: Setup,
        x: Tensor,
    ) -> tuple[Tensor, ...]:
        weight = taps[0].layer.weight
        dtype, device = compute_dtype(weight), weight.device
        lead, bounds = x.shape[:-1], None
        for tap in taps:
            if tap.params:
                bounds = receiver.bounds(tap.module, lead)
        # Like PEFT, keep the adapter out of float16: its small products would underflow.
        thin_dtype = torch.float32 if dtype == torch.float16 else dtype
        key = thin_dtype, [[(id(a), a._version, b._version, s) for a, b, s in own] for own in pairs]
        if self._factors.get(taps[0], (None,))[0] != key:
            self._factors[taps[0]] = key, _Factors(pairs, thin_dtype)
        products = setup.products([tap.module for tap in taps], x)
        ready = x.dtype == dtype and x.device == device
        call = _Call(taps, self._factors[taps[0]][1], receiver, bounds, products)
        anchor = None if bounds is None else receiver.anchor
        arguments = (
            (x, anchor, call, setup.recipe(x))
            if ready
            else (x.to(device, dtype), anchor, call, None)
        )
        casting = torch.is_autocast_enabled(device.type)
        with torch.autocast(device.type, enabled=False) if casting else nullcontext():
            return _Products.apply(*arguments)


class _Products(torch.autograd.Function):
    """It takes x in its own shape, so that the graph has no steps that only reshape."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, anchor: Tensor | None, call: _Call, recipe: Recipe | None
    ) -> tuple[Tensor, ...]:
        ctx.call, ctx.shape, factors, dtype = call, x.shape, call.factors, x.dtype
        ctx.set_materialize_grads(False)
        x = x.detach().reshape(-1, ctx.shape[-1])
        xa = linear(x.to(factors.dtype), factors.scaled_a) if factors.ranks else None
        idle, parts, sums = call.receiver.idle, factors.split(xa), []
        for tap, adapters in zip(call.taps, factors.by_layer, strict=True):
            thin = [(parts[own.place], own.b) for own in adapters if own.pair.a not in idle]
            sums.append(Affine([(x, tap.weight(dtype))], thin, tap.bias(dtype)))
        if call.bounds is not None:
            ctx.remake, inputs = recipe or (None, [x])
            ctx.save_for_backward(xa, *inputs)
        # Unlike views, these may be changed in place.
        return tuple(y.resize_(*ctx.shape[:-1], y.shape[1]) for y in call.products(sums))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        call, factors = ctx.call, ctx.call.factors
        live = [
            (tap, dy.detach().reshape(-1, dy.shape[-1]).contiguous(), adapters)
            for tap, dy, adapters in zip(call.taps, grads, factors.by_layer, strict=True)
            if dy is not None
        ]
        if not live:
            return None, None, None, None
        idle, like = call.receiver.idle, live[0][1]
        active = [
            (dy, own) for _, dy, adapters in live for own in adapters if own.pair.a not in idle
        ]
        make = like.new_empty if len(active) == len(factors.ranks) else like.new_zeros
        parts = factors.split(dyb := make(like.shape[0], sum(factors.ranks), dtype=factors.dtype))
        for dy, own in active:
            torch.mm(dy.to(factors.dtype), own.scaled_b, out=parts[own.place])
        if call.bounds is not None:
            xa, *inputs = ctx.saved_tensors
            x = ctx.remake(*inputs).flatten(0, -2) if ctx.remake else inputs[0]
            thin = factors.split(xa)
            for tap, dy, adapters in live:
                found = tap.own_factors(x, dy)
                for (a, b, _), place, _, _ in adapters:
                    found += (a, parts[place], x), (b, dy, thin[place])
                for param, left, right in found:
                    if param.requires_grad:
                        call.receiver.add_factors(param, left, right, call.bounds)
        if not ctx.needs_input_grad[0]:
            return None, None, None, None
        layers = [(dy, tap.weight(dy.dtype, backward=True)) for tap, dy, _ in live]
        (dx,) = affines([Affine(layers, [(dyb, factors.a)] if active else [])])
        return dx.view(ctx.shape), None, None, None
