"""Causal attention within packed documents, which needs no padding and no mask."""

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional

from gramkernels.backends.interface import Attention, LayerKernels
from gramkernels.backends.races import ENTRIES, wins
from gramkernels.backends.selection import backend_for, layer_kernels_for
from gramkernels.backends.trials import Rivals, passes, samples
from gramkernels.checks import check_float, check_indices, check_like, read_bounds
from gramkernels.memory import empty_like, to_device

_WIDEST_HEAD, _RACED_LENGTH = 256, 512
_WHAT = "The attention kernel"


class Packing:
    """Where the documents of a packed row lie. One serves every layer of a pass.

    Args:
        cu_seqlens: N + 1 integers on the CPU that rise from 0 to `tokens`.
    """

    def __init__(self, cu_seqlens: Tensor, tokens: int) -> None:
        check_indices("cu_seqlens", cu_seqlens, ("N + 1",), torch.device("cpu"))
        self.bounds = read_bounds("cu_seqlens", cu_seqlens, tokens, "the number of tokens")
        self.cu_seqlens = cu_seqlens.long().contiguous()
        self._limits: dict[torch.device, tuple[Tensor, Tensor]] = {}

    def limits(self, device: torch.device) -> tuple[Tensor, Tensor]:
        """For each token, the start and the end of its document."""
        if device not in self._limits:
            bounds = self.cu_seqlens
            starts, ends = (
                to_device(side.repeat_interleave(bounds.diff()), device, torch.int32)
                for side in (bounds[:-1], bounds[1:])
            )
            self._limits[device] = starts, ends
        return self._limits[device]


def has_attention_kernel(
    q: Tensor, k: Tensor, window: int | None = None, cap: float | None = None
) -> bool:
    """Whether `causal_attention` has a kernel for these that does not lose to torch's own.

    Without a kernel it is a loop, and slow.
    """
    if not _has_kernel(q, k, window, cap):
        return False
    # For a window or a cap, torch would keep an entry for every pair of tokens.
    if window is not None or cap is not None or not (kernels := layer_kernels_for(q)):
        return True
    key = q.device, q.dtype, q.shape[1], k.shape[1], q.shape[2]
    return wins(_WHAT, key, partial(_race, kernels, *key))


def _has_kernel(q: Tensor, k: Tensor, window: int | None, cap: float | None) -> bool:
    if kernels := layer_kernels_for(q):
        key = q.device, q.dtype, q.shape[1], k.shape[1], q.shape[2], cap is not None
        suits = q.shape[2] <= _WIDEST_HEAD and kernels.has_tensor_cores(q.device)
        return suits and passes(_WHAT, key, partial(_try, kernels, *key))
    return backend_for(q) == "cpu" and window is None and cap is None


