"""The losses of a frozen linear head, with no logits kept for the backward pass.

logits = cap · tanh(scale · (hidden Wᵀ + bias) / cap), or the scaled product alone with no cap.
The margin loss is −log(p / (1 − p)) for the target's probability p, and the cross-entropy is its
softplus.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional

from gramkernels.backends.interface import LayerKernels
from gramkernels.backends.races import ENTRIES, wins
from gramkernels.backends.selection import cpu_layers_for, layer_kernels_for
from gramkernels.backends.split import Weight
from gramkernels.backends.trials import passes, samples
from gramkernels.layers.matmul import linear

# Logits that plain torch forms at once: a slice for each core's L2 cache on a CPU.
_CPU_LOGITS, _GPU_LOGITS = 1 << 20, 1 << 25
# oneDNN adds a product's terms in turn. Over GPT-2's whole vocabulary that puts a float32 gradient
# 5e-4 from float64, and over so many words 7e-6.
_LONGEST_SUM = 2048

#: On a GPU the logits exist for one of this many parts of the rows at a time.
ROW_PARTS = 4


class LogitTransform(NamedTuple):
    """What a model does to its logits after the head."""

    scale: float = 1.0
    cap: float | None = None

    def __call__(self, logits: Tensor) -> Tensor:
        logits = logits if self.scale == 1 else logits * self.scale
        return logits if self.cap is None else self.cap * torch.tanh(logits / self.cap)


def linear_cross_entropy(
    hidden: Tensor, weight: Weight, bias: Tensor | None, targets: Tensor, transform: LogitTransform
) -> Tensor:
    """Each row's loss, in float32 or wider. Its gradient reaches `hidden` alone.

    The target is left out of the softmax's sum, so no digits cancel when its probability is near 1.

    Args:
        hidden: (rows, width), of the type that the head multiplies in.
        weight: (vocabulary, width).
        targets: (rows,) int64, within the vocabulary.
    """
    return -functional.logsigmoid(-linear_margin(hidden, weight, bias, targets, transform))


def linear_margin(
    hidden: Tensor, weight: Weight, bias: Tensor | None, targets: Tensor, transform: LogitTransform
) -> Tensor:
    """Each row's margin loss, for the arguments of `linear_cross_entropy`.

    Its gradient is the cross-entropy's over 1 − p, so it does not vanish as p nears 1.
    """
    return _Margin.apply(hidden, weight, bias, targets, transform)


def margin(logits: Tensor, targets: Tensor) -> Tensor:
    """The margin loss of logits (rows, classes), in plain torch."""
    others = logits.scatter(1, targets[:, None], -torch.inf).logsumexp(1)
    return others - logits.gather(1, targets[:, None])[:, 0]


class _Margin(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Weight,
        bias: Any,
        targets: Tensor,
        transform: LogitTransform,
    ) -> Tensor:
        kernels, way = layer_kernels_for(hidden), _by_columns
        if kernels:
            key = hidden.device, hidden.dtype, len(weight.matrix), transform.cap is not None
            what, race = "The fused cross-entropy", partial(_race, kernels, *key[:3])
            if passes(what, key, partial(_try, kernels, *key)) and wins(what, key[:3], race):
                way = partial(_by_rows, kernels)
        losses, gradient = way(hidden, weight, bias, targets, transform, ctx.needs_input_grad[0])
        ctx.save_for_backward(gradient)
        return losses

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.saved_tensors[0] * grad[:, None], None, None, None, None


def _by_rows(
    kernels: LayerKernels,
    hidden: Tensor,
    weight: Weight,
    bias: Tensor | None,
    targets: Tensor,
    transform: LogitTransform,
    backward: bool,
) -> tuple[Tensor, Tensor]:
    """The losses and their gradients, from whole rows of logits that one kernel rewrites."""
    step = -(-len(hidden) // (128 * ROW_PARTS)) * 128
    gradient, losses = hidden.new_empty(hidden.shape, dtype=torch.float32), []
    for rows, own, out in zip(*(t.split(step) for t in (hidden, targets, gradient)), strict=True):
        logits = linear(rows, weight, bias)
        part, factor = kernels.cross_entropy(logits, own, *transform, backward=backward)
        losses.append(part)
        if backward:
            out.copy_(linear(logits, weight.transposed()))
        del logits
    return torch.cat(losses), gradient.mul_(factor) if backward else gradient


def _by_columns(
    hidden: Tensor,
    weight: Weight,
    bias: Tensor | None,
    targets: Tensor,
    transform: LogitTransform,
    backward: bool,
) -> tuple[Tensor, Tensor]:
    """The losses and their gradients, from one pass over slices of W with a running softmax."""
    matrix, precise = weight.matrix, torch.promote_types(hidden.dtype, torch.float32)
    chosen = matrix[targets].to(precise)
    target_logits = (hidden * chosen).sum(1, keepdim=True)
    target_logits = transform(
        target_logits if bias is None else target_logits + bias[targets, None]
    )

    def times_slope(values: Tensor, logits: Tensor) -> Tensor:
        return values if transform.cap is None else values * (1 - (logits / transform.cap).square())

    top, others = torch.full_like(target_logits, -1e30), torch.zeros_like(target_logits)
    pull = chosen.new_zeros(chosen.shape)
    budget = _CPU_LOGITS if hidden.is_cpu else _GPU_LOGITS
    step = max(budget // len(hidden) // 256, 4) * 256
    step = min(step, _LONGEST_SUM) if hidden.dtype == torch.float32 else step
    kernels = cpu_layers_for(top) if transform.cap is None and transform.scale > 0 else None
    for start in range(0, len(matrix), step):
        part = matrix[start : start + step]
        logits = linear(hidden, part, None if bias is None else bias[start : start + step]).to(
            precise
        )
        shares = logits if kernels else transform(logits)
        if transform.cap is not None:
            logits, shares = shares, shares.clone()
        places = targets[:, None] - start
        inside = places.clamp(0, len(part) - 1)
        shares.scatter_add_(1, inside, torch.where(places == inside, -torch.inf, 0).to(precise))
        if kernels:
            top, before = top.clone(), top
            sums = kernels.exponentiate(shares, top, transform.scale)
        else:
            top, before = torch.maximum(top, shares.amax(1, keepdim=True)), top
            sums = shares.sub_(top).exp_().sum(1, keepdim=True)
        shrink = (before - top).exp()
        others = others * shrink + sums
        if backward:
            shares, pull = times_slope(shares, logits).to(hidden.dtype), pull.mul_(shrink)
            linear(shares, part.T, add=pull) if pull.dtype == shares.dtype else pull.add_(
                linear(shares, part.T)
            )

    gradient = pull.div_(others.clamp(min=1)).sub_(times_slope(chosen, target_logits))
    return (others.log() + (top - target_logits))[:, 0], gradient.mul_(transform.scale)


def _try(
    kernels: LayerKernels, device: torch.device, dtype: torch.dtype, width: int, capped: bool
) -> list[tuple[Tensor, Tensor]]:
    (logits,), transform = (
        samples(device, dtype, (3, width)),
        LogitTransform(2.0, 5.0 if capped else None),
    )
    targets = torch.arange(3, device=device) * (width - 1) // 2
    exact = logits.to(torch.float32, copy=True).requires_grad_()
    expected = margin(transform(exact), targets)
    (gradient,) = torch.autograd.grad(expected.sum(), exact)
    alone, _ = kernels.cross_entropy(logits, targets, *transform, backward=False)
    losses, factor = kernels.cross_entropy(logits, targets, *transform, backward=True)
    return [(alone, expected), (losses, expected), (logits, gradient / factor)]


def _race(
    kernels: LayerKernels, device: torch.device, dtype: torch.dtype, width: int
) -> tuple[Callable[[], object], Callable[[], object]]:
    (logits,) = samples(device, dtype, (max(4 * ENTRIES // width, 1), width))
    targets = logits.new_zeros(len(logits), dtype=torch.int64)

    def stock() -> None:
        leaf = logits.detach().requires_grad_()
        functional.cross_entropy(leaf.float(), targets).backward()

    return partial(kernels.cross_entropy, logits, targets, 1.0, None, backward=True), stock
