"""Runs documents through a model a batch at a time, and again in smaller ones if they fail."""

import gc
import math
import operator
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gramkernels.memory import Arena
from gramtorch.data import batches
from gramtorch.data.documents import Document
from gramtorch.passes.budget import Budget
from gramtorch.passes.collector import Receiver
from gramtorch.passes.gradients import Gradients, Schema
from gramtorch.passes.losses import Loss
from gramtorch.passes.own_loss import InseparableError
from gramtorch.passes.route import Route, warn_slow
from gramtorch.preparation.model import Findings
from gramtorch.ranks import Ranks

# A batch of a large corpus comes from so many neighbours, since documents are read from files.
_NEIGHBOURS = 4096


class Layout(NamedTuple):
    """The names of the parameters whose gradients are not dense columns."""

    factored: list[str]  # held as `Factors`
    idle: list[str]  # known to be zero


@dataclass
class Retries:
    """Which documents may share a batch. Batches that fail narrow that down."""

    regime: Callable[[Document], Hashable]
    too_many_tokens: float = math.inf
    too_long: float = math.inf  # Documents this long have run out of memory on their own.
    alone: set[str] = field(default_factory=set)  # Documents of these forms have failed in batches.


class _RetryError(Exception):
    """A batch has failed, and the engine has changed its batches so that another try may not."""


