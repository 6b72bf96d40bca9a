"""All that gramtorch knows of PEFT's layers, names and settings.

PEFT is imported only by the functions that load or create an adapter. The others look for its
classes among the loaded modules, since a model cannot hold one that was never imported.
"""

import math
import os
import re
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gramtorch.models.patching import replaced
from gramtorch.models.structure import is_conv1d, loaded_class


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


def learns_prompts(model: nn.Module) -> bool:
    """Return whether the adapter puts learned tokens before each row, as prompt tuning does."""
    return getattr(getattr(model, "active_peft_config", None), "is_prompt_learning", False)


def is_activated(model: nn.Module) -> bool:
    """Return whether an adapter starts at an invocation, which it looks for once per row."""
    configs = getattr(model, "peft_config", {}).values()
    return any(getattr(config, "alora_invocation_tokens", None) for config in configs)


@contextmanager
def adapters_off(model: Any) -> Iterator[None]:
    """Run the model without its adapters, if it has any."""
    with _keeping_flags(model), getattr(model, "disable_adapter", nullcontext)():
        yield


@contextmanager
def _keeping_flags(model: nn.Module) -> Iterator[None]:
    """Restore each `requires_grad`, which PEFT sets whenever it switches adapters."""
    flags = {param: param.requires_grad for param in model.parameters()}
    try:
        yield
    finally:
        for param, flag in flags.items():
            param.requires_grad_(flag)


def save_difference(
    model: Any, start: Mapping[Tensor, Tensor], folder: str | os.PathLike[str]
) -> None:
    """Save b a - b₀ a₀ as an adapter of twice the rank. `start` maps each factor to a₀ or b₀."""
    adapter = model.active_adapter
    config = model.peft_config[adapter]
    gain = math.sqrt(2) if config.use_rslora else 2  # PEFT's scaling falls by this much.
    state = model.state_dict()
    for name, param in model.named_parameters():
        first = start.get(param, torch.zeros_like(param)).to(param)
        if f"_A.{adapter}." in f"{name}.":
            state[name] = torch.cat([state[name], first])
        elif f"_B.{adapter}." in f"{name}.":
            is_bias = param.ndim == 1
            state[name] = gain * (state[name] if is_bias else torch.cat([state[name], -first], 1))
    ranks = {pattern: 2 * rank for pattern, rank in config.rank_pattern.items()}
    with replaced([(vars(config), "r", 2 * config.r), (vars(config), "rank_pattern", ranks)]):
        model.save_pretrained(folder, state_dict=state, selected_adapters=[adapter])


def base_name(adapter: str) -> str | None:
    """Return the name of the base model of a saved adapter."""
    import peft

    return peft.PeftConfig.from_pretrained(adapter).base_model_name_or_path


def with_saved_adapter(model: nn.Module, name: str) -> nn.Module:
    import peft

    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*missing adapter keys")
        try:
            return peft.PeftModel.from_pretrained(model, name, is_trainable=True)
        except (UserWarning, RuntimeError) as error:
            raise ValueError(f"{name}: the adapter does not fit its base: {error!s:.300}") from None


def with_fresh_adapter(model: nn.Module, rank: int, seed: int) -> nn.Module:
    """Add LoRA with a scale of 1 to every linear layer but the head."""
    import peft

    transposed = any(map(is_conv1d, model.modules()))
    config = peft.LoraConfig(
        r=rank, lora_alpha=rank, target_modules="all-linear", fan_in_fan_out=transposed
    )
    torch.manual_seed(seed)
    return peft.get_peft_model(model, config)
