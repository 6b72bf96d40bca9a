"""Subsets of documents, as lists and as a mask."""

import math

import torch
from torch import Tensor

from gramkernels import Subsets, subset_lists


def outside(subsets: Subsets, count: int) -> Tensor:
    """Return a (K, count) mask of the documents that are not in each subset."""
    lists = subset_lists(subsets, count)
    mask = torch.ones(len(lists), count, dtype=torch.bool, device="cpu")
    for row, members in zip(mask, lists, strict=True):
        row[members] = False
    return mask


def sample(count: int, runs: int, size: int, seed: int = 0) -> list[list[int]]:
    """Draw different random subsets. With one seed, more `runs` begin with the same ones."""
    if math.comb(count, min(size, count - size, 64)) < runs:
        raise ValueError(f"expected enough documents for {runs} subsets of {size}, got {count}")
    generator, found = torch.Generator().manual_seed(seed), dict[tuple[int, ...], None]()
    while len(found) < runs:
        order = torch.randperm(count, generator=generator, device="cpu")
        found[tuple(sorted(order[:size].tolist()))] = None
    return list(map(list, found))
