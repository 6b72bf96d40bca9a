"""Shortcut: documents packed in one row, which only attention sees apart.

Around each attention call the row is spread into one padded row a document. The model's own mask
builder and attention function then run, so its sliding windows, caps and sinks hold at any length.
On a CPU, plain causal attention takes a C++ kernel instead.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn

from gramkernels import backend_for
from gramkernels.layers.attention import causal_attention
from gramtorch.data.batches import Batch
from gramtorch.models.patching import replaced
from gramtorch.models.structure import text_config, transformer_of

_NAME = "gramkernels_packed"
_ATTENTION_LAYERS = {"full_attention", "sliding_attention", "chunked_attention"}
# Settings under which a token's place in the row matters, but only in rows longer than a probe.
_ROW_DEPENDENT = ("attn_temperature_tuning", "expert_capacity", "index_topk")


def can_pack(model: nn.Module) -> bool:
    transformer, config = transformer_of(model), text_config(model)
    return (
        transformer is not None
        and transformer.is_backend_compatible()
        and set(getattr(config, "layer_types", None) or ()) <= _ATTENTION_LAYERS
        and not any(getattr(config, name, None) for name in _ROW_DEPENDENT)
        and not getattr(getattr(model, "active_peft_config", None), "is_prompt_learning", False)
    )


class _Rows:
    def __init__(self, batch: Batch, implementation: str, device: torch.device) -> None:
        self.implementation = implementation
        self.count, self.longest = batch.mask.shape
        self.cu_seqlens = torch.tensor(batch.bounds([batch.tokens]))
        self.even = bool(batch.mask.all())
        # Padding repeats a document's last token, which a causal mask hides from the real ones.
        self.spread = (batch.mask.flatten().cumsum(0) - 1).to(device)
        self.gather = batch.mask.flatten().nonzero()[:, 0].to(device)

    def to_rows(self, heads: Tensor) -> Tensor:
        """(1, heads, tokens, d) to (documents, heads, longest, d)."""
        tokens = heads.squeeze(0).transpose(0, 1)
        if not self.even:
            tokens = tokens.index_select(0, self.spread.to(tokens.device))
        return tokens.unflatten(0, (self.count, self.longest)).transpose(1, 2)

    def from_rows(self, output: Tensor) -> Tensor:
        """(documents, longest, heads, d) to (1, tokens, heads, d)."""
        tokens = output.flatten(0, 1)
        return (tokens if self.even else tokens.index_select(0, self.gather.to(tokens.device)))[
            None
        ]


_rows: ContextVar[_Rows] = ContextVar("gramkernels_rows")


@contextmanager
def packed(model: nn.Module, batch: Batch, device: torch.device) -> Iterator[dict[str, Tensor]]:
    """Make the model take a packed batch. Yields the arguments that it then needs."""
    from transformers import AttentionInterface, AttentionMaskInterface

    positions = torch.cat([torch.arange(length) for length in batch.lengths])[None].to(device)
    config = text_config(model)
    if "flash" in config._attn_implementation:  # It finds the documents from their positions.
        yield {"position_ids": positions}
        return
    AttentionInterface.register(_NAME, _attend)
    AttentionMaskInterface.register(_NAME, _mask)
    token = _rows.set(_Rows(batch, config._attn_implementation, device))
    try:
        with replaced([(vars(config), "_attn_implementation_internal", _NAME)]):
            # With a mask given, transformers does not work the packing into its own.
            yield {"position_ids": positions, "attention_mask": torch.ones_like(positions)}
    finally:
        _rows.reset(token)


def _mask(**arguments: Any) -> Any:
    from transformers import AttentionMaskInterface

    rows = _rows.get()
    arguments.update(q_length=rows.longest, kv_length=rows.longest, attention_mask=None)
    return AttentionMaskInterface()[rows.implementation](**arguments)


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    from transformers import AttentionInterface

    rows = _rows.get()
    if rows.implementation == "eager":
        attend = sys.modules[type(module).__module__].eager_attention_forward
    else:
        attend = AttentionInterface()[rows.implementation]
    kwargs.pop("position_ids", None)
    if (length := query.shape[2]) <= rows.longest:  # The general tap has split the row already.
        mask = None if attention_mask is None else attention_mask[..., :length, :length]
        return attend(module, query, key, value, mask, **kwargs)[0], None
    if attention_mask is None and _is_plain(rows, module, query, value, kwargs):
        q, k, v = (t.squeeze(0).transpose(0, 1).float() for t in (query, key, value))
        scale = kwargs.get("scaling") or q.shape[2] ** -0.5
        return causal_attention(q, k, v, rows.cu_seqlens, scale)[None].to(value.dtype), None
    output, _ = attend(module, *map(rows.to_rows, (query, key, value)), attention_mask, **kwargs)
    return rows.from_rows(output), None


def _is_plain(rows: _Rows, module: nn.Module, query: Tensor, value: Tensor, kwargs: Any) -> bool:
    """Whether this is ordinary causal attention that suits the C++ kernel."""
    extras = "position_bias", "softcap", "s_aux", "is_causal"
    return (
        rows.implementation == "sdpa"
        and backend_for(query) == "cpu"
        and getattr(module, "is_causal", True)
        and all(kwargs.get(name) is None for name in extras)
        and query.shape[3] == value.shape[3]
    )
