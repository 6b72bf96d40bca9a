"""The preconditioned per-document gradients of many layers, formed in one launch."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from gramkernels.backends.interface import Sweep
from gramkernels.backends.selection import kernels_for
from gramkernels.checks import check_float, check_indices, read_bounds, require_tensors
from gramkernels.memory import to_device
from gramkernels.ops.batch import outer_products
from gramkernels.ops.linear import linear_features
from gramkernels.ops.registry import register_mutating
from gramkernels.ops.roots import transform_gradients
from gramkernels.precond import Kron, Precond, Root, as_pair, diagonal_root, flatten


class LinearSignals(NamedTuple):
    """A linear layer. Its features are flattened from (d_out, d_in), or from the transpose."""

    x: Tensor  # (tokens, d_in)
    dy: Tensor  # (tokens, d_out)
    precond: Precond = None
    transposed: bool = False


class LoraSignals(NamedTuple):
    """A LoRA layer with the thin products of its passes. Its features are `lora_features`'."""

    x: Tensor  # (tokens, d_in)
    dy: Tensor  # (tokens, d_out)
    xa: Tensor  # scale · x aᵀ, (tokens, r)
    dyb: Tensor  # scale · dy b, (tokens, r)
    precond: tuple[Precond, Precond] | None = None


def grouped_features(
    layers: Sequence[LoraSignals | LinearSignals],
    cu_seqlens: Tensor,
    *,
    out: Tensor | None = None,
    starts: Sequence[int] | None = None,
) -> Tensor:
    """Return each document's preconditioned gradients of all `layers`, side by side.

    Layers whose signals have the same types share one launch, which also applies their diagonals.
    A preconditioner's matrices take products of their own.

    Args:
        layers: signals of the same documents, on one device. Their float types may differ.
        cu_seqlens: N + 1 integers that rise from 0 to `tokens`.
        out: where to write, (N, columns). As with torch's own `out`, no gradient flows through it.
        starts: the column of `out` at which each layer begins. By default they follow each other.

    Returns:
        (N, columns), in float32 (float64 if any signal is float64).
    """
    require_tensors(cu_seqlens=cu_seqlens, **({} if out is None else {"out": out}))
    if not layers:
        raise ValueError("layers: expected at least one layer, got none")
    if starts is not None and (out is None or len(starts) != len(layers)):
        raise ValueError(f"starts: expected `out`, and a start for each of {len(layers)} layers")
    parts, columns, end = [], [], 0
    for i, layer in enumerate(layers):
        end = end if starts is None else starts[i]
        for part in _linear_parts(i, layer):
            parts.append(part)
            columns.append(end)
            end += part.x.shape[-1] * part.dy.shape[-1]
    if out is None:
        if torch.is_grad_enabled() and any(t.requires_grad for p in parts for t in _tensors(p)):
            return torch.cat([_alone(part, cu_seqlens).flatten(1) for part in parts], 1)
        double = any(torch.float64 in (part.x.dtype, part.dy.dtype) for part in parts)
        shape = max(cu_seqlens.numel() - 1, 0), end
        out = parts[0].x.new_empty(shape, dtype=torch.float64 if double else torch.float32)
    _write(out, parts, columns, cu_seqlens)
    return out


def _linear_parts(i: int, layer: LoraSignals | LinearSignals) -> list[LinearSignals]:
    if isinstance(layer, LinearSignals):
        require_tensors(x=layer.x, dy=layer.dy)
        return [layer]
    if not isinstance(layer, LoraSignals):
        got = type(layer).__name__
        raise TypeError(f"layers[{i}]: expected LoraSignals or LinearSignals, got {got}")
    x, dy, xa, dyb, precond = layer
    require_tensors(x=x, dy=dy, xa=xa, dyb=dyb)
    check_float(f"layers[{i}].dyb", dyb, xa.shape)
    for_a, for_b = as_pair(precond)
    return [LinearSignals(x, dyb, for_a), LinearSignals(xa, dy, for_b, transposed=True)]


def _tensors(part: LinearSignals) -> Iterator[Tensor]:
    own = part.precond if isinstance(part.precond, Root) else flatten("precond", part.precond)
    return (tensor for tensor in (part.x, part.dy, *own) if tensor is not None)


def _alone(part: LinearSignals, cu_seqlens: Tensor) -> Tensor:
    """One layer's features as matrices, through the differentiable op."""
    dtype = torch.promote_types(part.x.dtype, part.dy.dtype)
    flat = linear_features(part.x.to(dtype), part.dy.to(dtype), cu_seqlens, precond=part.precond)
    matrices = flat.unflatten(1, (part.dy.shape[1], part.x.shape[1]))
    return matrices.mT if part.transposed else matrices


