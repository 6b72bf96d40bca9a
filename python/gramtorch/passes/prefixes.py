"""Shortcut: the tokens that documents begin with go through the linear layers only once.

In a causal model, documents with one prefix have the same activations there. Each layer's output at
those rows is kept and copied. The backward pass still covers them, since its values differ.
"""

import statistics
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence

import torch
from torch import Tensor

from gramkernels.memory import to_device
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
        shared = [_shared(prefix.ids, fields["input_ids"]) for fields in batch.fields]
        starts = [sum(batch.lengths[:i]) for i in range(len(batch))]
        self._prefix, self._tokens, self._calls = prefix, batch.tokens, Counter[Hashable]()
        self._new: dict[Hashable, Tensor] = {}
        self._known, donor = len(prefix.ids) * bool(prefix.outputs), -1
        if not self._known:  # The document that shares most computes the prefix for the others.
            donor = shared.index(max(shared))
            self._given = slice(starts[donor], starts[donor] + shared[donor])
            shared[donor] = 0
        places = torch.cat([torch.arange(length, device="cpu") for length in batch.lengths])
        lengths = torch.tensor(batch.lengths, device="cpu")
        fresh = places >= torch.tensor(shared, device="cpu").repeat_interleave(lengths)
        sources = self._known + fresh.cumsum(0) - 1
        origin = 0 if donor < 0 else int(sources[starts[donor]])
        self._indices = fresh.nonzero()[:, 0], sources.where(fresh, origin + places)
        self._moved: dict[torch.device, list[Tensor]] = {}

    def covers(self, x: Tensor) -> bool:
        """Return whether a layer's input is the packed row, and not rows that a router chose."""
        return x.shape[:-1] == (1, self._tokens)

    def computed(self, rows: Tensor) -> Tensor:
        """Return those of the batch's rows that a layer must compute."""
        return rows.index_select(0, self._on(rows.device)[0])

    def completed(self, layer: Hashable, rows: Tensor) -> Tensor:
        """Return a layer's output for the whole batch, from that for the `computed` rows."""
        self._calls[layer] += 1
        key, sources = (layer, self._calls[layer]), self._on(rows.device)[1]
        if self._known:
            return torch.cat([self._prefix.outputs[key], rows]).index_select(0, sources)
        whole = rows.index_select(0, sources)
        self._new[key] = whole[self._given].clone()
        return whole

    def finish(self) -> None:
        """Keep the prefix's outputs for later batches, once the forward pass has succeeded."""
        if not self._known:
            length = self._given.stop - self._given.start
            self._prefix.ids, self._prefix.outputs = self._prefix.ids[:length], self._new

    def _on(self, device: torch.device) -> list[Tensor]:
        if device not in self._moved:
            self._moved[device] = [to_device(indices, device) for indices in self._indices]
        return self._moved[device]


def _shared(first: Tensor, second: Tensor) -> int:
    """Return the length of the prefix that two rows of tokens have in common."""
    length = min(len(first), len(second))
    return int((first[:length] == second[:length]).cumprod(0).sum())
