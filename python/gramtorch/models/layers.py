"""Recognises linear layers, and finds those that the tracing score reads."""

import itertools
import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from gramkernels.layers import Weight
from gramtorch.compat import peft
from gramtorch.models import structure
from gramtorch.models.interface import interface_of
from gramtorch.models.patching import has_hooks, hooks, is_patched
from gramtorch.models.precision import Upcast, stored

_ATTENTION = re.compile("attention|attn", re.IGNORECASE)


def shape_of(layer: Any) -> tuple[int, int] | None:
    """Return (d_out, d_in) of a linear layer, be it adapted or quantised, and None of another."""
    if structure.is_conv1d(layer):
        return layer.nf, layer.nx
    shape: Any = getattr(layer, "out_features", None), getattr(layer, "in_features", None)
    return shape if all(isinstance(size, int) and size > 0 for size in shape) else None


def is_plain_linear(module: Any) -> bool:
    """Return whether the module computes x @ W.T + bias from its own ordinary parameters."""
    if not structure.is_stock_linear(module.__class__) or is_patched(module) or module._modules:
        return False
    params = {name: param for name, param in module._parameters.items() if param is not None}
    return params.keys() == ({"weight"} if module.bias is None else {"weight", "bias"}) and all(
        type(p) in (nn.Parameter, Upcast) and p.is_floating_point() for p in params.values()
    )


def frozen_head(model: nn.Module) -> Any:
    """Return the model's output layer if it is a plain, frozen linear one with no hooks."""
    transformer = structure.transformer_of(model)
    head = transformer and transformer.get_output_embeddings()
    if head is None or not is_plain_linear(head) or has_hooks(head):
        return None
    return None if any(param.requires_grad for param in head.parameters()) else head


def weight_of(layer: Any, dtype: torch.dtype, *, frozen: bool) -> Weight:
    """Return a plain linear layer's (d_out, d_in) weight, prepared for inputs of `dtype`."""
    weight = Weight.of(stored(layer.weight), dtype, frozen=frozen)
    return weight.transposed() if structure.is_conv1d(layer) else weight


def traced_layers(model: nn.Module, run: Callable[[], object]) -> list[str]:
    """Return the names of the attention output projections that `run` calls.

    An output projection is the last linear layer that an attention module calls. A
    classifier adds the layers of its head. A model with no attention gets all its linear layers
    but a language model's head.
    """
    owners, called = dict(_linear_layers(model)), list[str]()

    def note(name: str, layer: nn.Module, args: Any, output: Any) -> None:
        x = args[0] if args else None
        rowwise = isinstance(x, Tensor) and isinstance(output, Tensor)
        if rowwise and (*output.shape[-1:], *args[0].shape[-1:]) == shape_of(layer):
            called.append(name)

    with hooks({model.get_submodule(name): partial(note, name) for name in owners}):
        if structure.device_of(model).type != "meta":
            run()
        else:  # It cannot run, so those that return to the model's width are taken to come last.
            widths = structure.setting(model, "hidden_size")
            called = sorted(owners, key=lambda n: _d_out(model, n) in widths)
    last = {owners[name]: name for name in called if owners[name] is not None}
    transformer, chosen = structure.transformer_of(model), {*last.values()}
    if chosen and interface_of(model).classes:
        after = itertools.takewhile(lambda name: name not in chosen, reversed(called))
        chosen |= {name for name in after if not re.search(r"\.\d+\.", name)}  # outside the blocks
    head = transformer and transformer.get_output_embeddings()
    chosen = chosen or {n for n in called if model.get_submodule(n) is not head}
    if not chosen:
        raise ValueError(
            "score: 'trace' expected a model that calls a linear layer, got a "
            f"{type(model).__name__} that calls none. Pass score='step'."
        )
    return [name for name in owners if name in chosen]


def _d_out(model: nn.Module, name: str) -> int | None:
    return shape[0] if (shape := shape_of(model.get_submodule(name))) else None


def _linear_layers(
    module: nn.Module, name: str = "", attention: str | None = None
) -> Iterator[tuple[str, str | None]]:
    """Yield the name of each linear layer, and that of the outermost attention module around it."""
    inner = peft.innermost(module)
    if shape_of(module) and (structure.is_linear(inner) or not inner._modules):
        yield name, attention
        return
    if attention is None and name and not structure.blocks(module):
        named = _ATTENTION.search(f"{type(module).__name__} {name.rpartition('.')[2]}")
        attention = name if named and not isinstance(module, nn.ModuleList) else None
    for key, child in module.named_children():
        yield from _linear_layers(child, f"{name}.{key}".lstrip("."), attention)
