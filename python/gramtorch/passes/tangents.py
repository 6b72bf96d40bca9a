"""The derivative of each labelled token's loss along one direction in the parameters."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend, sdpa_kernel

from gramkernels.layers import Affine, affines, compute_dtype, linear
from gramtorch.data.batches import Batch
from gramtorch.models import structure
from gramtorch.models.patching import forwards, own_forward, replaced
from gramtorch.passes.linear import LinearTap
from gramtorch.passes.losses import Loss
from gramtorch.passes.route import Route

#: A tensor (1, rows, cols) for each parameter, or `Factors` for each whole weight.
Direction = Mapping[Tensor, Any]


def by_forward_mode(route: Route, batch: Batch, direction: Direction) -> tuple[Tensor, Tensor]:
    """Return the tokens' losses and derivatives from one forward pass that carries tangents."""
    loss, taps = route.loss, route.taps.linear() if route.taps else []
    fast = {
        tap.module: partial(_dual_linear, tap, own_forward(tap.module), direction)
        for tap in taps
        if not (tap.owns(tap.layer.weight) or tap.owns(tap.layer.bias))
    }
    with torch.no_grad(), _plain_attention(loss), forward_ad.dual_level(), forwards(fast):
        duals = [
            (module._parameters, name, forward_ad.make_dual(p, direction[p].reshape(p.shape).to(p)))
            for module in loss.model.modules()
            for name, p in module._parameters.items()
            if p is not None and p in direction
        ]
        step = forward_ad.make_dual(*(_step(direction, value) for value in (0, 1)))
        with replaced(duals), loss.whole.moved(direction, step):
            losses, tangents = forward_ad.unpack_dual(loss.by_token(batch, {}, route.head))
    return losses, torch.zeros_like(losses) if tangents is None else tangents


def by_two_backward_passes(
    route: Route, batch: Batch, direction: Direction
) -> tuple[Tensor, Tensor]:
    """Return the same for layers that have no forward mode.

    The gradient of Σ w_t l_t is linear in w, so differentiating it by w gives them all at once.
    """
    loss = route.loss
    step = _step(direction, 0).requires_grad_()
    with _plain_attention(loss), loss.whole.moved(direction, step):
        losses = loss.by_token(batch, {})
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


@contextmanager
def _plain_attention(loss: Loss) -> Iterator[None]:
    """Turn off the fused attention kernels, which have only a first backward derivative."""
    config = structure.text_config(loss.model)
    fused = config is not None and config._attn_implementation not in ("eager", "sdpa")
    plain = [(vars(config), "_attn_implementation_internal", "eager")] if fused else []
    with sdpa_kernel(SDPBackend.MATH), replaced(plain):
        yield


def _dual_linear(
    tap: LinearTap, own: Any, direction: Direction, x: Tensor, *args: Any, **kwargs: Any
) -> Tensor:
    """Apply a frozen layer and its adapters to x and to its tangent, on the fastest matmul."""
    pairs, weight = tap.adapters(), tap.layer.weight
    if pairs is None or (dtype := compute_dtype(weight)) == torch.float16:
        return own(x, *args, **kwargs)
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
