"""Fused norms, rotary embeddings and gates take the place of transformers' own.

Every module is still called, so its hooks run. A layer that is not recognised runs as it is.
The backward pass of a norm or a gate needs that layer's inputs, and its output is quick to make
again. So the next linear layer keeps those inputs too, which spares a third of the activations.
"""

import weakref
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from types import CellType, FunctionType, MethodType
from typing import Any, Self

import torch
from torch import Tensor, nn

from gramkernels.layers import ACTIVATIONS, gated, rms_norm, rotate
from gramtorch.compat import stock
from gramtorch.models.patching import forwards, is_patched
from gramtorch.shortcuts.interface import Recipe, Scope, Setup, Shortcut

Forwards = dict[nn.Module, Callable[..., Any]]


class _Latest:
    """How the latest output of a norm or a gate in one pass was made."""

    def __init__(self) -> None:
        self._made: tuple[Callable[[], Tensor | None], int, Recipe] | None = None

    def make(self, function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        output = function(*inputs)
        if output.requires_grad and output.ndim > 1:
            recipe = function, [x.detach() for x in inputs]
            self._made = weakref.ref(output, self._drop), output._version, recipe
        return output

    def recipe(self, x: Tensor) -> Recipe | None:
        made = self._made
        return made[2] if made and made[0]() is x and made[1] == x._version else None

    def _drop(self, output: object) -> None:
        self._made = None


@dataclass(frozen=True)
class FusedLayers(Shortcut):
    name = "fused layers"
    makers: Forwards  # Each of these takes a `_Latest` first.
    others: Forwards

    @classmethod
    def applying(cls, scope: Scope) -> Self | None:
        found = _recognised(scope.model) if scope.fast else ({}, {})
        return cls(*found) if any(found) else None

    def install(self, setup: Setup, stack: ExitStack) -> Setup:
        latest = _Latest()
        makers = {module: partial(own, latest) for module, own in self.makers.items()}
        stack.enter_context(forwards(self.others | makers))
        return setup._replace(recipe=latest.recipe)


def _recognised(model: nn.Module) -> tuple[Forwards, Forwards]:
    makers: Forwards = {}
    found: Forwards = {}
    rewritten: dict[type, FunctionType] = {}
    module: Any
    for module in model.modules():
        kind: Any = type(module)
        if not kind.__module__.startswith("transformers.") or is_patched(module):
            continue
        if norm := stock.norm_of(module):
            if not module.weight.requires_grad:
                makers[module] = partial(_norm, module, norm)
        elif gate := stock.gate_of(module):
            makers[module] = partial(_mlp, module, *gate)
        elif kind.__name__ == "NewGELUActivation" and (name := stock.activation_of(module)):
            found[module] = ACTIVATIONS[name]  # GPT-2's own takes eight steps.
        elif own := stock.rotary_of(kind):
            if kind not in rewritten:
                names = {"apply_rotary_pos_emb": partial(_rotary, own)}
                rewritten[kind] = _with_globals(kind.forward, names)
            found[module] = MethodType(rewritten[kind], module)
    return makers, found


def _norm(module: Any, norm: stock.Norm, latest: _Latest, x: Tensor) -> Tensor:
    weight = module.weight
    y = latest.make(partial(rms_norm, weight=weight, eps=norm.eps, offset=norm.offset), x)
    return y.to(torch.result_type(x, weight)) if norm.promotes and x.dtype != weight.dtype else y


def _mlp(module: Any, activation: str, joined: bool, latest: _Latest, x: Tensor) -> Tensor:
    if joined:
        gates, ups = module.gate_up_proj(x).chunk(2, -1)
    else:
        gates, ups = module.gate_proj(x), module.up_proj(x)
    return module.down_proj(latest.make(partial(gated, activation=activation), gates, ups))


def _rotary(own: Callable[..., Any], *args: Tensor, **kwargs: Any) -> Any:
    """Rotate with the kernel, which takes q and k as one row (1, heads, tokens, d)."""
    if kwargs or len(args) != 4 or any(x.ndim != 4 or len(x) != 1 for x in args[:2]):
        return own(*args, **kwargs)
    q, k, cos, sin = args
    if not cos.shape == sin.shape == (1, *q.shape[2:]) == (1, *k.shape[2:]):
        return own(*args)
    cos, sin = cos[0], sin[0]
    return tuple(
        rotate(x.squeeze(0).transpose(0, 1), cos, sin).transpose(0, 1)[None] for x in (q, k)
    )


def _holds(cell: CellType, value: Any) -> bool:
    return cell != CellType() and cell.cell_contents is value


def _with_globals(function: Any, names: dict[str, Any]) -> FunctionType:
    """Copy a function, with its decorators, so that it finds other values under these names."""
    cells = function.__closure__
    if inner := getattr(function, "__wrapped__", None):
        cells = cells and tuple(
            CellType(_with_globals(inner, names)) if _holds(cell, inner) else cell for cell in cells
        )
    scope = function.__globals__ if inner else function.__globals__ | names
    copy = FunctionType(function.__code__, scope, function.__name__, function.__defaults__, cells)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy
