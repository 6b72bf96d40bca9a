"""Runs documents through a model a batch at a time, by routes that the self-check has passed."""

import copy
import gc
import math
import operator
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import lru_cache, partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

import gramkernels
from gramkernels.memory import Arena
from gramtorch.data import batches, documents
from gramtorch.data.batches import Batch
from gramtorch.data.documents import Docs, Document
from gramtorch.models import layers, structure
from gramtorch.models.patching import in_gradient_mode, keeping_flags, reserved
from gramtorch.models.precision import at_precision
from gramtorch.passes.available import total_bytes
from gramtorch.passes.budget import Budget, Corpus
from gramtorch.passes.collector import Receiver
from gramtorch.passes.footprint import Footprint, estimate
from gramtorch.passes.gradients import Gradients, Schema
from gramtorch.passes.losses import Loss
from gramtorch.passes.options import Settings
from gramtorch.passes.own_loss import InseparableError
from gramtorch.passes.prefixes import Prefix, find_prefixes
from gramtorch.passes.probes import probe_documents
from gramtorch.passes.route import Route
from gramtorch.passes.selfcheck import assumed_route, choose_route
from gramtorch.passes.whole import WholeWeights
from gramtorch.ranks import Ranks

OnAttempt = Callable[[bool], None] | None


# A batch of a large corpus comes from so many neighbours, since documents are read from files.
_NEIGHBOURS = 4096


class Layout(NamedTuple):
    """The names of the parameters whose gradients are not dense columns."""

    factored: list[str]  # held as `Factors`
    idle: list[str]  # known to be zero


class _Reused(NamedTuple):
    """What the batches of one call share. The weights may change before the next call."""

    arena: Arena
    prefix: Callable[[int | None], Prefix]  # by the documents' `opening`


class _RetryError(Exception):
    """A batch has failed, and the engine has changed its batches so that another try may not."""