@dataclass(frozen=True, eq=False)
class Engine:
    """Computes documents' gradients and losses. It is valid only inside `open_engine`."""

    loss: Loss
    findings: Findings
    retries: Retries
    ranks: Ranks
    docs: list[Document]
    queries: list[Document] | None
    routes: Mapping[str, Route]  # by the documents' form
    layout: Layout
    schema: Schema
    budget: Budget

    @property
    def model(self) -> nn.Module:
        return self.loss.model

    def within(self, budget: Budget) -> "Engine":
        return replace(self, budget=budget)

    def under(self, loss: Loss) -> "Engine":
        routes = {form: replace(route, loss=loss) for form, route in self.routes.items()}
        return replace(self, loss=loss, routes=routes)

    def hold_share(self) -> list[Gradients]:
        """Return the gradients of this rank's share of the documents, a batch per item."""
        own = self._batches(self.ranks.partition(self.docs, lambda doc: doc.length))
        held: list[Gradients] = []
        self.ranks.for_each(own, lambda batch: held.append(self.gather(batch)))
        return held

    def gather(self, docs: Sequence[Document]) -> Gradients:
        """Return the gradients of all `docs` together. Their order may differ from that given."""
        dense, parts, done = self.schema.allocate(len(docs)), [], 0
        reused = self._reused()
        for batch in self._batches(docs):
            parts.append(self._run(batch, dense[done : (done := done + len(batch))], *reused))
        return Gradients.join(parts, dense)

    def stream(self, docs: Sequence[Document]) -> Iterator[Gradients]:
        """Yield the gradients a batch at a time. Each batch overwrites the one before."""
        groups, reused = self._batches(docs), self._reused()
        dense = self.schema.allocate(max(map(len, groups), default=0))
        for batch in groups:
            yield self._run(batch, dense[: len(batch)], *reused)

    def losses(self, docs: Sequence[Document]) -> Tensor:
        """Return the losses of distinct `docs`, in order."""
        return self._retrying(partial(self._losses, docs, None, Receiver()))

    def backward(self, weights: Mapping[Document, float], receiver: Receiver) -> float:
        """Set `.grad` to the gradient of a weighted sum of losses, and return that sum."""
        params, loss = [block.param for block in self.schema], self.loss

        def attempt() -> float:
            receiver.forget()
            for param in params:
                param.grad = None
            losses = self._losses(list(weights), weights, receiver).tolist() if weights else []
            return sum(map(operator.mul, weights.values(), losses))

        while True:
            total = self._retrying(attempt)
            for param in params:
                if param.grad is not None and param.grad.is_sparse:
                    param.grad = param.grad.to_dense()
            if loss.scale == 1 or not math.isfinite(total):
                return total
            grads = [param.grad.div_(loss.scale) for param in params if param.grad is not None]
            sums = [grad.sum(dtype=torch.float32).to(loss.device) for grad in grads]
            if not sums or torch.stack(sums).isfinite().all():
                return total
            loss.lower_scale()

    def _losses(
        self, docs: Sequence[Document], weights: Mapping[Document, float] | None, receiver: Receiver
    ) -> Tensor:
        found: dict[Document, Tensor] = {}
        for batch in self._batches(docs, most=len(docs)):
            with self._watching(batch):
                own = None if weights is None else [weights[doc] for doc in batch]
                losses = self._route_for(batch).losses(batch, own, receiver)
            found.update(zip(batch, losses, strict=True))
        like = self.schema.like
        return torch.stack([found[doc] for doc in docs]).to(like.device, self.schema.dtype)

    @staticmethod
    def _retrying[T](work: Callable[[], T]) -> T:
        """Start the work again for as long as it fails in a way that smaller batches can mend."""
        while True:
            with suppress(_RetryError):
                return work()
            gc.collect()  # The error's traceback may still hold the failed batch's activations.

    @contextmanager
    def _watching(self, batch: Sequence[Document]) -> Iterator[None]:
        """Turn a batch's failure into a retry with smaller batches, or with recomputed blocks."""
        try:
            yield
        except InseparableError as error:
            self._take_alone(batch[0].form, f"On a later batch, {error}")
            raise _RetryError from None
        except torch.OutOfMemoryError:
            if len(batch) > 1:
                self.retries.too_many_tokens = 0.75 * sum(doc.length for doc in batch)
            elif self.budget.footprint.blocks and not self._route_for(batch).recomputes:
                self.retries.too_long = batch[0].length
            else:
                raise
            raise _RetryError from None

    def _take_alone(self, form: str, reason: str) -> None:
        self.retries.alone.add(form)
        warn_slow(reason, "one document at a time")

    def _route_for(self, batch: Sequence[Document]) -> Route:
        route = self.routes[batch[0].form]
        longest = min(
            max(self.budget.longest_kept, self.budget.batch_tokens), self.retries.too_long - 1
        )
        return replace(route, recomputes=True) if batch[0].length > longest else route

    def padded_batches(self, docs: Sequence[Document]) -> Iterator[Sequence[Document]]:
        """Group documents of one form for a pass of the caller's own, which pads them."""
        tokens = self.budget.batch_tokens
        most = tokens if self.routes[docs[0].form].batched else 1
        return batches.group(
            docs, tokens=tokens, most=most, packed=False, regime=self.retries.regime
        )

    def _batches(
        self, docs: Sequence[Document], most: int | None = None
    ) -> list[Sequence[Document]]:
        tokens, found = (
            max(int(min(self.budget.batch_tokens, self.retries.too_many_tokens - 1)), 1),
            [],
        )
        groups, far = defaultdict(list), _NEIGHBOURS if len(docs) > _NEIGHBOURS else math.inf
        for doc in docs:
            kinds = (shortcut.group(doc) for shortcut in self.routes[doc.form].shortcuts)
            groups[doc.form, doc.index // far, *kinds].append(doc)
        for own in groups.values():
            form = own[0].form
            route = self.routes[form]
            size = (
                (most or self.budget.batch_docs)
                if route.batched and form not in self.retries.alone
                else 1
            )
            packed = route.name == "packed"
            found += list(
                batches.group(
                    own, tokens=tokens, most=size, packed=packed, regime=self.retries.regime
                )
            )
        return found

    def _reused(self) -> tuple[Arena, dict[Hashable, Any]]:
        """Return what the batches of one stream share. The weights may change before the next."""
        # Factored gradients are a pass's own signals, which would keep the whole arena alive.
        lends = self.schema.like.is_cpu and not self.schema.factored
        return Arena(lends * self.budget.activations), {}

    def _run(
        self, docs: Sequence[Document], dense: Tensor, arena: Arena, shared: dict[Hashable, Any]
    ) -> Gradients:
        """Return a batch's gradients. One that fails or is not finite runs again in halves."""
        fits = sum(doc.length for doc in docs) < self.retries.too_many_tokens
        if len(docs) == 1 or (fits and docs[0].form not in self.retries.alone):
            with suppress(_RetryError):
                with self._watching(docs), arena.lending():
                    gradients = self._attempt(docs, dense, shared)
                if progress := self.loss.settings.progress:
                    progress(len(docs))
                return gradients
            gc.collect()
        cuts = [0, len(docs) // 2, len(docs)] if len(docs) > 1 else [0, 1]
        parts = [self._run(docs[a:b], dense[a:b], arena, shared) for a, b in pairwise(cuts)]
        return Gradients.join(parts, dense)

    def _attempt(
        self, docs: Sequence[Document], dense: Tensor, shared: dict[Hashable, Any]
    ) -> Gradients:
        outcome = self._route_for(docs).run(self.schema, docs, dense, shared=shared)
        if outcome.misplaced:
            reason = "The model or its loss moves documents about in a batch, or mixes them"
            self._take_alone(docs[0].form, reason)
        if outcome.attributed and outcome.gradients.finite(outcome.losses.to(dense.device)):
            return replace(outcome.gradients, losses=outcome.losses)
        if len(docs) > 1:
            raise _RetryError
        what = "gradient" if outcome.losses.isfinite().all() else "loss"
        raise docs[0].error(f"expected a finite {what}, got a non-finite one (NaN or inf)")
