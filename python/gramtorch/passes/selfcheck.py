"""Picks the fastest route that agrees with plain autograd on the user's own model.

The probe is one short document between two silent ones, whose losses are left out. Its gradient
must match autograd's, and theirs must be zero: anything else has leaked between documents.
"""

import itertools
import warnings
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from gramkernels import SlowPathWarning
from gramkernels.layers.matmul import allows_tf32, compute_dtype
from gramtorch.data.documents import Document
from gramtorch.passes.gradients import Gradients, Products, Schema, formed
from gramtorch.passes.head import HeadError
from gramtorch.passes.losses import Loss, LossShapeError
from gramtorch.passes.route import Route, ladder

_PROBE_TOKENS = 7
_WIDENINGS = 6
# On distilgpt2, autograd's own float32 sums over the vocabulary are up to 8e-5 from float64.
_TOLERANCE = 2e-4
_DESCRIPTIONS = {
    "packed": "packed batches",
    "padded": "padded batches",
    "single": "one document at a time",
    "autograd": "plain autograd, one document at a time",
}


class _MismatchError(Exception):
    pass


def choose_route(loss: Loss, params: dict[str, Tensor], docs: Sequence[Document]) -> Route:
    probe, general = _Probe(loss, params, docs), Route("autograd", loss)
    if not probe.is_telling():
        return general
    failures = []
    for route in ladder(loss):
        try:
            chosen = probe.verify(route)
            break
        except (LossShapeError, torch.OutOfMemoryError, SlowPathWarning):
            raise
        except Exception as error:  # A model may reject a shortcut in any way it likes.
            reason = str(error) if isinstance(error, _MismatchError) else f"{error!r:.200}"
            failures.append(f"{_describe(route)}: {reason}")
    else:
        chosen = general
    if failures:
        warnings.warn(
            f"The self-check failed for a fast path ({'; '.join(failures)}). Taking a more general "
            f"path, which is exact but slower: {_describe(chosen)}.",
            SlowPathWarning,
            stacklevel=2,
        )
    return chosen


def _describe(route: Route) -> str:
    return _DESCRIPTIONS[route.name] + ("" if route.lean is None else " with fused layers")


