"""The gradients of a set of documents, a parameter at a time, and their inner products."""

import itertools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

import gramkernels
from gramkernels.memory import empty, to_device
from gramtorch.data.documents import Document

# Entries of gradients that are formed at once. A GPU needs more, or its launches would dominate.
_CPU_CHUNK, _GPU_CHUNK = 1 << 21, 1 << 24


@dataclass(frozen=True, eq=False)
class Block:
    """One trainable parameter, seen as a matrix: its first dimension by all the others."""

    name: str
    param: Tensor
    columns: slice | None  # its place among the dense features; None if it is held as `Factors`

    @cached_property
    def shape(self) -> tuple[int, int]:
        rows = max(len(self.param), 1) if self.param.ndim > 1 else 1
        return rows, self.param.numel() // rows

    @cached_property
    def flipped(self) -> bool:
        """Whether dense features hold the transpose. The kernels write long rows fastest."""
        return self.shape[0] > self.shape[1]

    @property
    def chunk(self) -> int:
        """The number of documents whose gradients for this block may be formed at once."""
        return max(
            (_CPU_CHUNK if self.param.is_cpu else _GPU_CHUNK) // max(self.param.numel(), 1), 1
        )

    def view(self, features: Tensor) -> Tensor:
        """Return this block's part of (..., width) features, as (..., rows, cols)."""
        part = features[..., self.columns]
        return (
            part.unflatten(-1, self.shape[::-1]).mT
            if self.flipped
            else part.unflatten(-1, self.shape)
        )


