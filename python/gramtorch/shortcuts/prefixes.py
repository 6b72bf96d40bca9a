"""The tokens that documents begin with go through the forward products only once.

In a causal model, documents with one prefix have the same activations there. The outputs of linear
layers and of attention at those rows are kept and copied. The backward pass still covers them,
since its values differ.
"""

import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from gramkernels import backend_for
from gramkernels.layers import Affine
from gramkernels.memory import empty
from gramtorch.data.documents import Document
from gramtorch.shortcuts.interface import Products, Scope, Setup, Shortcut
from gramtorch.shortcuts.trimming import rows_are_free

_FEWEST_DOCS, _SAMPLE = 4, 8
# A group takes batches of its own, which pays only if it spares this many tokens.
_FEWEST_SPARED = 256


@dataclass(frozen=True)
class SharedPrefixes(Shortcut):
    name, skips_rows = "shared prefixes", True
    #: The tokens for each `opening`. The self-check has none, and shares its probe's first two.
    prefixes: dict[int | None, Tensor] | None = None
    kept_tokens: int = 0

    @classmethod
    def applying(cls, scope: Scope) -> Self | None:
        return cls() if rows_are_free(scope) else None

    def for_job(self, docs: Sequence[Document], tokens: int) -> Self:
        groups, found = defaultdict(list), dict[int | None, Tensor]()
        for doc in docs:
            groups[doc.opening].append(doc)
        for opening, own in groups.items():
            if opening is not None and len(own) >= _FEWEST_DOCS:
                first, *others = (d.fields["input_ids"] for d in own[:: -(-len(own) // _SAMPLE)])
                length = min(statistics.median_low(_shared(first, ids) for ids in others), tokens)
                if length * (len(own) - 1) >= _FEWEST_SPARED:
                    found[opening] = first[:length].clone()
        return replace(self, prefixes=found, kept_tokens=max(map(len, found.values()), default=0))

    def group(self, doc: Document) -> Hashable:
        return doc.opening if doc.opening in (self.prefixes or ()) else None

    def install(self, setup: Setup, stack: ExitStack) -> Setup:
        """Without the fused head, the prefix's logits would be kept too."""
        shared, opening = setup.shared, setup.batch.docs[0].opening
        probed = {opening: setup.batch.fields[0]["input_ids"][:2]}
        ids = (probed if self.prefixes is None else self.prefixes).get(opening)
        if shared is None or setup.head is None or opening is None or ids is None:
            return setup
        if self.name not in shared or shared[self.name].opening != opening:
            shared[self.name] = _Prefix(opening, ids, {})
        sharing = _Sharing(shared[self.name], setup)
        stack.push(lambda error, *_: shared.update({} if error else {self.name: sharing.result()}))
        return setup._replace(products=sharing.products, attention=sharing.attention)


class _Prefix(NamedTuple):
    """Tokens that several documents begin with, and each layer's outputs there, once known."""

    opening: int
    ids: Tensor
    outputs: dict[Hashable, Tensor]


class _Sharing:
    """Which rows of one packed batch are computed, and where the others are copied from."""

    def __init__(self, prefix: _Prefix, setup: Setup) -> None:
        # How many leading rows of each document are copied.
        self._shared = [_shared(prefix.ids, own["input_ids"]) for own in setup.batch.fields]
        self._prefix, self._setup, self._calls = prefix, setup, Counter[Hashable]()
        self._donor, self._known, self._outputs = -1, len(prefix.ids), prefix.outputs
        if not prefix.outputs:  # The document that shares most computes the prefix for the others.
            self._known, self._outputs = max(self._shared), {}
            self._donor = self._shared.index(self._known)
            self._shared[self._donor] = 0
        self._own = [a - b for a, b in zip(setup.batch.lengths, self._shared, strict=True)]

    def result(self) -> _Prefix:
        """Return the prefix with its outputs, for later batches."""
        return _Prefix(self._prefix.opening, self._prefix.ids[: self._known], self._outputs)

    def products(self, layers: Sequence[nn.Module], x: Tensor) -> Products:
        """A layer may see only the rows that a router chose, or those of one document."""
        plain = self._setup.products(layers, x)
        whole = x.shape[:-1] == (1, self._setup.batch.tokens) and layers[0] not in self._setup.rows
        return partial(self._multiply, plain, layers) if whole and self._has(*layers) else plain

    def attention(self, module: nn.Module) -> Callable[..., Tensor]:
        plain = self._setup.attention(module)
        return partial(self._attend, plain, module) if self._has(module) else plain

    def _has(self, *layers: nn.Module) -> bool:
        """Return whether the layers' next calls can copy rows, which the donor must keep."""
        return self._donor >= 0 or all((m, self._calls[m] + 1) in self._outputs for m in layers)

    def _multiply(
        self, plain: Products, layers: Sequence[nn.Module], sums: Sequence[Affine]
    ) -> list[Tensor]:
        runs = _interleaved(self._shared, self._own)
        computed = cache(lambda rows: _joined(rows.split(runs)[1::2]))

        def cut(terms: Sequence[Any]) -> list[Any]:
            return [(computed(left), right) for left, right in terms]

        outputs = plain([Affine(cut(own.layers), cut(own.thin), own.bias) for own in sums])
        parts = (output.split(self._own) for output in outputs)
        return [
            _joined(_interleaved(self._copies(layer, own), own))
            for layer, own in zip(layers, parts, strict=True)
        ]

    def _attend(
        self, plain: Callable[..., Tensor], module: nn.Module, q: Tensor, *args: Any, **limits: Any
    ) -> Tensor:
        if backend_for(q) != "cpu":  # A GPU's backward pass needs the sums of every row.
            return plain(q, *args, **limits)
        output = plain(q, *args, known=self._shared, **limits)
        parts = output.detach().split(_interleaved(self._shared, self._own))
        for part, copy in zip(parts[::2], self._copies(module, parts[1::2]), strict=True):
            part.copy_(copy)
        return output

    def _copies(self, layer: nn.Module, computed: Sequence[Tensor]) -> list[Tensor]:
        """Return each document's shared rows of a layer's output."""
        self._calls[layer] += 1
        key = layer, self._calls[layer]
        if self._donor >= 0:
            self._outputs[key] = computed[self._donor][: self._known].clone()
        return [self._outputs[key][:length] for length in self._shared]


def _interleaved[T](first: Sequence[T], second: Sequence[T]) -> list[T]:
    return [item for pair in zip(first, second, strict=True) for item in pair]


def _joined(parts: Sequence[Tensor]) -> Tensor:
    shape = sum(len(part) for part in parts), parts[0].shape[1]
    return torch.cat(list(parts), out=empty(parts[0], shape, parts[0].dtype))


def _shared(first: Tensor, second: Tensor) -> int:
    """Return the length of the prefix that two rows of tokens have in common."""
    length = min(len(first), len(second))
    return int((first[:length] == second[:length]).cumprod(0).sum())
