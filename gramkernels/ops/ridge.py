"""The ridge path of a subset S of documents:

λ = λ₀ · tr(G[S, S]) / |S|        x = (G[S, S] + λ I)⁻¹ 1        scores = G[:, S] x
"""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from gramkernels.backends.interface import Eigh
from gramkernels.checks import (
    check_finite,
    check_float,
    check_indices,
    check_non_negative,
    read_bounds,
    require_tensors,
    result_dtype,
)
from gramkernels.memory import to_device, to_float64
from gramkernels.ops.registry import register

Subsets = Tensor | Sequence[Sequence[int]] | Sequence[Tensor]
Lambdas = Tensor | Sequence[float] | float


def ridge_path(gram: Tensor, subsets: Subsets, lambda0: Lambdas) -> Tensor:
    """Return every document's score for training on each subset S, at each ridge λ₀.

    With λ = λ₀ · tr(G[S, S]) / |S| and x = (G[S, S] + λ I)⁻¹ 1, the scores are G[:, S] x. A
    positive score means that training on S lowers that document's loss.

    Args:
        gram: (N, N).
        subsets: a (K, S) integer tensor, or K lists of indices of any lengths.
        lambda0: L values >= 0, in multiples of the block's mean eigenvalue.

    Returns:
        (K, L, N), in float32 (float64 for float64 input).
    """
    require_tensors(gram=gram)
    return _ridge_path(gram, *_flatten_subsets(subsets), _as_lambdas(lambda0))


def ridge_solve(blocks: Tensor, lambda0: Lambdas) -> Tensor:
    """Return the x of `ridge_path` for each block and λ₀, from one float64 factorisation each.

    At λ₀ = 0 a singular block gives the least-norm solution.

    Args:
        blocks: (K, S, S), symmetric and positive semidefinite up to rounding.
        lambda0: L values >= 0, in multiples of the block's mean eigenvalue.

    Returns:
        (K, L, S), in float32 (float64 for float64 input).
    """
    require_tensors(blocks=blocks)
    return _ridge_solve(blocks, _as_lambdas(lambda0))


def _as_lambdas(lambda0: Lambdas) -> Tensor:
    if isinstance(lambda0, Tensor):
        require_tensors(lambda0=lambda0)
    values = torch.as_tensor(lambda0, dtype=torch.float64, device="cpu")
    return values[None] if values.ndim == 0 else values


def subset_lists(subsets: Subsets, count: int) -> list[list[int]]:
    """Check subsets of `count` documents, and return each one as a list of indices."""
    members, bounds = _read_subsets(*_flatten_subsets(subsets), count)
    if len(bounds) == 1:
        raise ValueError("subsets: expected at least one subset, got none")
    return [part.tolist() for part in members.tensor_split(bounds[1:-1])]


def _flatten_subsets(subsets: Subsets) -> tuple[Tensor, Tensor]:
    """All members in one tensor, and the K + 1 bounds of the subsets."""
    if isinstance(subsets, Tensor):
        check_indices("subsets", subsets, ("K", "S"), subsets.device)
        return subsets.flatten(), torch.arange(len(subsets) + 1, device="cpu") * subsets.shape[1]
    parts = []
    for k, subset in enumerate(subsets):
        part = torch.as_tensor(subset, device="cpu")
        if part.shape != (0,):
            check_indices(f"subsets[{k}] (a list of indices)", part, ("S",), part.device)
        parts.append(part.long())
    bounds = torch.tensor(
        [0, *itertools.accumulate([part.shape[0] for part in parts])], device="cpu"
    )
    return torch.cat(parts) if parts else bounds[:0], bounds


def _read_subsets(members: Tensor, ends: Tensor, size: int) -> tuple[Tensor, list[int]]:
    """Check flattened subsets of `size` documents."""
    members = members.long().contiguous()
    bounds = read_bounds("bounds", ends, members.shape[0], "the number of members")
    for k, (start, end) in enumerate(itertools.pairwise(bounds)):
        if start == end:
            raise ValueError(f"subsets[{k}]: expected at least one index, got an empty subset")
    if (outside := (members < 0) | (members >= size)).any():
        slot = int(outside.nonzero()[0])
        k = sum(bound <= slot for bound in bounds) - 1
        raise ValueError(
            f"subsets[{k}]: expected indices from 0 to {size - 1}, got {int(members[slot])}, "
            f"which is out of range for {size} documents"
        )
    return members, bounds


