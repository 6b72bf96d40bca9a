"""Runs documents through a model by the checked route, a batch at a time."""

import copy
import gc
import math
import warnings
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor, nn

import gramkernels
from gramtorch.data import batches, documents
from gramtorch.data.documents import Docs, Document
from gramtorch.models import structure
from gramtorch.models.patching import in_gradient_mode, reserved
from gramtorch.models.precision import at_precision
from gramtorch.passes.available import total_bytes
from gramtorch.passes.budget import Budget, Corpus
from gramtorch.passes.collector import Receiver
from gramtorch.passes.footprint import estimate
from gramtorch.passes.gradients import Gradients, Schema
from gramtorch.passes.losses import Loss
from gramtorch.passes.options import Settings
from gramtorch.passes.route import Route
from gramtorch.passes.selfcheck import choose_route, probe_documents
from gramtorch.ranks import Ranks

OnAttempt = Callable[[bool], None] | None

T = TypeVar("T")


class _TooLargeError(Exception):
    """A batch ran out of memory, and the engine has made room for another try."""


class Engine:
    """Made by `open_engine`, and valid inside it."""

    def __init__(
        self,
        route: Route,
        params: dict[str, Tensor],
        docs: list[Document],
        queries: list[Document] | None,
        ranks: Ranks,
        factored: Collection[str] | None,
    ) -> None:
        memory, progress = route.loss.settings.memory, route.loss.settings.progress
        self.route, self.docs, self.queries, self._progress = route, docs, queries, progress
        self.model, self.ranks = route.loss.model, ranks
        self._regime, self._too_many_tokens = _regime(self.model), math.inf
        self._too_long = math.inf  # Documents this long have run out of memory on their own.
        self._alone = False
        device = next(iter(params.values())).device
        total = total_bytes(memory, device, ranks.local_size)
        total = min(ranks.all_gather(lambda: total))
        everything = docs + (queries or [])
        footprint = estimate(self.model, keeps_logits=route.head is None)
        # On a GPU, or with a budget of the user's own, it is worth a short pass to measure it.
        eager = getattr(structure.text_config(self.model), "_attn_implementation", "") == "eager"
        if memory is not None or device.type != "cpu" or eager:
            probe = probe_documents(route.loss, everything)[: 3 if route.batched else 1]
            saved, squares = route.saved_bytes(probe)
            pairs = len(probe) * max(doc.length for doc in probe) ** 2
            per_token = (saved - squares) // sum(doc.length for doc in probe)
            footprint = footprint.measured(per_token, squares // pairs, fused=bool(route.fused))
        footprint = max(ranks.all_gather(lambda: footprint))
        if factored is None:
            schema = route.schema(params, sum(doc.length for doc in everything) / len(everything))
            factored = ranks.on_first(lambda: [b.name for b in schema if b.columns is None])
        self.schema = Schema(params, {params[name] for name in factored if name in params})
        corpus = Corpus.of(self.schema, everything)
        self.budget = Budget.of(total, corpus, footprint, strict=memory is not None)

    def within(self, budget: Budget) -> "Engine":
        """Return an engine like this one whose batches fit another budget."""
        engine = copy.copy(self)
        engine.budget = budget
        return engine

    def hold_share(self) -> list[Gradients]:
        """The gradients of this rank's share of the documents, by batch."""
        own = self._batches(self.ranks.partition(self.docs, lambda doc: doc.length), self.route)
        held: list[Gradients] = []
        self.ranks.for_each(own, lambda batch: held.append(self.gather(batch)))
        return held

    def gather(self, docs: Sequence[Document]) -> Gradients:
        """The gradients of all `docs` together, in an order of the engine's choosing."""
        dense, parts, done = self.schema.allocate(len(docs)), [], 0
        for batch in self._batches(docs, self.route):
            parts.append(self._run(self.route, batch, dense[done : done + len(batch)]))
            done += len(batch)
        return Gradients.join(parts, dense)

    def stream(
        self, docs: Sequence[Document], route: Route | None = None, on_attempt: OnAttempt = None
    ) -> Iterator[Gradients]:
        """The gradients a batch at a time. Each overwrites the one before.

        `on_attempt` is told after each pass through the model whether that one counts.
        """
        route = route or self.route
        groups = self._batches(docs, route)
        dense = self.schema.allocate(max(map(len, groups), default=0))
        for batch in groups:
            yield self._run(route, batch, dense[: len(batch)], on_attempt)

    def losses(self, docs: Sequence[Document]) -> Tensor:
        """The losses of distinct `docs`, in order."""
        return self._retrying(partial(self._losses, docs, None, Receiver()))

    def backward(
        self, groups: Sequence[tuple[Sequence[Document], float]], receiver: Receiver
    ) -> float:
        """Set `.grad` to the gradient of a weighted sum of losses, and return that sum.

        Each group has distinct documents and their weight.
        """
        params, loss = [block.param for block in self.schema], self.route.loss

        def attempt() -> float:
            receiver.forget()
            for param in params:
                param.grad = None
            return sum(w * float(self._losses(docs, w, receiver).sum()) for docs, w in groups)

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

    def _losses(self, docs: Sequence[Document], weight: float | None, receiver: Receiver) -> Tensor:
        found: dict[Document, Tensor] = {}
        for batch in self._batches(docs, self.route, most=len(docs)):
            with self._watching(batch):
                losses = self._route_for(self.route, batch).losses(batch, weight, receiver)
            found.update(zip(batch, losses, strict=True))
        like = self.schema.like
        return torch.stack([found[doc] for doc in docs]).to(like.device, self.schema.dtype)

    @staticmethod
    def _retrying(work: Callable[[], T]) -> T:
        """Start the work again for as long as it runs out of memory and can be made smaller."""
        while True:
            with suppress(_TooLargeError):
                return work()
            gc.collect()  # The error's traceback may still hold the failed batch's activations.

    @contextmanager
    def _watching(self, batch: Sequence[Document]) -> Iterator[None]:
        """After a lack of memory, later batches are smaller, or have their blocks recomputed."""
        try:
            yield
        except torch.OutOfMemoryError:
            if len(batch) > 1:
                self._too_many_tokens = 0.75 * sum(doc.length for doc in batch)
            elif self.budget.footprint.blocks and not self._route_for(self.route, batch).recomputes:
                self._too_long = batch[0].length
            else:
                raise
            raise _TooLargeError from None

    def _route_for(self, route: Route, batch: Sequence[Document]) -> Route:
        longest = min(max(self.budget.longest_kept, self.budget.batch_tokens), self._too_long - 1)
        return replace(route, recomputes=True) if batch[0].length > longest else route

    def unpadded_route(self) -> Route:
        """A route on which every linear module is called, and on real tokens alone."""
        route = self.route
        name = "single" if route.name == "padded" else route.name
        return replace(route, name=name, taps=route.taps and route.taps.without_shortcuts())

    def _batches(
        self, docs: Sequence[Document], route: Route, most: int | None = None
    ) -> list[Sequence[Document]]:
        return list(
            batches.group(
                docs,
                tokens=max(int(min(self.budget.batch_tokens, self._too_many_tokens - 1)), 1),
                most=(most or self.budget.batch_docs) if route.batched and not self._alone else 1,
                packed=route.name == "packed",
                regime=self._regime,
            )
        )

    def _run(
        self, route: Route, docs: Sequence[Document], dense: Tensor, on_attempt: OnAttempt = None
    ) -> Gradients:
        """A batch that fails, runs out of memory or is not finite runs again in halves."""
        tokens, gradients = sum(doc.length for doc in docs), None
        if (tokens < self._too_many_tokens and not self._alone) or len(docs) == 1:
            discard = partial(on_attempt, False) if on_attempt else lambda: None
            failed = True
            with suppress(_TooLargeError), self._watching(docs):
                gradients = self._attempt(self._route_for(route, docs), docs, dense, discard)
                failed = False
            if failed:
                gc.collect()
            if on_attempt:
                on_attempt(gradients is not None)
        if gradients is None and len(docs) == 1:
            return self._run(route, docs, dense, on_attempt)
        if gradients is None:
            halves = slice(len(docs) // 2), slice(len(docs) // 2, None)
            return Gradients.join(
                [self._run(route, docs[h], dense[h], on_attempt) for h in halves], dense
            )
        if self._progress:
            self._progress(len(docs))
        return gradients

    def _attempt(
        self, route: Route, docs: Sequence[Document], dense: Tensor, discard: Callable[[], None]
    ) -> Gradients | None:
        outcome = route.run(self.schema, docs, dense, discard=discard)
        if outcome.misplaced:
            self._alone = True
            warnings.warn(
                "The model or its loss moves documents about in a batch, or mixes them. Taking a "
                "more general path, which is exact but slower: one document at a time.",
                gramkernels.SlowPathWarning,
                stacklevel=2,
            )
        if outcome.attributed and outcome.gradients.finite(outcome.losses.to(dense.device)):
            return outcome.gradients
        if len(docs) == 1:
            what = "gradient" if outcome.losses.isfinite().all() else "loss"
            raise docs[0].error(f"expected a finite {what}, got a non-finite one (NaN or inf)")
        return None


@contextmanager
def open_engine(
    model: nn.Module,
    docs: Docs,
    queries: Docs | None,
    settings: Settings,
    ranks: Ranks | None = None,
    factored: Collection[str] | None = None,
) -> Iterator[Engine]:
    """Check the documents, prepare the model, and choose its route.

    `factored` names the parameters whose gradients are `Factors`, if a store has fixed that.
    """
    model = structure.unwrap(model)
    structure.check_unsharded(model)
    with reserved(model), at_precision(model, settings.precision), ExitStack() as stack:
        params, loss = structure.trainable(model), Loss(model, settings)
        stack.enter_context(in_gradient_mode(model, params.values()))
        rules = {"causal": loss.causal, "truncate": settings.truncate}
        rows = documents.read("docs", docs, loss.limits, **rules)
        cols = None if queries is None else documents.read("queries", queries, loss.limits, **rules)
        route = choose_route(loss, params, rows + (cols or []))
        loss.reset_scale()  # The probe's few tokens have larger gradients than real documents.
        if route.name == "autograd":  # The kernels may be what failed.
            stack.enter_context(gramkernels.use_backend("reference"))
        yield Engine(route, params, rows, cols, ranks or Ranks(), factored)


def _regime(model: nn.Module) -> Callable[[int], Hashable]:
    """LongRoPE picks its frequencies by the longest document of a batch. No probe would show it."""
    rope = getattr(structure.text_config(model), "rope_parameters", None) or {}
    settings = [rope, *(value for value in rope.values() if isinstance(value, dict))]
    switches = [
        setting["original_max_position_embeddings"]
        for setting in settings
        if setting.get("rope_type") == "longrope"
    ]
    return lambda length: sum(length > switch for switch in switches)
