"""A route is one way of getting a batch's gradients. The self-check chooses among them."""

import warnings
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from gramkernels import SlowPathWarning, backend_for
from gramkernels.memory import to_device
from gramtorch.compat import peft
from gramtorch.data.batches import Batch
from gramtorch.data.documents import Document
from gramtorch.models import structure
from gramtorch.models.patching import forwards, own_forward
from gramtorch.models.precision import stored
from gramtorch.passes import attribution
from gramtorch.passes.collector import Collector, Receiver
from gramtorch.passes.gradients import Gradients, Schema, squared_norms
from gramtorch.passes.losses import Loss
from gramtorch.passes.taps import Taps
from gramtorch.shortcuts import SHORTCUTS
from gramtorch.shortcuts.interface import Scope, Setup, Shortcut


class Outcome(NamedTuple):
    losses: Tensor
    gradients: Gradients
    collector: Collector
    misplaced: bool = False  # whether rows turned out to hold other documents' gradients

    @property
    def attributed(self) -> bool:
        """Whether every gradient went to its own document."""
        return not (self.collector.ambiguous or self.collector.bypassed or self.misplaced)


@dataclass(frozen=True)
class Route:
    name: str  # "packed", "padded", "single" or "autograd"
    loss: Loss
    taps: Taps | None = None
    shortcuts: Sequence[Shortcut] = ()
    fast: bool = False  # whether it takes every shortcut that applies
    recomputes: bool = False  # whether blocks run again in the backward pass, to save memory

    def takes(self, name: str) -> bool:
        return any(shortcut.name == name for shortcut in self.shortcuts)

    def without(self, name: str) -> "Route":
        return replace(self, shortcuts=[own for own in self.shortcuts if own.name != name])

    def with_shortcuts(self, task: str, kinds: Iterable[type[Shortcut]]) -> "Route":
        """Return the route with those of these shortcuts that apply and can be set up."""
        loss, taps, found = self.loss, self.taps, []
        stock = loss.caller.interface.stock and not loss.user_loss(task)
        pairs = [pair for tap in taps.linear() for pair in tap.adapters() or ()] if taps else []
        linear = bool(taps and taps.are_linear)
        scope = Scope(loss.model, task, self.name == "packed", self.fast, stock, linear, pairs)
        for kind in kinds if self.batched else ():
            try:
                found.append(kind.applying(scope))
            except (AttributeError, LookupError, TypeError, ImportError) as error:
                warn_slow(
                    f"The shortcut {kind.name!r} cannot be set up ({error!r:.200})",
                    "one without it",
                )
        return replace(self, shortcuts=[own for own in found if own is not None])

    @property
    def idle(self) -> frozenset[Tensor]:
        """The parameters that are known to have no gradient."""
        return frozenset().union(*(shortcut.idle for shortcut in self.shortcuts))

    @property
    def batched(self) -> bool:
        return self.name in ("packed", "padded")

    def schema(self, params: dict[str, Tensor], mean_length: float) -> Schema:
        """Lay out the gradients. A linear layer keeps x and dy where those are smaller."""
        weights = self.taps.linear_weights() if self.taps else set()
        factored = {w for w in weights if mean_length * sum(w.shape) < w.numel()}
        return Schema(params, {*factored, *self.loss.whole.params.values()}, self.idle)

    def run(
        self,
        schema: Schema,
        docs: Sequence[Document],
        dense: Tensor,
        only: int | None = None,
        shared: dict[Hashable, Any] | None = None,
    ) -> Outcome:
        """Make one forward and one backward pass, of all the losses or `only` of one document's.

        If the loss scale makes a gradient overflow, they run again. Where a `loss_fn` may have
        moved rows about, one more backward pass checks their owners. `shared` goes to `Setup`.
        """
        while True:
            for block in schema:
                block.param.grad = None
            with self.installed(docs, None if self.recomputes else shared) as setup:
                collector, trial = Collector(schema, setup, dense), None
                collector.samples = None if only is None else {}
                with self._forward(setup, collector) as losses:
                    if only is None and len(docs) > 1 and self._is_doubtful(setup.batch, losses):
                        weights = attribution.distinct_weights(losses)
                        self._backward(losses @ weights, retain=True)
                        trial = squared_norms(collector.finish()), weights
                        collector.forget()
                    self._backward(losses.sum() if only is None else losses[only])
            outcome = Outcome(losses.detach(), collector.finish(), collector)
            if trial and outcome.gradients.finite(trial[0]):
                squares, narrow = squared_norms(outcome.gradients), self.loss.rounding > 1e-5
                alike = attribution.scaled_alike(squares, *trial, narrow=narrow)
                outcome = outcome._replace(misplaced=not alike)
            if self.loss.scale == 1:
                return outcome
            outcome.gradients.scale(dense.new_full((len(docs),), 1 / self.loss.scale))
            if outcome.gradients.finite() or not outcome.losses.isfinite().all():
                return outcome
            self.loss.lower_scale()

    def losses(
        self, docs: Sequence[Document], weights: Sequence[float] | None, receiver: Receiver
    ) -> Tensor:
        """Return each document's loss.

        With `weights`, so much of their gradients, times the loss scale, is added to `.grad`.
        """
        differentiating = torch.set_grad_enabled(weights is not None)
        with (
            differentiating,
            self.installed(docs) as setup,
            self._forward(setup, receiver) as losses,
        ):
            if weights is not None:
                losses = losses.to(torch.promote_types(losses.dtype, torch.float32))
                self._backward((losses * to_device(weights, losses.device, losses.dtype)).sum())
        return losses.detach()

    def saved_bytes(self, docs: Sequence[Document]) -> tuple[int, int]:
        """Return the bytes that a forward pass saves for the backward pass, weights aside.

        The second figure is the part of it that has an entry for each pair of tokens.
        """
        square, squares = (max(doc.length for doc in docs),) * 2, set()
        shapes = {tuple(sorted(param.shape)) for param in self.loss.model.parameters()}
        storages = {}

        def note(tensor: Tensor) -> None:
            plain = tensor.layout == torch.strided and stored(tensor) is tensor
            if plain and tuple(sorted(tensor.shape)) not in shapes:
                storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
                if tensor.ndim > 2 and tensor.shape[-2:] == square and square[0] > 1:
                    squares.add(tensor.untyped_storage().data_ptr())

        watching = torch.autograd.graph.saved_tensors_hooks(note, lambda nothing: nothing)
        # A loss that differentiates by itself cannot run like this.
        with (
            suppress(RuntimeError, TypeError),
            watching,
            self.installed(docs) as setup,
            self._forward(setup, Receiver()),
        ):
            pass
        for param in self.loss.model.parameters():
            storages.pop(stored(param).data_ptr(), None)
        sizes = {address: storage.nbytes() for address, storage in storages.items()}
        return sum(sizes.values()), sum(sizes.get(address, 0) for address in squares)

    @contextmanager
    def installed(
        self, docs: Sequence[Document], shared: dict[Hashable, Any] | None = None
    ) -> Iterator[Setup]:
        """Install the shortcuts for one batch."""
        setup = Setup(Batch(docs, packed=self.name == "packed"), shared)
        with ExitStack() as stack:
            for shortcut in self.shortcuts:
                setup = shortcut.install(setup, stack)
            yield setup

    @contextmanager
    def _forward(self, setup: Setup, receiver: Receiver) -> Iterator[Tensor]:
        """Yield the losses. The taps stay on, since checkpointed layers run again in backward."""
        tapped = forwards(self.taps.forwards(receiver, setup) if self.taps else {})
        with tapped, self.loss.whole.recording(receiver):
            blocks = structure.blocks(self.loss.model) if self.recomputes else []
            with forwards({own: partial(_recomputed, own_forward(own)) for own in blocks}):
                yield self.loss(setup, own=not self.batched)

    def _is_doubtful(self, batch: Batch, losses: Tensor) -> bool:
        """Return whether the user's code, in the loss or the model, may have moved rows about."""
        users = self.loss.user_loss(batch.task) or not self.loss.caller.interface.stock
        return bool(users) and batch.task != "causal" and attribution.moves_rows(losses)

    def _backward(self, total: Tensor, *, retain: bool = False) -> None:
        if not total.requires_grad:
            raise ValueError("model: expected a loss that depends on a trainable parameter")
        with torch.autocast(self.loss.device.type, enabled=False):
            (total if self.loss.scale == 1 else total * self.loss.scale).backward(
                retain_graph=retain
            )


