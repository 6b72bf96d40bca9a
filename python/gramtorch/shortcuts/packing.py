"""Documents are packed in one row, and only attention sees them apart.

Causal attention goes to a kernel that takes the packed row as it is: on a GPU with any window and
cap, and on a CPU without them. For all else, the row is spread into one padded row a document, and
the model's own mask builder and attention function run.
"""

import inspect
import itertools
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, Self

import torch
from torch import Tensor, nn

from gramkernels import backend_for, layers
from gramkernels.memory import to_device
from gramtorch.compat import stock
from gramtorch.compat import transformers as internals
from gramtorch.data.batches import padding_mask
from gramtorch.models.patching import in_this_thread, replaced
from gramtorch.models.structure import setting, text_config, transformer_of
from gramtorch.shortcuts.interface import Scope, Setup, Shortcut

_ATTENTION_LAYERS = {"full_attention", "sliding_attention", "chunked_attention"}
# Settings under which a token's place in the row matters, but only in rows longer than a probe.
_ROW_DEPENDENT = ("attn_temperature_tuning", "expert_capacity", "index_topk")


@dataclass(frozen=True)
class Packing(Shortcut):
    name = "packing"
    model: nn.Module
    fused: bool  # whether causal masks are described to the attention kernel, and not built

    @classmethod
    def applying(cls, scope: Scope) -> Self | None:
        """The model must mix tokens only in attention, which can then be redirected."""
        model = scope.model
        packs = (
            scope.packed
            and internals.can_redirect_attention(transformer_of(model))
            and set(getattr(text_config(model), "layer_types", None) or ()) <= _ATTENTION_LAYERS
            and not any(setting(model, name) for name in _ROW_DEPENDENT)
        )
        return cls(model, scope.fast) if packs else None

    def install(self, setup: Setup, stack: ExitStack) -> Setup:
        batch, config = setup.batch, text_config(self.model)
        if not self.fused and len(batch.pieces) == 1:
            return setup
        if "position_ids" in batch.fields[0]:
            places = batch.field("position_ids")[0]
        else:
            places = torch.cat([torch.arange(length, device="cpu") for length in batch.lengths])
        own, device = internals.attention_of(config), next(self.model.parameters()).device
        positions, rows = to_device(places[None], device), _Rows(setup, own, self.fused)
        if "flash" in own:  # Without the bounds, every layer would wait for the device.
            bounds = to_device(rows.packing.cu_seqlens, device, torch.int32)
            more: dict[str, Any] = {"cu_seq_lens_q": bounds, "cu_seq_lens_k": bounds}
            more |= {"max_length_q": rows.longest, "max_length_k": rows.longest}
        else:  # With a mask given, transformers does not work the packing into its own.
            more, name = {"attention_mask": torch.ones_like(positions)}, f"packed_{id(self.model)}"
            plain = partial(_stock_attention, own), partial(_stock_mask, own)
            stack.callback(_register, name, *plain)
            _register(
                name, in_this_thread(rows.attend, plain[0]), in_this_thread(rows.mask, plain[1])
            )
            stack.enter_context(replaced([internals.with_attention(config, name)]))
        return setup._replace(arguments={**setup.arguments, "position_ids": positions, **more})


def _register(name: str, attend: Callable[..., Any], mask: Callable[..., Any]) -> None:
    from transformers import AttentionInterface, AttentionMaskInterface

    AttentionInterface.register(name, attend)
    AttentionMaskInterface.register(name, mask)


