"""A route is one way of getting a batch's gradients. The self-check chooses among them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from gramkernels import backend_for
from gramkernels.memory import to_device
from gramtorch.data.batches import Batch
from gramtorch.data.documents import Document
from gramtorch.models import peft, structure
from gramtorch.models.patching import forwards, own_forward
from gramtorch.models.precision import stored
from gramtorch.passes import attention, attribution, pruning
from gramtorch.passes.collector import Collector, Receiver
from gramtorch.passes.fused import Forwards, fused_layers
from gramtorch.passes.gradients import Gradients, Products, Schema
from gramtorch.passes.head import find_head
from gramtorch.passes.linear import LinearTap
from gramtorch.passes.losses import TOKEN_TASKS, Loss
from gramtorch.passes.prefixes import Prefix, Sharing
from gramtorch.passes.taps import Taps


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
    head: LinearTap | None = None
    fused: Forwards | None = None  # if set, the pass takes these layers and the attention kernel
    recomputes: bool = False  # whether blocks run again in the backward pass, to save memory
    prunes: bool = False  # whether it leaves out the work that cannot change a causal loss
    last_mlp: nn.Module | None = None
    idle: frozenset[Tensor] = frozenset()  # the factors a of fresh adapters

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
        discard: Callable[[], None] = lambda: None,
        prefix: Prefix | None = None,
    ) -> Outcome:
        """Make one forward and one backward pass, of all the losses or `only` of one document's.

        If the loss scale makes a gradient overflow, `discard` is called and they run again.
        Where a `loss_fn` may have moved rows about, one more backward pass checks their owners.
        A route that prunes takes the rows of a shared `prefix` from it.
        """
        batch = self._batch(docs)
        while True:
            collector = Collector(schema, batch, dense)
            collector.samples, trial = None if only is None else {}, None
            for block in schema:
                block.param.grad = None
            if prefix and self.prunes and self.head and not self.recomputes:
                collector.sharing = Sharing(prefix, batch)
            with self._forward(batch, collector) as losses:
                if collector.sharing:
                    collector.sharing.finish()
                if only is None and len(docs) > 1 and self._is_doubtful(batch, losses):
                    weights = attribution.distinct_weights(losses)
                    self._backward(losses @ weights, retain=True)
                    trial = _squared_norms(collector.finish()), weights
                    collector.forget()
                    discard()
                self._backward(losses.sum() if only is None else losses[only])
            outcome = Outcome(losses.detach(), collector.finish(), collector)
            if trial and outcome.gradients.finite(trial[0]):
                squares, narrow = _squared_norms(outcome.gradients), self.loss.rounding > 1e-5
                alike = attribution.scaled_alike(squares, *trial, narrow=narrow)
                outcome = outcome._replace(misplaced=not alike)
            if self.loss.scale == 1:
                return outcome
            outcome.gradients.scale(dense.new_full((len(docs),), 1 / self.loss.scale))
            if outcome.gradients.finite() or not outcome.losses.isfinite().all():
                return outcome
            self.loss.lower_scale()
            discard()

    def losses(
        self, docs: Sequence[Document], weights: Sequence[float] | None, receiver: Receiver
    ) -> Tensor:
        """Return each document's loss.

        With `weights`, so much of their gradients, times the loss scale, is added to `.grad`.
        """
        batch = self._batch(docs)
        with torch.set_grad_enabled(weights is not None), self._forward(batch, receiver) as losses:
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

        batch = self._batch(docs)
        watching = torch.autograd.graph.saved_tensors_hooks(note, lambda nothing: nothing)
        # A loss that differentiates by itself cannot run like this.
        with suppress(RuntimeError, TypeError), watching, self._forward(batch, Receiver()):
            pass
        for param in self.loss.model.parameters():
            storages.pop(stored(param).data_ptr(), None)
        sizes = {address: storage.nbytes() for address, storage in storages.items()}
        return sum(sizes.values()), sum(sizes.get(address, 0) for address in squares)

    def _batch(self, docs: Sequence[Document]) -> Batch:
        fields = [pruning.trimmed(doc.fields) for doc in docs] if self.prunes else None
        return Batch(docs, packed=self.name == "packed", fields=fields)

    @contextmanager
    def _forward(self, batch: Batch, receiver: Receiver) -> Iterator[Tensor]:
        """Yield the losses. The taps stay on, since checkpointed layers run again in backward."""
        with ExitStack() as stack:
            stack.enter_context(forwards(self.fused or {}))
            if self.taps:
                stack.enter_context(forwards(self.taps.forwards(receiver)))
            stack.enter_context(self.loss.whole.recording(receiver))
            if self.prunes and self.last_mlp and self.taps and self.taps.are_linear:
                stack.enter_context(forwards(pruning.narrowed(self.last_mlp, batch, receiver)))
            model, fused, arguments = self.loss.model, self.fused is not None, {}
            if self.recomputes:
                again = {
                    block: partial(_recomputed, own_forward(block))
                    for block in structure.blocks(model)
                }
                stack.enter_context(forwards(again))
            if self.name == "packed" and (fused or len(batch.pieces) > 1):
                packing = attention.packed(
                    model, batch, self.loss.device, fused=fused, sharing=receiver.sharing
                )
                arguments = stack.enter_context(packing)
            yield self.loss(batch, arguments, self.head, own=not self.batched)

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


def _squared_norms(gradients: Gradients) -> Tensor:
    return Products(gradients.schema, {}, lambda block: "").squared_norms(gradients)


def _recomputed(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return checkpoint(partial(forward, **kwargs), *args, use_reentrant=False)


def candidate_routes(loss: Loss, task: str) -> Iterator[Route]:
    """Yield the routes to try for a task before plain autograd, the fastest first."""
    model = loss.model
    head = find_head(model) if task in TOKEN_TASKS else None
    names = ["packed"] if task in ("causal", "preference") and attention.can_pack(model) else []
    # The loss of an unknown kind of model cannot be split among a batch's documents.
    unknown = task == "model" and loss.caller.interface.head in ("module", "other")
    names += [] if unknown or getattr(loss.user_loss(task), "unbatched", False) else ["padded"]
    # With these, a document's loss changes with its batch in ways that a probe may not show.
    names = (
        []
        if structure.has_8bit_layers(model)
        or peft.is_activated(model)
        or peft.learns_prompts(model)
        else names
    )
    like = structure.first_parameter(model)  # One with no values stands for a GPU's.
    fused = fused_layers(model) if like.is_meta or backend_for(like) != "reference" else None
    for name in names:
        route = Route(name, loss, taps := Taps(model, shortcuts=True), head)
        if fused is not None and (fused or name == "packed"):
            prunes = name == "packed" and task == "causal" and pruning.can_prune(model)
            # The user's code might use a factor itself, and so give it a gradient.
            known = loss.caller.interface.stock and not loss.user_loss(task) and not like.is_meta
            idle = frozenset(taps.idle_factors() if known else ())
            yield replace(
                route, fused=fused, prunes=prunes, last_mlp=pruning.last_mlp(model), idle=idle
            )
            route = replace(route, taps=Taps(model, shortcuts=True))
        yield route
    yield Route("single", loss, Taps(model, shortcuts=False))
