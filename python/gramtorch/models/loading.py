"""Loads a checkpoint as the class that was trained, from safetensors and with no hub's code."""

import os
from typing import Any, NamedTuple

import torch
import transformers

from gramtorch.compat.transformers import file_of, from_config
from gramtorch.models import adapters
from gramtorch.models.adapters import SavedAdapter


class Choice(NamedTuple):
    """Which model to load, and how."""

    name: str
    rank: int | None = None  # of a fresh adapter, which is 16 by default
    seed: int = 0
    dtype: str = "float32"
    device: str | None = None
    device_map: str | None = None
    quantize: str | None = None
    full: bool = False  # whether a model with no adapter trains all its weights
    base: str | None = None  # an adapter's base, in place of the one that it names
    fresh: bool = False  # whether an adapter comes untrained, from its configuration alone
    adapter: dict[str, Any] | None = None  # the LoraConfig of a recipe

    @property
    def weightless(self) -> bool:
        """Whether the model is built from its configuration alone, to plan a job."""
        return self.device == "meta"


def load(choice: Choice, *, adapted: bool = True) -> tuple[Any, dict[str, Any]]:
    """Return the model with its trainable parameters set, and the facts to record about it.

    A model that has no adapter and is to be `adapted` gets a fresh one, unless it trains in full.
    """
    transformers.utils.logging.disable_progress_bar()
    name, facts = choice.name, dict[str, Any](model=choice.name, dtype=choice.dtype)
    facts |= {"quantize": choice.quantize} if choice.quantize else {}
    if not file_of(name, adapters.CONFIG_FILE):
        if choice.full and choice.rank:
            raise ValueError("--rank: expected no --full beside it, which takes no adapter")
        if choice.base or choice.fresh:
            option = "--base" if choice.base else "--fresh"
            raise ValueError(f"{option}: expected an adapter, got the whole model {name}")
        model = _base(choice, name, None)
        if choice.full and getattr(model, "is_quantized", False):
            raise ValueError("--full: expected weights that can train, got quantised ones")
        if choice.full or not adapted:
            return model, facts
        own = choice.adapter or dict.fromkeys(("r", "lora_alpha"), choice.rank or 16)
        facts["fresh_adapter"] = {"rank": own["r"], "alpha": own["lora_alpha"], "seed": choice.seed}
        return adapters.with_fresh_adapter(model, own, choice.seed), facts
    if choice.full or choice.rank:
        option = "--full" if choice.full else "--rank"
        raise ValueError(f"{option}: expected a model with no adapter, got the adapter {name}")
    weights = file_of(name, adapters.WEIGHTS_FILE)
    if not (weights or choice.weightless):
        cause = (
            "Pickled weights are not read."
            if file_of(name, "adapter_model.bin")
            else "Only PEFT's adapters load."
        )
        raise ValueError(f"{name}: expected {adapters.WEIGHTS_FILE}. {cause}")
    adapter = SavedAdapter(name, weights, choice.base)
    adapter.check(choice.adapter or {})
    facts |= {"base_model": adapter.base} | (
        {"revision": adapter.revision} if adapter.revision else {}
    )
    try:
        model = _base(choice, adapter.base, adapter)
    except OSError as error:
        revision = f" at the revision {adapter.revision!r}" if adapter.revision else ""
        raise ValueError(
            f"{name}: its base {adapter.base}{revision} does not load. Say where that is with "
            f"--base. The cause: {error!s:.300}"
        ) from None
    return adapter.fresh(
        model, choice.seed
    ) if choice.fresh or choice.weightless else adapter.attach(model), facts


def has_tokenizer(facts: dict[str, Any]) -> bool:
    """Return whether a model that `load` has described, or its base, comes with a tokenizer."""
    names = {facts["model"], facts.get("base_model", facts["model"])}
    files = "tokenizer_config.json", "tokenizer.json", "vocab.json", "vocab.txt"
    return any(file_of(name, file) for name in names for file in files)


def load_processor(facts: dict[str, Any], *, images: bool) -> Any:
    """Return the tokenizer of a model that `load` has described, or its processor for `images`."""
    files = (
        ["preprocessor_config.json", "processor_config.json"]
        if images
        else ["tokenizer_config.json"]
    )
    name, options = facts["model"], {}
    if "base_model" in facts and not any(file_of(name, file) for file in files):
        name, options = facts["base_model"], {"revision": facts.get("revision")}
    kind = transformers.AutoProcessor if images else transformers.AutoTokenizer
    try:
        return kind.from_pretrained(name, trust_remote_code=False, **options)
    except ImportError as error:
        raise ValueError(f"{name}: its processor needs another package: {error}") from None


def _base(choice: Choice, name: str, adapter: SavedAdapter | None) -> Any:
    options = {"trust_remote_code": False, "revision": adapter and adapter.revision}
    config = transformers.AutoConfig.from_pretrained(name, **options)
    if adapter and (classes := adapter.classes) and classes != config.num_labels:
        config.num_labels, options["ignore_mismatched_sizes"] = classes, True
    kind = _class_of(config, adapter)
    if choice.weightless:
        with torch.device("meta"):
            return from_config(kind, config, dtype=getattr(torch, choice.dtype))
    try:
        model, report = kind.from_pretrained(
            name,
            config=config,
            dtype=getattr(torch, choice.dtype),
            device_map=_placement(choice),
            use_safetensors=True,
            output_loading_info=True,
            **options | _quantisation(choice),
        )
    except ImportError as error:
        raise ValueError(f"{name}: loading it needs another package: {error}") from None
    lacking = {*report["missing_keys"], *(own[0] for own in report["mismatched_keys"])}
    if lacking := {key for key in lacking if not (adapter and adapter.supplies(key))}:
        raise ValueError(f"{name}: expected a whole {type(model).__name__}, got no {min(lacking)}")
    return model


def _class_of(config: Any, adapter: SavedAdapter | None) -> Any:
    """Return the class that the adapter names or implies, or else the one that was saved."""
    saved = next(iter(config.architectures or ()), "")
    if saved.endswith("Model") and not saved.endswith("LMHeadModel"):
        saved = ""  # It has no head.
    name = adapter.class_name(saved) if adapter else saved
    kind = getattr(transformers, name, None) if name else None
    is_model = isinstance(kind, type) and hasattr(kind, "from_pretrained")
    return kind if is_model else transformers.AutoModelForCausalLM


def _quantisation(choice: Choice) -> dict[str, Any]:
    if choice.quantize is None:
        return {}
    kind, _, double = choice.quantize.partition("-")
    settings: dict[str, Any] = {"load_in_8bit": True}
    if kind != "int8":
        settings = {"load_in_4bit": True, "bnb_4bit_quant_type": kind}
        settings |= {
            "bnb_4bit_use_double_quant": bool(double),
            "bnb_4bit_compute_dtype": choice.dtype,
        }
    return {"quantization_config": transformers.BitsAndBytesConfig(**settings)}


def _placement(choice: Choice) -> Any:
    if choice.device_map:
        if choice.device:
            raise ValueError("--device-map: expected no --device beside it, got both")
        return choice.device_map
    name = choice.device or ("cuda" if torch.cuda.is_available() else "cpu")
    if name == "cuda":  # Under torchrun, each process of a machine has its own.
        name = f"cuda:{os.environ.get('LOCAL_RANK', 0)}"
    try:
        return {"": torch.empty(0, device=name).device}
    except (RuntimeError, AssertionError) as error:
        raise ValueError(
            f"--device: expected one that torch can use, got {name!r}: {error}"
        ) from None
