"""Seeded random inputs for the ops."""

import itertools
import math
import random
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor


class Layer(NamedTuple):
    x: Tensor  # (tokens, d_in)
    dy: Tensor  # (tokens, d_out)
    a: Tensor
    b: Tensor
    cu_seqlens: Tensor  # on the CPU
    precond: tuple[Tensor, Tensor]

    @property
    def lengths(self) -> list[int]:
        return self.cu_seqlens.diff().tolist()

    def double(self) -> "Layer":
        return self._replace(x=self.x.double(), dy=self.dy.double())


@dataclass(frozen=True)
class Shape:
    docs: int
    d_in: int
    d_out: int
    tokens: int | tuple[int, int]  # equal lengths, or the bounds of log-uniform ones
    rank: int = 16

    @property
    def ragged(self) -> bool:
        return not isinstance(self.tokens, int)

    def __str__(self) -> str:
        tokens = self.tokens if isinstance(self.tokens, int) else "{}..{}".format(*self.tokens)
        return f"N{self.docs}-{self.d_in}x{self.d_out}-T{tokens}-r{self.rank}"

    def lengths(self) -> list[int]:
        if isinstance(self.tokens, int):
            return [self.tokens] * self.docs
        low, high = map(math.log, self.tokens)
        draws = torch.rand(self.docs, generator=torch.Generator().manual_seed(0))
        return (low + (high - low) * draws).exp().round().long().tolist()

    def layer(self, dtype: torch.dtype = torch.float32, device: str = "cpu") -> Layer:
        bounds = [0, *itertools.accumulate(self.lengths())]
        torch.manual_seed(0)
        x, dy = (
            torch.randn(bounds[-1], d, dtype=dtype, device=device) for d in (self.d_in, self.d_out)
        )
        a = torch.randn(self.rank, self.d_in, device=device) / self.d_in**0.5
        b = torch.randn(self.d_out, self.rank, device=device) / self.d_out**0.5
        return Layer(x, dy, a, b, torch.tensor(bounds), (torch.rand_like(a), torch.rand_like(b)))


def draw_shapes(count: int, seed: int, *, ragged: bool) -> list[Shape]:
    """Log-uniform over ranks 4 to 128, widths 512 to 14,336, 8 to 4,096 documents and 16 to
    2,048 tokens, less what einsum cannot do in a few seconds and gigabytes. Half divide nothing.
    """
    generator, shapes = random.Random(2 * seed + ragged), []

    def draw(low: int, high: int, step: int = 1) -> int:
        return round(math.exp(generator.uniform(math.log(low), math.log(high))) / step) * step

    while len(shapes) < count:
        odd = len(shapes) % 2
        docs, longest = draw(8, 4096), draw(32 if ragged else 16, 2048)
        d_in, d_out = (draw(512, 14336, 1 if odd else 128) for _ in range(2))
        rank = draw(4, 128) if odd else 2 ** generator.randint(2, 7)
        padded, features = docs * longest * (d_in + d_out), docs * rank * (d_in + d_out)
        if max(padded, 3 * features) < 4e8 and 4 * padded * rank + 2 * docs * features < 3e11:
            shapes.append(Shape(docs, d_in, d_out, (16, longest) if ragged else longest, rank))
    return shapes


def adapter_pairs(
    layers: int, width: int, keys: int, inner: int, rank: int, device: str = "cpu"
) -> list[tuple[Tensor, Tensor]]:
    """Trainable (a, b) for the seven linear layers of each block of a Llama-like model."""
    torch.manual_seed(0)
    attention = [(width, width), (keys, width), (keys, width), (width, width)]
    shapes = [*attention, (inner, width), (inner, width), (width, inner)] * layers
    factors = [(torch.randn(rank, n) / n**0.5, torch.randn(m, rank) / m**0.5) for m, n in shapes]
    return [(a.to(device).requires_grad_(), b.to(device).requires_grad_()) for a, b in factors]
