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


def own_losses(caller: Caller, batch: Batch, reduction: str, rounding: float) -> Tensor:
    """Return what `model(**doc).loss` gives for each document alone.

    A batch has one loss for all. The documents' losses are then computed from the logits, and must
    add up to it within the `rounding` of the model's type.
    """
    output = caller(batch, {}, labelled=True)
    whole, labels_tokens = _loss_in(output), caller.interface.labels_tokens
    if whole is None:
        if caller.interface.head == "module" and {"input_ids", "labels"} <= batch.fields[0].keys():
            each = tokens.from_logits(caller, batch, logits_of(output))
            return (each.mean() if reduction == "mean" else each.sum()).reshape(1)
        kind = type(structure.transformer_of(caller.model) or caller.model).__name__
        raise batch.docs[0].error(
            f"expected a loss from the model, got none from this {kind} for the fields "
            f"{sorted(batch.fields[0])}. Add its labels, or pass loss_fn."
        )
    counts = (
        tokens.counts_of(tokens.targets_of(caller, batch)) if labels_tokens else [1] * len(batch)
    )
    if len(batch) == 1:
        if reduction == "mean" or not labels_tokens:
            return whole.reshape(1)
        # After prompt tuning's own tokens, the first token is predicted too.
        labels = batch.fields[0]["labels"]
        shifted = caller.interface.head == "causal" and logits_of(output).shape[1] > len(labels)
        return whole.reshape(1) * (counts[0] + int(shifted and labels[0] != IGNORED))
    if labels_tokens:
        sums = tokens.sum_runs(tokens.from_logits(caller, batch, logits_of(output)), counts)
    else:
        sums = _classifier_losses(caller, batch, logits_of(output))
    pooled, whole = sums.detach().sum() / sum(counts), whole.detach().to(sums)
    if (pooled - whole).abs() > max(1e-5, 4 * rounding) * whole.abs() + 1e-7:
        raise InseparableError("the model's loss is not a mean over its documents or their tokens")
    return sums / to_device(counts, sums.device) if reduction == "mean" else sums


def _loss_in(output: Any) -> Tensor | None:
    if isinstance(output, Mapping):
        loss = output.get("loss")
    else:
        loss = output[0] if isinstance(output, tuple | list) else output
        loss = getattr(output, "loss", loss)
    return loss if isinstance(loss, Tensor) and loss.numel() == 1 else None


def _classifier_losses(caller: Caller, batch: Batch, logits: Tensor) -> Tensor:
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    labels = to_device(batch.field("labels"), logits.device)
    if not labels.is_floating_point():
        return functional.cross_entropy(logits, labels, reduction="none")
    labels = labels.reshape(len(logits), -1).to(logits)
    if structure.transformer_of(caller.model).config.problem_type == "multi_label_classification":
        return functional.binary_cross_entropy_with_logits(logits, labels, reduction="none").mean(1)
    return (logits - labels).square().mean(1)
