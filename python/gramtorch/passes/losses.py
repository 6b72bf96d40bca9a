"""One loss a document: next-token cross-entropy, or the user's own."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from gramtorch.data.batches import Batch
from gramtorch.data.documents import IGNORED
from gramtorch.models import structure
from gramtorch.models.patching import forwards
from gramtorch.passes import head
from gramtorch.passes.linear import LinearTap

LossFn = Callable[[Any, dict[str, Tensor]], Tensor]


class Loss:
    def __init__(self, model: nn.Module, reduction: str, loss_fn: LossFn | None) -> None:
        if reduction not in ("mean", "sum"):
            raise ValueError(f"reduction: expected 'mean' or 'sum', got {reduction!r}")
        self.model, self.reduction, self.loss_fn = model, reduction, loss_fn
        self.limits = structure.limits(model)
        self.device = next(model.parameters()).device
        transformer = structure.transformer_of(model)
        self._is_transformers = transformer is not None and hasattr(model, "config")
        headless = transformer is not None and transformer.get_output_embeddings() is None
        if self.causal and self._is_transformers and (headless or self.limits.encoder_decoder):
            raise ValueError(
                f"model: expected a causal language model, got a {type(transformer).__name__}. "
                "Pass loss_fn for any other task."
            )

    @property
    def causal(self) -> bool:
        return self.loss_fn is None

    def __call__(
        self, batch: Batch, arguments: dict[str, Tensor], fused_head: LinearTap | None = None
    ) -> Tensor:
        """(documents,). `arguments` go to the model along with the tokens."""
        if self.loss_fn is None:
            losses, counts = self.by_token(batch, arguments, fused_head)
            return torch.segment_reduce(
                losses, "sum", lengths=counts.to(losses.device), unsafe=True
            )
        keys, pad_id = batch.fields[0], self.limits.pad_id
        losses = self.loss_fn(self.model, {k: batch.field(k, pad_id).to(self.device) for k in keys})
        if not isinstance(losses, Tensor) or losses.numel() != len(batch):
            got = f"shape {tuple(losses.shape)}" if isinstance(losses, Tensor) else type(losses)
            raise LossShapeError(
                f"loss_fn: expected one loss a document, ({len(batch)},), got {got}"
            )
        return losses.reshape(-1)

    def by_token(
        self, batch: Batch, arguments: dict[str, Tensor], fused_head: LinearTap | None = None
    ) -> tuple[Tensor, Tensor]:
        """Each labelled token's share of its document's loss, and each document's count of them."""
        labels = [fields["labels"][1:] for fields in batch.fields]
        counts = torch.tensor([int((own != IGNORED).sum()) for own in labels])
        shifted = [functional.pad(own, (0, 1), value=IGNORED) for own in labels]
        if not batch.packed:
            shifted = list(nn.utils.rnn.pad_sequence(shifted, True, IGNORED))
        targets = torch.cat(shifted)
        places = (targets != IGNORED).nonzero()[:, 0]

        if fused_head is None:
            # Prompt tuning puts its own tokens in front.
            signal = self._logits(batch, arguments)[
                :, -len(targets) // (1 if batch.packed else len(batch)) :
            ]
        else:
            intercept = head.Intercept()
            with forwards({fused_head.module: intercept}):
                logits = self._logits(batch, arguments)
            if not intercept.saw_plain_head(logits):
                raise HeadError
            signal = intercept.inputs[0]
        rows = signal.flatten(0, 1).index_select(0, places.to(signal.device))
        targets = targets[places].to(signal.device)
        if fused_head is None:
            rows = rows.to(torch.promote_types(rows.dtype, torch.float32))
            losses = functional.cross_entropy(rows, targets, reduction="none")
        else:
            losses = head.CrossEntropy.apply(rows, fused_head, targets)
        if self.reduction == "mean":
            losses = losses / counts.repeat_interleave(counts).to(losses.device)
        return losses, counts

    def _logits(self, batch: Batch, arguments: dict[str, Any]) -> Tensor:
        ids = batch.field("input_ids", self.limits.pad_id).to(self.device)
        if self._is_transformers:
            if not batch.packed:
                arguments = {"attention_mask": batch.mask.long().to(self.device)}
            output = self.model(input_ids=ids, use_cache=False, **arguments)
        else:
            output = self.model(ids)
        logits = output if isinstance(output, Tensor) else getattr(output, "logits", None)
        logits = output[0] if logits is None else logits
        if logits.ndim != 3:
            raise ValueError(
                f"model: expected logits (batch, tokens, vocabulary), got {tuple(logits.shape)}. "
                "Pass loss_fn for any other task."
            )
        return logits


class LossShapeError(ValueError):
    """`loss_fn` did not return one loss a document."""


class HeadError(Exception):
    """The model changes its logits after the head."""
