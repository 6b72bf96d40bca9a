"""Per-document gradients of a LoRA layer, y = x Wᵀ + scale · x aᵀ bᵀ:

g_a = scale · (dy b)ᵀ x        g_b = scale · dyᵀ (x aᵀ)
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gramkernels.backends.interface import Kernels, Sweep
from gramkernels.checks import add_into, check_float, require_tensors
from gramkernels.memory import empty
from gramkernels.ops import panels
from gramkernels.ops.batch import (
    Other,
    PackedSignals,
    Signals,
    outer_products,
    require_signals,
)
from gramkernels.ops.gram import gram
from gramkernels.ops.grouped import LoraSignals, grouped_features
from gramkernels.ops.layer import OTHER_BATCH, LayerCall
from gramkernels.ops.registry import register
from gramkernels.precond import Precond, Root, as_pair, flatten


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
    """Return G[i, j] = ⟨g_a[i], P_a g_a[j]⟩ + ⟨g_b[i], P_b g_b[j]⟩, without storing gradients.

    The layer is y = x Wᵀ + scale · x aᵀ bᵀ. A document's gradients are g_a = scale · (dy b)ᵀ x and
    g_b = scale · dyᵀ (x aᵀ).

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
    """Return P^½ g for each document. Their `gram` is `lora_gram`, whose arguments it takes.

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
    """One of the layer's two gradients, as an (r, d) matrix whose wide factor is x or dy."""

    signal: int  # 0 for x, 1 for dy
    weight: Tensor  # (r, d): projects this signal to the thin factor of the other side
    root: Tensor | None  # (r, d)
    factor: Tensor | None  # (d, d), multiplies the gradient on the right


_ARGUMENTS = (
    "Tensor x, Tensor dy, Tensor a, Tensor b, Tensor? cu_seqlens=None, float scale=1.0, "
    "Tensor? diag_a=None, Tensor? left_a=None, Tensor? right_a=None, "
    "Tensor? diag_b=None, Tensor? left_b=None, Tensor? right_b=None"
)


class _Lora(LayerCall):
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
        super().__init__(Signals(x, dy, cu_seqlens), ["precond[0]", "precond[1]"], optional)
        self.a, self.b, self.scale = a, b, scale

    def weight_shapes(self) -> list[tuple[int, int]]:
        (x, dy), a = self.signals[0][:2], self.a
        check_float("a", a, ("r", x.shape[-1]), x.device)
        check_float("b", self.b, (dy.shape[-1], a.shape[0]), x.device)
        if isinstance(self.scale, float) and not math.isfinite(self.scale):
            raise ValueError(f"scale: expected a finite number, got {self.scale}")
        return [(a.shape[0], x.shape[-1]), (dy.shape[-1], a.shape[0])]

    def grouped(self, precond: Any) -> list[Tensor]:
        """Each batch's features, by way of the thin products and `grouped_features`."""
        self.gram_shape()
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

    def gradients(self, batch: PackedSignals) -> list[Tensor]:
        x, dy, a, b = (t.to(self.dtype) for t in (batch.x, batch.dy, self.a, self.b))
        return [
            outer_products(self.scale * (dy @ b), x, batch.bounds),
            outer_products(dy, self.scale * (x @ a.T), batch.bounds),
        ]

    def sides(self, *, symmetric: bool) -> list[_Side]:
        """Return both sides, the narrower first. The scale and r by r factors go into a and b."""
        for_a = self.preconds[0].roots(self.dtype, symmetric=symmetric)
        # The kernels hold b's gradient transposed.
        for_b = self.preconds[1].roots(self.dtype, symmetric=symmetric, transposed=True)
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


def _schedule(
    batch: PackedSignals, sides: list[_Side], outs: Sequence[Tensor | None] = (None, None)
) -> list[Sweep]:
    """Return the three sweeps, which read the narrower of x and dy twice and the other once.

    The first projects the narrower signal to u. The second forms the broader side's gradients from
    u, and projects that signal to v. The third forms the narrower side's gradients from v.
    """
    narrow, broad = sides
    first, second = (batch.dy, batch.x) if narrow.signal else (batch.x, batch.dy)
    u, v = empty(first, (2, first.shape[0], narrow.weight.shape[0])).zero_().unbind()
    return [
        Sweep(first, weight=narrow.weight, projected=u),
        Sweep(second, u, broad.root, outs[1], broad.weight, v),
        Sweep(first, v, narrow.root, outs[0]),
    ]


def _write_features(
    kernels: Kernels, batch: PackedSignals, sides: list[_Side], out: Tensor
) -> Tensor:
    starts = 0, sides[0].weight.shape[0] * batch.x.shape[1]
    parts = [
        out.as_strided(
            (batch.docs, *side.weight.shape),
            (out.stride(0), side.weight.shape[1], 1),
            starts[side.signal],
        )
        for side in sides
    ]
    kernels.sweep(batch.cu_seqlens, _schedule(batch, sides, parts))
    for side, part in zip(sides, parts, strict=True):
        if side.factor is not None:
            part.copy_(panels.times(kernels, part, side.factor))
    return out


class _LoraFeatures(_Lora):
    schema = f"lora_features({_ARGUMENTS}) -> Tensor"
    shape, reference = LayerCall.features_shape, LayerCall.reference_features

    def run(self, kernels: Kernels) -> Tensor:
        batch = self.signals[0].pack()
        out = empty(batch.x, (batch.docs, self.a.numel() + self.b.numel()))
        return _write_features(kernels, batch, self.sides(symmetric=True), out)


class _LoraGram(_Lora):
    schema = f"lora_gram({_ARGUMENTS}, {OTHER_BATCH}) -> Tensor"
    shape, reference = LayerCall.gram_shape, LayerCall.reference_gram

    def run(self, kernels: Kernels) -> Tensor:
        batches = [signals.pack() for signals in self.signals]
        narrow, broad = sides = self.sides(symmetric=False)
        width = self.a.numel() + self.b.numel()
        sums = panels.start_sums(kernels, batches, width)
        if width <= panels.panel_room(kernels, batches) and not sums.fuses:
            exact = narrow.factor is not None or broad.factor is not None
            features = [panels.new_panel(kernels, b, width, exact=exact) for b in batches]
            for batch, out in zip(batches, features, strict=True):
                _write_features(kernels, batch, sides, out)
            sums.add(features[0], features[-1])
            return sums.result()

        projections, on_broad, on_narrow = zip(*(_schedule(b, sides) for b in batches), strict=True)
        for batch, projection in zip(batches, projections, strict=True):
            kernels.sweep(batch.cu_seqlens, [projection])
        panels.add_products(kernels, sums, batches, on_broad, broad.factor)
        panels.add_products(kernels, sums, batches, on_narrow, narrow.factor)
        return sums.result()


_lora_features = register(_LoraFeatures)
_lora_gram = register(_LoraGram)
