"""Switches, loads and saves PEFT's adapters. PEFT is imported only where it is needed."""

import json
import math
import os
import re
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from gramtorch.models.patching import keeping_flags, replaced
from gramtorch.models.structure import is_conv1d

CONFIG_FILE, WEIGHTS_FILE = "adapter_config.json", "adapter_model.safetensors"
_PREFIX = "base_model.model."
# What lies between a module's name and its weight's in a file, once PEFT has wrapped it.
_INNER_NAMES = "", "base_layer.", "token_adapter.base_layer.", "original_module."
_CLASSES = {
    "CAUSAL_LM": "AutoModelForCausalLM",
    "SEQ_2_SEQ_LM": "AutoModelForSeq2SeqLM",
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification",
    "QUESTION_ANS": "AutoModelForQuestionAnswering",
    "FEATURE_EXTRACTION": "AutoModel",
}


@contextmanager
def adapters_off(model: Any) -> Iterator[None]:
    """Run the model without its adapters, if it has any."""
    with keeping_flags(model), getattr(model, "disable_adapter", nullcontext)():
        yield


@contextmanager
def as_reference(model: Any) -> Iterator[None]:
    """Run the reference model of DPO: the adapter named "ref", as in TRL, or else no adapter."""
    if "ref" not in model.peft_config:
        with adapters_off(model):
            yield
        return
    active = model.active_adapter
    with keeping_flags(model):
        model.set_adapter("ref")
        try:
            yield
        finally:
            model.set_adapter(active)


def active_adapter(model: Any) -> str | None:
    """Return the name of the adapter in use, be it PEFT's or from transformers' `add_adapter`."""
    if not getattr(model, "peft_config", None):
        return None
    names = getattr(model, "active_adapters", None) or list(model.peft_config)
    return (names() if callable(names) else names)[0]


def saved_weights(model: Any) -> dict[str, Tensor]:
    """Return the weights that `save_pretrained` would write, each under its `saved_name`."""
    if (adapter := active_adapter(model)) is None:
        return {name: p for name, p in model.named_parameters() if p.requires_grad}
    import peft

    state = peft.get_peft_model_state_dict(model, adapter_name=adapter, save_embedding_layers=False)
    return {saved_name(key): tensor for key, tensor in state.items()}


def saved_name(key: str) -> str:
    """Return a file's key without the prefix that only some ways of adding an adapter have."""
    return key.removeprefix(_PREFIX)


def other_adapter(model: Any, folder: Path) -> str | None:
    """Return how a saved adapter's base or scale differs from the model's, if either does."""
    if (name := active_adapter(model)) is None or not (folder / CONFIG_FILE).exists():
        return None
    saved, own = json.loads((folder / CONFIG_FILE).read_bytes()), vars(model.peft_config[name])
    for key in "base_model_name_or_path", "lora_alpha", "alpha_pattern", "use_rslora":
        theirs, ours = saved.get(key), own.get(key)
        if key.endswith("path"):  # One base may lie in several places.
            theirs, ours = (Path(name).name if theirs and ours else "" for name in (theirs, ours))
        if (theirs or None) != (ours or None):
            return f"its {key} is {theirs!r}, and the model's is {ours!r}"
    return None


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


