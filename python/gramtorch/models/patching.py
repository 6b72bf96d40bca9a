"""Temporary changes to a user's model. Each is undone on the way out, also after an error."""

import copy
import inspect
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import cache, partial
from threading import get_ident
from typing import Any

import torch
from torch import nn

from gramkernels.memory import small_caches
from gramtorch.compat import loaded_class
from gramtorch.compat.accelerate import forward_name
from gramtorch.models import flags, structure

_ABSENT = object()
_REPACKS = "support_avx512bf16_for_cpu"


_Undo = list[tuple[MutableMapping[str, Any], str, Any]]
# What is still to be undone in this thread's job. Ctrl-C can keep a context from ever exiting.
_open: ContextVar[list[_Undo] | None] = ContextVar("gramkernels_patches", default=None)
_turns = threading.Condition()
_owners: dict[int, int] = {}  # the thread that has borrowed each module, both by id


@contextmanager
def replaced(changes: Iterable[tuple[MutableMapping[str, Any], str, Any]]) -> Iterator[None]:
    """Set mapping[key] = value for each change, and restore the old entries afterwards."""
    before: _Undo = []
    if (pending := _open.get()) is not None:
        while pending and not pending[-1]:
            pending.pop()
        pending.append(before)
    try:
        for mapping, key, value in changes:
            before.append((mapping, key, mapping.get(key, _ABSENT)))
            mapping[key] = value
        yield
    finally:
        # Any later patch that Ctrl-C has left open may lie on top of one of these.
        place = next((i for i, own in enumerate(pending or ()) if own is before), None)
        _undo([before] if pending is None or place is None else pending[place:])


def _undo(records: list[_Undo]) -> None:
    """Restore all the records, the latest first. Ctrl-C waits until that is done."""
    try:
        for record in reversed(records):
            while record:
                mapping, key, value = record[-1]
                if value is not _ABSENT:
                    mapping[key] = value
                elif key in mapping:
                    del mapping[key]
                record.pop()
    except KeyboardInterrupt:
        _undo(records)
        raise


@contextmanager
def reserved(model: nn.Module) -> Iterator[None]:
    """Wait until no other thread's job uses these modules, and remove every patch afterwards."""
    modules, me = set(map(id, structure.modules(model))), get_ident()
    pending: list[_Undo] = []
    taken, token = set[int](), _open.set(pending)
    try:
        with _turns:
            _turns.wait_for(lambda: all(_owners.get(own, me) == me for own in modules))
            taken = modules - _owners.keys()
            _owners.update(dict.fromkeys(taken, me))
        yield
    finally:
        try:
            _undo(pending)
            _open.reset(token)
        finally:
            with _turns:
                for own in taken:
                    _owners.pop(own, None)
                _turns.notify_all()


def in_this_thread(ours: Callable[..., Any], theirs: Callable[..., Any]) -> Callable[..., Any]:
    """Return a function that calls `ours` in this thread, and `theirs` in any other."""
    owner = get_ident()

    def dispatch(*args: Any, **kwargs: Any) -> Any:
        return (ours if get_ident() == owner else theirs)(*args, **kwargs)

    dispatch.__wrapped__ = theirs  # type: ignore[attr-defined]  # `generate` reads its signature.
    return dispatch


def forwards(functions: Mapping[nn.Module, Callable[..., Any]]) -> Any:
    """Return a context in which these modules have another `forward` in this thread.

    Their hooks still run, and so do those of a device map.
    """
    return replaced(
        (vars(m), name := forward_name(m), in_this_thread(function, getattr(m, name)))
        for m, function in functions.items()
    )


@contextmanager
def hooks(functions: Mapping[nn.Module, Callable[..., Any]]) -> Iterator[None]:
    """Give each module a forward hook that runs only in this thread."""
    with ExitStack() as stack:
        for module, hook in functions.items():
            stack.enter_context(module.register_forward_hook(in_this_thread(hook, lambda *_: None)))
        yield