def _solve(
    name: str, blocks: Tensor, lambda0: Tensor, eps: float, eigh: Eigh = torch.linalg.eigh
) -> Tensor:
    """Return x (K, L, S) in float64, through eigh. `eps` is the precision of the blocks."""
    blocks, size = to_float64(blocks), blocks.shape[1]
    trace = blocks.diagonal(dim1=1, dim2=2).sum(1)[:, None, None]
    ridge = to_device(lambda0, blocks.device)[:, None] * trace / size
    blocks, skew = (blocks + blocks.mT) / 2, (blocks - blocks.mT).detach()
    with torch.no_grad():
        values, vectors = eigh(blocks)
        _check_blocks(name, skew, values)
        # Rounding may make an eigenvalue negative: it never takes away more than half the ridge.
        shifted = torch.maximum(values[:, None] + ridge, ridge / 2)
        cutoff = torch.where(ridge > 0, trace * size * torch.finfo(torch.float64).eps, trace * eps)
        inverse = torch.where(shifted > cutoff, 1 / shifted, 0)
        x = (vectors.sum(1, keepdim=True) * inverse) @ vectors.mT
    if not (blocks.requires_grad or ridge.requires_grad):
        return x
    # The implicit gradient, dx = -A⁻¹ dA x. That of eigh is NaN at repeated eigenvalues.
    product = x @ blocks + ridge * x
    return x - ((product - product.detach()) @ vectors * inverse) @ vectors.mT


def _check_blocks(name: str, skew: Tensor, values: Tensor) -> None:
    # The margin leaves room for a Gram that was computed or stored in bfloat16.
    margin = 0.02 * values.abs().amax(1)
    worst = skew.abs().amax((1, 2))
    if (bad := worst > margin).any():
        raise ValueError(
            f"{name}: expected symmetric blocks, got entries that differ from their mirror "
            f"images by {worst[bad][0]:g}"
        )
    if (bad := values[:, 0] < -margin).any():
        raise ValueError(
            f"{name}: expected positive semidefinite blocks, got the eigenvalue "
            f"{values[bad][0, 0]:g}"
        )


class _Ridge:
    """What the two ops share. The CPU has its own solver, and a GPU a batched eigensolver."""

    name: str

    def __init__(self, matrix: Tensor, lambda0: Tensor) -> None:
        self.matrix, self.lambda0 = matrix, lambda0
        self.dtype = result_dtype(matrix)

    @property
    def eps(self) -> float:
        return torch.finfo(self.matrix.dtype).eps

    def check_lambdas(self) -> int:
        check_float("lambda0", self.lambda0, ("L",))
        return self.lambda0.shape[0]

    def checked_lambdas(self) -> Tensor:
        check_non_negative("lambda0", self.lambda0)
        check_finite(self.name, self.matrix)
        return to_float64(self.lambda0).contiguous()


class _RidgeSolve(_Ridge):
    schema = "ridge_solve(Tensor blocks, Tensor lambda0) -> Tensor"
    name = "blocks"

    def shape(self) -> tuple[int, int, int]:
        blocks = self.matrix
        check_float("blocks", blocks, ("K", "S", blocks.shape[1] if blocks.ndim == 3 else "S"))
        if blocks.shape[1] == 0:
            raise ValueError("blocks: expected at least one document a block, got empty ones")
        return blocks.shape[0], self.check_lambdas(), blocks.shape[1]

    def reference(self, eigh: Eigh = torch.linalg.eigh) -> Tensor:
        x = _solve("blocks", self.matrix, self.checked_lambdas(), self.eps, eigh)
        return x.to(self.dtype).to(self.matrix.device)

    def run(self, kernels: Any) -> Tensor:
        if not hasattr(kernels, "ridge_solve"):
            return self.reference(kernels.eigh).contiguous()
        blocks, lambda0 = self.matrix, self.checked_lambdas().cpu()
        count, size = blocks.shape[:2]
        stacked = blocks.float().contiguous().view(-1, size)
        bounds = torch.arange(count + 1, device="cpu") * size
        x, unsafe = kernels.ridge_solve(stacked, None, bounds, lambda0, self.eps)
        x = x.view(-1, count, size).transpose(0, 1)
        if unsafe.any():
            x[unsafe] = _solve("blocks", blocks[unsafe], lambda0, self.eps)
        return x.to(torch.float32, memory_format=torch.contiguous_format)


