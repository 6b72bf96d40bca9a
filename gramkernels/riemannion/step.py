"""One step on X = scale · b @ a for each layer, with Π the projection on the tangent space at X:

M ← Π(β M + G)      D = Π(polar(M))      X ← the best rank-r approximation of (1 - ηγ) X - η D
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from gramkernels.backends.interface import Kernels, Stack
from gramkernels.backends.selection import backend_for, kernels_for
from gramkernels.backends.trials import passes, samples
from gramkernels.checks import check_float, check_like, check_memory, result_dtype
from gramkernels.memory import empty, to_device, to_float64
from gramkernels.riemannion import algebra

_LARGEST_KERNEL_RANK = 128
_PLAIN = Tensor, torch.nn.Parameter
_CACHED_ENTRIES = 1 << 18


class Layer(NamedTuple):
    """One layer's part in a step. The six tensors are contiguous, and float32 or float64."""

    a: Tensor  # (r, n), updated in place
    b: Tensor  # (m, r), updated in place
    grad_a: Tensor
    grad_b: Tensor
    momentum_a: Tensor  # like a, zero at first, updated in place
    momentum_b: Tensor
    lr: float  # η
    scale: float = 1.0
    momentum: float = 0.9  # β
    weight_decay: float = 0.0  # γ


class NonFiniteError(ValueError):
    """The layer at `index` has a NaN or an infinity in its factors or gradients."""

    def __init__(self, index: int) -> None:
        super().__init__(index)
        self.index = index

    def __str__(self) -> str:
        return f"layers[{self.index}]: expected finite factors and gradients, got NaN or inf"


@torch.no_grad()
def riemannion_step(layers: Sequence[Layer]) -> None:
    """Step all layers in two passes over their factors. After an error, none has changed."""
    groups = defaultdict(list)
    for index, layer in enumerate(layers):
        _check(index, layer)
        groups[min(layer.a.shape), layer.a.dtype, layer.a.device].append(index)
    updates = []
    for (rank, _, _), members in groups.items():
        own = [layers[index] for index in members]
        stacks = [stack for layer in own for stack in _stacks(layer, rank)]
        kernels = _kernels(own[0].a, rank)
        grams = kernels.stack_grams(stacks) if kernels else _reference_grams(stacks)
        grams = grams.unflatten(0, (-1, 2))
        finite = grams.diagonal(dim1=2, dim2=3).sum((1, 2)).isfinite()
        if not finite.all():
            raise NonFiniteError(members[int((~finite).nonzero()[0])])
        rows = to_device([(layer.b.shape[0], layer.a.shape[1]) for layer in own], grams.device)
        settings = [(o.lr / o.scale, 1 - o.lr * o.weight_decay, o.momentum) for o in own]
        mixes = _mixes(
            kernels, own[0].a, grams, rows, to_device(settings, grams.device, grams.dtype)
        )
        updates.append((kernels, stacks, mixes))
    for kernels, stacks, mixes in updates:
        _update(kernels, stacks, mixes)
    torch.autograd.graph.increment_version([t for layer in layers for t in (layer.a, layer.b)])


def _kernels(like: Tensor, rank: int) -> Kernels | None:
    kernels = kernels_for(like) if rank <= _LARGEST_KERNEL_RANK else None
    if kernels and backend_for(like) == "triton":
        trial = partial(_try, kernels, like.device, rank)
        return kernels if passes("Riemannion's kernel", (like.device, rank), trial) else None
    return kernels


def _try(kernels: Kernels, device: torch.device, rank: int) -> list[tuple[Tensor, Tensor]]:
    *tensors, mixes = samples(device, torch.float32, *[(70, rank)] * 3, (1, 2 * rank, 2 * rank))
    stack = Stack(*tensors)
    grams = kernels.stack_grams([stack]), _reference_grams([stack])
    expected = _stacked(stack) @ mixes[0]
    kernels.stack_update([stack], mixes)
    return [grams, (torch.cat(stack[:2], 1), expected)]


