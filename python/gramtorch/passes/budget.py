"""Divides a memory budget between a batch's activations and the gradients that are held."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from gramtorch.data.documents import Document
from gramtorch.passes.footprint import Footprint
from gramtorch.passes.gradients import Schema

# On a CPU, matmuls are within 10% of their peak from 500 rows, and more rows cost memory.
_CPU_BATCH_TOKENS, _CPU_BATCH_BYTES = 600, 160 << 20
# From so many batches on, Python's time for each costs more than fresh memory for larger ones.
_LONG_JOB_BATCHES = 8
_GPU_BATCH_TOKENS, _BUSY_TOKENS = 16384, 2048
# One document may take this share of the budget before its blocks are recomputed.
_KEPT_SHARE = 0.7
# torch's own code and caches take this much, so estimates need not be kept any closer.
_SLACK = 24 << 20
_TORCH_BYTES = 80 << 20  # code and caches that a first pass brings in
# A panel of shards is as large as this, if there is room.
_PANEL_BYTES, _GPU_PANEL_BYTES = 64 << 20, 4 << 30


class Needs(NamedTuple):
    """An estimate of the memory that some work takes besides the passes."""

    what: str = ""  # for the error, if it does not fit
    nbytes: int = 0
    per_token: int = 0  # more bytes for each token of a batch


class Sizes(NamedTuple):
    """The sizes of a job's documents and of their gradients."""

    documents: int
    lengths: frozenset[int]
    largest: int  # the bytes of the largest gradient
    per_token: int  # the bytes of all gradients, over all tokens
    on_cpu: bool

    @classmethod
    def of(cls, schema: Schema, docs: Sequence[Document]) -> "Sizes":
        sizes, lengths = list(map(schema.nbytes, docs)), [doc.length for doc in docs]
        per_token = sum(sizes) // sum(lengths)
        return cls(len(docs), frozenset(lengths), max(sizes), per_token, schema.like.is_cpu)