class Schema:
    """The layout of a job's gradients: dense columns for most parameters, `Factors` for some."""

    def __init__(
        self,
        params: Mapping[str, Tensor],
        factored: Collection[Tensor] = (),
        idle: Collection[Tensor] = (),
    ) -> None:
        """`idle` parameters are known to have no gradient, and take no room."""
        self.idle, factored = frozenset(idle), {*factored, *idle}
        self.blocks: dict[Tensor, Block] = {}
        self.width = 0
        for name, param in params.items():
            columns = None if param in factored else slice(self.width, self.width + param.numel())
            self.width += 0 if columns is None else param.numel()
            self.blocks[param] = Block(name, param, columns)
        double = any(param.dtype == torch.float64 for param in params.values())
        self.dtype = torch.float64 if double else torch.float32
        self.like = next(iter(params.values())).detach()
        #: The blocks that are held as `Factors`.
        self.factored = [b for b in self if b.columns is None and b.param not in self.idle]
        self._token_width = sum(sum(block.shape) for block in self.factored)

    def __iter__(self) -> Iterator[Block]:
        return iter(self.blocks.values())

    def nbytes(self, doc: Document) -> int:
        return (self.width + doc.length * self._token_width) * self.dtype.itemsize

    def allocate(self, count: int) -> Tensor:
        """Return an empty (count, width) matrix whose rows start on cache lines."""
        return empty(self.like, (count, -(-self.width // 16) * 16), self.dtype)[:, : self.width]


class Factors(NamedTuple):
    """The gradients left[i].T @ right[i], kept as per-token signals because those are smaller."""

    left: Tensor  # (tokens, rows)
    right: Tensor  # (tokens, cols)
    bounds: list[int]

    @property
    def cu_seqlens(self) -> Tensor:
        return torch.tensor(self.bounds, device="cpu")

    def per_token(self, values: Tensor) -> Tensor:
        """Repeat each document's entry of the last dimension for each of its tokens."""
        owners = torch.repeat_interleave(self.cu_seqlens.diff())
        return values.index_select(-1, to_device(owners, values.device))

    def arguments(self, dtype: torch.dtype | None = None) -> tuple[Tensor, Tensor, Tensor]:
        """Return x, dy and cu_seqlens for the linear ops."""
        dtype = dtype or torch.promote_types(self.left.dtype, self.right.dtype)
        return self.right.to(dtype), self.left.to(dtype), self.cu_seqlens

    def part(self, start: int, stop: int) -> "Factors":
        bounds = self.bounds[start : stop + 1]
        rows = slice(bounds[0], bounds[-1])
        return Factors(self.left[rows], self.right[rows], [bound - bounds[0] for bound in bounds])

    def formed(self) -> Tensor:
        """Return the gradients themselves, as (documents, rows, cols)."""
        rows, cols = self.left.shape[1], self.right.shape[1]
        if rows > cols:
            return Factors(self.right, self.left, self.bounds).formed().mT
        return gramkernels.linear_features(*self.arguments()).unflatten(1, (rows, cols))

    @staticmethod
    def zeros(block: Block, dense: Tensor) -> "Factors":
        """Return zero gradients of a block, for the documents that `dense` has rows for."""
        left, right = (dense.new_empty(0, size) for size in block.shape)
        return Factors(left, right, [0] * (len(dense) + 1))

    @staticmethod
    def chain(parts: Sequence["Factors"]) -> "Factors":
        """Join the documents of all the parts, in order."""
        if len(parts) == 1:
            return parts[0]
        lengths = (b - a for part in parts for a, b in itertools.pairwise(part.bounds))
        left, right = torch.cat([p.left for p in parts]), torch.cat([p.right for p in parts])
        return Factors(left, right, [0, *itertools.accumulate(lengths)])

    @staticmethod
    def total(uses: Sequence["Factors"]) -> "Factors":
        """Return the sum over several uses of one weight by the same documents."""
        if len(uses) == 1:
            return uses[0]
        count = len(uses[0].bounds) - 1
        merged = Factors.chain([use.part(i, i + 1) for i in range(count) for use in uses])
        return merged._replace(bounds=merged.bounds[:: len(uses)])


@dataclass
class Gradients:
    schema: Schema
    docs: Sequence[Document]
    dense: Tensor  # (documents, schema.width)
    factored: dict[Block, Factors]
    losses: Tensor | None = None  # those of a batch that has just passed through the model

    @property
    def nbytes(self) -> int:
        return self.dense.nbytes + sum(
            f.left.nbytes + f.right.nbytes for f in self.factored.values()
        )

    def held(self, block: Block) -> Tensor | Factors:
        if block.columns is not None:
            return block.view(self.dense)
        return self.factored.get(block) or Factors.zeros(block, self.dense)

    def chunks(self, block: Block) -> Iterator[Tensor | Factors]:
        held, step = self.held(block), block.chunk
        for start in range(0, len(self.docs), step):
            stop = start + step
            yield held.part(start, stop) if isinstance(held, Factors) else held[start:stop]

    def select(self, rows: Sequence[int]) -> "Gradients":
        """Return some of the documents' gradients. Those of a `range` share this memory."""
        if isinstance(rows, range):
            factored = {b: held.part(rows.start, rows.stop) for b, held in self.factored.items()}
            dense = self.dense[rows.start : rows.stop]
        else:
            parts = {b: [held.part(i, i + 1) for i in rows] for b, held in self.factored.items()}
            factored = {block: Factors.chain(own) for block, own in parts.items()}
            dense = self.dense[to_device(rows, self.dense.device)]
        return Gradients(self.schema, [self.docs[i] for i in rows], dense, factored)

    def bands(self, size: int) -> list["Gradients"]:
        """Split the documents into runs of at most `size`."""
        count = len(self.docs)
        return [self.select(range(i, min(i + size, count))) for i in range(0, count, size)]

    def take(self, part: "Part") -> Tensor | Factors:
        return self.dense[:, part.columns] if part.block is None else self.factored[part.block]

    def scale(self, factors: Tensor) -> None:
        """Multiply each document's gradient by its factor. Blocks may share a signal."""
        self.dense *= factors[:, None]
        for block, held in self.factored.items():
            self.factored[block] = held._replace(left=held.left * held.per_token(factors)[:, None])

    def finite(self, *others: Tensor) -> bool:
        """Return whether these gradients and the `others` are finite, waiting only once."""
        tensors = [
            *others,
            self.dense,
            *(side for f in self.factored.values() for side in (f.left, f.right)),
        ]
        sums = torch.stack([tensor.sum(dtype=self.schema.dtype) for tensor in tensors])
        return bool(sums.isfinite().all())

    @staticmethod
    def join(parts: Sequence["Gradients"], dense: Tensor) -> "Gradients":
        """Join parts whose dense features are already the consecutive rows of `dense`."""
        factored = {
            block: Factors.chain([part.factored.pop(block) for part in parts])
            for block in list(parts[0].factored)
        }
        docs = [doc for part in parts for doc in part.docs]
        losses = [part.losses for part in parts if part.losses is not None]
        joined = torch.cat(losses) if len(losses) == len(parts) else None
        return Gradients(parts[0].schema, docs, dense, factored, joined)


def formed(held: Tensor | Factors) -> Tensor:
    return held.formed() if isinstance(held, Factors) else held


class Part(NamedTuple):
    """Some dense columns, or one factored block. Their products add to the result of `key`."""

    key: str
    columns: slice
    block: Block | None = None

    @property
    def width(self) -> int:
        return sum(self.block.shape) if self.block else self.columns.stop - self.columns.start


class Products:
    """Inner products of gradients under a diagonal preconditioner, summed by `key` of the block."""

    def __init__(
        self, schema: Schema, diagonals: Mapping[Block, Tensor], key: Callable[[Block], str]
    ) -> None:
        self._dtype, self._diagonals, self._weights = schema.dtype, diagonals, None
        self._factored = [Part(key(b), slice(0), b) for b in schema.factored]
        self._runs: list[Part] = []
        for name, run in itertools.groupby((b for b in schema if b.columns is not None), key):
            columns = [block.columns for block in run if block.columns is not None]
            self._runs.append(Part(name, slice(columns[0].start, columns[-1].stop)))
        if dense := [block for block in diagonals if block.columns is not None]:
            self._weights = schema.like.new_ones(schema.width, dtype=schema.dtype)
            for block in dense:
                block.view(self._weights).copy_(diagonals[block])

    def __call__(self, rows: Gradients, cols: Gradients | None = None) -> dict[str, Tensor]:
        """Return a (rows, cols) block per key. With no `cols`, it is that of `rows` with itself."""
        sums: dict[str, Tensor] = {}
        for part in self._runs + self._factored:
            term = self.of(part, rows.take(part), cols and cols.take(part))
            sums[part.key] = sums[part.key].add_(term) if part.key in sums else term
        return sums

    def parts(self, width: int) -> list[Part]:
        """Split the features into parts of at most `width` dense columns, or of one block."""
        return [
            Part(key, slice(start, min(start + width, columns.stop)))
            for key, columns, _ in self._runs
            for start in range(columns.start, max(columns.stop, columns.start + 1), width)
        ] + self._factored

    def of(self, part: Part, rows: Any, cols: Any = None) -> Tensor:
        """Return the products over one part, from tensors or from `Factors`."""
        if part.block is None:
            weights = None if self._weights is None else self._weights[part.columns]
            return gramkernels.gram(rows, cols, precond=weights).to(self._dtype)
        first, second = rows.arguments(), cols and cols.arguments()
        if second and second[0].dtype != first[0].dtype:
            first, second = rows.arguments(self._dtype), cols.arguments(self._dtype)
        precond = self._diagonals.get(part.block)
        return gramkernels.linear_gram(*first, precond=precond, other=second).to(self._dtype)

    def squared_norms(self, gradients: Gradients) -> Tensor:
        """Return each document's product with itself, over all blocks."""
        dense, like = gradients.dense, gradients.schema.like
        step = max((_CPU_CHUNK if like.is_cpu else _GPU_CHUNK) // max(len(dense), 1), 1)
        sums = [dense.new_zeros(len(dense))]
        for start in range(0, dense.shape[1], step):
            rows = dense[:, start : start + step]
            weighted = rows if self._weights is None else rows * self._weights[start : start + step]
            sums.append((rows * weighted).sum(1))
        for part in self._factored:
            held: Any = gradients.take(part)
            if part.block not in self._diagonals:
                sums.append(gramkernels.linear_diagonal(*held.arguments()).to(self._dtype))
                continue
            own = (self.of(part, held.part(i, i + 1))[0] for i in range(len(dense)))
            sums.append(torch.cat(list(own)))
        return torch.stack(sums).sum(0)


def squared_norms(gradients: Gradients) -> Tensor:
    """Return each document's squared norm, with no preconditioner."""
    return Products(gradients.schema, {}, lambda block: "").squared_norms(gradients)
