"""Shortcut: documents packed in one row, which only attention sees apart.

Causal attention goes to a kernel that takes the packed row as it is: on a GPU with any window and
cap, and on a CPU without them. For all else, the row is spread into one padded row a document, and
the model's own mask builder and attention function run.
"""

import inspect
import itertools
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from gramkernels import backend_for
from gramkernels.layers import Packing, causal_attention, compute_dtype, has_attention_kernel
from gramkernels.memory import to_device
from gramtorch.data.batches import Batch, padding_mask
from gramtorch.models import stock
from gramtorch.models.patching import replaced
from gramtorch.models.structure import setting, text_config, transformer_of
from gramtorch.passes.prefixes import Sharing

_NAME = "gramkernels_packed_"
_ATTENTION_LAYERS = {"full_attention", "sliding_attention", "chunked_attention"}
# Settings under which a token's place in the row matters, but only in rows longer than a probe.
_ROW_DEPENDENT = ("attn_temperature_tuning", "expert_capacity", "index_topk")


def can_pack(model: nn.Module) -> bool:
    """Return whether the model mixes tokens only in attention, which packing can redirect."""
    transformer, config = transformer_of(model), text_config(model)
    return (
        transformer is not None
        and transformer.is_backend_compatible()
        and set(getattr(config, "layer_types", None) or ()) <= _ATTENTION_LAYERS
        and not any(setting(model, name) for name in _ROW_DEPENDENT)
    )


class _Rows:
    """A packed batch, and the moves between its one row and a padded row per text.

    If `fused`, its causal masks are described to the attention kernel, and not built.
    """

    def __init__(
        self, batch: Batch, implementation: str, fused: bool, sharing: Sharing | None
    ) -> None:
        self.batch, self.implementation, self.fused = batch, implementation, fused
        self.sharing = sharing
        self.count, self.longest = len(batch.pieces), max(batch.pieces)
        self.packing = Packing(_bounds(batch), batch.tokens)
        self._even = self.count * self.longest == batch.tokens
        self._moved: dict[torch.device, list[Tensor]] = {}

    def to_rows(self, heads: Tensor) -> Tensor:
        """(1, heads, tokens, d) to (documents, heads, longest, d)."""
        tokens = heads.squeeze(0).transpose(0, 1)
        if not self._even:
            tokens = tokens.index_select(0, self._indices(tokens.device)[0])
        return tokens.unflatten(0, (self.count, self.longest)).transpose(1, 2)

    def from_rows(self, output: Tensor) -> Tensor:
        """(documents, longest, heads, d) to (1, tokens, heads, d)."""
        tokens = output.flatten(0, 1)
        if not self._even:
            tokens = tokens.index_select(0, self._indices(tokens.device)[1])
        return tokens[None]

    def _indices(self, device: torch.device) -> list[Tensor]:
        """Return the indices that pad the texts, and those that remove the padding.

        Padding repeats a text's last token, which a causal mask hides from the real ones.
        """
        if device not in self._moved:
            real = padding_mask(self.batch.pieces).flatten()
            both = real.cumsum(0) - 1, real.nonzero()[:, 0]
            self._moved[device] = [to_device(indices, device) for indices in both]
        return self._moved[device]


def _bounds(batch: Batch) -> Tensor:
    return torch.tensor([0, *itertools.accumulate(batch.pieces)], device="cpu")


_rows: ContextVar[_Rows] = ContextVar("gramkernels_rows")


@contextmanager
def packed(
    model: nn.Module, batch: Batch, device: torch.device, *, fused: bool, sharing: Sharing | None
) -> Iterator[dict[str, Any]]:
    """Make the model take a packed batch. Yields the arguments that it then needs."""
    from transformers import AttentionInterface, AttentionMaskInterface

    if "position_ids" in batch.fields[0]:
        places = batch.field("position_ids")[0]
    else:
        places = torch.cat([torch.arange(length, device="cpu") for length in batch.lengths])
    positions, config = to_device(places[None], device), text_config(model)
    if "flash" in config._attn_implementation:  # Without the bounds, every layer would wait.
        bounds, longest = to_device(_bounds(batch), device, torch.int32), max(batch.pieces)
        sides = {"cu_seq_lens_q": bounds, "cu_seq_lens_k": bounds}
        yield {"position_ids": positions, "max_length_q": longest, "max_length_k": longest} | sides
        return
    # Another model may share the configuration. In its thread, the name stands for the old one.
    own = config._attn_implementation
    AttentionInterface.register(name := _NAME + own.encode().hex(), partial(_attend, own))
    AttentionMaskInterface.register(name, partial(_mask, own))
    token = _rows.set(_Rows(batch, own, fused, sharing))
    try:
        with replaced([(vars(config), "_attn_implementation_internal", name)]):
            # With a mask given, transformers does not work the packing into its own.
            yield {"position_ids": positions, "attention_mask": torch.ones_like(positions)}
    finally:
        _rows.reset(token)


