"""The derivative of each labelled token's loss along one direction in the parameters."""

import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from gramkernels.layers import Affine, affines, compute_dtype, linear
from gramtorch.compat.transformers import attention_of, with_attention
from gramtorch.data.batches import Batch
from gramtorch.models import structure
from gramtorch.models.patching import forwards, replaced
from gramtorch.passes.linear import LinearTap
from gramtorch.passes.losses import Loss
from gramtorch.passes.route import Route
from gramtorch.shortcuts.interface import Setup

#: A tensor (1, rows, cols) for each parameter, or `Factors` for each whole weight.
Direction = Mapping[Tensor, Any]

_ONE_LEVEL = threading.RLock()  # torch has one level of forward mode for all threads.


def by_forward_mode(route: Route, batch: Batch, direction: Direction) -> tuple[Tensor, Tensor]:
    """Return the tokens' losses and derivatives from one forward pass that carries tangents."""
    loss, taps = route.loss, route.taps.linear() if route.taps else []
    taps = [tap for tap in taps if not (tap.owns(tap.layer.weight) or tap.owns(tap.layer.bias))]
    taps = [
        t
        for t in taps
        if compute_dtype(t.layer.weight) != torch.float16 and t.adapters() is not None
    ]
    fast = {tap.module: partial(_dual_linear, tap, direction) for tap in taps}
    covered = {module for tap in taps for module in tap.module.modules()}
    headed = replace(
        route, name="padded", shortcuts=[s for s in route.shortcuts if s.name == "head"]
    )
    with (
        torch.no_grad(),
        plain_attention(loss),
        _ONE_LEVEL,
        forward_ad.dual_level(),
        forwards(fast),
    ):
        duals = [
            (module._parameters, name, forward_ad.make_dual(p, direction[p].reshape(p.shape).to(p)))
            for module in loss.model.modules()
            for name, p in module._parameters.items()
            if p is not None and p in direction and module not in covered
        ]
        step = forward_ad.make_dual(*(_step(direction, value) for value in (0, 1)))
        with (
            replaced(duals),
            loss.whole.moved(direction, step),
            headed.installed(batch.docs) as own,
        ):
            losses, tangents = forward_ad.unpack_dual(loss.by_token(own))
    return losses, torch.zeros_like(losses) if tangents is None else tangents


def by_two_backward_passes(
    route: Route, batch: Batch, direction: Direction
) -> tuple[Tensor, Tensor]:
    """Return the same for layers that have no forward mode.

    The gradient of Σ w_t l_t is linear in w, so differentiating it by w gives them all at once.
    """
    loss = route.loss
    step = _step(direction, 0).requires_grad_()
    with plain_attention(loss), loss.whole.moved(direction, step):
        losses = loss.by_token(Setup(batch))
    direction = {step: torch.ones_like(step)} if loss.whole else direction
    weights = torch.ones_like(losses, requires_grad=True)
    with torch.autocast(loss.device.type, enabled=False):
        grads = torch.autograd.grad(
            losses, [*direction], weights, create_graph=True, allow_unused=True
        )
        pairs = [(g, d) for g, d in zip(grads, direction.values(), strict=True) if g is not None]
        products = [(g.flatten() * d.flatten().to(g.device)).sum() for g, d in pairs]
        total = torch.stack([product.to(loss.device) for product in products]).sum()
        derivatives = torch.zeros_like(weights)
        if total.requires_grad:
            (derivatives,) = torch.autograd.grad(total, weights, materialize_grads=True)
    # `total` took only first derivatives, so it shows a layer that has dropped the second.
    if not adds_up(loss, derivatives, total):
        raise ValueError(
            "model: expected layers with second derivatives, got token scores that do not add up "
            "to their documents' scores. Load the model without its custom kernels."
        )
    return losses.detach(), derivatives


def _step(direction: Direction, value: float) -> Tensor:
    """Return how far whole weights have moved, which stands for them all in derivatives."""
    return next(iter(direction)).new_full((), value)


def adds_up(loss: Loss, parts: Tensor, total: Tensor) -> bool:
    """Return False if the sum of `parts` is further from `total` than rounding explains."""
    total = total.to(parts)
    slack = max(1e-3, 16 * loss.rounding) * (parts.abs().sum() + total.abs())
    return not (parts.sum() - total).abs() > slack


class _MathAttention(TorchFunctionMode):
    """Takes attention in plain ops. Unlike `sdpa_kernel`, it holds for this thread alone."""

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = dict(kwargs or {})
        if function is functional.scaled_dot_product_attention:
            return _math_attention(*args, **kwargs)
        if function is functional.multi_head_attention_forward:
            kwargs["need_weights"] = True
        return function(*args, **kwargs)


def _math_attention(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Any = None, *args: Any, **kwargs: Any
) -> Tensor:
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = query.new_zeros(attn_mask.shape).masked_fill_(~attn_mask, -torch.inf)
    math = torch.ops.aten._scaled_dot_product_attention_math
    return math(query, key, value, attn_mask, *args, **kwargs)[0]


@contextmanager
def plain_attention(loss: Loss) -> Iterator[None]:
    """Turn off the fused attention kernels, which have only a first backward derivative."""
    config = structure.text_config(loss.model)
    fused = attention_of(config) not in ("", "eager", "sdpa")
    with _MathAttention(), replaced([with_attention(config, "eager")] if fused else []):
        yield


def _dual_linear(tap: LinearTap, direction: Direction, x: Tensor, *_: Any, **__: Any) -> Tensor:
    """Apply a frozen layer and its adapters to x and to its tangent, on the fastest matmul."""
    pairs, weight = tap.adapters() or [], tap.layer.weight
    dtype = compute_dtype(weight)
    primal, tangent = forward_ad.unpack_dual(x.reshape(-1, x.shape[-1]).to(weight.device, dtype))
    tangent = torch.zeros_like(primal) if tangent is None else tangent
    thin, moved = [], []
    with torch.autocast(weight.device.type, enabled=False):
        for pair in pairs:
            a, b = (factor.detach().to(dtype) for factor in pair[:2])
            da, db = (direction[f][0].to(a) if f in direction else None for f in pair[:2])
            xa, change = linear(primal, a) * pair.scale, linear(tangent, a)
            change = change if da is None else linear(primal, da, add=change)
            thin.append((xa, b.T))
            moved += [(change * pair.scale, b.T), *([] if db is None else [(xa, db.T)])]
        frozen = tap.weight(dtype)
        sums = Affine([(primal, frozen)], thin, tap.bias(dtype)), Affine([(tangent, frozen)], moved)
        return forward_ad.make_dual(*affines(sums)).view(*x.shape[:-1], -1)
