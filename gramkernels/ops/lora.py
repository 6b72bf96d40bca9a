"""Per-document gradients of a LoRA layer, y = x Wᵀ + scale · x aᵀ bᵀ:

g_a = scale · (dy b)ᵀ x        g_b = scale · dyᵀ (x aᵀ)
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gramkernels.backends.interface import Kernels, Sweep
from gramkernels.checks import add_into, check_float, require_tensors, result_dtype
from gramkernels.memory import empty
from gramkernels.ops import panels
from gramkernels.ops.batch import (
    Batch,
    Other,
    Signals,
    block_shape,
    both,
    outer_products,
    require_signals,
)
from gramkernels.ops.gram import gram, reference_gram
from gramkernels.ops.grouped import LoraSignals, grouped_features
from gramkernels.ops.registry import register
from gramkernels.precond import Parts, Precond, Root, as_pair, flatten


def lora_gram(
    x: Tensor,
    dy: Tensor,
    a: Tensor,
    b: Tensor,
    cu_seqlens: Tensor | None = None,
    *,
    scale: float = 1.0,
    precond: tuple[Precond, Precond] | None = None,
    other: Other | None = None,
    accumulate: Tensor | None = None,
) -> Tensor:
    """G[i, j] = ⟨g_a[i], P_a g_a[j]⟩ + ⟨g_b[i], P_b g_b[j]⟩, without storing the gradients.

    Args:
        x: the layer's input, (N, T, d_in), or (tokens, d_in) with `cu_seqlens`.
        dy: the gradient of the summed losses at y, (N, T, d_out) or (tokens, d_out), of x's dtype.
        a: (r, d_in), as PEFT stores it.
        b: (d_out, r).
        cu_seqlens: N + 1 integers that rise from 0 to `tokens`.
        scale: the adapter's scaling.
        precond: (P_a, P_b). Each is a non-negative tensor of its weight's shape, a `Kron`, a `Root`
            or None. With a `Root` that has matrices, the gradients are held whole.
        other: (x2, dy2, cu_seqlens2) of M more documents, for the block between the two batches.
        accumulate: a tensor that the block is added to in place, and that is then returned.

    Returns:
        (N, N), or (N, M) with `other`, in float32 (float64 for float64 input).
    """
    second = require_signals(x, dy, cu_seqlens, other)
    settings = _settings(a, b, scale, precond)
    if not _has_root_matrices(precond):
        return add_into(accumulate, _lora_gram(x, dy, a, b, cu_seqlens, *settings, *second))
    call = _Lora(x, dy, a, b, cu_seqlens, *settings, *second)
    return add_into(accumulate, gram(*call.grouped(precond)))


def lora_features(
    x: Tensor,
    dy: Tensor,
    a: Tensor,
    b: Tensor,
    cu_seqlens: Tensor | None = None,
    *,
    scale: float = 1.0,
    precond: tuple[Precond, Precond] | None = None,
) -> Tensor:
    """P^½ g for each document, whose `gram` is `lora_gram`. The arguments are `lora_gram`'s.

    Returns:
        (N, r · (d_in + d_out)): P_a^½ g_a flattened from (r, d_in), then the transpose of
        P_b^½ g_b flattened from (r, d_out).
    """
    require_signals(x, dy, cu_seqlens)
    arguments: Any = x, dy, a, b, cu_seqlens, *_settings(a, b, scale, precond)
    if _has_root_matrices(precond):
        return _Lora(*arguments).grouped(precond)[0]
    return _lora_features(*arguments)


def _has_root_matrices(precond: Any) -> bool:
    return any(isinstance(own, Root) and own.has_matrices for own in as_pair(precond))


def _settings(a: Tensor, b: Tensor, scale: float, precond: Any) -> tuple[Any, ...]:
    require_tensors(a=a, b=b)
    precond = as_pair(precond)
    if isinstance(scale, Tensor) and scale.requires_grad:
        raise TypeError("scale: expected a number, got a tensor that requires grad")
    return float(scale), *flatten("precond[0]", precond[0]), *flatten("precond[1]", precond[1])


class _Side(NamedTuple):
    """The gradient (r, d) that one of x and dy is the wide factor of."""

    signal: int  # 0 for x, 1 for dy
    weight: Tensor  # (r, d): projects this signal to the thin factor of the other side
    root: Tensor | None  # (r, d)
    factor: Tensor | None  # (d, d), multiplies the gradient on the right


_ARGUMENTS = (
    "Tensor x, Tensor dy, Tensor a, Tensor b, Tensor? cu_seqlens=None, float scale=1.0, "
    "Tensor? diag_a=None, Tensor? left_a=None, Tensor? right_a=None, "
    "Tensor? diag_b=None, Tensor? left_b=None, Tensor? right_b=None"
)


class _Lora:
    def __init__(
        self,
        x: Tensor,
        dy: Tensor,
        a: Tensor,
        b: Tensor,
        cu_seqlens: Tensor | None = None,
        scale: float = 1.0,
        *optional: Tensor | None,
    ) -> None:
        optional += (None,) * 9
        self.a, self.b, self.scale, self.dtype = a, b, scale, result_dtype(x)
        self.for_a = Parts("precond[0]", *optional[:3])
        self.for_b = Parts("precond[1]", *optional[3:6])
        self.signals = both(Signals(x, dy, cu_seqlens), *optional[6:9])

    def check(self) -> tuple[int, int]:
        shape = block_shape(self.signals)
        x, dy = self.signals[0][:2]
        check_float("a", self.a, ("r", x.shape[-1]), x.device)
        rank, d_in, d_out = self.a.shape[0], x.shape[-1], dy.shape[-1]
        check_float("b", self.b, (d_out, rank), x.device)
        self.for_a.check(rank, d_in, x.device)
        self.for_b.check(d_out, rank, x.device)
        if isinstance(self.scale, float) and not math.isfinite(self.scale):
            raise ValueError(f"scale: expected a finite number, got {self.scale}")
        return shape

    def grouped(self, precond: Any) -> list[Tensor]:
        """Each batch's features, by way of the thin products and `grouped_features`."""
        self.check()
        features = []
        for x, dy, cu_seqlens, _ in self.signals:
            if cu_seqlens is None:
                cu_seqlens = torch.arange(x.shape[0] + 1, device="cpu") * x.shape[1]
                x, dy = x.flatten(0, 1), dy.flatten(0, 1)
            a, b = (self.scale * factor.to(self.dtype) for factor in (self.a, self.b))
            with torch.autocast(x.device.type, enabled=False):
                thin = x.to(self.dtype) @ a.T, dy.to(self.dtype) @ b
            features.append(grouped_features([LoraSignals(x, dy, *thin, precond)], cu_seqlens))
        return features

    def roots(self, *, symmetric: bool, transposed: bool = False) -> tuple[Parts, Parts]:
        """b's diagonal is `transposed` for the kernels, which hold its gradient that way."""
        return (
            self.for_a.roots(self.dtype, symmetric=symmetric),
            self.for_b.roots(self.dtype, symmetric=symmetric, transposed=transposed),
        )

    def gradients(self, signals: Signals) -> tuple[Tensor, Tensor]:
        """g_a (N, r, d_in) and g_b (N, d_out, r), in plain torch."""
        batch = signals.pack()
        x, dy, a, b = (t.to(self.dtype) for t in (batch.x, batch.dy, self.a, self.b))
        return (
            outer_products(self.scale * (dy @ b), x, batch.bounds),
            outer_products(dy, self.scale * (x @ a.T), batch.bounds),
        )

    def sides(self, *, symmetric: bool) -> list[_Side]:
        """The narrower side first. The scale and rank-sized factors fold into a and b."""
        for_a, for_b = self.roots(symmetric=symmetric, transposed=True)
        a, bt = self.a.float(), self.b.float().T
        if for_b.right is not None:
            a = (for_b.right.T.double() @ a.double()).float()  # Autocast leaves float64 alone.
        if for_a.left is not None:
            bt = (for_a.left.T.double() @ bt.double()).float()
        if self.scale != 1:
            a, bt = a * self.scale, bt * self.scale
        sides = [
            _Side(0, a.contiguous(), for_a.diag, for_a.right),
            _Side(1, bt.contiguous(), for_b.diag, for_b.left),
        ]
        return sides if a.shape[1] <= bt.shape[1] else sides[::-1]

    @property
    def width(self) -> int:
        return self.a.numel() + self.b.numel()


