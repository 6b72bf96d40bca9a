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
    ranks: slice  # its columns in the thin products of all the layers
    b: Tensor
    scaled_b: Tensor


class _Factors:
    """The adapters of some layers in the type of their products, with all their a stacked."""

    def __init__(self, pairs: Sequence[Sequence[LoraPair]], dtype: torch.dtype) -> None:
        self.by_layer: list[list[_Adapter]] = [[] for _ in pairs]
        self.rank, self.dtype, plain, scaled = 0, dtype, [], []
        for own, adapters in zip(pairs, self.by_layer, strict=True):
            for pair in own:
                (a, scaled_a), (b, scaled_b) = (self._cast(f, pair.scale) for f in pair[:2])
                adapters.append(_Adapter(pair, slice(self.rank, self.rank + len(a)), b, scaled_b))
                plain.append(a)
                scaled.append(scaled_a)
                self.rank += len(a)
        if plain:
            self.a, self.scaled_a = (torch.cat(p) if len(p) > 1 else p[0] for p in (plain, scaled))

    def _cast(self, factor: Tensor, scale: float) -> tuple[Tensor, Tensor]:
        factor = stored(factor).detach()
        plain = factor.to(self.dtype)
        return plain, plain if scale == 1 else (factor * scale).to(self.dtype)


class _Call(NamedTuple):
    taps: Sequence[LinearTap]
    factors: _Factors
    receiver: Receiver
    bounds: list[int] | None  # each document's rows; None if there is nothing to record
    products: Products

    def record(self, param: Tensor | None, left: Tensor, right: Tensor) -> None:
        """Report that each document's gradient of `param` is left.T @ right over its rows."""
        if self.bounds is not None and param is not None and param.requires_grad:
            self.receiver.add_factors(param, left, right, self.bounds)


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
    ) -> list[Tensor]:
        weight = taps[0].layer.weight
        dtype, device = compute_dtype(weight), weight.device
        bounds = None
        for tap in taps:
            if tap.params:
                bounds = receiver.bounds(tap.module, x.shape[:-1])
        # Like PEFT, keep the adapter out of float16: its small products would underflow.
        thin_dtype = torch.float32 if dtype == torch.float16 else dtype
        key = thin_dtype, [[(id(a), a._version, b._version, s) for a, b, s in own] for own in pairs]
        if self._factors.get(taps[0], (None,))[0] != key:
            self._factors[taps[0]] = key, _Factors(pairs, thin_dtype)
        products = setup.products([tap.module for tap in taps], x)
        remake = setup.recipe(x) if x.dtype == dtype and x.device == device else None
        call = _Call(taps, self._factors[taps[0]][1], receiver, bounds, products)
        rows = x.reshape(-1, x.shape[-1]).to(device, dtype)
        casting = torch.is_autocast_enabled(device.type)
        with torch.autocast(device.type, enabled=False) if casting else nullcontext():
            outputs = _Products.apply(
                rows, None if bounds is None else receiver.anchor, call, remake
            )
        return [y.view(*x.shape[:-1], y.shape[-1]) for y in outputs]


class _Products(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, anchor: Tensor | None, call: _Call, recipe: Recipe | None
    ) -> tuple[Tensor, ...]:
        ctx.call, factors = call, call.factors
        ctx.set_materialize_grads(False)
        xa = linear(x.to(factors.dtype), factors.scaled_a) if factors.rank else None
        thin_rows: Any = xa
        idle, sums = call.receiver.idle, []
        for tap, adapters in zip(call.taps, factors.by_layer, strict=True):
            active = [own for own in adapters if own.pair.a not in idle]
            thin = [(thin_rows[:, own.ranks], own.b.T) for own in active]
            sums.append(Affine([(x, tap.weight(x.dtype))], thin, tap.bias(x.dtype)))
        if call.bounds is not None:
            ctx.remake, inputs = recipe or (None, [x])
            ctx.save_for_backward(xa, *inputs)
        return tuple(call.products(sums))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        call, factors = ctx.call, ctx.call.factors
        saved: list[Any] = [t if t is None else t.detach() for t in ctx.saved_tensors]
        dys: list[Any] = [dy if dy is None else dy.detach().contiguous() for dy in grads]
        if (like := next((dy for dy in dys if dy is not None), None)) is None:
            return None, None, None, None
        live = [
            own for own in zip(call.taps, dys, factors.by_layer, strict=True) if own[1] is not None
        ]
        idle = call.receiver.idle
        active = [
            (dy, own) for _, dy, adapters in live for own in adapters if own.pair.a not in idle
        ]
        make = like.new_empty if len(active) == sum(map(len, factors.by_layer)) else like.new_zeros
        dyb = make(len(like), factors.rank, dtype=factors.dtype)
        for dy, own in active:
            torch.mm(dy.to(factors.dtype), own.scaled_b, out=dyb[:, own.ranks])
        if saved:
            xa, x = saved[0], ctx.remake(*saved[1:]).flatten(0, -2) if ctx.remake else saved[1]
        for tap, dy, adapters in live if saved else ():
            _record(call, tap, x, dy)
            for own in adapters:
                call.record(own.pair.a, dyb[:, own.ranks], x)
                call.record(own.pair.b, dy, xa[:, own.ranks])
        if not ctx.needs_input_grad[0]:
            return None, None, None, None
        layers = [(dy, tap.weight(dy.dtype).transposed()) for tap, dy, _ in live]
        return affines([Affine(layers, [(dyb, factors.a)] if active else [])])[0], None, None, None


def _record(call: _Call, tap: LinearTap, x: Tensor, dy: Tensor) -> None:
    weight, bias = tap.layer.weight, tap.layer.bias
    call.record(weight, *((x, dy) if tap.transposed else (dy, x)))
    if bias is not None and bias.requires_grad:
        call.record(bias, dy.new_ones(len(dy), 1), dy)
