"""Gram blocks of a linear layer from pairs of tokens, with no gradient formed:

G[i, j] = sum over tokens s of document i and t of document j of (x_s · x_t) (dy_s · dy_t)
"""

import functools
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gramkernels.backends.interface import Kernels, Sweep
from gramkernels.backends.trials import samples
from gramkernels.ops.batch import PackedSignals

_MOST_CANCELLATION, _DIRECTIONS = 20, 8
# Longer runs waste products between documents, and shorter ones waste launches.
_RUNS_IN_A_SPAN = 6


class _Span(NamedTuple):
    x: Tensor
    dy: Tensor
    docs: slice  # the documents with tokens in this span
    offsets: Tensor  # their bounds within it


def is_cheaper(batches: Sequence[PackedSignals]) -> bool:
    """Whether token pairs take fewer multiplications than tiles of the gradients."""
    first, last = batches[0], batches[-1]
    d_in, d_out = first.x.shape[1], first.dy.shape[1]
    share = 0.5 if len(batches) == 1 else 1
    # Summing a pair into its documents costs about as much as 128 multiplications, and moving an
    # entry of a gradient through the panel as much as 16.
    pairs = share * first.bounds[-1] * last.bounds[-1] * (d_in + d_out + 128)
    products = sum(batch.bounds[-1] + 16 * batch.docs for batch in batches)
    return pairs < (products + share * first.docs * last.docs) * d_in * d_out


def pair_gram(kernels: Kernels, batches: Sequence[PackedSignals]) -> Tensor | None:
    """Return the block, or None where it might be less accurate than float32.

    Pairs square the signals' range, and whatever cancels among a document's tokens. An entry's
    error is about float32's rounding of √(B_i B_j), where B_i = Σ ‖x_s‖² ‖dy_s‖² over document i.
    """
    terms = list(map(_terms, batches))
    if any(own is None for own in terms):
        return None
    block = _block(kernels, batches) if len(batches) == 1 else None
    squares = [block.diagonal()] if block is not None else [_sketched(kernels, b) for b in batches]
    for own, square in zip(terms, squares, strict=True):
        if not (own <= _MOST_CANCELLATION * square).all():
            return None
    return _block(kernels, batches) if block is None else block


def pair_diagonal(kernels: Kernels, batch: PackedSignals) -> Tensor | None:
    """Return the diagonal of `pair_gram`, from runs of neighbouring documents."""
    if (terms := _terms(batch)) is None:
        return None
    start, parts, size = 0, [], kernels.PAIR_TOKENS // _RUNS_IN_A_SPAN
    while start < batch.docs:
        stop = max(bisect_right(batch.bounds, batch.bounds[start] + size) - 1, start + 1)
        parts.append(_block(kernels, [batch.part(start, stop)]).diagonal())
        start = stop
    squares = torch.cat(parts)
    return squares if (terms <= _MOST_CANCELLATION * squares).all() else None


def _terms(batch: PackedSignals) -> Any:
    """Return each document's B, or None if a product of two signals could overflow or underflow."""
    x, dy = (torch.linalg.vector_norm(t, dim=1, dtype=torch.float32) for t in batch[:2])
    if not len(x) or not all(1e-9 < top < 1e6 for top in torch.stack([x.max(), dy.max()]).tolist()):
        return None
    return torch.segment_reduce(x.mul_(dy).square_(), "sum", offsets=batch.cu_seqlens, unsafe=True)


def _sketched(kernels: Kernels, batch: PackedSignals) -> Tensor:
    """Estimate each gradient's squared norm from its products with a few random vectors."""
    x, dy = batch.x, batch.dy
    thin = kernels.matmul(x, _directions(x.shape[1], x.device, x.dtype))
    out = thin.new_empty(batch.docs, _DIRECTIONS, dy.shape[1])
    kernels.sweep(batch.cu_seqlens, [Sweep(dy, thin, None, out)])
    return out.square_().sum((1, 2)) / _DIRECTIONS


@functools.lru_cache(16)
def _directions(width: int, device: torch.device, dtype: torch.dtype) -> Tensor:
    return samples(device, dtype, (_DIRECTIONS, width))[0]


def _block(kernels: Kernels, batches: Sequence[PackedSignals]) -> Tensor:
    symmetric = len(batches) == 1
    sums = batches[0].x.new_zeros(batches[0].docs, batches[-1].docs, dtype=torch.float64)
    columns = list(_spans(batches[-1], kernels.PAIR_TOKENS))
    rows = columns if symmetric else list(_spans(batches[0], kernels.PAIR_TOKENS))
    for i, row in enumerate(rows):
        for col in columns[: i + 1] if symmetric else columns:
            pairs = _dots(kernels, row.x, col.x).mul_(_dots(kernels, row.dy, col.dy))
            by_row = torch.segment_reduce(pairs, "sum", offsets=row.offsets, unsafe=True)
            block = torch.segment_reduce(by_row.T.double(), "sum", offsets=col.offsets, unsafe=True)
            sums[row.docs, col.docs].add_(block.T, alpha=0.5 if row is col else 1)
    return (sums + sums.T if symmetric else sums).float()


def _dots(kernels: Kernels, f: Tensor, g: Tensor) -> Tensor:
    if f is not g:
        return kernels.matmul(f, g)
    triangle = kernels.sums(f, f.shape[0], None, f.shape[1])
    triangle.add(f, f)
    return triangle.result()


def _spans(batch: PackedSignals, size: int) -> Iterator[_Span]:
    tokens = batch.bounds[-1]
    for start in range(0, tokens, size):
        end = min(start + size, tokens)
        first, last = bisect_right(batch.bounds, start) - 1, bisect_left(batch.bounds, end)
        offsets = batch.cu_seqlens[first : last + 1].clamp(start, end) - start
        yield _Span(batch.x[start:end], batch.dy[start:end], slice(first, last), offsets)
