"""One way of getting a batch's gradients, and the ladder of ways from fastest to most general."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from gramtorch.data.batches import Batch
from gramtorch.data.documents import Document
from gramtorch.models.patching import forwards
from gramtorch.passes import attention
from gramtorch.passes.collector import Collector, Receiver
from gramtorch.passes.gradients import Gradients, Schema
from gramtorch.passes.head import find_head
from gramtorch.passes.linear import LinearTap
from gramtorch.passes.losses import Loss
from gramtorch.passes.taps import Taps


class Outcome(NamedTuple):
    losses: Tensor
    gradients: Gradients
    collector: Collector

    @property
    def attributed(self) -> bool:
        """Whether every gradient went to its own document."""
        return not (self.collector.confused or self.collector.strays)


@dataclass(frozen=True)
class Route:
    name: str  # "packed", "padded", "single" or "autograd"
    loss: Loss
    taps: Taps | None = None
    head: LinearTap | None = None

    @property
    def batched(self) -> bool:
        return self.name in ("packed", "padded")

    def schema(self, params: dict[str, Tensor], mean_length: float) -> Schema:
        """A linear layer keeps x and dy where those are smaller than its gradients."""
        weights = self.taps.linear_weights() if self.taps else set()
        return Schema(params, {w for w in weights if mean_length * sum(w.shape) < w.numel()})

    def run(
        self, schema: Schema, docs: Sequence[Document], dense: Tensor, only: int | None = None
    ) -> Outcome:
        """One forward and one backward pass, of all the losses or `only` of one document's."""
        batch = Batch(docs, packed=self.name == "packed")
        collector = Collector(schema, batch, dense)
        for block in schema:
            block.param.grad = None
        with self._forward(batch, collector) as losses:
            self._backward(losses.sum() if only is None else losses[only])
        return Outcome(losses.detach(), collector.finish(), collector)

    def losses(self, docs: Sequence[Document], weight: float | None, receiver: Receiver) -> Tensor:
        """Each document's loss. With a `weight`, so much of their gradients is added to `.grad`."""
        batch = Batch(docs, packed=self.name == "packed")
        with torch.set_grad_enabled(weight is not None), self._forward(batch, receiver) as losses:
            if weight is not None:
                self._backward(losses.sum() * weight)
        return losses.detach()

    def saved_bytes(self, docs: Sequence[Document]) -> int:
        """What a forward pass keeps for the backward pass, but for weights and their copies."""
        shapes = {tuple(sorted(param.shape)) for param in self.loss.model.parameters()}
        storages = {}

        def note(tensor: Tensor) -> None:
            if tensor.layout == torch.strided and tuple(sorted(tensor.shape)) not in shapes:
                storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()

        batch = Batch(docs, packed=self.name == "packed")
        watching = torch.autograd.graph.saved_tensors_hooks(note, lambda nothing: nothing)
        # A loss that differentiates by itself cannot run like this.
        with suppress(RuntimeError, TypeError), watching, self._forward(batch, Receiver()):
            pass
        for param in self.loss.model.parameters():
            storages.pop(param.data_ptr(), None)
        return sum(storage.nbytes() for storage in storages.values())

    @contextmanager
    def _forward(self, batch: Batch, receiver: Receiver) -> Iterator[Tensor]:
        """The taps stay on for the backward pass, in which checkpointed layers run again."""
        with ExitStack() as stack:
            if self.taps:
                stack.enter_context(forwards(self.taps.forwards(receiver)))
            arguments = {}
            if batch.packed:
                packing = attention.packed(self.loss.model, batch, self.loss.device)
                arguments = stack.enter_context(packing)
            yield self.loss(batch, arguments, self.head)

    def _backward(self, total: Tensor) -> None:
        if not total.requires_grad:
            raise ValueError("model: expected a loss that depends on a trainable parameter")
        with torch.autocast(self.loss.device.type, enabled=False):
            total.backward()


def ladder(loss: Loss) -> Iterator[Route]:
    """The routes to try before plain autograd."""
    model = loss.model
    head = find_head(model) if loss.causal else None
    if loss.causal and attention.can_pack(model):
        yield Route("packed", loss, Taps(model, shortcuts=True), head)
    if not getattr(loss.loss_fn, "unbatched", False):
        yield Route("padded", loss, Taps(model, shortcuts=True), head)
    yield Route("single", loss, Taps(model, shortcuts=False))