class _RidgePath(_Ridge):
    schema = "ridge_path(Tensor gram, Tensor members, Tensor bounds, Tensor lambda0) -> Tensor"
    name = "gram"

    def __init__(self, gram: Tensor, members: Tensor, bounds: Tensor, lambda0: Tensor) -> None:
        super().__init__(gram, lambda0)
        self.members, self.bounds = members, bounds

    def shape(self) -> tuple[int, int, int]:
        gram = self.matrix
        check_float("gram", gram, (gram.shape[0],) * 2 if gram.ndim == 2 else ("N", "N"))
        check_indices("subsets", self.members, ("members",), gram.device)
        check_indices("bounds", self.bounds, ("K + 1",), gram.device)
        return self.bounds.shape[0] - 1, self.check_lambdas(), gram.shape[0]

    def reference(self, eigh: Eigh = torch.linalg.eigh) -> Tensor:
        gram, (members, bounds), lambda0 = self.matrix, self._subsets(), self.checked_lambdas()
        members, everyone = to_device(members, gram.device), range(len(bounds) - 1)
        scores = gram.new_empty(self.shape(), dtype=self.dtype)
        for chosen, slots, x in self._solutions(members, bounds, everyone, lambda0, eigh):
            rows = to_device(chosen, gram.device)
            step = max(_GROUP_ENTRIES // (slots.shape[1] * len(gram)), 1)
            for own, places, weights in zip(
                *(t.split(step) for t in (rows, slots, x)), strict=True
            ):
                columns = to_float64(gram.T[members[places]])
                scores[own] = (weights @ columns).to(self.dtype).to(gram.device)
        return scores

    def run(self, kernels: Any) -> Tensor:
        if not hasattr(kernels, "ridge_solve"):
            return self.reference(kernels.eigh).contiguous()
        (members, bounds), lambda0 = self._subsets(), self.checked_lambdas().cpu()
        gram, offsets = self.matrix.float().contiguous(), self.bounds.long().contiguous()
        x, unsafe = kernels.ridge_solve(gram, members, offsets, lambda0, self.eps)
        redo = unsafe.nonzero()[:, 0].tolist()
        for _, slots, solved in self._solutions(members, bounds, redo, lambda0):
            x[:, slots] = solved.transpose(0, 1)
        return kernels.ridge_scores(gram, members, offsets, x)

    def _subsets(self) -> tuple[Tensor, list[int]]:
        return _read_subsets(self.members, self.bounds, self.matrix.shape[0])

    def _solutions(
        self,
        members: Tensor,
        bounds: list[int],
        chosen: Sequence[int],
        lambda0: Tensor,
        eigh: Eigh = torch.linalg.eigh,
    ) -> Iterator[tuple[list[int], Tensor, Tensor]]:
        """Groups of subsets of one size: their numbers, their places in `members`, and x."""
        by_size = defaultdict(list)
        for k in chosen:
            by_size[bounds[k + 1] - bounds[k]].append(k)
        for size, same in by_size.items():
            step = max(_GROUP_ENTRIES // (2 * size * size), 1)
            for group in (same[i : i + step] for i in range(0, len(same), step)):
                firsts = to_device([bounds[k] for k in group], members.device)
                slots = firsts[:, None] + torch.arange(size, device=members.device)
                rows = members[slots]
                blocks = self.matrix[rows[:, :, None], rows[:, None]]
                yield group, slots, _solve("gram", blocks, lambda0, self.eps, eigh)


# The blocks of a group, or their columns of the Gram, take 128 MiB at most.
_GROUP_ENTRIES = 1 << 24

_ridge_solve = register(_RidgeSolve)
_ridge_path = register(_RidgePath)