def causal_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    packing: Packing,
    scale: float,
    *,
    window: int | None = None,
    cap: float | None = None,
    known: Sequence[int] | None = None,
) -> Tensor:
    """softmax(scale · q kᵀ) v over each token's own and earlier tokens of its document.

    Args:
        q: (tokens, heads, d).
        k: (tokens, key heads, d). Each serves heads / key heads consecutive query heads.
        v: like k.
        scale: positive.
        window: a token sees at most this many tokens, itself included.
        cap: a score s becomes cap · tanh(s / cap).
        known: for each document, how many leading rows of the result the caller will fill in
            itself, outside autograd. They may be left unwritten. Gradients flow through them.

    Returns:
        (tokens, heads, d).
    """
    check_float("q", q, (packing.bounds[-1], "heads", "d"))
    check_like("k", k, (q.shape[0], "key heads", q.shape[2]), q)
    check_like("v", v, k.shape, q)
    if not k.numel() or q.shape[1] % k.shape[1] or not scale > 0:
        raise ValueError(
            "q: expected a multiple of k's heads and a positive scale, got "
            f"shapes {tuple(q.shape)} and {tuple(k.shape)}, and scale {scale}"
        )
    if known is not None and (len(known) != len(packing.bounds) - 1 or min(known) < 0):
        raise ValueError(f"known: expected a count of rows for each document, got {known!r:.60}")
    if not _has_kernel(q, k, window, cap):
        return reference(q, k, v, packing, scale, window, cap)
    if kernels := layer_kernels_for(q):
        return _OnGpu.apply(q, k, v, kernels, (*packing.limits(q.device), scale, window, cap))
    # A thread takes one key head of one document. If those are few, each query head gets a copy.
    threads = torch.get_num_threads()
    if threads > 1 and (len(packing.bounds) - 1) * k.shape[1] < 2 * threads and k.shape != q.shape:
        k, v = (tensor.repeat_interleave(q.shape[1] // k.shape[1], 1) for tensor in (k, v))
    precise = (tensor.float().contiguous() for tensor in (q, k, v))
    skipped = None if known is None else packing.cu_seqlens.new_tensor(known)
    return _OnCpu.apply(*precise, packing.cu_seqlens, scale, skipped).to(q.dtype)


def reference(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    packing: Packing,
    scale: float,
    window: int | None,
    cap: float | None,
) -> Tensor:
    k, v = (tensor.repeat_interleave(q.shape[1] // k.shape[1], 1) for tensor in (k, v))
    parts = []
    for start, end in itertools.pairwise(packing.bounds):
        scores = scale * torch.einsum("ihd,jhd->hij", q[start:end], k[start:end])
        scores = scores if cap is None else cap * torch.tanh(scores / cap)
        seen = scores.new_ones(scores.shape[1:], dtype=torch.bool).tril()
        seen = seen if window is None else seen.triu(1 - window)
        weights = scores.masked_fill(~seen, -torch.inf).softmax(2)
        parts.append(torch.einsum("hij,jhd->ihd", weights, v[start:end]))
    return torch.cat(parts)


class _OnGpu(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, kernels: LayerKernels, settings: Any
    ) -> Tensor:
        q, k, v = (t if t[0].is_contiguous() else t.contiguous() for t in (q, k, v))
        results = kernels.attend(Attention(q, k, v, *settings))
        ctx.save_for_backward(q, k, v, *results)
        ctx.kernels, ctx.settings = kernels, settings
        return results[0]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, *results = ctx.saved_tensors
        call = Attention(q, k, v, *ctx.settings)
        return *ctx.kernels.attend_backward(call, results, grad.contiguous()), None, None


class _OnCpu(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        bounds: Tensor,
        scale: float,
        known: Tensor | None,
    ) -> Tensor:
        from gramkernels.backends import cpu

        ctx.save_for_backward(q, k, v)
        ctx.settings, out = (bounds, scale), empty_like(q)
        cpu.attend(bounds, scale, q, k, v, out, known=known)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        from gramkernels.backends import cpu

        q, k, v = ctx.saved_tensors
        dq, dk, dv = empty_like(q), torch.zeros_like(k), torch.zeros_like(v)
        cpu.attend(*ctx.settings, q, k, v, dq, grad.contiguous(), dk, dv)
        return dq, dk, dv, None, None, None


def _try(
    kernels: LayerKernels,
    device: torch.device,
    dtype: torch.dtype,
    heads: int,
    key_heads: int,
    size: int,
    capped: bool,
) -> list[tuple[Tensor, Tensor]]:
    """On a GPU the row spans several tiles. The interpreter is too slow for that."""
    short, tokens = (37, 300) if device.type == "cuda" else (3, 12)
    packing = Packing(torch.tensor([0, short, tokens], device="cpu"), tokens)
    scale, window, cap = size**-0.5, 2 * tokens // 3, 3.0 if capped else None
    settings = *packing.limits(device), scale, window, cap
    return Rivals(
        lambda q, k, v: _OnGpu.apply(q, k, v, kernels, settings),
        lambda q, k, v: reference(q, k, v, packing, scale, window, cap),
        samples(device, dtype, *((tokens, count, size) for count in (heads, key_heads, key_heads))),
    ).compared()


def _race(
    kernels: LayerKernels,
    device: torch.device,
    dtype: torch.dtype,
    heads: int,
    key_heads: int,
    size: int,
) -> tuple[Callable[[], object], Callable[[], object]]:
    """torch's attention gets its best case: documents of one length, which need no padding."""
    docs = min(max(2 * ENTRIES // (_RACED_LENGTH * heads * size), 1), 32)
    tokens = docs * _RACED_LENGTH
    packing = Packing(torch.arange(docs + 1, device="cpu") * _RACED_LENGTH, tokens)
    settings = *packing.limits(device), size**-0.5, None, None

    def stock(*inputs: Tensor) -> Tensor:
        q, k, v = (t.unflatten(0, (docs, -1)).transpose(1, 2) for t in inputs)
        k, v = (t.repeat_interleave(heads // key_heads, 1) for t in (k, v))
        return functional.scaled_dot_product_attention(q, k, v, is_causal=True)

    return Rivals(
        lambda q, k, v: _OnGpu.apply(q, k, v, kernels, settings),
        stock,
        samples(device, dtype, *((tokens, count, size) for count in (heads, key_heads, key_heads))),
    ).raced()
