"""Gram blocks of a linear layer from pairs of tokens, with no gradient formed:

G[i, j] = sum over tokens s of document i and t of document j of (x_s · x_t) (dy_s · dy_t)
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from gramkernels.backends.interface import Kernels
from gramkernels.ops.batch import Batch


class _Span(NamedTuple):
    x: Tensor
    dy: Tensor
    docs: slice  # the documents with tokens in this span
    offsets: Tensor  # their bounds within it


def is_cheaper(batches: Sequence[Batch]) -> bool:
    """Whether token pairs take fewer multiplications than tiles of the gradients."""
    first, last = batches[0], batches[-1]
    d_in, d_out = first.x.shape[1], first.dy.shape[1]
    share = 0.5 if len(batches) == 1 else 1
    # Summing a pair into its documents costs about as much as 128 multiplications, and moving an
    # entry of a gradient through the panel as much as 16.
    pairs = share * first.bounds[-1] * last.bounds[-1] * (d_in + d_out + 128)
    products = sum(batch.bounds[-1] + 16 * batch.docs for batch in batches)
    return pairs < (products + share * first.docs * last.docs) * d_in * d_out


def pair_gram(kernels: Kernels, batches: Sequence[Batch]) -> Tensor:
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


def _spans(batch: Batch, size: int) -> Iterator[_Span]:
    tokens = batch.bounds[-1]
    for start in range(0, tokens, size):
        end = min(start + size, tokens)
        first, last = bisect_right(batch.bounds, start) - 1, bisect_left(batch.bounds, end)
        offsets = batch.cu_seqlens[first : last + 1].clamp(start, end) - start
        yield _Span(batch.x[start:end], batch.dy[start:end], slice(first, last), offsets)
