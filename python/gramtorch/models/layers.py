"""Finds the linear layers that the tracing score reads, from a model's structure."""

import itertools
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

from torch import Tensor, nn

from gramtorch.models import peft, structure
from gramtorch.models.interface import interface_of

_ATTENTION = re.compile("attention|attn", re.IGNORECASE)


def shape_of(layer: Any) -> tuple[int, int] | None:
    """Return (d_out, d_in) of a linear layer, be it adapted or quantised, and None of another."""
    if structure.is_conv1d(layer):
        return layer.nf, layer.nx
    shape: Any = getattr(layer, "out_features", None), getattr(layer, "in_features", None)
    return shape if all(isinstance(size, int) and size > 0 for size in shape) else None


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

    with ExitStack() as stack:
        for name in owners:
            stack.enter_context(
                model.get_submodule(name).register_forward_hook(partial(note, name))
            )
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
