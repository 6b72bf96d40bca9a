"""Runs documents through a model by the checked route, a batch at a time."""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace

import torch
from torch import Tensor, nn

import gramkernels
from gramtorch.data import batches, documents
from gramtorch.data.documents import Docs, Document
from gramtorch.models import structure
from gramtorch.models.patching import borrowed
from gramtorch.passes.budget import Budget, activation_bytes, total_bytes
from gramtorch.passes.collector import Receiver
from gramtorch.passes.gradients import Gradients, Schema
from gramtorch.passes.losses import Loss, LossFn
from gramtorch.passes.route import Route
from gramtorch.passes.selfcheck import choose_route, probe_documents
from gramtorch.ranks import Team

Progress = Callable[[int], object]
Settle = Callable[[bool], None] | None

# A backward pass and the allocator add to the tensors that are saved.
_PEAK_OVER_SAVED = 1.4


class Engine:
    """Made by `open_engine`, and valid inside it."""

    def __init__(
        self,
        route: Route,
        docs: list[Document],
        queries: list[Document] | None,
        memory: int | str | None,
        progress: Progress | None,
        team: Team,
    ) -> None:
        self.route, self.docs, self.queries, self._progress = route, docs, queries, progress
        self.model, self.team = route.loss.model, team
        self._regime, self._too_many_tokens = _regime(self.model), math.inf
        params = structure.trainable(self.model)
        device = next(iter(params.values())).device
        total = total_bytes(memory, device, team.neighbours)
        self._total = min(team.each(lambda: total))
        everything = docs + (queries or [])
        per_token = activation_bytes(self.model, keeps_logits=route.head is None)
        if memory is not None:  # A budget of the user's own is worth a short pass to measure it.
            probe = probe_documents(route.loss, everything)[: 3 if route.batched else 1]
            saved = route.saved_bytes(probe) // sum(doc.length for doc in probe)
            per_token = max(per_token // 2, int(_PEAK_OVER_SAVED * saved))
        self._per_token = max(team.each(lambda: per_token))
        schema = route.schema(params, sum(doc.length for doc in everything) / len(everything))
        self.lay_out(team.first(lambda: [b.name for b in schema if b.columns is None]))

    def lay_out(self, factored: Sequence[str]) -> None:
        """Hold the gradients of these parameters as `Factors`, and the others' dense."""
        params, everything = structure.trainable(self.model), self.docs + (self.queries or [])
        self.schema = Schema(params, {params[name] for name in factored})
        self.budget = Budget(self._total, self.schema, everything, self._per_token)

    def hold_share(self) -> list[Gradients]:
        """The gradients of this rank's share of the documents, by batch."""
        own = self._batches(self.team.share(self.docs, lambda doc: doc.length), self.route)
        held: list[Gradients] = []
        self.team.for_each(own, lambda batch: held.append(self.gather(batch)))
        return held

    def gather(self, docs: Sequence[Document]) -> Gradients:
        """The gradients of all `docs` together, in an order of the engine's choosing."""
        dense, parts, done = self.schema.allocate(len(docs)), [], 0
        for batch in self._batches(docs, self.route):
            parts.append(self._run(self.route, batch, dense[done : done + len(batch)]))
            done += len(batch)
        return Gradients.join(parts, dense)

    def stream(
        self, docs: Sequence[Document], route: Route | None = None, settle: Settle = None
    ) -> Iterator[Gradients]:
        """The gradients a batch at a time. Each overwrites the one before.

        `settle` is told after each pass through the model whether that one counts.
        """
        route = route or self.route
        groups = self._batches(docs, route)
        dense = self.schema.allocate(max(map(len, groups), default=0))
        for batch in groups:
            yield self._run(route, batch, dense[: len(batch)], settle)

    def losses(
        self,
        docs: Sequence[Document],
        weight: float | None = None,
        receiver: Receiver | None = None,
    ) -> Tensor:
        """The losses of distinct `docs`, in order. The rest is as for `Route.losses`."""
        found: dict[Document, Tensor] = {}
        for batch in self._batches(docs, self.route, most=len(docs)):
            found.update(
                zip(batch, self.route.losses(batch, weight, receiver or Receiver()), strict=True)
            )
        return torch.stack([found[doc] for doc in docs]).to(self.schema.dtype)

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
                tokens=self.budget.batch_tokens,
                most=(most or self.budget.batch_docs) if route.batched else 1,
                packed=route.name == "packed",
                regime=self._regime,
            )
        )

    def _run(
        self, route: Route, docs: Sequence[Document], dense: Tensor, settle: Settle = None
    ) -> Gradients:
        """A batch that fails, runs out of memory or is not finite runs again in halves."""
        tokens, gradients = sum(doc.length for doc in docs), None
        if tokens < self._too_many_tokens or len(docs) == 1:
            try:
                gradients = self._attempt(route, docs, dense)
            except torch.OutOfMemoryError:
                if len(docs) == 1:
                    raise
                self._too_many_tokens = 0.75 * tokens
            if settle:
                settle(gradients is not None)
        if gradients is None:
            halves = slice(len(docs) // 2), slice(len(docs) // 2, None)
            return Gradients.join(
                [self._run(route, docs[h], dense[h], settle) for h in halves], dense
            )
        if self._progress:
            self._progress(len(docs))
        return gradients

    def _attempt(self, route: Route, docs: Sequence[Document], dense: Tensor) -> Gradients | None:
        outcome = route.run(self.schema, docs, dense)
        loss_is_finite = bool(outcome.losses.isfinite().all())
        if outcome.attributed and loss_is_finite and outcome.gradients.finite():
            return outcome.gradients
        if len(docs) == 1:
            what = "gradient" if loss_is_finite else "loss"
            raise docs[0].error(f"expected a finite {what}, got a non-finite one (NaN or inf)")
        return None


@contextmanager
def open_engine(
    model: nn.Module,
    docs: Docs,
    queries: Docs | None = None,
    *,
    reduction: str,
    loss_fn: LossFn | None,
    memory: int | str | None,
    truncate: bool,
    progress: Progress | None = None,
    team: Team | None = None,
) -> Iterator[Engine]:
    """Check the documents, borrow the model, and choose its route."""
    model = structure.unwrap(model)
    params, loss = structure.trainable(model), Loss(model, reduction, loss_fn)
    with borrowed(model, params.values()), ExitStack() as stack:
        rules = {"causal": loss.causal, "truncate": truncate}
        rows = documents.read("docs", docs, loss.limits, **rules)
        cols = None if queries is None else documents.read("queries", queries, loss.limits, **rules)
        route = choose_route(loss, params, rows + (cols or []))
        if route.name == "autograd":  # The kernels may be what failed.
            stack.enter_context(gramkernels.use_backend("reference"))
        yield Engine(route, rows, cols, memory, progress, team or Team())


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