def _write_features(kernels: Kernels, batch: Batch, sides: list[_Side], out: Tensor) -> Tensor:
    """Three sweeps, which read the narrower of x and dy twice and the other once."""
    narrow, broad = sides
    rank, tokens = narrow.weight.shape[0], batch.x.shape[0]
    starts = 0, rank * batch.x.shape[1]
    small, large = (
        out.as_strided(
            (batch.docs, *side.weight.shape),
            (out.stride(0), side.weight.shape[1], 1),
            starts[side.signal],
        )
        for side in sides
    )
    u, v = empty(out, (2, tokens, rank)).zero_().unbind()
    first, second = (batch.dy, batch.x) if narrow.signal else (batch.x, batch.dy)
    sweeps = [
        Sweep(first, weight=narrow.weight, projected=u),
        Sweep(second, u, broad.root, large, broad.weight, v),
        Sweep(first, v, narrow.root, small),
    ]
    kernels.sweep(batch.cu_seqlens, sweeps)
    for side, part in (narrow, small), (broad, large):
        if side.factor is not None:
            part.copy_(panels.times(kernels, part, side.factor))
    return out


class _LoraFeatures(_Lora):
    schema = f"lora_features({_ARGUMENTS}) -> Tensor"

    def shape(self) -> tuple[int, int]:
        return self.check()[0], self.width

    def reference(self) -> Tensor:
        g_a, g_b = self.gradients(self.signals[0])
        for_a, for_b = self.roots(symmetric=True)
        return torch.cat([for_a.apply(g_a).flatten(1), for_b.apply(g_b).mT.flatten(1)], 1)

    def run(self, kernels: Kernels) -> Tensor:
        batch = self.signals[0].pack()
        out = empty(batch.x, (batch.docs, self.width))
        return _write_features(kernels, batch, self.sides(symmetric=True), out)