def _stock_attention(name: str, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return internals.attention_function(name, module)(module, *args, **kwargs)


def _stock_mask(name: str, /, **arguments: Any) -> Any:
    from transformers import AttentionMaskInterface

    return AttentionMaskInterface()[name](**arguments)


@dataclass(frozen=True)
class _CausalMask:
    """A causal mask with an optional window. It is built only for a layer that needs the tensor."""

    window: int | None
    tensor: Callable[[], Any]


class _Rows:
    """A packed batch under the attention `implementation`."""

    def __init__(self, setup: Setup, implementation: str, fused: bool) -> None:
        self._setup, self._implementation, self._fused = setup, implementation, fused
        self._pieces, self._tokens = setup.batch.pieces, setup.batch.tokens
        self.longest, self._moved = max(self._pieces), dict[torch.device, list[Tensor]]()
        bounds = torch.tensor([0, *itertools.accumulate(self._pieces)], device="cpu")
        self.packing = layers.Packing(bounds, self._tokens)

    def mask(self, **arguments: Any) -> Any:
        window = arguments.get("local_size")
        arguments.update(q_length=self.longest, kv_length=self.longest, attention_mask=None)
        build = partial(_stock_mask, self._implementation, **arguments)
        if not (self._fused and internals.is_causal_mask(arguments.get("mask_function"), window)):
            return build()
        if self._implementation == "sdpa" and (window is None or window > self.longest):
            return build()  # This is None, unless the model itself needs the tensor.
        return _CausalMask(window, cache(build))

    def attend(
        self,
        module: nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Any,
        **kwargs: Any,
    ) -> tuple[Tensor, None]:
        length, mask = query.shape[2], attention_mask
        kwargs.pop("position_ids", None)
        whole = length == self._tokens  # Otherwise the general tap has split the row already.
        on_kernel = whole and (self._fused or backend_for(query) == "cpu")
        if on_kernel and (limits := self._limits(module, mask, kwargs)) is not None:
            dtype = layers.compute_dtype(value)
            q, k, v = (t.squeeze(0).transpose(0, 1).to(dtype) for t in (query, key, value))
            alike = k.shape == v.shape and k.shape[::2] == q.shape[::2]
            if alike and layers.has_attention_kernel(q, k, **limits):
                scale, attend = kwargs.get("scaling") or q.shape[2] ** -0.5, self._setup.attention
                return attend(module)(q, k, v, self.packing, scale, **limits)[None], None
        mask = mask.tensor() if isinstance(mask, _CausalMask) else mask
        if isinstance(mask, Tensor):
            mask = mask[..., :length, :length].to(query.device)
        heads = map(self._padded, (query, key, value)) if whole else (query, key, value)
        output, _ = _stock_attention(self._implementation, module, *heads, mask, **kwargs)
        return self._moved_rows(output.flatten(0, 1), 1)[None] if whole else output, None

    def _limits(self, module: nn.Module, mask: Any, kwargs: Any) -> dict[str, Any] | None:
        """Return the window and the cap of ordinary causal attention, or None for another kind."""
        if any(kwargs.get(name) is not None for name in ("position_bias", "s_aux", "is_causal")):
            return None
        described = isinstance(mask, _CausalMask)
        window = mask.window if described else None
        if self._implementation == "sdpa":  # It has no cap, and ignores one.
            causal = described or (mask is None and getattr(module, "is_causal", True))
            return {"window": window} if causal else None
        attend = internals.attention_function(self._implementation, module)
        if self._implementation == "eager" and described and stock.is_plain_eager(attend):
            return {"window": window, "cap": kwargs.get("softcap") if _takes_cap(attend) else None}
        return None

    def _padded(self, heads: Tensor) -> Tensor:
        """(1, heads, tokens, d) to (documents, heads, longest, d)."""
        tokens = self._moved_rows(heads.squeeze(0).transpose(0, 1), 0)
        return tokens.unflatten(0, (len(self._pieces), self.longest)).transpose(1, 2)

    def _moved_rows(self, tokens: Tensor, way: int) -> Tensor:
        """Pad the texts for way 0, and remove that padding for way 1.

        Padding repeats a text's last token, which a causal mask hides from the real ones.
        """
        if len(self._pieces) * self.longest == self._tokens:
            return tokens
        if tokens.device not in self._moved:
            real = padding_mask(self._pieces).flatten()
            both = real.cumsum(0) - 1, real.nonzero()[:, 0]
            self._moved[tokens.device] = [to_device(indices, tokens.device) for indices in both]
        return tokens.index_select(0, self._moved[tokens.device][way])


@cache
def _takes_cap(attend: Any) -> bool:
    return "softcap" in inspect.signature(attend).parameters
