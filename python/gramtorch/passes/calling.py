"""Calls a model on a batch, with the inputs that a trainer's collator would give it."""

import itertools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from gramkernels.layers import allows_tf32, compute_dtype
from gramkernels.memory import to_device
from gramtorch.data.batches import Batch, padding_mask
from gramtorch.data.fields import JOINED
from gramtorch.models import structure
from gramtorch.models.interface import interface_of
from gramtorch.models.patching import replaced


class Caller:
    def __init__(self, model: nn.Module) -> None:
        self.model, self.device = model, next(model.parameters()).device
        self.interface, self.limits = interface_of(model), structure.limits(model)
        self._transformer = structure.transformer_of(model)
        self.weights = sum(param.numel() for param in model.parameters())
        #: The types that its layers multiply in.
        self.dtypes = set(map(compute_dtype, filter(Tensor.is_floating_point, model.parameters())))
        eps = max(1e-3 * allows_tf32(self.device), *(torch.finfo(own).eps for own in self.dtypes))
        #: The relative error of one matrix product in the least precise of those.
        self.rounding = eps / 2 if eps > 1e-6 else 3 * eps

    def __call__(self, batch: Batch, arguments: Mapping[str, Any], *, labelled: bool) -> Any:
        """Return the model's output, which has its own loss if it is `labelled`.

        `arguments` go to the model too, and replace inputs of the same name.
        """
        interface, pad_id, changes = self.interface, self.limits.pad_id, []
        if interface.head == "module" and batch.task == "causal":
            return self.model(self._placed(batch.field("input_ids", pad_id)))
        has_tokens = "input_ids" in batch.fields[0]
        config = structure.text_config(self.model) if interface.head == "sequence" else None
        if config is not None and has_tokens and config.pad_token_id is None:
            # A decoder finds each row's last token by the padding, so it needs a token to pad with.
            used = set(batch.field("input_ids").unique().tolist())
            pad_id = next(token for token in itertools.count() if token not in used)
            changes = [(vars(config), "pad_token_id", pad_id)]
        keys = batch.fields[0].keys() - {"reference", "seq_idx", *arguments}
        keys -= {"position_ids"} - interface.inputs
        inputs = {key.removeprefix(JOINED): batch.field(key, pad_id) for key in keys}
        if has_tokens and interface.head not in ("module", "other") and not arguments:
            inputs |= self._boundaries(batch)
        prepare = getattr(self._transformer, "prepare_decoder_input_ids_from_labels", None)
        if interface.head == "seq2seq" and not labelled and "decoder_input_ids" not in inputs:
            labelled = prepare is None
            inputs |= {"decoder_input_ids": prepare(labels=inputs["labels"])} if prepare else {}
        if not labelled:
            inputs.pop("labels", None)
        with replaced(changes):
            return self.model(**{k: self._placed(v) for k, v in inputs.items()}, **arguments)

    def _boundaries(self, batch: Batch) -> dict[str, Any]:
        """Return what tells the model where texts end.

        A causal model finds packed texts by their positions, but only if it is given no mask.
        """
        fields = batch.fields[0]
        if self.interface.head != "causal" or "position_ids" not in fields:
            return {"attention_mask": padding_mask(batch.lengths).long()}
        if not ("seq_idx" in fields and len(batch) == 1 and self.interface.takes_any):
            return {}
        # TRL's collator adds these for layers that mix tokens outside attention.
        bounds = torch.tensor([0, *itertools.accumulate(batch.pieces)], device="cpu").int()
        found: dict[str, Any] = {"seq_idx": batch.field("seq_idx").int()}
        for side in "qk":
            found |= {f"cu_seq_lens_{side}": bounds, f"max_length_{side}": max(batch.pieces)}
        return found

    def _placed(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        if value.dtype in (torch.float32, torch.float64):  # numpy's floats are float64.
            value = value.to(torch.float64 if torch.float64 in self.dtypes else torch.float32)
        return to_device(value, self.device)


def logits_of(output: Any) -> Tensor:
    if isinstance(output, Tensor):
        return output
    logits = (
        output.get("logits") if isinstance(output, Mapping) else getattr(output, "logits", None)
    )
    return output[0] if logits is None else logits
