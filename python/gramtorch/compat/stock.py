"""Recognises the layers that transformers repeats, under other names, in most decoder families."""

import functools
import inspect
from collections.abc import Callable
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import nn

from gramkernels import use_backend
from gramkernels.layers import ACTIVATIONS, rotate
from gramtorch.compat import looked_up


class Norm(NamedTuple):
    eps: float
    offset: float  # added to the weight
    promotes: bool  # whether the result takes the wider of the input's and the weight's types


def norm_of(module: Any) -> Norm | None:
    """Return the settings of an RMS norm over the last dimension, or None for any other module."""
    kind: Any = type(module)
    if _is_like(kind, "llama", "LlamaRMSNorm") and hasattr(module, "variance_epsilon"):
        return Norm(module.variance_epsilon, 0.0, True)
    if _is_like(kind, "olmo2", "Olmo2RMSNorm") and hasattr(module, "variance_epsilon"):
        return Norm(module.variance_epsilon, 0.0, False)
    if _is_like(kind, "gemma", "GemmaRMSNorm") and _is_like(kind, "gemma", "GemmaRMSNorm", "_norm"):
        return Norm(module.eps, 1.0, False)
    return None


def gate_of(module: Any) -> tuple[str, bool] | None:
    """Return a gated MLP's activation, and whether one layer makes both the gates and the ups."""
    kind: Any = type(module)
    if _is_like(kind, "llama", "LlamaMLP"):
        function, joined = module.act_fn, False
    elif _is_like(kind, "phi3", "Phi3MLP"):
        function, joined = module.activation_fn, True
    else:
        return None
    name = activation_of(function)
    return None if name is None else (name, joined)


def activation_of(function: Any) -> str | None:
    """Return the key in `ACTIVATIONS` of the function that a stock module computes, if any."""
    home = type(function).__module__
    if not home.startswith(("transformers.activations", "torch.nn.")) or function.state_dict():
        return None
    if function._forward_hooks or function._forward_pre_hooks:
        return None
    points = torch.linspace(-5, 5, 41, dtype=torch.float64, device="cpu") ** 3
    found = function(points.clone())
    for name, known in ACTIVATIONS.items():
        if torch.allclose(found, known(points), rtol=1e-8, atol=1e-8):
            return name
    return None


@functools.cache
def rotary_of(kind: type[nn.Module]) -> Callable[..., Any] | None:
    """Return the `apply_rotary_pos_emb` that a class calls, if it rotates as Llama's does."""
    forward = inspect.unwrap(kind.forward)
    if not _is_transformers(forward) or "apply_rotary_pos_emb" not in forward.__code__.co_names:
        return None
    function = forward.__globals__.get("apply_rotary_pos_emb")
    generator = torch.Generator().manual_seed(0)
    q, k, cos, sin = torch.randn(4, 5, 3, 8, generator=generator, device="cpu")
    cos, sin = cos[:, 0], sin[:, 0]
    try:
        found = function(q.transpose(0, 1)[None], k.transpose(0, 1)[None], cos[None], sin[None])
        with use_backend("reference"):
            pairs = [(own, rotate(x, cos, sin)) for own, x in zip(found, (q, k), strict=True)]
        same = all(torch.allclose(own[0].transpose(0, 1), ours, atol=1e-5) for own, ours in pairs)
    except (TypeError, ValueError, RuntimeError, IndexError):  # It has another signature.
        return None
    return function if same else None


@functools.cache
def is_plain_eager(function: Any) -> bool:
    """Return whether an eager attention function is Llama's, or Gemma 2's, which adds a cap."""
    names = "llama", "gemma2"
    return any(_same_code(function, _stock(name, "eager_attention_forward")) for name in names)


def _is_transformers(function: Any) -> bool:
    return isinstance(function, FunctionType) and function.__module__.startswith("transformers.")


@functools.cache
def _is_like(kind: type, family: str, name: str, method: str = "forward") -> bool:
    own = getattr(kind, method, None)
    suits = name.endswith("MLP") == ("MLP" in kind.__name__)  # This spares imports.
    if not (suits and _is_transformers(own) and kind.__name__.endswith(("Norm", "MLP"))):
        return False
    return _same_code(own, getattr(_stock(family, name), method, None))


def _stock(family: str, name: str) -> Any:
    return looked_up(f"transformers.models.{family}.modeling_{family}", name)


def _same_code(first: Any, second: Any) -> bool:
    if not (inspect.isfunction(first) and inspect.isfunction(second)):
        return False
    ours, theirs = first.__code__, second.__code__
    fields = "co_code", "co_names", "co_consts"
    same = all(getattr(ours, field) == getattr(theirs, field) for field in fields)
    return same and not hasattr(first, "__wrapped__")
