"""Shortcut: fused norms, rotary embeddings and gates in place of transformers' own.

Every module is still called, so its hooks run. A layer that is not recognised runs as it is.
"""

from collections.abc import Callable
from functools import partial
from types import CellType, FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn

from gramkernels.layers import ACTIVATIONS, gated, rms_norm, rotate
from gramtorch.models import stock
from gramtorch.models.patching import is_patched
from gramtorch.passes.recipes import made_by

Forwards = dict[nn.Module, Callable[..., Any]]


def fused_layers(model: nn.Module) -> Forwards:
    found: Forwards = {}
    rewritten: dict[type, FunctionType] = {}
    module: Any
    for module in model.modules():
        kind: Any = type(module)
        if not kind.__module__.startswith("transformers.") or is_patched(module):
            continue
        if norm := stock.norm_of(module):
            if not module.weight.requires_grad:
                found[module] = partial(_norm, module, norm)
        elif gate := stock.gate_of(module):
            found[module] = partial(_mlp, module, *gate)
        elif kind.__name__ == "NewGELUActivation" and (name := stock.activation_of(module)):
            found[module] = ACTIVATIONS[name]  # GPT-2's own takes eight steps.
        elif own := stock.rotary_of(kind):
            if kind not in rewritten:
                names = {"apply_rotary_pos_emb": partial(_rotary, own)}
                rewritten[kind] = _with_globals(kind.forward, names)
            found[module] = MethodType(rewritten[kind], module)
    return found


def _norm(module: Any, norm: stock.Norm, x: Tensor) -> Tensor:
    weight = module.weight
    y = made_by(partial(rms_norm, weight=weight, eps=norm.eps, offset=norm.offset), x)
    return y.to(torch.result_type(x, weight)) if norm.promotes and x.dtype != weight.dtype else y


def _mlp(module: Any, activation: str, joined: bool, x: Tensor) -> Tensor:
    if joined:
        gates, ups = module.gate_up_proj(x).chunk(2, -1)
    else:
        gates, ups = module.gate_proj(x), module.up_proj(x)
    return module.down_proj(made_by(partial(gated, activation=activation), gates, ups))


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