class SavedAdapter:
    """What an adapter's files say about the model that it was trained on."""

    def __init__(self, name: str, weights: str | None, base: str | None = None) -> None:
        """`name` is its folder or its name on a hub, and `weights` the path of its tensors."""
        import peft

        self.name, self._config = name, peft.PeftConfig.from_pretrained(name)
        self.base, self.revision = self._config.base_model_name_or_path, self._config.revision
        self._weights = weights
        if base:
            self.base, self.revision = base, None
        if not self.base:
            raise ValueError(
                f"{name}: expected the adapter to name its base, got no name. Pass --base."
            )
        self._shapes: dict[str, list[int]] = {}
        if weights is None:
            return
        try:
            with safe_open(weights, "pt") as file:
                keys = file.keys()
                self._shapes = {
                    k.removeprefix(_PREFIX): file.get_slice(k).get_shape() for k in keys
                }
        except SafetensorError as error:
            raise ValueError(
                f"{weights}: expected a whole safetensors file, got: {error}"
            ) from None

    def class_name(self, saved: str) -> str:
        """Return the name of its class in transformers, given the one that its base has."""
        if named := (self._config.auto_mapping or {}).get("base_model_class"):
            return named
        task = self._config.task_type
        multimodal = any("language_model." in key for key in self._shapes)
        return saved if task == "CAUSAL_LM" and multimodal else _CLASSES.get(task, saved)

    @property
    def classes(self) -> int | None:
        """The number of outputs of the classifier's head that it holds, if it holds one."""
        heads = (
            k for k in self._shapes if re.fullmatch(r"(score|classifier(\.out_proj)?)\.weight", k)
        )
        return next((self._shapes[key][0] for key in heads), None)

    def supplies(self, key: str) -> bool:
        """Return whether it holds the base model's weight of this name."""
        owner, _, leaf = key.rpartition(".")
        return any(f"{owner}.{inner}{leaf}" in self._shapes for inner in _INNER_NAMES)

    def check(self, wanted: Mapping[str, Any]) -> None:
        """Refuse a recipe that describes another adapter."""
        for key in wanted.keys() & {"r", "use_rslora", "use_dora"}:
            if (own := getattr(self._config, key, None)) != wanted[key]:
                raise ValueError(
                    f"{self.name}: expected the recipe's adapter with {key}={wanted[key]}, got "
                    f"one with {own}. Give its base model, which gets the recipe's adapter."
                )

    def fresh(self, model: Any, seed: int) -> nn.Module:
        """Return the model with the untrained adapter that this one's configuration describes."""
        import peft

        self._resize(model)
        self._config.inference_mode = False
        torch.manual_seed(seed)
        return peft.get_peft_model(model, self._config)

    def attach(self, model: Any) -> nn.Module:
        """Return the model with this adapter trainable, and with TRL's "ref" adapter if any."""
        import peft

        self._resize(model)
        with warnings.catch_warnings():
            warnings.filterwarnings("error", ".*missing adapter keys")
            try:
                model = peft.PeftModel.from_pretrained(model, self.name, is_trainable=True)
                if Path(self.name, "ref", WEIGHTS_FILE).exists():
                    with keeping_flags(model):
                        model.load_adapter(str(Path(self.name, "ref")), "ref")
            except (UserWarning, RuntimeError, LookupError) as error:
                raise ValueError(
                    f"{self.name}: the adapter does not fit its base: {error!s:.300}"
                ) from None
        self._check_loaded(model)
        return model

    def _check_loaded(self, model: nn.Module) -> None:
        """Require each saved tensor in the model, and each trainable one among those saved.

        PEFT renames and converts tensors as it loads them, so they are matched by their values.
        """
        shapes = set(map(tuple, self._shapes.values()))
        state = [t for t in model.state_dict().values() if getattr(t, "shape", None) in shapes]
        ours, theirs = set(map(_excerpt, state)), set[Any]()
        with safe_open(str(self._weights), "pt") as file:
            for key in file.keys():  # noqa: SIM118
                own = {_excerpt(file.get_tensor(key), dtype) for dtype in {t.dtype for t in state}}
                if not own & ours:
                    raise ValueError(
                        f"{self.name}: expected all its tensors to load, but {key} does not"
                    )
                theirs |= own
        for name, param in model.named_parameters():
            if param.requires_grad and _excerpt(param) not in theirs:
                raise ValueError(
                    f"{self.name}: expected the weights of {name}, which trains, got none"
                )

    def _resize(self, model: Any) -> None:
        """Give the model as many tokens as the embeddings that were saved with the adapter."""
        with suppress(NotImplementedError):  # It has no embeddings.
            table = model.get_input_embeddings()
            owner = next((name for name, module in model.named_modules() if module is table), "")
            keys = {f"{owner}.{inner}weight" for inner in _INNER_NAMES} & self._shapes.keys()
            if keys and (size := self._shapes[min(keys)][0]) != len(table.weight):
                model.resize_token_embeddings(size, mean_resizing=False)


def _excerpt(tensor: Tensor, dtype: torch.dtype | None = None) -> tuple[Any, ...]:
    """Return a tensor's shape and a few of its values, rounded to `dtype`."""
    values = tensor.detach().flatten()[:: max(tensor.numel() // 16, 1)].to(dtype or tensor.dtype)
    return tuple(tensor.shape), str(values.tolist())


def with_fresh_adapter(model: nn.Module, settings: Mapping[str, Any], seed: int) -> nn.Module:
    """Add LoRA with these settings. By default it takes every linear layer but the head."""
    import peft

    transposed = any(map(is_conv1d, model.modules()))
    config = peft.LoraConfig(
        **{"target_modules": "all-linear", **settings}, fan_in_fan_out=transposed
    )
    torch.manual_seed(seed)
    return peft.get_peft_model(model, config)
