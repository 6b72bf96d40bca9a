"""Seeded random inputs for the ops."""

import itertools
import math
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
        x, dy = (torch.randn(bounds[-1], d, dtype=dtype, device=device) for d in (self.d_in, self.d_out))
        a = torch.randn(self.rank, self.d_in, device=device) / self.d_in**0.5
        b = torch.randn(self.d_out, self.rank, device=device) / self.d_out**0.5
        return Layer(x, dy, a, b, torch.tensor(bounds), (torch.rand_like(a), torch.rand_like(b)))
