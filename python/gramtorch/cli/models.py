"""Loads a model by name, from safetensors alone and with none of a hub's code."""

import os
from typing import Any, NamedTuple

import torch
import transformers
from transformers.utils import cached_file

from gramtorch.models import peft


class Choice(NamedTuple):
    name: str
    rank: int = 16
    seed: int = 0
    dtype: str = "float32"
    device: str | None = None


def load(choice: Choice) -> tuple[Any, Any, dict[str, Any]]:
    """The model with a trainable adapter, its tokenizer, and the facts to record about it."""
    transformers.utils.logging.disable_progress_bar()
    name, device = choice.name, _device(choice.device)
    is_adapter = _has(name, "adapter_config.json")
    base = peft.base_name(name) if is_adapter else name
    if not base:
        raise ValueError(f"{name}: expected the adapter to name its base model, got no name")
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        base,
        dtype=getattr(torch, choice.dtype),
        use_safetensors=True,
        trust_remote_code=False,
        output_loading_info=True,
    )
    if missing := sorted(report["missing_keys"]):
        raise ValueError(f"{base}: expected a whole causal language model, got no {missing[0]}")
    home = name if _has(name, "tokenizer_config.json") else base
    tokenizer = transformers.AutoTokenizer.from_pretrained(home, trust_remote_code=False)
    facts: dict[str, Any] = {"model": name, "dtype": choice.dtype}
    if is_adapter:
        model, facts["base_model"] = _with_saved_adapter(model, name), base
    else:
        model = peft.with_fresh_adapter(model, choice.rank, choice.seed)
        facts["fresh_adapter"] = {"rank": choice.rank, "alpha": choice.rank, "seed": choice.seed}
    return model.to(device), tokenizer, facts


def _has(name: str, file: str) -> bool:
    quiet = {
        "_raise_exceptions_for_missing_entries": False,
        "_raise_exceptions_for_connection_errors": False,
    }
    return cached_file(name, file, **quiet) is not None


def _device(name: str | None) -> torch.device:
    name = name or ("cuda" if torch.cuda.is_available() else "cpu")
    if name == "cuda":  # Under torchrun, each process of a machine has its own.
        name = f"cuda:{os.environ.get('LOCAL_RANK', 0)}"
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError) as error:
        raise ValueError(
            f"--device: expected one that torch can use, got {name!r}: {error}"
        ) from None


def _with_saved_adapter(model: Any, name: str) -> Any:
    if not _has(name, "adapter_model.safetensors"):
        raise ValueError(
            f"{name}: expected adapter_model.safetensors. Pickled weights are not read."
        )
    return peft.with_saved_adapter(model, name)
