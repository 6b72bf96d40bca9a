"""Per-document gradients of a linear layer, y = x Wᵀ: g = dyᵀ x."""

import torch
from torch import Tensor

from gramkernels.backends.interface import Kernels, Sweep
from gramkernels.checks import add_into, require_tensors, result_dtype
from gramkernels.memory import empty
from gramkernels.ops import pairs, panels
from gramkernels.ops.batch import (
    Other,
    PackedSignals,
    Signals,
    outer_products,
    require_signals,
)
from gramkernels.ops.layer import OTHER_BATCH, LayerCall
from gramkernels.ops.registry import register, register_into
from gramkernels.ops.roots import transform_signals
from gramkernels.precond import Precond, Root, flatten


def linear_gram(
    x: Tensor,
    dy: Tensor,
    cu_seqlens: Tensor | None = None,
    *,
    precond: Precond = None,
    other: Other | None = None,
    accumulate: Tensor | None = None,
) -> Tensor:
    """Return G[i, j] = ⟨g[i], P g[j]⟩ for the per-document gradients g = dyᵀ x of a linear layer.

    It multiplies tiles of the gradients or pairs of tokens, whichever costs less.

    Args:
        x: the layer's input, (N, T, d_in), or (tokens, d_in) with `cu_seqlens`.
        dy: the gradient of the summed losses at y, (N, T, d_out) or (tokens, d_out), of x's dtype.
        cu_seqlens: N + 1 integers that rise from 0 to `tokens`.
        precond: P, as a non-negative (d_out, d_in) tensor, a `Kron` or a `Root`.
        other: (x2, dy2, cu_seqlens2) of M more documents, for the block between the two batches.
        accumulate: a tensor that the block is added to in place, and that is then returned.

    Returns:
        (N, N), or (N, M) with `other`, in float32 (float64 for float64 input).
    """
    x2, dy2, cu2 = require_signals(x, dy, cu_seqlens, other)
    first = _folded(precond, x, dy)
    second = (None, None) if x2 is None or dy2 is None else _folded(precond, x2, dy2)
    block = _linear_gram(*first, cu_seqlens, *flatten("precond", precond), *second, cu2)
    return add_into(accumulate, block)


def linear_features(
    x: Tensor,
    dy: Tensor,
    cu_seqlens: Tensor | None = None,
    *,
    precond: Precond = None,
    out: Tensor | None = None,
) -> Tensor:
    """Return P^½ g for each document. Their `gram` is `linear_gram`, whose arguments it takes.

    Args:
        out: where to write them, such as some columns of a wider matrix. As with torch's own
            `out`, no gradient flows through it.

    Returns:
        (N, d_out · d_in), flattened from the weight's shape (d_out, d_in).
    """
    require_signals(x, dy, cu_seqlens)
    x, dy = _folded(precond, x, dy)
    if out is None:
        return _linear_features(x, dy, cu_seqlens, *flatten("precond", precond))
    require_tensors(out=out)
    _linear_features_into(out, x, dy, cu_seqlens, *flatten("precond", precond))
    return out


def linear_diagonal(x: Tensor, dy: Tensor, cu_seqlens: Tensor | None = None) -> Tensor:
    """Return the diagonal of `linear_gram` alone: each document's ‖dyᵀ x‖², as (N,)."""
    require_signals(x, dy, cu_seqlens)
    return _linear_diagonal(x, dy, cu_seqlens)


def _folded(precond: Precond, x: Tensor, dy: Tensor) -> tuple[Tensor, Tensor]:
    """The signals with a `Root`'s matrices applied, which leaves its diagonal to the op."""
    if not (isinstance(precond, Root) and precond.has_matrices and x.ndim > 1 and dy.ndim > 1):
        return x, dy
    precond.check("precond", dy.shape[-1], x.shape[-1], x.device)
    dtype = result_dtype(x)
    x, dy = transform_signals(precond, x, dy)
    return x.to(dtype), dy.to(dtype)


_ARGUMENTS = (
    "Tensor x, Tensor dy, Tensor? cu_seqlens=None, "
    "Tensor? diag=None, Tensor? left=None, Tensor? right=None"
)