class _Probe:
    def __init__(self, loss: Loss, params: dict[str, Tensor], docs: Sequence[Document]) -> None:
        self._loss, self._params = loss, params
        self._docs = probe_documents(loss, docs)
        self._mean_length = sum(doc.length for doc in docs) / len(docs)
        self._plain = Schema(params)
        self._truth = self._autograd()
        self._norms = torch.stack([block.view(self._truth.dense).norm() for block in self._plain])

    def is_telling(self) -> bool:
        """A zero or non-finite gradient shows nothing."""
        return bool(0 < self._norms.norm() < torch.inf)

    def verify(self, route: Route) -> Route:
        """The route as it must be adjusted for this model. Raises if it is wrong even then."""
        docs, own = (self._docs, 1) if route.batched else (self._docs[1:2], 0)
        for _ in range(_WIDENINGS):
            schema = route.schema(self._params, self._mean_length)
            try:
                outcome = route.run(schema, docs, schema.allocate(len(docs)), only=own)
            except (HeadError, RuntimeError, IndexError):
                if route.head is None:
                    raise
                route = replace(route, head=None)
                continue
            if outcome.attributed:
                self._compare(outcome.gradients, own)
                return route
            taps = route.taps and route.taps.widened(
                outcome.collector.confused, outcome.collector.strays
            )
            if taps is None:
                break
            route = replace(route, taps=taps)
        raise _MismatchError("a trainable parameter's uses cannot be told apart by document")

    def _autograd(self) -> Gradients:
        route = Route("autograd", self._loss)
        return route.run(self._plain, self._docs[1:2], self._plain.allocate(1)).gradients

    def _compare(self, found: Gradients, own: int) -> None:
        (gram,) = Products(found.schema, {}, lambda block: "")(found).values()
        squares = gram.diagonal().tolist()
        kept = squares.pop(own)
        if not all(square <= 1e-12 * kept for square in squares):
            raise _MismatchError("documents in one batch affect each other")
        gap = max(self._gap(found, own), abs(kept**0.5 / float(self._norms.norm()) - 1))
        # Only if that looks too large is the model's own rounding noise worth a pass to measure.
        if not gap <= max(_TOLERANCE, 8 * self._rounding) and not gap <= 8 * self._noise:
            raise _MismatchError(f"the gradient is {gap:.1e} away from autograd's")

    def _gap(self, found: Gradients, own: int) -> float:
        """The gradient's relative error, or a tenth of its worst parameter's if that is more.

        A preconditioner may give a small parameter much weight, unless it is all but zero.
        """
        errors = []
        for block in found.schema:
            held = found.held(block)
            ours = held[own] if isinstance(held, Tensor) else formed(held.part(own, own + 1))[0]
            errors.append((ours - self._truth.held(self._plain.blocks[block.param])[0]).norm())
        each, floor = torch.stack(errors), 0.01 * self._norms.square().mean().sqrt()
        return max(
            float(each.norm() / self._norms.norm()),
            float((each / (self._norms + floor)).max()) / 10,
        )

    @cached_property
    def _rounding(self) -> float:
        """The relative error of one matrix product in the model's least precise type."""
        weights = [p for p in self._loss.model.parameters() if p.is_floating_point()]
        eps = max(torch.finfo(compute_dtype(weight)).eps for weight in weights)
        if allows_tf32(self._loss.device):
            eps = max(eps, 1e-3)
        return eps / 2 if eps > 1e-6 else 3 * eps

    @cached_property
    def _noise(self) -> float:
        """How far autograd's own answer moves when every layer's output is rounded differently."""
        generator = torch.Generator().manual_seed(0)

        def shake(module: nn.Module, args: Any, output: Any) -> Any:
            if not isinstance(output, Tensor) or not output.is_floating_point():
                return output
            noise = torch.randn(output.shape, generator=generator, device="cpu").to(output)
            return output + output.detach() * noise * self._rounding

        with ExitStack() as stack:
            for module in self._loss.model.modules():
                if any(True for _ in module.parameters(recurse=False)):
                    stack.enter_context(module.register_forward_hook(shake))
            return self._gap(self._autograd(), 0)


def probe_documents(loss: Loss, docs: Sequence[Document]) -> list[Document]:
    return _short_texts(docs) if loss.causal else _small_documents(docs)


def _short_texts(docs: Sequence[Document]) -> list[Document]:
    """Three texts of different lengths from the user's tokens, with every token labelled."""
    doc = max(docs, key=lambda doc: doc.length)
    ids = doc.fields["input_ids"]
    texts = ids[-3:], ids[: min(_PROBE_TOKENS, max(len(ids) - 1, 2))], ids[-_PROBE_TOKENS - 2 :]
    return [Document(doc.source, doc.index, {"input_ids": text, "labels": text}) for text in texts]


def _small_documents(docs: Sequence[Document]) -> list[Document]:
    """The smallest document, second among others that make each of its fields padded if any can."""
    ordered = sorted(docs, key=lambda doc: doc.size)
    probe = ordered[0]
    others = [doc for doc in ordered[1:] if doc.kind == probe.kind]
    longer = (
        next((doc for doc in others if doc.fields[key].numel() > value.numel()), None)
        for key, value in probe.fields.items()
    )
    chosen = list(dict.fromkeys(doc for doc in longer if doc is not None))
    # Their number differs from every size in them, so that no other axis passes for the batch's.
    sizes = {
        size for doc in (probe, *chosen) for value in doc.fields.values() for size in value.shape
    }
    count = next(n for n in itertools.count(max(len(chosen) + 1, 3)) if n not in sizes)
    chosen = list(itertools.islice(itertools.cycle(chosen or others[:1] or [probe]), count - 1))
    return [chosen[0], probe, *chosen[1:]]