@dataclass(frozen=True)
class Budget:
    """A division of `total` bytes. Each method returns a new one, or raises MemoryError."""

    total: int
    strict: bool  # whether it is the user's own, which refuses a document that does not fit
    corpus: Sizes
    footprint: Footprint
    free: int  # for a batch's activations and for gradients together
    batch_tokens: int = 0
    batch_docs: int = 1
    kept: int = 0  # for the gradients of a preconditioner's sample, which then need no second pass

    @classmethod
    def of(cls, total: int, corpus: Sizes, footprint: Footprint, strict: bool = False) -> "Budget":
        usable = total - min(footprint.fixed, total // 2)
        return cls(total, strict, corpus, footprint, usable).refitted(footprint)

    @property
    def activations(self) -> int:
        """The bytes that a batch's pass takes."""
        return self.batch_tokens * self._costs.per_token

    @property
    def room(self) -> int:
        """The bytes that are left for gradients, beside a batch's activations."""
        return self.free - self.activations

    @property
    def group_room(self) -> int:
        """The bytes for gradients that stay in memory while batches stream past them."""
        return self.room - self.batch_docs * self.corpus.largest

    @cached_property
    def longest_kept(self) -> float:
        """A longer document has its blocks recomputed, unless a batch has room for it."""
        if self._costs.recomputed < self._costs.per_token:
            return int(_KEPT_SHARE * self._usable) // self._costs.per_token
        return math.inf

    @cached_property
    def least(self) -> int:
        """The activations of the document that needs most, which no batch can split."""
        per_token, recomputed = self._costs.per_token, self._costs.recomputed
        lengths, kept = self.corpus.lengths, self.longest_kept
        return max(length * (recomputed if length > kept else per_token) for length in lengths)

    @cached_property
    def _costs(self) -> Footprint:
        return self.footprint.at_length(max(self.corpus.lengths))

    @property
    def _usable(self) -> int:
        return self.total - min(self.footprint.fixed, self.total // 2)

    def refitted(self, footprint: Footprint) -> "Budget":
        """Size the batches for passes with this footprint."""
        budget = replace(self, footprint=footprint)
        if self.strict and budget.least > self.total + _SLACK:
            raise MemoryError(
                f"memory: expected over {budget.least:,} bytes, which the longest document's "
                f"activations take, got {self.total:,}"
            )
        return budget._with_batches(budget._usable // 3, budget._usable // 6)

    def minus(self, nbytes: int) -> "Budget":
        """Take bytes that are known to fit."""
        return replace(self, free=self.free - nbytes)

    def reserving(self, nbytes: int, what: str) -> "Budget":
        """Take an exact number of bytes. What is left must hold two documents' gradients."""
        budget, largest = self.minus(nbytes), self.corpus.largest
        if 2 * largest > budget.room:
            budget = budget._with_batches(0, 0)
        if (lack := 2 * largest - budget.room) > 0:
            raise MemoryError(
                f"memory: expected at least {self.total + lack:,} bytes, got {self.total:,}. "
                f"It takes {nbytes:,} for {what} and {largest:,} for a document's gradient."
            )
        return budget

    def providing(self, needs: Needs) -> "Budget":
        """Take an estimated number of bytes. A small overrun is no cause to refuse the job."""
        budget, (what, nbytes, per_token), pair = self, needs, 2 * self.corpus.largest
        if per_token:
            layers = self.footprint.layers + per_token
            budget = self.refitted(self.footprint._replace(layers=layers))
        if not nbytes:
            return budget
        if (lack := nbytes + budget.least + pair - budget.free) > _SLACK:
            raise MemoryError(
                f"memory: expected at least {self.total + lack:,} bytes, got {self.total:,}. "
                f"It takes {nbytes:,} for {what}."
            )
        if nbytes > budget.room - pair:
            budget = budget._with_batches(budget.free - nbytes - pair, 0)
        return budget.minus(max(min(nbytes, budget.room - pair), 0))

    def with_overhead(self, nbytes: int) -> "Budget":
        """Take what fits of `nbytes`, torch's own caches, and a document that exceeds a batch."""
        nbytes += min(_TORCH_BYTES, self.total // 4) + max(self.least - self.activations, 0)
        return self.minus(min(nbytes, self.room - 2 * self.corpus.largest))

    def favouring_gradients(self) -> "Budget":
        """Give a GPU's batches only what keeps it busy, until the plan shows what is left."""
        if self.corpus.on_cpu:
            return self
        tokens = min(max(_BUSY_TOKENS, self.batch_tokens // 2), self.batch_tokens)
        gradients = min(self.batch_docs * self.corpus.largest, 2 * tokens * self.corpus.per_token)
        return self._with_batches(tokens * self._costs.per_token, gradients)

    def favouring_batches(self, held: int, copies: int) -> "Budget":
        """Give batches all that `held` bytes, and so many `copies` of their gradients, leave."""
        free, per_token = self.free - held - self.corpus.largest, self._costs.per_token
        share = per_token / (per_token + copies * self.corpus.per_token)
        spare = free * (1 - share) * (0.7 if copies > 1 else 1) if copies else self.total
        if copies and self.corpus.on_cpu:  # The shortest documents would set the job's peak.
            spare = min(spare, max(_CPU_BATCH_BYTES, _CPU_BATCH_TOKENS * self.corpus.per_token))
        return self._with_batches(int(free * share), int(spare))

    def doubling_batches(self, held: int, tokens: int) -> "Budget":
        """Double a CPU's batches for a job of so many `tokens`, if `held` bytes leave the room."""
        if (
            tokens < _LONG_JOB_BATCHES * self.batch_tokens
            or held + 2 * self.activations > self.group_room
        ):
            return self
        return replace(self, batch_tokens=2 * self.batch_tokens)

    @property
    def band_bytes(self) -> int:
        """The most that one layer's signals may take for a band of documents."""
        return self.room // 6

    def panel_bytes(self, ranks: int, resident: int) -> int:
        """Return the size of a panel of shards, when `resident` bytes of them are on the device."""
        live = 2 if ranks == 1 else 6  # Two bands' panels, and across ranks the pieces in transit.
        if self.corpus.on_cpu:
            return min(_PANEL_BYTES, self.room // live)
        # The passes are over by then, and the next panels are being uploaded.
        return min(_GPU_PANEL_BYTES, (self.free - resident) // (live + 3))

    def _with_batches(self, activations: int, gradients: int) -> "Budget":
        preferred = _CPU_BATCH_TOKENS if self.corpus.on_cpu else _GPU_BATCH_TOKENS
        tokens = max(min(preferred, activations // self._costs.per_token), 1)
        docs = min(max(gradients // self.corpus.largest, 1), tokens, self.corpus.documents)
        return replace(self, batch_tokens=tokens, batch_docs=docs)


def runs_within(
    docs: Sequence[Document], room: int, size: Callable[[Document], int], most: int | None = None
) -> Iterator[Sequence[Document]]:
    """Split documents into runs whose sizes fit in `room`, with 1 to `most` in each."""
    start = used = 0
    for i, doc in enumerate(docs):
        used += size(doc)
        if i > start and (used > room or i - start == most):
            yield docs[start:i]
            start, used = i, size(doc)
    if docs:
        yield docs[start:]
