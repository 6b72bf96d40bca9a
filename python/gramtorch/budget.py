"""Divides a memory budget between a batch's activations and the gradients that are held."""

import re
from collections.abc import Iterator, Sequence

import psutil
import torch
from torch import nn

from gramtorch import anatomy
from gramtorch.documents import Document
from gramtorch.gradients import Schema

# On a CPU, matmuls are within 10% of their peak from 500 rows, and more rows cost page faults.
_BATCH_TOKENS = {"cpu": 600}
_GPU_BATCH_TOKENS = 16384


def parse_bytes(memory: int | str) -> int:
    """A number of bytes, or a string such as "4GiB" or "500 MB"."""
    match = re.fullmatch(r"\s*(\d+\.?\d*)\s*(?:([kmgt])(i?))?b?\s*", str(memory), re.IGNORECASE)
    if not match:
        raise ValueError(
            f"memory: expected a number of bytes or a size like '4GiB', got {memory!r}"
        )
    number, prefix, binary = match.groups()
    return int(float(number) * (1024 if binary else 1000) ** " kmgt".index((prefix or " ").lower()))


def free_bytes(device: torch.device) -> int:
    if device.type != "cuda":
        return psutil.virtual_memory().available
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached


class Budget:
    def __init__(
        self,
        memory: int | str | None,
        model: nn.Module,
        schema: Schema,
        docs: Sequence[Document],
        keeps_logits: bool,
    ) -> None:
        device, self._schema = schema.like.device, schema
        self.total = int(0.7 * free_bytes(device)) if memory is None else parse_bytes(memory)
        self._largest = max(map(schema.nbytes, docs))
        per_token = _activation_bytes(model, keeps_logits)
        preferred = _BATCH_TOKENS.get(device.type, _GPU_BATCH_TOKENS)
        self.batch_tokens = max(min(preferred, self.total // 3 // per_token), 1)
        self.batch_docs = min(
            max(self.total // 6 // self._largest, 1), self.batch_tokens, len(docs)
        )
        self._room = self.total - self.batch_tokens * per_token

    def reserve(self, nbytes: int) -> None:
        """Set room aside for the result. What is left must hold two documents' gradients."""
        self._room -= nbytes
        if (lack := 2 * self._largest - self._room) > 0:
            raise MemoryError(
                f"memory: expected at least {self.total + 2 * lack:,} bytes, got {self.total:,}. "
                f"The result takes {nbytes:,} and a document's gradient {self._largest:,}."
            )

    def holds(self, docs: Sequence[Document]) -> bool:
        return sum(map(self._schema.nbytes, docs)) <= self._room

    def groups(self, docs: Sequence[Document]) -> Iterator[Sequence[Document]]:
        """Runs of `docs` whose gradients fit beside those of one more batch."""
        room, start, used = self._room - self.batch_docs * self._largest, 0, 0
        for i, doc in enumerate(docs):
            used += self._schema.nbytes(doc)
            if used > room and i > start:
                yield docs[start:i]
                start, used = i, self._schema.nbytes(doc)
        yield docs[start:]


def _activation_bytes(model: nn.Module, keeps_logits: bool) -> int:
    """An estimate for one token: about the inputs and outputs of all linear layers."""
    vocabulary = anatomy.limits(model).vocabulary or 0
    weights = [
        m.get_parameter("weight")
        for m in model.modules()
        if anatomy.is_linear(m) and "weight" in m._parameters
    ]
    widest = max((w.element_size() for w in weights if not w.requires_grad), default=4)
    layers = sum(sum(w.shape) for w in weights if vocabulary not in w.shape and min(w.shape) > 0)
    return max(layers * max(widest, 2) + 16 * vocabulary * keeps_logits, 1)