def _write(out: Tensor, parts: list[LinearSignals], columns: list[int], cu_seqlens: Tensor) -> None:
    diagonals, later = [], []
    for part, column in zip(parts, columns, strict=True):
        precond = part.precond
        if isinstance(precond, Kron) or (isinstance(precond, Root) and precond.has_matrices):
            later.append((part, column))
            precond = None
        diagonals.append(
            precond.diag if isinstance(precond, Root) else flatten("precond", precond)[0]
        )
    xs, dys, _, flips = zip(*parts, strict=True)
    _grouped_features_into(out, xs, dys, cu_seqlens, diagonals, flips, columns)
    for part, column in later:
        shape = part.dy.shape[1], part.x.shape[1]
        own = out[:, column : column + shape[0] * shape[1]]
        own = own.unflatten(1, shape[::-1] if part.transposed else shape)
        if isinstance(part.precond, Root):  # Gradients are fewer than tokens, so T waits for them.
            part.precond.check("precond", *shape, out.device)
            gradients = own.mT if part.transposed else own
            gradients.copy_(transform_gradients(part.precond, gradients))
            if part.precond.diag is not None:
                gradients.mul_(diagonal_root("precond", part.precond.diag, out.dtype))
        else:
            own.copy_(_alone(part, cu_seqlens))


class _Grouped(NamedTuple):
    """One call of the op."""

    out: Tensor
    xs: Sequence[Tensor]
    dys: Sequence[Tensor]
    cu_seqlens: Tensor
    diagonals: Sequence[Tensor | None]
    transposed: Sequence[bool]
    starts: Sequence[int]

    def check(self) -> None:
        """Check all that does not depend on values."""
        out, device, tokens = self.out, self.out.device, self.xs[0].shape[:1] or ("tokens",)
        check_indices("cu_seqlens", self.cu_seqlens, ("N + 1",), device)
        check_float("out", out, (self.cu_seqlens.shape[0] - 1, "columns"))
        if out.itemsize < 4:
            raise ValueError(f"out: expected float32 or float64, got {out.dtype}")
        spans = []
        for x, dy, diag, start in zip(self.xs, self.dys, self.diagonals, self.starts, strict=True):
            check_float("x", x, (*tokens, "d_in"), device)
            check_float("dy", dy, (*tokens, "d_out"), device)
            if diag is not None:
                check_float("precond", diag, (dy.shape[1], x.shape[1]), device)
            spans.append((start, start + dy.shape[1] * x.shape[1]))
        spans = [(0, 0), *sorted(spans), (out.shape[1], out.shape[1])]
        if any(first[1] > second[0] for first, second in itertools.pairwise(spans)):
            raise ValueError(
                f"out: expected room for each layer's own columns, got {out.shape[1]} columns "
                f"for the spans {spans[1:-1]!s:.200}"
            )

    def run(self) -> None:
        out, xs, dys, cu_seqlens, diagonals, transposed, starts = self
        bounds = read_bounds("cu_seqlens", cu_seqlens, xs[0].shape[0], "the number of tokens")
        direct = out.stride(1) == 1 and out.stride(0) >= out.shape[1]
        kernels, sweeps = kernels_for(out) if direct else None, []
        docs, offset, (row, col) = out.shape[0], out.storage_offset(), out.stride()
        for x, dy, diag, flip, start in zip(xs, dys, diagonals, transposed, starts, strict=True):
            wide, thin = (dy, x) if flip else (x, dy)
            m, n = thin.shape[1], wide.shape[1]
            target = out.as_strided((docs, m, n), (row, n * col, col), offset + start * col)
            root = None if diag is None else diagonal_root("precond", diag, out.dtype, flip)
            if kernels and docs * m * n and max(x.itemsize, dy.itemsize) <= 4:
                sweeps.append(Sweep(_dense_rows(wide), _dense_rows(thin), root, target))
                continue
            with torch.autocast(out.device.type, enabled=False):
                gradients = outer_products(thin.to(out.dtype), wide.to(out.dtype), bounds)
            target.copy_(gradients if root is None else gradients * root)
        if kernels and sweeps:
            kernels.grouped(to_device(cu_seqlens, out.device, torch.int64).contiguous(), sweeps)


def _dense_rows(matrix: Tensor) -> Tensor:
    return matrix if matrix.stride(1) == 1 else matrix.contiguous()


_grouped_features_into = register_mutating(
    "grouped_features_into(Tensor(a!) out, Tensor[] xs, Tensor[] dys, Tensor cu_seqlens, "
    "Tensor?[] diagonals, bool[] transposed, SymInt[] starts) -> ()",
    lambda *arguments: _Grouped(*arguments).check(),
    lambda *arguments: _Grouped(*arguments).run(),
)