def _recomputed(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return checkpoint(partial(forward, **kwargs), *args, use_reentrant=False)


def warn_slow(cause: str, path: str) -> None:
    message = f"{cause}. Taking a more general path, which is exact but slower: {path}."
    warnings.warn(message, SlowPathWarning, stacklevel=3)


def candidate_routes(loss: Loss, task: str) -> Iterator[Route]:
    """Yield the routes to try for a task before plain autograd, the fastest first."""
    model, names = loss.model, ["packed"] * (task in ("causal", "preference"))
    # The loss of an unknown kind of model cannot be split among a batch's documents.
    unknown = task == "model" and loss.caller.interface.head in ("module", "other")
    names += [] if unknown or getattr(loss.user_loss(task), "unbatched", False) else ["padded"]
    # With these, a document's loss changes with its batch in ways that a probe may not show.
    alone = structure.has_8bit_layers, peft.is_activated, peft.learns_prompts
    like = structure.first_parameter(model)  # One with no values stands for a GPU's.
    speeds = [True, False] if like.is_meta or backend_for(like) != "reference" else [False]
    for name in [] if any(test(model) for test in alone) else names:
        before = None
        for fast in speeds:
            route = Route(name, loss, Taps(model, shortcuts=True), fast=fast)
            route = route.with_shortcuts(task, SHORTCUTS)
            if name == "packed" and not route.takes("packing"):
                break
            if name == "packed" or len(route.shortcuts) != before:
                yield route
            before = len(route.shortcuts)
    yield Route("single", loss, Taps(model, shortcuts=False))
