"""The model's own probability of each document's labels."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from gramtorch.data.batches import Batch
from gramtorch.data.documents import Document
from gramtorch.passes.losses import Loss
from gramtorch.passes.options import Settings
from gramtorch.passes.own_loss import has_probability
from gramtorch.passes.preferences import LOSSES, Pair
from gramtorch.passes.token_losses import counts_of, targets_of
from gramtorch.preparation.engine import Engine
from gramtorch.shortcuts.interface import Setup


class Probabilities(NamedTuple):
    """Each is (N,), with NaN for a loss that has no probability."""

    whole: Tensor  # of all the document's labels together
    each: Tensor  # of one label, as a geometric mean
    chance: Tensor  # of one label, for a model that guesses


class _Surprise(Loss):
    """The negative log probability, whatever else the model's own loss has in it."""

    def __call__(self, setup: Setup, *, own: bool = False) -> Tensor:
        if setup.batch.task == "model" and self.caller.interface.labels_tokens:
            return self.combine(setup.batch, self.by_token(Setup(setup.batch)), None)
        return super().__call__(setup)

    def weighted(self, batch: Batch, losses: Tensor) -> Tensor:
        return losses

    def _of_pair(self, batch: Batch, pair: Pair) -> Tensor:
        return LOSSES["sigmoid"](pair)


def probabilities(engine: Engine, docs: Sequence[Document]) -> Probabilities:
    """It takes a forward pass over the documents."""
    own = engine.loss.settings
    loss = _Surprise(
        engine.loss.caller,
        Settings(loss_fn=own.loss_fn, query_loss_fn=own.query_loss_fn, beta=own.beta),
    )
    like = engine.schema.like.new_empty(0, dtype=engine.schema.dtype)
    counts, choices = like.new_tensor([_labels(loss, doc) for doc in docs]).T
    known = counts > 0
    means = torch.full_like(counts, torch.nan)
    if chosen := [doc for doc, has in zip(docs, known.tolist(), strict=True) if has]:
        means[known] = engine.under(loss).losses(chosen)
    return Probabilities((-means * counts).exp(), (-means).exp(), 1 / choices)


def _labels(loss: Loss, doc: Document) -> tuple[int, int]:
    """Return how many of a document's labels have a probability, and the choices for each."""
    batch, interface = Batch([doc], packed=False), loss.caller.interface
    if doc.task in ("preference", "reward"):
        return 1, 2
    if loss.user_loss(doc.task) or not (
        doc.task == "causal" or has_probability(loss.caller, batch)
    ):
        return 0, 1
    if interface.head != "sequence":
        count = counts_of(targets_of(loss.caller, batch))[0]
        return count, interface.classes or loss.limits.vocabulary or 1 << 30
    labels = doc.fields["labels"]
    return (labels.numel(), 2) if labels.is_floating_point() else (1, interface.classes or 2)