class _Linear(LayerCall):
    def __init__(
        self, x: Tensor, dy: Tensor, cu_seqlens: Tensor | None = None, *optional: Tensor | None
    ) -> None:
        super().__init__(Signals(x, dy, cu_seqlens), ["precond"], optional)

    def weight_shapes(self) -> list[tuple[int, int]]:
        x, dy = self.signals[0][:2]
        return [(dy.shape[-1], x.shape[-1])]

    def gradients(self, batch: PackedSignals) -> list[Tensor]:
        return [outer_products(batch.dy.to(self.dtype), batch.x.to(self.dtype), batch.bounds)]

    def prepare(
        self, kernels: Kernels, *, symmetric: bool
    ) -> tuple[list[PackedSignals], Tensor | None]:
        """Return the batches with Kronecker factors applied to x and dy, and a diagonal's root."""
        batches = [signals.pack() for signals in self.signals]
        root, left, right, _ = self.preconds[0].roots(self.dtype, symmetric=symmetric)
        batches = [
            batch._replace(
                x=panels.times(kernels, batch.x, right), dy=panels.times(kernels, batch.dy, left)
            )
            for batch in batches
        ]
        return batches, root


class _LinearFeatures(_Linear):
    schema = f"linear_features({_ARGUMENTS}) -> Tensor"
    shape, reference = LayerCall.features_shape, LayerCall.reference_features

    def run(self, kernels: Kernels, out: Tensor | None = None) -> Tensor:
        (batch,), root = self.prepare(kernels, symmetric=True)
        x, dy = batch.x, batch.dy
        out = empty(x, (batch.docs, self.width)) if out is None else out
        tiles = out.view(batch.docs, dy.shape[1], x.shape[1])
        kernels.sweep(batch.cu_seqlens, [Sweep(x, dy, root, tiles)])
        return out


class _LinearGram(_Linear):
    schema = f"linear_gram({_ARGUMENTS}, {OTHER_BATCH}) -> Tensor"
    shape, reference = LayerCall.gram_shape, LayerCall.reference_gram

    def run(self, kernels: Kernels) -> Tensor:
        batches, root = self.prepare(kernels, symmetric=False)
        cheaper = root is None and pairs.is_cheaper(batches)
        if cheaper and (block := pairs.pair_gram(kernels, batches)) is not None:
            return block
        sums = panels.start_sums(kernels, batches, self.width)
        panels.add_products(kernels, sums, batches, [Sweep(b.x, b.dy, root) for b in batches])
        return sums.result()


class _LinearDiagonal(_Linear):
    schema = "linear_diagonal(Tensor x, Tensor dy, Tensor? cu_seqlens=None) -> Tensor"

    def shape(self) -> tuple[int]:
        return (self.gram_shape()[0],)

    def reference(self) -> Tensor:
        batch = self.signals[0].pack()
        each = (self.gradients(batch.part(i, i + 1))[0].square().sum() for i in range(batch.docs))
        return torch.stack(list(each)) if batch.docs else batch.x.new_zeros(0, dtype=self.dtype)

    def run(self, kernels: Kernels) -> Tensor:
        batch = self.signals[0].pack()
        longest = max(range(batch.docs), key=lambda i: batch.bounds[i + 1] - batch.bounds[i])
        cheaper = pairs.is_cheaper([batch.part(longest, longest + 1)])
        if cheaper and (squares := pairs.pair_diagonal(kernels, batch)) is not None:
            return squares
        parts, step = [], max(kernels.PANEL_BYTES // (4 * max(self.width, 1)), 1)
        for start in range(0, batch.docs, step):
            own = batch.part(start, min(start + step, batch.docs))
            features = _linear_features(own.x, own.dy, own.cu_seqlens)
            parts.append(features.square_().sum(1))
        return torch.cat(parts)


_linear_diagonal = register(_LinearDiagonal)
_linear_features = register(_LinearFeatures)
_linear_features_into = register_into(_LinearFeatures)
_linear_gram = register(_LinearGram)
