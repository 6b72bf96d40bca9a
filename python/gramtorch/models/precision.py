"""Runs a model that is stored in 16 bits as its float32 copy would run, with no such copy made."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from gramtorch.compat.accelerate import without_autocast
from gramtorch.compat.transformers import attention_of, with_attention
from gramtorch.models import flags, structure
from gramtorch.models.patching import forwards, replaced

Changes = list[tuple[Any, str, Any]]

_aten = torch.ops.aten
_LOOKUPS = _aten.embedding.default, _aten.index.Tensor, _aten.index_select.default


class Upcast(Tensor):
    """A frozen 16-bit weight that passes for float32. Each op converts it, and keeps no copy."""

    stored: Tensor
    __torch_function__: Any = torch._C._disabled_torch_function_impl

    def __new__(cls, stored: Tensor) -> "Upcast":
        self = Tensor._make_wrapper_subclass(
            cls,
            stored.shape,
            stored.stride(),
            stored.storage_offset(),
            dtype=torch.float32,
            device=stored.device,
        )
        self.stored = stored
        return self

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if args and isinstance(args[0], Upcast):
            if op._schema.is_mutable:
                raise RuntimeError(
                    f"precision: the model changes a frozen weight in place, in {op}"
                )
            if op.is_view and op is not _aten.view.dtype:
                return pytree.tree_map_only(Tensor, Upcast, op(args[0].stored, *args[1:], **kwargs))
            if op in _LOOKUPS:
                return op(args[0].stored, *args[1:], **kwargs).float()
        args, kwargs = pytree.tree_map_only(Upcast, lambda w: w.stored.float(), (args, kwargs))
        return op(*args, **kwargs)


def stored(tensor: Tensor) -> Tensor:
    """Return the 16-bit tensor behind an `Upcast` one, or else the tensor itself."""
    return tensor.stored if isinstance(tensor, Upcast) else tensor


@contextmanager
def at_precision(model: nn.Module, copies: Changes | None) -> Iterator[None]:
    """With `float32_copies`, the model computes as `model.float()` would, with no autocast or TF32.

    Either way it leaves the autocast that accelerate has left around a model that it has trained.
    """
    with ExitStack() as stack:
        stack.enter_context(forwards({model: own} if (own := without_autocast(model)) else {}))
        if copies is not None:
            stack.enter_context(replaced(copies))
            if "flash" in attention_of(
                config := structure.text_config(model)
            ):  # It has no float32.
                stack.enter_context(replaced([with_attention(config, "eager")]))
            for device in {param.device.type for param in model.parameters()} - {"meta"}:
                stack.enter_context(torch.autocast(device, enabled=False))
            stack.enter_context(flags.without_tf32(model))
        yield


def can_upcast(model: nn.Module) -> bool:
    return all(map(_is_plain, model.parameters()))


def _is_plain(param: Tensor) -> bool:
    return type(param) is nn.Parameter and param.is_floating_point() and param.itemsize >= 2


@torch.inference_mode(False)
def float32_copies(model: nn.Module) -> Changes:
    """Frozen matrices stay in 16 bits. Trainable parameters, vectors and buffers get copies."""
    for name, param in model.named_parameters():
        if not _is_plain(param):
            raise ValueError(
                f"precision: expected plain 16-bit or float32 weights, got {name}, which is "
                "quantised or sharded. Leave `precision` out for such a model."
            )
    changes: Changes = []
    copies: dict[Tensor, Tensor] = {}  # Tied weights stay tied.
    for module in model.modules():
        for slots in module._parameters, module._buffers:
            for name, tensor in slots.items():
                if tensor is not None and tensor.dtype in (torch.bfloat16, torch.float16):
                    if tensor not in copies:
                        copies[tensor] = _upcast(tensor)
                    changes.append((slots, name, copies[tensor]))
    return changes


def _upcast(tensor: Tensor) -> Tensor:
    if not isinstance(tensor, nn.Parameter):
        return tensor.float()
    if tensor.requires_grad or tensor.ndim < 2:
        return nn.Parameter(tensor.detach().float(), tensor.requires_grad)
    return Upcast(tensor.detach())
