"""Patches a model for a call, and keeps what calls find out about it until the model changes."""

import operator
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import partial
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor, nn

from gramkernels import backend_for
from gramkernels.layers import allows_tf32, compute_dtype
from gramtorch.compat.transformers import settings_in
from gramtorch.files.digests import checksum
from gramtorch.models import patching, structure
from gramtorch.models.precision import at_precision, float32_copies
from gramtorch.passes.calling import Caller
from gramtorch.passes.losses import Loss
from gramtorch.passes.options import Settings

_CONTAINERS = {dict, OrderedDict, list, set}


class Findings(dict[Hashable, Any]):
    """What is known about one model under one loss, such as the self-check's verdicts."""

    def recall[T](self, key: Hashable, find: Callable[[], T]) -> T:
        if key not in self:
            self[key] = find()
        return self[key]


class _Block:
    """The findings of a `prepared` block, which last for as long as its model stays the same."""

    def __init__(self) -> None:
        self._findings, self._objects, self._values = Findings(), list[object](), object()

    def findings(self, model: nn.Module) -> Findings:
        objects, values = _state(model)
        same = len(objects) == len(self._objects) and all(map(operator.is_, objects, self._objects))
        if not (same and values == self._values):
            self._findings, self._objects, self._values = Findings(), objects, values
        return self._findings


_blocks: ContextVar[Mapping[nn.Module, _Block]] = ContextVar(
    "gramkernels_blocks", default=MappingProxyType({})
)


@contextmanager
def prepared[Model: nn.Module](model: Model) -> Iterator[Model]:
    """Let the calls inside the block share one preparation of the model, and one self-check.

    An index is also checked against the model only once. Between calls the model has no patches, so
    you may use it or change it. Each call reads the weights once to see whether they have changed,
    and prepares the model again if they, its modules, its hooks or its configuration have.
    """
    token = _blocks.set({structure.unwrap(model): _Block(), **_blocks.get()})
    try:
        yield model
    finally:
        _blocks.reset(token)


@contextmanager
def patched(model: nn.Module, settings: Settings) -> Iterator[tuple[Loss, Findings]]:
    """Patch the model for one call, and yield its loss and the findings about that."""
    structure.check_unsharded(model)
    with patching.reserved(model), ExitStack() as stack:
        known = block.findings(model) if (block := _blocks.get().get(model)) else Findings()
        like = next(model.parameters())
        functions = settings.loss_fn, settings.query_loss_fn
        mode = settings.scoring[:2], settings.precision, settings.averages, settings.dpo_beta
        kernels = backend_for(like), compute_dtype(like), allows_tf32(like.device)
        names = (own if isinstance(own, Hashable) else id(own) for own in functions)
        # The entry holds the functions, so that their ids cannot pass to others.
        findings, _ = known.recall((*mode, *kernels, *names), lambda: (Findings(), functions))
        stack.enter_context(patching.with_own_configurations(model))
        if settings.scoring.layers:
            stack.enter_context(patching.frozen(model))
        upcast = partial(float32_copies, model)
        stack.enter_context(
            at_precision(model, findings.recall("copies", upcast) if settings.precision else None)
        )
        stack.enter_context(patching.in_gradient_mode(model))
        yield Loss(findings.recall("caller", partial(Caller, model)), settings), findings


def _state(model: nn.Module) -> tuple[list[object], object]:
    """Return the objects that a model is made of, and the values that may change within those.

    A write through `.data` leaves no trace on a tensor, so every weight is read.
    """
    objects: list[object] = []
    tensors: list[Tensor | None] = []
    configs = {}
    for module in structure.modules(model):
        own = vars(module)
        objects += type(module), *own.values()
        for value in own.values():
            if type(value) in _CONTAINERS and value:
                objects += (*value, *value.values()) if isinstance(value, dict) else value
        tensors += *module._parameters.values(), *module._buffers.values()
        configs[id(own.get("config"))] = own.get("config")
    present = [tensor for tensor in dict.fromkeys(tensors) if tensor is not None]
    kinds = [(own.requires_grad, [*(own._backward_hooks or ())]) for own in present]
    with torch.no_grad():
        return objects, (kinds, list(map(settings_in, configs.values())), checksum(present))