class _LoraGram(_Lora):
    schema = (
        f"lora_gram({_ARGUMENTS}, Tensor? x2=None, Tensor? dy2=None, Tensor? cu_seqlens2=None)"
        " -> Tensor"
    )

    def shape(self) -> tuple[int, int]:
        return self.check()

    def reference(self) -> Tensor:
        with torch.no_grad():
            self.roots(symmetric=False)
        gradients = [self.gradients(signals) for signals in self.signals]
        (g_a, g_b), (h_a, h_b) = gradients[0], gradients[-1]
        return reference_gram(g_a, self.for_a.apply(h_a)) + reference_gram(
            g_b, self.for_b.apply(h_b)
        )

    def run(self, kernels: Kernels) -> Tensor:
        batches = [signals.pack() for signals in self.signals]
        narrow, broad = sides = self.sides(symmetric=False)
        sums = panels.start_sums(kernels, batches, self.width)
        if self.width <= panels.panel_room(kernels, batches) and not sums.fuses:
            exact = narrow.factor is not None or broad.factor is not None
            features = [panels.new_panel(kernels, b, self.width, exact=exact) for b in batches]
            for batch, out in zip(batches, features, strict=True):
                _write_features(kernels, batch, sides, out)
            sums.add(features[0], features[-1])
            return sums.result()

        # Each broad panel also adds its share to v, the thin factor of the narrow side.
        on_broad, on_narrow = [], []
        for batch in batches:
            first, second = (batch.dy, batch.x) if narrow.signal else (batch.x, batch.dy)
            u, v = empty(first, (2, first.shape[0], self.a.shape[0])).zero_().unbind()
            kernels.sweep(batch.cu_seqlens, [Sweep(first, weight=narrow.weight, projected=u)])
            on_broad.append(Sweep(second, u, broad.root, None, broad.weight, v))
            on_narrow.append(Sweep(first, v, narrow.root))
        panels.add_products(kernels, sums, batches, on_broad, broad.factor)
        panels.add_products(kernels, sums, batches, on_narrow, narrow.factor)
        return sums.result()


_lora_features = register(_LoraFeatures)
_lora_gram = register(_LoraGram)