class _CausalMask:
    """A causal mask with an optional window. It is built only for a layer that needs the tensor."""

    def __init__(self, arguments: dict[str, Any], window: int | None) -> None:
        self._arguments, self.window = arguments, window

    @cached_property
    def tensor(self) -> Any:
        return _build(self._arguments)


def _build(arguments: dict[str, Any]) -> Any:
    from transformers import AttentionMaskInterface

    return AttentionMaskInterface()[_rows.get().implementation](**arguments)


def _mask(implementation: str, **arguments: Any) -> Any:
    from transformers import AttentionMaskInterface, masking_utils

    if (rows := _rows.get(None)) is None:
        return AttentionMaskInterface()[implementation](**arguments)
    window = arguments.get("local_size")
    arguments.update(q_length=rows.longest, kv_length=rows.longest, attention_mask=None)
    if not rows.fused:
        return _build(arguments)
    causal = masking_utils.causal_mask_function
    if window is not None:
        causal = masking_utils.sliding_window_causal_mask_function(window)
    if not stock.same_closure(arguments.get("mask_function"), causal):
        return _build(arguments)
    if rows.implementation == "sdpa" and (window is None or window > rows.longest):
        return _build(arguments)  # This is None, unless the model itself needs the tensor.
    return _CausalMask(arguments, window)


def _attend(
    implementation: str,
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    **kwargs: Any,
) -> tuple[Tensor, Any]:
    from transformers import AttentionInterface

    if implementation == "eager":
        attend = sys.modules[type(module).__module__].eager_attention_forward
    else:
        attend = AttentionInterface()[implementation]
    if (rows := _rows.get(None)) is None:
        return attend(module, query, key, value, attention_mask, **kwargs)
    length = query.shape[2]
    kwargs.pop("position_ids", None)
    whole = length == rows.batch.tokens  # Otherwise the general tap has split the row already.
    on_kernel = whole and (rows.fused or backend_for(query) == "cpu")
    if on_kernel and (limits := _limits(rows, attend, module, attention_mask, kwargs)) is not None:
        dtype = compute_dtype(value)
        q, k, v = (t.squeeze(0).transpose(0, 1).to(dtype) for t in (query, key, value))
        if (
            k.shape == v.shape
            and k.shape[::2] == q.shape[::2]
            and has_attention_kernel(q, k, **limits)
        ):
            scale = kwargs.get("scaling") or q.shape[2] ** -0.5
            # A GPU's kernel computes every row, since its backward pass needs their sums.
            copies = rows.sharing and rows.sharing.has(module) and backend_for(q) == "cpu"
            sharing = rows.sharing if copies else None
            known = sharing.shared if sharing else None
            output = causal_attention(q, k, v, rows.packing, scale, known=known, **limits)
            if sharing:
                sharing.fill(module, output)
            return output[None], None
    mask = attention_mask.tensor if isinstance(attention_mask, _CausalMask) else attention_mask
    if isinstance(mask, Tensor):
        mask = mask[..., :length, :length].to(query.device)
    if not whole:
        return attend(module, query, key, value, mask, **kwargs)[0], None
    output, _ = attend(module, *map(rows.to_rows, (query, key, value)), mask, **kwargs)
    return rows.from_rows(output), None


def _limits(
    rows: _Rows, attend: Any, module: nn.Module, mask: Any, kwargs: dict[str, Any]
) -> dict[str, Any] | None:
    """Return the window and the cap of ordinary causal attention, or None for another kind."""
    if any(kwargs.get(name) is not None for name in ("position_bias", "s_aux", "is_causal")):
        return None
    described = isinstance(mask, _CausalMask)
    window = mask.window if described else None
    if rows.implementation == "sdpa":  # It has no cap, and ignores one.
        causal = described or (mask is None and getattr(module, "is_causal", True))
        return {"window": window} if causal else None
    if rows.implementation == "eager" and described and stock.is_plain_eager(attend):
        return {"window": window, "cap": kwargs.get("softcap") if _takes_cap(attend) else None}
    return None


@cache
def _takes_cap(attend: Any) -> bool:
    return "softcap" in inspect.signature(attend).parameters
