"""Divides a memory budget between a batch's activations and the gradients that are held."""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import psutil
import torch

from gramtorch.data.documents import Document
from gramtorch.passes.footprint import Footprint
from gramtorch.passes.gradients import Schema

# On a CPU, matmuls are within 10% of their peak from 500 rows, and more rows cost page faults.
_BATCH_TOKENS = {"cpu": 600}
_GPU_BATCH_TOKENS, _BUSY_TOKENS = 16384, 2048
# One document may take this share of the budget before its blocks are recomputed.
_KEPT_SHARE = 0.7
# torch's own code and caches take this much, so estimates need not be kept any closer.
_SLACK = 24 << 20
# A container's limit, what it uses, and the statistic of the file cache that it could drop.
_CGROUPS = (
    ("/sys/fs/cgroup", "memory.max", "memory.current", "inactive_file"),
    (
        "/sys/fs/cgroup/memory",
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        "total_inactive_file",
    ),
)


def parse_bytes(memory: int | str) -> int:
    """A number of bytes, or a string such as "4GiB" or "500 MB"."""
    match = re.fullmatch(r"\s*(\d+\.?\d*)\s*(?:([kmgt])(i?))?b?\s*", str(memory), re.IGNORECASE)
    if not match:
        raise ValueError(
            f"memory: expected a number of bytes or a size like '4GiB', got {memory!r}"
        )
    number, prefix, binary = match.groups()
    return int(float(number) * (1024 if binary else 1000) ** " kmgt".index((prefix or " ").lower()))


def total_bytes(memory: int | str | None, device: torch.device, neighbours: int) -> int:
    return default_bytes(device, neighbours) if memory is None else parse_bytes(memory)


def default_bytes(device: torch.device, neighbours: int) -> int:
    """70% of what is free. `neighbours` processes share the host's memory."""
    if device.type != "cuda":
        return int(0.7 * min([psutil.virtual_memory().available, *_cgroup_room()])) // neighbours
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return int(0.7 * (torch.cuda.mem_get_info(device)[0] + cached))


def _cgroup_room() -> Iterator[int]:
    """What is left under each limit on this process: its container's, or its scheduler's."""
    listing = Path("/proc/self/cgroup")
    lines = listing.read_text().splitlines() if listing.exists() else []
    groups = [Path(line.split(":", 2)[2].lstrip("/")) for line in lines]
    for root, limit, usage, cache in _CGROUPS:
        for folder in {Path(root, part) for own in groups for part in (own, *own.parents)}:
            if (folder / limit).exists() and (
                most := (folder / limit).read_text().strip()
            ).isdigit():
                counts = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                yield int(most) - int((folder / usage).read_text()) + int(counts.get(cache, 0))


class Budget:
    """`room` is what is left for gradients, beside a batch's activations."""

    def __init__(
        self,
        total: int,
        schema: Schema,
        docs: Sequence[Document],
        footprint: Footprint,
        strict: bool = False,
    ) -> None:
        """A `strict` budget is the user's own, and refuses a document that it has no room for."""
        self.total, self._schema, self._count, self._strict = total, schema, len(docs), strict
        self.largest = max(map(schema.nbytes, docs))
        self._lengths = {doc.length for doc in docs}
        self._per_feature_token = sum(map(schema.nbytes, docs)) // sum(d.length for d in docs)
        self._usable = total - min(footprint.fixed, total // 2)
        self.batch_tokens, self.activations, self.room = 0, 0, self._usable
        self.refit(footprint)

    def refit(self, footprint: Footprint) -> None:
        """Size the batches for passes with this footprint."""
        self.footprint, own = footprint, footprint.at_length(max(self._lengths))
        self._per_token = own.per_token
        #: A longer document has its blocks recomputed, unless a batch has room for it.
        self.longest_kept = math.inf
        if own.recomputed < own.per_token:
            self.longest_kept = int(_KEPT_SHARE * self._usable) // own.per_token
        #: The activations of the document that needs most, which no batch can split.
        self.least = max(
            length * (own.recomputed if length > self.longest_kept else own.per_token)
            for length in self._lengths
        )
        if self._strict and self.least > self.total + _SLACK:
            raise MemoryError(
                f"memory: expected over {self.least:,} bytes, which the longest document's "
                f"activations take, got {self.total:,}"
            )
        self._size_batches(self._usable // 3, self._usable // 6)

    def set_aside(self, nbytes: int, what: str) -> None:
        """Like `reserve`, for an estimate: a small overrun is no cause to refuse the job."""
        if nbytes > self.room + self.activations - self.least - 2 * self.largest + _SLACK:
            needed = self.total - self.room - self.activations + self.least + 2 * self.largest
            raise MemoryError(
                f"memory: expected at least {needed + nbytes:,} bytes, got {self.total:,}. "
                f"It takes {nbytes:,} for {what}."
            )
        if nbytes > self.room - 2 * self.largest:
            self._size_batches(self.room + self.activations - nbytes - 2 * self.largest, 0)
        self.room -= max(min(nbytes, self.room - 2 * self.largest), 0)

    def favour_gradients(self) -> None:
        """Give a GPU's batches only what keeps it busy, until the plan shows what is left."""
        if not self._schema.like.is_cpu:
            tokens = max(_BUSY_TOKENS, self.activations // (2 * self._per_token))
            tokens = min(tokens, self.batch_tokens)
            gradients = min(self.batch_docs * self.largest, 2 * tokens * self._per_feature_token)
            self._size_batches(tokens * self._per_token, gradients)

    def favour_batches(self, held: int, copies: int) -> None:
        """For a job that keeps `held` bytes, and also so many `copies` of a batch's gradients."""
        free = self.room + self.activations - held - self.largest
        share = self._per_token / (self._per_token + copies * self._per_feature_token)
        spare = free * (1 - share) * (0.7 if copies > 1 else 1) if copies else self.total
        self._size_batches(int(free * share), int(spare))

    def _size_batches(self, activations: int, gradients: int) -> None:
        preferred = _BATCH_TOKENS.get(self._schema.like.device.type, _GPU_BATCH_TOKENS)
        self.batch_tokens = max(min(preferred, activations // self._per_token), 1)
        self.batch_docs = min(max(gradients // self.largest, 1), self.batch_tokens, self._count)
        self.room += self.activations
        self.activations = self.batch_tokens * self._per_token
        self.room -= self.activations

    def reserve(self, nbytes: int, what: str) -> None:
        """Set room aside. What is left must hold two documents' gradients."""
        self.room -= nbytes
        if 2 * self.largest > self.room:
            self._size_batches(0, 0)
        if (lack := 2 * self.largest - self.room) > 0:
            raise MemoryError(
                f"memory: expected at least {self.total + lack:,} bytes, got {self.total:,}. "
                f"It takes {nbytes:,} for {what} and {self.largest:,} for a document's gradient."
            )

    def holds(self, docs: Sequence[Document], beside: int) -> bool:
        return sum(map(self._schema.nbytes, docs)) + beside <= self.room

    @property
    def group_room(self) -> int:
        """For the gradients that stay while batches stream past them."""
        return self.room - self.batch_docs * self.largest


def runs_within(
    docs: Sequence[Document], room: int, size: Callable[[Document], int], most: int | None = None
) -> Iterator[Sequence[Document]]:
    """Runs of at most `most` documents whose sizes fit in `room`, and of one at least."""
    start = used = 0
    for i, doc in enumerate(docs):
        used += size(doc)
        if i > start and (used > room or i - start == most):
            yield docs[start:i]
            start, used = i, size(doc)
    if docs:
        yield docs[start:]
