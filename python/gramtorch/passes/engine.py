"""Runs documents through a model by the checked route, a batch at a time."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace

import torch
from torch import Tensor, nn

import gramkernels
from gramtorch import anatomy, batches, documents
from gramtorch.budget import Budget
from gramtorch.documents import Docs, Document
from gramtorch.gradients import Gradients
from gramtorch.passes.losses import Loss, LossFn
from gramtorch.passes.patching import borrowed
from gramtorch.passes.route import Route
from gramtorch.passes.selfcheck import choose_route

Progress = Callable[[int], object]


class Engine:
    """Made by `open_engine`, and valid inside it."""

    def __init__(
        self,
        route: Route,
        docs: list[Document],
        queries: list[Document] | None,
        memory: int | str | None,
        progress: Progress | None,
    ) -> None:
        self.route, self.docs, self.queries, self._progress = route, docs, queries, progress
        self.model = route.loss.model
        everything = docs + (queries or [])
        mean_length = sum(doc.length for doc in everything) / len(everything)
        self.schema = route.schema(anatomy.trainable(self.model), mean_length)
        self.budget = Budget(memory, self.model, self.schema, everything, route.head is None)

    def gather(self, docs: Sequence[Document]) -> Gradients:
        """The gradients of all `docs` together, in an order of the engine's choosing."""
        dense, parts, done = self.schema.allocate(len(docs)), [], 0
        for batch in self._batches(docs, self.route):
            parts.append(self._run(self.route, batch, dense[done : done + len(batch)]))
            done += len(batch)
        return Gradients.join(parts, dense)

    def stream(self, docs: Sequence[Document], route: Route | None = None) -> Iterator[Gradients]:
        """The gradients a batch at a time. Each overwrites the one before."""
        route = route or self.route
        groups = self._batches(docs, route)
        dense = self.schema.allocate(max(map(len, groups), default=0))
        for batch in groups:
            yield self._run(route, batch, dense[: len(batch)])

    def unpadded_route(self) -> Route:
        """A route on which every linear module is called, and on real tokens alone."""
        route = self.route
        name = "single" if route.name == "padded" else route.name
        return replace(route, name=name, taps=route.taps and route.taps.without_shortcuts())

    def _batches(self, docs: Sequence[Document], route: Route) -> list[Sequence[Document]]:
        return list(
            batches.group(
                docs,
                tokens=self.budget.batch_tokens,
                most=self.budget.batch_docs if route.batched else 1,
                packed=route.name == "packed",
                regime=_regime(self.model),
            )
        )

    def _run(self, route: Route, docs: Sequence[Document], dense: Tensor) -> Gradients:
        """A batch that fails, runs out of memory or is not finite runs again in halves."""
        try:
            outcome = route.run(self.schema, docs, dense)
        except torch.OutOfMemoryError:
            if len(docs) == 1:
                raise
        else:
            loss_is_finite = bool(outcome.losses.isfinite().all())
            if outcome.attributed and loss_is_finite and outcome.gradients.finite():
                if self._progress:
                    self._progress(len(docs))
                return outcome.gradients
            if len(docs) == 1:
                what = "gradient" if loss_is_finite else "loss"
                raise docs[0].error(f"expected a finite {what}, got a non-finite one (NaN or inf)")
            del outcome
        half = len(docs) // 2
        parts = (
            self._run(route, docs[:half], dense[:half]),
            self._run(route, docs[half:], dense[half:]),
        )
        return Gradients.join(parts, dense)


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
    progress: Progress | None,
) -> Iterator[Engine]:
    """Check the documents, borrow the model, and choose its route."""
    model = anatomy.unwrap(model)
    params, loss = anatomy.trainable(model), Loss(model, reduction, loss_fn)
    with borrowed(model, params.values()), ExitStack() as stack:
        rules = {"causal": loss.causal, "truncate": truncate}
        rows = documents.read("docs", docs, loss.limits, **rules)
        cols = None if queries is None else documents.read("queries", queries, loss.limits, **rules)
        route = choose_route(loss, params, rows + (cols or []))
        if route.name == "autograd":  # The kernels may be what failed.
            stack.enter_context(gramkernels.use_backend("reference"))
        yield Engine(route, rows, cols, memory, progress)


def _regime(model: nn.Module) -> Callable[[int], Hashable]:
    """LongRoPE picks its frequencies by the longest document of a batch. No probe would show it."""
    rope = getattr(anatomy.text_config(model), "rope_parameters", None) or {}
    settings = [rope, *(value for value in rope.values() if isinstance(value, dict))]
    switches = [
        setting["original_max_position_embeddings"]
        for setting in settings
        if setting.get("rope_type") == "longrope"
    ]
    return lambda length: sum(length > switch for switch in switches)