def _check(index: int, layer: Layer) -> None:
    a, b, grad_a, grad_b, momentum_a, momentum_b = tensors = layer[:6]
    dtype, device = result_dtype(a), a.device
    for tensor in tensors:
        if type(tensor) not in _PLAIN or tensor.untyped_storage().nbytes() < tensor.nbytes:
            check_memory(f"layers[{index}]", tensor)
    # This runs for hundreds of layers a step, so messages are worked out only for a fault.
    if not (
        a.ndim == b.ndim == 2
        and a.shape == grad_a.shape == momentum_a.shape
        and b.shape == grad_b.shape == momentum_b.shape
        and a.shape[0] == b.shape[1]
        and all(t.dtype == dtype and t.device == device and t.is_contiguous() for t in tensors)
    ):
        check_float(f"layers[{index}].a", a, ("r", "n"))
        check_like(f"layers[{index}].b", b, ("m", len(a)), a)
        for name, tensor in zip(Layer._fields[2:], tensors[2:], strict=False):
            check_like(f"layers[{index}].{name}", tensor, (a if name[-1] == "a" else b).shape, a)
        raise ValueError(f"layers[{index}]: expected contiguous {dtype} tensors, got others")
    if not (layer.scale and a.numel() and b.numel() and math.isfinite(sum(layer[6:]))):
        raise ValueError(
            f"layers[{index}]: expected finite settings, a non-zero scale and non-empty factors, "
            f"got {layer[6:]} and shapes {tuple(a.shape)} and {tuple(b.shape)}"
        )


def _stacks(layer: Layer, rank: int) -> tuple[Stack, Stack]:
    """Return the stacks of b and of a. A layer narrower than its rank uses fewer directions."""
    b, a = layer.b, layer.a.T
    if rank < a.shape[1]:
        b, a = b[:, :rank], a[:, :rank]
    return Stack(b, layer.momentum_b, layer.grad_b), Stack(a, layer.momentum_a, layer.grad_a)


def _laid_like(factor: Tensor, tensor: Tensor) -> Tensor:
    return tensor.as_strided(factor.shape, factor.stride())


def _stacked(stack: Stack) -> Tensor:
    return torch.cat([stack.factor, _laid_like(stack.factor, stack.momentum + stack.gradient)], 1)


def _reference_grams(stacks: Sequence[Stack]) -> Tensor:
    return torch.stack([t.T @ t for t in (to_float64(_stacked(stack)) for stack in stacks)])


def _update(kernels: Kernels | None, stacks: Sequence[Stack], mixes: Tensor) -> None:
    if kernels:
        kernels.stack_update(stacks, mixes)
        return
    for stack, mix in zip(stacks, mixes, strict=True):
        factor, momentum = (to_float64(_stacked(stack)) @ mix.double()).to(mix.dtype).chunk(2, 1)
        stack.factor.copy_(factor)
        _laid_like(stack.factor, stack.momentum).copy_(momentum)


def _mixes(kernels: Kernels | None, like: Tensor, grams: Tensor, *rest: Tensor) -> Tensor:
    """Return `algebra.mixes` in the type of `like`. Plain torch takes a few layers at a time."""
    if kernels and backend_for(like) == "cpu":
        return cast(Any, kernels).mixes(grams, *rest).flatten(0, 1)
    count = len(grams)
    if grams.is_cpu:
        count = max(_CACHED_ENTRIES // grams[0].numel(), 4 * torch.get_num_threads())
    eigh = kernels.eigh if kernels else torch.linalg.eigh
    out = empty(grams, grams.shape, like.dtype)
    for part, own, rows, settings in zip(
        *(t.split(count) for t in (out, grams, *rest)), strict=True
    ):
        part.copy_(algebra.mixes(own, rows, settings, eigh))
    return out.flatten(0, 1)
