"""Facts about a model: its wrappers, its trainable parameters, its layers and its limits."""

import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gramtorch.compat import loaded_class

# These pool or hash blocks of tokens, so padding changes their result at some lengths only.
_BLOCKWISE = {"big_bird", "bigbird_pegasus", "canine", "funnel", "reformer"}


def unwrap(model: nn.Module) -> nn.Module:
    """Return the model inside torch.compile and data-parallel wrappers."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model: expected a torch.nn.Module, got {type(model).__name__}")
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrap(model.module)
    inner = model._modules.get("_orig_mod")
    return model if inner is None else unwrap(inner)


def modules(model: nn.Module) -> list[nn.Module]:
    """Return the model's modules, the outer ones first. `model.modules()` takes far longer."""
    found, seen = [model], {id(model)}
    for module in found:
        for child in module._modules.values():
            if child is not None and id(child) not in seen:
                seen.add(id(child))
                found.append(child)
    return found


def parameters(model: nn.Module) -> list[Tensor]:
    """Return the model's parameters, in no particular order."""
    every = {id(p): p for module in modules(model) for p in module._parameters.values()}
    return [param for param in every.values() if param is not None]


def trainable(model: nn.Module) -> dict[str, Tensor]:
    """Return each parameter that requires grad, once, under its first name."""
    found: dict[str, Tensor] = {n: p for n, p in model.named_parameters() if p.requires_grad}
    if not found:
        raise ValueError(
            "model: expected trainable parameters, got none with requires_grad. "
            "Load a PEFT adapter with is_trainable=True."
        )
    return found


def first_parameter(model: nn.Module) -> Tensor:
    """Return the first trainable parameter, or the very first if the whole model is frozen."""
    if (first := next((model := unwrap(model)).parameters(), None)) is None:
        raise ValueError(f"model: expected parameters, got a {type(model).__name__} with none")
    return next((param for param in model.parameters() if param.requires_grad), first)


def device_of(model: nn.Module) -> torch.device:
    """Return the device on which gradients are gathered."""
    return first_parameter(model).device


def _conv1d() -> Any:
    return loaded_class("transformers.pytorch_utils", "Conv1D")


def is_conv1d(module: nn.Module) -> bool:
    """Return whether this is GPT-2's linear layer, whose weight is (d_in, d_out)."""
    return isinstance(module, _conv1d())


def is_linear(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear) or is_conv1d(module)


@functools.cache
def is_stock_linear(kind: Any) -> bool:
    """Return whether a class is a linear layer that has not replaced `forward`."""
    stocks = nn.Linear, _conv1d()
    return any(issubclass(kind, stock) and kind.forward is stock.forward for stock in stocks)


def embedding_weights(model: nn.Module) -> set[Tensor]:
    return {m.weight for m in model.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag)}


def muon_weights(model: nn.Module) -> list[Tensor]:
    """Return the trainable tensors that Muon takes. Adam takes the rest.

    They are the convolution kernels, and every matrix that is not an embedding.
    """
    convolutions = nn.Conv1d | nn.Conv2d | nn.Conv3d
    kernels = {m.weight for m in model.modules() if isinstance(m, convolutions)}
    embeddings, params = embedding_weights(model), trainable(model).values()
    return [p for p in params if p in kernels or (p.ndim == 2 and p not in embeddings)]


def check_unsharded(model: nn.Module) -> None:
    """Refuse a model that FSDP has sharded, since our passes would leave it unable to train."""
    kinds = "FSDPModule", "FullyShardedDataParallel"
    sharded = tuple(filter(None, (loaded_class("torch.distributed.fsdp", kind) for kind in kinds)))
    if sharded and any(isinstance(module, sharded) for module in modules(model)):
        raise ValueError(
            "model: expected whole weights, got a model that FSDP has sharded. "
            "Load a checkpoint of it into a plain model."
        )


def has_8bit_layers(model: nn.Module) -> bool:
    """Return whether it has bitsandbytes' 8-bit layers, which pick outliers from all their rows."""
    kind = loaded_class("bitsandbytes.nn", "Linear8bitLt")
    return any(isinstance(module, kind) for module in modules(model))


def blocks(model: nn.Module) -> list[nn.Module]:
    """Return the repeated layers, each of which can be recomputed in the backward pass."""
    if isinstance(model, nn.ModuleList) and len(model) > 1:
        return [block for block in model if type(block).forward is not nn.Module.forward]
    return [block for child in model.children() for block in blocks(child)]


def transformers_in(model: nn.Module) -> Iterator[Any]:
    """Yield the transformers models within `model`, the outermost first."""
    base = loaded_class("transformers.modeling_utils", "PreTrainedModel")
    level = [model]
    while level:
        yield from (module for module in level if isinstance(module, base))
        level = [own for module in level for own in module._modules.values() if own is not None]


def transformer_of(model: nn.Module) -> Any:
    """Return the outermost transformers model within `model`, or None."""
    return next(transformers_in(model), None)


def text_config(model: nn.Module) -> Any:
    transformer = transformer_of(model)
    if transformer is None:
        return None
    config = transformer.config
    return config if config.is_encoder_decoder else config.get_text_config()


def setting(model: nn.Module, name: str) -> list[Any]:
    """Return the values that a setting of the text model has, which may differ by layer."""
    config = text_config(model)
    differs = name in (getattr(config, "per_layer_attributes", None) or ())
    configs = config.per_layer_config if differs else [config]
    return [value for own in configs if (value := getattr(own, name, None))]


def rope_settings(model: nn.Module) -> list[dict[str, Any]]:
    """Return the settings of the model's rotary embeddings, which may differ by kind of layer."""
    ropes = setting(model, "rope_parameters")
    return ropes + [value for rope in ropes for value in rope.values() if isinstance(value, dict)]


def longest_padded(model: nn.Module) -> float:
    """Return the length beyond which padding may change the result, though a probe's did not.

    Sparse attention that keeps each token's best keys breaks ties by the length of the row.
    """
    if any(own.config.model_type in _BLOCKWISE for own in transformers_in(model)):
        return 0
    return min(setting(model, "index_topk"), default=math.inf)


class Limits(NamedTuple):
    """The tokens and lengths that a model accepts. None means that it does not say."""

    vocabulary: int | None
    context: int | None
    pad_id: int
    encoder_decoder: bool


def limits(model: nn.Module) -> Limits:
    config = text_config(model)
    if config is None:
        tables = embedding_weights(model)
        return Limits(max(map(len, tables), default=None), None, 0, False)
    context = getattr(config, "max_position_embeddings", None) or getattr(
        config, "max_seq_len", None
    )
    rope: dict[str, Any] = next(iter(rope_settings(model)), {})
    if context and rope.get("rope_type") == "yarn":
        trained = rope.get("original_max_position_embeddings") or context
        context = max(context, int(trained * (rope.get("factor") or 1)))
    pad_id = getattr(config, "pad_token_id", None)
    return Limits(
        getattr(config, "vocab_size", None),
        context if context and context > 0 else None,
        pad_id if isinstance(pad_id, int) and pad_id >= 0 else 0,
        config.is_encoder_decoder,
    )