def own_forward(module: nn.Module) -> Callable[..., Any]:
    """Return the function that `forwards` would replace."""
    return getattr(module, forward_name(module))


def is_patched(module: nn.Module) -> bool:
    """Return whether something other than a device map has replaced the module's forward."""
    if "forward" not in vars(module):
        return False
    return getattr(own_forward(module), "__func__", None) is not type(module).forward


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Put the model in eval mode, in which it must stay differentiable.

    On some CPUs, bitsandbytes would repack a 4-bit layer for good, to a form with no gradient.
    """
    modules = structure.modules(model)
    changes = [(vars(module), "training", False) for module in modules if module.training]
    four_bit: list[Any] = [module for module in modules if _REPACKS in vars(module)]
    with ExitStack() as stack:
        stack.enter_context(replaced(changes + [(vars(m), _REPACKS, False) for m in four_bit]))
        for module in four_bit:
            if getattr(module.weight.quant_state, "packing_format_for_cpu", False):
                stack.enter_context(module.register_forward_pre_hook(_refuse_gradients))
        yield


def _refuse_gradients(module: nn.Module, args: Any) -> None:
    if args[0].requires_grad:
        raise ValueError(
            "model: expected 4-bit layers with a gradient, got some that bitsandbytes has repacked "
            "for inference on this CPU. Load the model again, and pass it before it generates."
        )


@contextmanager
def keeping_flags(model: nn.Module) -> Iterator[None]:
    """Restore each `requires_grad`, which PEFT sets whenever it switches adapters."""
    flags = {param: param.requires_grad for param in structure.parameters(model)}
    try:
        yield
    finally:
        for param, flag in flags.items():
            param.requires_grad_(flag)


@contextmanager
def frozen(model: nn.Module) -> Iterator[None]:
    """Let no parameter require a gradient until the context ends."""
    with keeping_flags(model):
        for param in structure.parameters(model):
            param.requires_grad_(False)
        yield


def has_hooks(module: nn.Module) -> bool:
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
    )


def with_own_configurations(model: nn.Module) -> Any:
    """Return a context in which the model has copies of its configurations, which may change.

    Another model may share the originals.
    """
    kind, copies = loaded_class("transformers.configuration_utils", "PreTrainedConfig"), {}  # type: ignore[var-annotated]
    holders = (
        own for own in map(vars, structure.modules(model)) if isinstance(own.get("config"), kind)
    )
    return replaced((own, "config", copy.deepcopy(own["config"], copies)) for own in holders)


@cache
def _takes_use_cache(kind: Any) -> bool:
    return "use_cache" in inspect.signature(kind.forward).parameters


def _uncached(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return forward(*args, **kwargs | {"use_cache": kwargs.get("use_cache") or False})


@contextmanager
def in_gradient_mode(model: nn.Module) -> Iterator[None]:
    """Put the model in eval mode with no `.grad`, and turn autograd on, until the context ends."""
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        # Backward passes stay on this thread, where `use_backend` holds.
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        stack.enter_context(evaluating(model))
        # A key-value cache is state that the documents of a batch would share.
        caching = (m for m in structure.transformers_in(model) if _takes_use_cache(m.__class__))
        stack.enter_context(forwards({m: partial(_uncached, own_forward(m)) for m in caching}))
        stack.enter_context(small_caches())
        stack.enter_context(flags.for_passes(model))
        # Autocast may hold copies of the weights that were made with no graph.
        torch.clear_autocast_cache()
        stack.callback(torch.clear_autocast_cache)
        for param in (param for param in structure.parameters(model) if param.requires_grad):
            stack.callback(setattr, param, "grad", param.grad)
            param.grad = None
            # Such a hook may step an optimizer.
            if hooks := param._post_accumulate_grad_hooks:
                stack.callback(hooks.update, dict(hooks))
                hooks.clear()
        yield
