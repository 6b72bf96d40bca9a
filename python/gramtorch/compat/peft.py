"""The inside of PEFT's layers.

PEFT is never imported here, since a model cannot hold a class that is not loaded yet.
"""

import gc
import math
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from gramtorch.compat import loaded_class


class LoraPair(NamedTuple):
    """One adapter of one layer. It adds scale · b @ a, each flattened after its first dimension."""

    a: Tensor
    b: Tensor
    scale: float


def lora_pairs(model: nn.Module) -> Iterator[LoraPair]:
    """Yield `(a, b, scale)` for each LoRA adapter that is one product of two trainable factors."""
    return (pair for _, pair in lora_layers(model))


def lora_layers(model: nn.Module) -> Iterator[tuple[nn.Module, LoraPair]]:
    """Yield each of `lora_pairs` after the PEFT layer that holds it."""
    layer: Any
    for layer in model.modules():
        if not isinstance(layer, loaded_class("peft.tuners.lora.layer", "LoraLayer")):
            continue
        for name, scale in layer.scaling.items():
            if name in layer.lora_embedding_A:
                a, b = layer.lora_embedding_A[name], layer.lora_embedding_B[name]
            else:
                a, b = (getattr(f[name], "weight", None) for f in (layer.lora_A, layer.lora_B))
            if a is None or b is None or not (a.requires_grad and b.requires_grad):
                continue
            # Stacked experts and grouped convolutions hold several products in one pair.
            if len(a) == math.prod(b.shape[1:]) == layer.r[name]:
                yield layer, LoraPair(a, b, float(scale))


def linear_lora_class() -> Any:
    """Return the class of LoRA on a linear layer."""
    return loaded_class("peft.tuners.lora.layer", "Linear")


def base_layer(layer: Any) -> Any:
    """Return the layer that an adapter is attached to."""
    return layer.get_base_layer()


def innermost(module: nn.Module) -> nn.Module:
    """Return the module within any adapter layers and `modules_to_save` wrappers."""
    inner = module._modules.get("base_layer") or module._modules.get("original_module")
    return module if inner is None else innermost(inner)


def is_variant(layer: nn.Module) -> bool:
    """Return whether a layer has an adapter that is not plain LoRA, such as DoRA."""
    return bool(getattr(layer, "lora_variant", None))


def is_merged(layer: Any) -> bool:
    return layer.merged


def factor_modules(layer: Any) -> dict[str, tuple[Any, Any] | None]:
    """Return the two modules of each adapter of a linear LoRA layer, or None for a variant."""
    return {
        name: None if name in layer.lora_variant else (a, layer.lora_B[name])
        for name, a in layer.lora_A.items()
    }


def active_scales(layer: Any) -> dict[str, float]:
    """Return the scale of each adapter that a LoRA layer would add if it were called now."""
    names = () if layer.merged or layer.disable_adapters else layer.active_adapters
    return {name: float(layer.scaling[name]) for name in names if name in layer.scaling}


def hides_its_parameters(module: nn.Module) -> bool:
    """Return whether this is an adapter layer that does not call its factors as modules.

    Among PEFT's layers, only plain LoRA calls them.
    """
    unusual = getattr(module, "lora_variant", True) or type(module).__name__ == "ParamWrapper"
    tuner = loaded_class("peft.tuners.tuners_utils", "BaseTunerLayer")
    return bool(unusual) and isinstance(module, tuner)


def trained_copy(module: Any) -> nn.Module:
    """Return the copy that trains if the module is in `modules_to_save`, or else the module."""
    if isinstance(module, loaded_class("peft.utils.other", "ModulesToSaveWrapper")):
        return module.modules_to_save[module.active_adapters[0]]
    return module


def owner_name(parameter: str) -> str:
    """Return the name of the module that owns a parameter, or that its adapter is attached to."""
    return re.split(r"\.(?:lora_\w+|base_layer|modules_to_save)\.|(?:^|\.)[^.]+$", parameter)[0]


def without_wrapper(model: Any) -> nn.Module:
    """Return the model inside a `PeftModel`, with its adapter layers, or else the model."""
    wrapped = isinstance(model, loaded_class("peft.peft_model", "PeftModel"))
    return model.get_base_model() if wrapped else model


def learns_prompts(model: nn.Module) -> bool:
    """Return whether the adapter puts learned tokens before each row, as prompt tuning does."""
    return getattr(getattr(model, "active_peft_config", None), "is_prompt_learning", False)


def is_activated(model: nn.Module) -> bool:
    """Return whether an adapter starts at an invocation, which it looks for once per row."""
    configs = getattr(model, "peft_config", {}).values()
    return any(getattr(config, "alora_invocation_tokens", None) for config in configs)


def pairs_among(tensors: Sequence[Tensor]) -> list[LoraPair]:
    """Return the LoRA pairs among bare parameters, in the order of those.

    A parameter does not know its module, so the live LoRA layers are searched for it.
    """
    kind = loaded_class("peft.tuners.lora.layer", "LoraLayer")
    places = {tensor: i for i, tensor in enumerate(tensors)}
    layers = [own for own in gc.get_objects() if issubclass(type(own), kind)]
    found = (pair for layer in layers for pair in lora_pairs(layer))
    pairs = {pair.a: pair for pair in found if pair.a in places and pair.b in places}
    return sorted(pairs.values(), key=lambda pair: places[pair.a])