class Engine:
    """Computes documents' gradients and losses. It is valid only inside `open_engine`."""

    def __init__(
        self,
        loss: Loss,
        params: dict[str, Tensor],
        docs: list[Document],
        queries: list[Document] | None,
        ranks: Ranks,
        layout: Layout | None,
        training: bool,
    ) -> None:
        self.loss, self.model, self.ranks = loss, loss.model, ranks
        self.docs, self.queries = docs, queries
        self._regime, self._too_many_tokens = batches.regime_of(self.model), math.inf
        self._too_long = math.inf  # Documents this long have run out of memory on their own.
        self._alone = set[str]()  # Documents of these forms have failed in batches.
        everything, memory = docs + (queries or []), loss.settings.memory
        forms = by_form(everything)
        device = next(iter(params.values())).device
        choose = assumed_route if device.type == "meta" else choose_route
        self.routes = {form: choose(loss, params, own) for form, own in forms.items()}
        loss.reset_scale()  # The probe's few tokens have larger gradients than real documents.
        total = total_bytes(memory, device, ranks.local_size)
        total = min(ranks.all_gather(lambda: total))
        # On a GPU, or with a budget of the user's own, it is worth a short pass to measure it.
        measure = memory is not None or device.type != "cpu"
        footprints = [_footprint(self.routes[form], own, measure) for form, own in forms.items()]
        footprints = [f for own in ranks.all_gather(lambda: footprints) for f in own]
        footprint = Footprint(*map(max, zip(*footprints, strict=True)))
        if layout is None:
            mean = sum(doc.length for doc in everything) / len(everything)
            routes = self.routes.values()
            factored = [
                block.name for block in self.routes[docs[0].form].schema(params, mean).factored
            ]
            idle = [name for name, p in params.items() if all(p in route.idle for route in routes)]
            layout = ranks.on_first(lambda: Layout(factored, [] if training else idle))
        self.layout = layout
        self.schema = Schema(params, *({params[n] for n in own if n in params} for own in layout))
        corpus = Corpus.of(self.schema, everything)
        self.budget = Budget.of(total, corpus, footprint, strict=memory is not None)
        # A prefix keeps less than its activations, and may take a quarter of the room.
        sharing = [doc for doc in everything if self.routes[doc.form].prunes]
        self._prefixes = find_prefixes(sharing, self.budget.room // (4 * footprint.layers))
        longest = max(map(len, self._prefixes.values()), default=0)
        self.budget = self.budget.minus(longest * footprint.layers)

    def within(self, budget: Budget) -> "Engine":
        """Return an engine like this one whose batches fit another budget."""
        engine = copy.copy(self)
        engine.budget = budget
        return engine

    def limited_to(self, docs: list[Document]) -> "Engine":
        """Return an engine like this one for some of its documents, which keep their indices."""
        engine = copy.copy(self)
        engine.docs = docs
        return engine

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
            parts.append(self._run(batch, dense[done : done + len(batch)], reused))
            done += len(batch)
        return Gradients.join(parts, dense)

    def stream(self, docs: Sequence[Document], on_attempt: OnAttempt = None) -> Iterator[Gradients]:
        """Yield the gradients a batch at a time. Each batch overwrites the one before.

        `on_attempt` is told after each pass through the model whether that pass counts.
        """
        groups, reused = self._batches(docs), self._reused()
        dense = self.schema.allocate(max(map(len, groups), default=0))
        for batch in groups:
            yield self._run(batch, dense[: len(batch)], reused, on_attempt)

    def losses(self, docs: Sequence[Document]) -> Tensor:
        """Return the losses of distinct `docs`, in order."""
        return self._retrying(partial(self._losses, docs, None, Receiver()))

    def under(self, loss: Loss) -> "Engine":
        """Return an engine like this one for the `losses` of another loss."""
        engine = copy.copy(self)
        engine.loss = loss
        engine.routes = {form: replace(route, loss=loss) for form, route in self.routes.items()}
        return engine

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
                self._too_many_tokens = 0.75 * sum(doc.length for doc in batch)
            elif self.budget.footprint.blocks and not self._route_for(batch).recomputes:
                self._too_long = batch[0].length
            else:
                raise
            raise _RetryError from None

    def _take_alone(self, form: str, reason: str) -> None:
        self._alone.add(form)
        warnings.warn(
            f"{reason}. Taking a more general path, which is exact but slower: "
            "one document at a time.",
            gramkernels.SlowPathWarning,
            stacklevel=2,
        )

    def _route_for(self, batch: Sequence[Document]) -> Route:
        route = self.routes[batch[0].form]
        longest = min(max(self.budget.longest_kept, self.budget.batch_tokens), self._too_long - 1)
        return replace(route, recomputes=True) if batch[0].length > longest else route

    def unpadded(self) -> "Engine":
        """Return an engine that calls every linear module, and only on real tokens."""
        engine = copy.copy(self)
        engine.routes = {
            form: replace(
                route,
                name="single" if route.name == "padded" else route.name,
                taps=route.taps and route.taps.without_shortcuts(),
                prunes=False,
            )
            for form, route in self.routes.items()
        }
        return engine

    def padded_batches(self, docs: Sequence[Document]) -> Iterator[Sequence[Document]]:
        """Group documents of one form for a pass of the caller's own, which pads them."""
        tokens = self.budget.batch_tokens
        most = tokens if self.routes[docs[0].form].batched else 1
        return batches.group(docs, tokens=tokens, most=most, packed=False, regime=self._regime)

    def _batches(
        self, docs: Sequence[Document], most: int | None = None
    ) -> list[Sequence[Document]]:
        tokens, found = max(int(min(self.budget.batch_tokens, self._too_many_tokens - 1)), 1), []
        groups = defaultdict(list)
        for doc in docs:
            opening = doc.opening if doc.opening in self._prefixes else None
            groups[doc.form, opening, doc.index // _NEIGHBOURS * (len(docs) > _NEIGHBOURS)].append(
                doc
            )
        for (form, *_), own in groups.items():
            route = self.routes[form]
            size = (
                (most or self.budget.batch_docs) if route.batched and form not in self._alone else 1
            )
            packed = route.name == "packed"
            found += list(
                batches.group(own, tokens=tokens, most=size, packed=packed, regime=self._regime)
            )
        return found

    def _reused(self) -> _Reused:
        # Factored gradients are a pass's own signals, which would keep the whole arena alive.
        lends = self.schema.like.is_cpu and not self.schema.factored
        prefix = lru_cache(1)(lambda opening: Prefix(self._prefixes[opening]))
        return _Reused(Arena(lends * self.budget.activations), prefix)

    def _run(
        self, docs: Sequence[Document], dense: Tensor, reused: _Reused, on_attempt: OnAttempt = None
    ) -> Gradients:
        """Return a batch's gradients. One that fails or is not finite runs again in halves."""
        tokens, gradients = sum(doc.length for doc in docs), None
        if (tokens < self._too_many_tokens and docs[0].form not in self._alone) or len(docs) == 1:
            discard = partial(on_attempt, False) if on_attempt else lambda: None
            failed = True
            prefix = reused.prefix(docs[0].opening) if docs[0].opening in self._prefixes else None
            with suppress(_RetryError), self._watching(docs), reused.arena.lending():
                gradients = self._attempt(docs, dense, discard, prefix)
                failed = False
            if failed:
                gc.collect()
            if on_attempt:
                on_attempt(gradients is not None)
        if gradients is None and len(docs) == 1:
            return self._run(docs, dense, reused, on_attempt)
        if gradients is None:
            halves = slice(len(docs) // 2), slice(len(docs) // 2, None)
            parts = [self._run(docs[half], dense[half], reused, on_attempt) for half in halves]
            return Gradients.join(parts, dense)
        if progress := self.loss.settings.progress:
            progress(len(docs))
        return gradients

    def _attempt(
        self,
        docs: Sequence[Document],
        dense: Tensor,
        discard: Callable[[], None],
        prefix: Prefix | None,
    ) -> Gradients | None:
        outcome = self._route_for(docs).run(
            self.schema, docs, dense, discard=discard, prefix=prefix
        )
        if outcome.misplaced:
            reason = "The model or its loss moves documents about in a batch, or mixes them"
            self._take_alone(docs[0].form, reason)
        if outcome.attributed and outcome.gradients.finite(outcome.losses.to(dense.device)):
            return replace(outcome.gradients, losses=outcome.losses)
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
    layout: Layout | None = None,
    *,
    training: bool = False,
    planning: bool = False,
) -> Iterator[Engine]:
    """Check the documents, prepare the model, and choose its route.

    A store fixes the `layout`. With `training`, the caller will change the weights. For
    `planning`, the model may be on the meta device, and no document can then pass through it.
    """
    model = structure.unwrap(model)
    structure.check_unsharded(model)
    if not planning and structure.device_of(model).type == "meta":
        raise ValueError(
            "model: expected weights, got a model on the meta device. `plan` takes one."
        )
    with reserved(model), ExitStack() as stack:
        if settings.traces:
            stack.enter_context(keeping_flags(model))
            model.requires_grad_(False)
        stack.enter_context(at_precision(model, settings.precision))
        params: dict[str, Tensor] = dict(model.named_parameters())
        params = params if settings.traces else structure.trainable(model)
        loss = Loss(model, settings)
        stack.enter_context(in_gradient_mode(model, params.values()))
        rows = documents.read("docs", docs, loss.rules("docs"))
        cols = (
            None if queries is None else documents.read("queries", queries, loss.rules("queries"))
        )
        _refuse_idle_options(loss, {doc.task for doc in rows + (cols or [])})
        if settings.traces:
            loss.whole = WholeWeights(model, layout.factored if layout else _traced(loss, rows))
            params = loss.whole.params
        engine = Engine(loss, params, rows, cols, ranks or Ranks(), layout, training)
        if any(route.name == "autograd" for route in engine.routes.values()):
            stack.enter_context(gramkernels.use_backend("reference"))  # A kernel may be at fault.
        yield engine


def _traced(loss: Loss, docs: Sequence[Document]) -> list[str]:
    """Return the names of the weights that the tracing score reads, for these documents."""
    probes = [Batch(probe_documents(own)[1:2], packed=False) for own in by_form(docs).values()]
    names = layers.traced_layers(
        loss.model, lambda: [loss(batch, {}, own=True) for batch in probes]
    )
    return [f"{name}.weight".lstrip(".") for name in names]


def _refuse_idle_options(loss: Loss, tasks: set[str]) -> None:
    """Raise an error for an option that would change no document's loss."""
    settings, interface = loss.settings, loss.caller.interface
    averaged = {"causal", "tokens"} | (
        {"model"} if interface.labels_tokens or interface.head == "module" else set()
    )
    for name, given, used, what in (
        ("reduction", settings.reduction != "mean", averaged, "loss that is a mean over tokens"),
        ("beta", settings.beta, {"preference"}, "preference pair"),
        ("query_loss_fn", settings.query_loss_fn, {"query_loss_fn"}, "query"),
    ):
        if given and name in settings.given and not tasks & used:
            raise ValueError(f"{name}: expected a {what} for it to act on, got none. Leave it out.")


def by_form(docs: Sequence[Document]) -> dict[str, list[Document]]:
    forms = defaultdict(list)
    for doc in docs:
        forms[doc.form].append(doc)
    return forms


def _footprint(route: Route, docs: Sequence[Document], measure: bool) -> Footprint:
    """Estimate a route's memory. Eager attention and media are always measured, by a short pass."""
    model, fields = route.loss.model, docs[0].fields
    footprint = estimate(model, keeps_logits=route.head is None)
    if route.loss.device.type == "meta":  # A pass through fused layers seldom shows more.
        return footprint.measured(0, 0, fused=True) if route.fused is not None else footprint
    eager = getattr(structure.text_config(model), "_attn_implementation", "") == "eager"
    media = any(value.is_floating_point() and value.ndim > 1 for value in fields.values())
    if not (measure or eager or (media and not route.loss.user_loss(docs[0].task))):
        return footprint
    probe = probe_documents(docs)[: 3 if route.batched else 1]
    saved, squares = route.saved_bytes(probe)
    pairs = len(probe) * max(doc.length for doc in probe) ** 2
    per_token = (saved - squares) // sum(doc.length for doc in probe)
    return footprint.measured(per_token, squares // pairs, fused=bool(route.fused))
