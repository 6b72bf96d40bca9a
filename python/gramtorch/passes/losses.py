"""One loss a document: next-token cross-entropy, or the user's own."""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from gramkernels.layers import allows_tf32, compute_dtype
from gramkernels.memory import to_device
from gramtorch.data.batches import Batch
from gramtorch.data.documents import IGNORED
from gramtorch.models import structure
from gramtorch.models.patching import forwards
from gramtorch.passes import head
from gramtorch.passes.linear import LinearTap
from gramtorch.passes.options import Settings

_FLOAT16_SCALE, _SCALE_STEP = 4096.0, 8


class Loss:
    def __init__(self, model: nn.Module, settings: Settings) -> None:
        self.model, self.settings = model, settings
        self.reduction, self.loss_fn = settings.reduction, settings.loss_fn
        self.limits = structure.limits(model)
        self.device = next(model.parameters()).device
        transformer = structure.transformer_of(model)
        self.scale = self.reset_scale()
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

    @cached_property
    def rounding(self) -> float:
        """The relative error of one matrix product in the model's least precise type."""
        eps = max(torch.finfo(dtype).eps for dtype in self._dtypes)
        eps = max(eps, 1e-3) if allows_tf32(self.device) else eps
        return eps / 2 if eps > 1e-6 else 3 * eps

    @cached_property
    def _dtypes(self) -> set[torch.dtype]:
        kinds = {(p.dtype, p.device): p for p in self.model.parameters() if p.is_floating_point()}
        return set(map(compute_dtype, kinds.values()))

    def reset_scale(self) -> float:
        """float16 gradients would underflow, so the loss is multiplied by `scale` for them."""
        self.scale = _FLOAT16_SCALE if torch.float16 in self._dtypes else 1.0
        return self.scale

    def lower_scale(self) -> bool:
        """Make room after an overflow. Returns whether there was any left to make."""
        before, self.scale = self.scale, max(self.scale / _SCALE_STEP, 1.0)
        return self.scale < before

    def __call__(
        self, batch: Batch, arguments: dict[str, Any], fused_head: LinearTap | None = None
    ) -> Tensor:
        """(documents,). `arguments` go to the model along with the tokens."""
        if self.loss_fn is None:
            losses, counts = self.by_token(batch, arguments, fused_head)
            # Each document's losses fill the start of a row, whose sum has a fixed order.
            filled = torch.arange(int(counts.max()), device="cpu") < counts[:, None]
            places = to_device(filled.flatten().nonzero()[:, 0], losses.device)
            rows = losses.new_zeros(filled.numel()).index_copy(0, places, losses)
            return rows.view(filled.shape).sum(1).to(self.device)
        keys, pad_id = batch.fields[0], self.limits.pad_id
        fields = {key: to_device(batch.field(key, pad_id), self.device) for key in keys}
        losses = self.loss_fn(self.model, fields)
        if not isinstance(losses, Tensor) or losses.numel() != len(batch):
            got = f"shape {tuple(losses.shape)}" if isinstance(losses, Tensor) else type(losses)
            raise LossShapeError(
                f"loss_fn: expected one loss a document, ({len(batch)},), got {got}"
            )
        return losses.reshape(-1).to(self.device)

    def by_token(
        self, batch: Batch, arguments: dict[str, Any], fused_head: LinearTap | None = None
    ) -> tuple[Tensor, Tensor]:
        """Each labelled token's share of its document's loss, and each document's count of them."""
        labels = [fields["labels"][1:] for fields in batch.fields]
        counts = torch.tensor([int((own != IGNORED).sum()) for own in labels], device="cpu")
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
            transform = intercept.transform(logits)
            signal = intercept.inputs[0].to(fused_head.layer.weight.device)
        rows = signal.flatten(0, 1).index_select(0, to_device(places, signal.device))
        targets = to_device(targets[places], signal.device)
        if fused_head is None:
            rows = rows.to(torch.promote_types(rows.dtype, torch.float32))
            losses = functional.cross_entropy(rows, targets, reduction="none")
        else:
            losses = head.losses(fused_head, rows, targets, transform)
        if self.reduction == "mean":
            losses = losses / to_device(counts.repeat_interleave(counts), losses.device)
        return losses, counts

    def _logits(self, batch: Batch, arguments: dict[str, Any]) -> Tensor:
        ids = to_device(batch.field("input_ids", self.limits.pad_id), self.device)
        if self._is_transformers:
            arguments = arguments or {"attention_mask": to_device(batch.mask.long(), self.device)}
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
