"""Shortcut: the tokens that documents begin with go through the forward products only once.

In a causal model, documents with one prefix have the same activations there. The outputs of linear
layers and of attention at those rows are kept and copied. The backward pass still covers them,
since its values differ.
"""

import statistics
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence

import torch
from torch import Tensor

from gramkernels.memory import empty
from gramtorch.data.batches import Batch
from gramtorch.data.documents import Document

_FEWEST_DOCS, _SAMPLE = 4, 8
# A group takes batches of its own, which pays only if it spares this many tokens.
_FEWEST_SPARED = 256


class Prefix:
    """Tokens that several documents begin with, and each layer's outputs there, once known."""

    def __init__(self, ids: Tensor) -> None:
        self.ids = ids
        self.outputs: dict[Hashable, Tensor] = {}


def find_prefixes(docs: Sequence[Document], longest: int) -> dict[int | None, Tensor]:
    """Return a prefix of up to `longest` tokens for each `opening` that enough documents have."""
    groups, found = defaultdict(list), dict[int | None, Tensor]()
    for doc in docs:
        groups[doc.opening].append(doc)
    for opening, group in groups.items():
        if opening is not None and len(group) >= _FEWEST_DOCS:
            first, *others = (d.fields["input_ids"] for d in group[:: -(-len(group) // _SAMPLE)])
            length = min(statistics.median_low(_shared(first, own) for own in others), longest)
            if length * (len(group) - 1) >= _FEWEST_SPARED:
                found[opening] = first[:length].clone()
    return found


class Sharing:
    """Which rows of one packed batch are computed, and where the others are copied from."""

    def __init__(self, prefix: Prefix, batch: Batch) -> None:
        #: How many leading rows of each document are copied.
        self.shared = [_shared(prefix.ids, fields["input_ids"]) for fields in batch.fields]
        self._prefix, self._tokens, self._calls = prefix, batch.tokens, Counter[Hashable]()
        self._new: dict[Hashable, Tensor] = {}
        self._donor, self._known = -1, len(prefix.ids)
        if not prefix.outputs:  # The document that shares most computes the prefix for the others.
            self._known = max(self.shared)
            self._donor = self.shared.index(self._known)
            self.shared[self._donor] = 0
        self._own = [whole - own for whole, own in zip(batch.lengths, self.shared, strict=True)]

    def covers(self, x: Tensor) -> bool:
        """Return whether a layer's input is the packed row, and not rows that a router chose."""
        return x.shape[:-1] == (1, self._tokens)

    def has(self, layer: Hashable) -> bool:
        """Return whether the layer's next call can copy rows, which the donor must keep."""
        return self._donor >= 0 or (layer, self._calls[layer] + 1) in self._prefix.outputs

    def computed(self, rows: Tensor) -> Tensor:
        """Return those of the batch's rows that a layer must compute."""
        return _joined(rows.split(_interleaved(self.shared, self._own))[1::2])

    def completed(self, layer: Hashable, rows: Tensor) -> Tensor:
        """Return a layer's output for the whole batch, from that for the `computed` rows."""
        parts = rows.split(self._own)
        return _joined(_interleaved(self._copies(layer, parts), parts))

    def fill(self, layer: Hashable, output: Tensor) -> None:
        """Write the shared rows into a layer's output for the whole batch, outside autograd."""
        parts = output.detach().split(_interleaved(self.shared, self._own))
        for part, copy in zip(parts[::2], self._copies(layer, parts[1::2]), strict=True):
            part.copy_(copy)

    def _copies(self, layer: Hashable, computed: Sequence[Tensor]) -> list[Tensor]:
        """Return each document's shared rows of a layer's output."""
        self._calls[layer] += 1
        key = layer, self._calls[layer]
        if self._donor >= 0:
            self._new[key] = computed[self._donor][: self._known].clone()
        known = (self._new or self._prefix.outputs)[key]
        return [known[:length] for length in self.shared]

    def finish(self) -> None:
        """Keep the prefix's outputs for later batches, once the forward pass has succeeded."""
        if self._donor >= 0:
            self._prefix.ids, self._prefix.outputs = self._prefix.ids[: self._known], self._new


def _interleaved[T](first: Sequence[T], second: Sequence[T]) -> list[T]:
    return [item for pair in zip(first, second, strict=True) for item in pair]


def _joined(parts: Sequence[Tensor]) -> Tensor:
    shape = sum(len(part) for part in parts), parts[0].shape[1]
    return torch.cat(list(parts), out=empty(parts[0], shape, parts[0].dtype))


def _shared(first: Tensor, second: Tensor) -> int:
    """Return the length of the prefix that two rows of tokens have in common."""
    length = min(len(first), len(second))
    return int((first[:length] == second[:length]).cumprod(0).sum())
