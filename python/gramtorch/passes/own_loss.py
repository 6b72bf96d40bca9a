"""The loss that a model returns, for one document or split among those of a batch."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from gramkernels.memory import to_device
from gramtorch.data.batches import Batch
from gramtorch.data.fields import IGNORED
from gramtorch.models import structure
from gramtorch.passes import token_losses as tokens
from gramtorch.passes.calling import Caller, logits_of


class InseparableError(Exception):
    """The model's loss on a batch is not the mean of the losses that were taken from its logits."""


def own_losses(caller: Caller, batch: Batch, averages: bool, margins: bool) -> Tensor:
    """Return what `model(**doc).loss` gives for each document alone.

    A batch has one loss for all. The documents' losses are then computed from the logits, and must
    add up to it within the rounding of the model's type. With `margins`, each cross-entropy in
    the loss gives way to the margin loss.
    """
    output = caller(batch, {}, labelled=True)
    whole, interface = _loss_in(output), caller.interface
    if whole is None:
        if interface.head == "module" and {"input_ids", "labels"} <= batch.fields[0].keys():
            each = tokens.from_logits(caller, batch, logits_of(output), margins)
            return (each.mean() if averages else each.sum()).reshape(1)
        kind = type(structure.transformer_of(caller.model) or caller.model).__name__
        raise batch.docs[0].error(
            f"expected a loss from the model, got none from this {kind} for the fields "
            f"{sorted(batch.fields[0])}. Add its labels, or pass loss_fn."
        )
    counts = [1] * len(batch)
    if interface.labels_tokens:
        counts = tokens.counts_of(tokens.targets_of(caller, batch))

    def sums(margins: bool) -> Tensor:
        if not interface.labels_tokens:
            return _classifier_losses(caller, batch, logits_of(output), margins)
        return tokens.sum_runs(
            tokens.from_logits(caller, batch, logits_of(output), margins), counts
        )

    if len(batch) > 1 or (margins and has_probability(caller, batch)):
        plain = sums(False)
        rest = whole.to(plain) - plain.sum() / sum(counts)
        explained = not rest.abs() > max(1e-5, 4 * caller.rounding) * whole.abs().to(rest) + 1e-7
        if not explained and len(batch) > 1:
            raise InseparableError(
                "the model's loss is not a mean over its documents or their tokens"
            )
        if explained or interface.stock:
            found = sums(True) if margins else plain
            # What transformers adds to a cross-entropy stays, such as the experts' auxiliary loss.
            found = found if explained else found + rest * counts[0]
            return found / to_device(counts, found.device) if averages else found
    if averages or not interface.labels_tokens:
        return whole.reshape(1)
    # After prompt tuning's own tokens, the first token is predicted too.
    labels = batch.fields[0]["labels"]
    shifted = interface.head == "causal" and logits_of(output).shape[1] > len(labels)
    return whole.reshape(1) * (counts[0] + int(shifted and labels[0] != IGNORED))


def has_probability(caller: Caller, batch: Batch) -> bool:
    """Return whether the model's own loss is a cross-entropy of tokens or of classes."""
    if caller.interface.head != "sequence":
        return caller.interface.labels_tokens
    kind = structure.transformer_of(caller.model).config.problem_type
    return kind != "regression" and (kind is not None or caller.interface.classes != 1)


def _loss_in(output: Any) -> Tensor | None:
    if isinstance(output, Mapping):
        loss = output.get("loss")
    else:
        loss = output[0] if isinstance(output, tuple | list) else output
        loss = getattr(output, "loss", loss)
    return loss if isinstance(loss, Tensor) and loss.numel() == 1 else None


def _classifier_losses(caller: Caller, batch: Batch, logits: Tensor, margins: bool) -> Tensor:
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    labels = to_device(batch.field("labels"), logits.device)
    if not labels.is_floating_point():
        return tokens.of_logits(logits, labels, margins)
    labels = labels.reshape(len(logits), -1).to(logits)
    if structure.transformer_of(caller.model).config.problem_type != "multi_label_classification":
        return (logits - labels).square().mean(1)
    if margins:
        return ((1 - 2 * labels) * logits).mean(1)
    return functional.binary_cross_entropy_with_logits(logits, labels, reduction="none").mean(1)
