"""Puts the recipes of TRL, axolotl and LlamaFactory into the names of transformers and TRL.

The result has one more setting, "trainer". That is "SFT", "DPO" or "Reward" for TRL's trainers,
"axolotl" or "LlamaFactory", "Trainer" for a run that records no loss, or the name of another.
"""

from collections.abc import Mapping
from typing import Any

from gramtorch.recorded import names

Settings = dict[str, Any]

_OLD_NAMES = {"max_seq_length": "max_length"}
_AXOLOTL_NAMES = {
    "micro_batch_size": "per_device_train_batch_size",
    "num_epochs": "num_train_epochs",
    "lr_scheduler": "lr_scheduler_type",
    "optimizer": "optim",
    "sequence_len": "max_length",
    "sample_packing": "packing",
    "rl_beta": "beta",
    "dpo_beta": "beta",
    "peft_use_dora": "use_dora",
    "peft_use_rslora": "use_rslora",
}
_FACTORY_NAMES = {
    "cutoff_len": "max_length",
    "lora_rank": "lora_r",
    "pref_beta": "beta",
    "pref_loss": "loss_type",
    "neat_packing": "packing",
    "mask_history": "last_turn_only",
    "double_quantization": "use_bnb_nested_quant",
    "quantization_type": "bnb_4bit_quant_type",
}
# A setting that only one of TRL's trainers has shows whose recipe it is. The first match decides.
_SIGNS = {
    "KTO": ("desirable_weight", "undesirable_weight"),
    "GRPO": ("num_generations", "reward_funcs"),
    "DPO": ("beta", "f_divergence_type", "max_prompt_length"),
    "Reward": ("center_rewards_coefficient",),
    "SFT": (
        *("assistant_only_loss", "completion_only_loss", "dataset_text_field", "packing"),
        *("model_name_or_path", "max_seq_length"),
    ),
}
_RATES = {"SFT": 2e-5, "DPO": 1e-6, "Reward": 1e-4}
_KERNEL_PLUGINS = {
    "axolotl.integrations.liger.LigerPlugin",
    "axolotl.integrations.cut_cross_entropy.CutCrossEntropyPlugin",
}


def translated(given: Mapping[Any, Any]) -> Settings:
    """Return the settings without the harmless ones. Settings that it returned stay the same."""
    settings = {str(name): value for name, value in given.items()}
    if "trainer" not in settings:
        if settings.keys() & {"base_model", "micro_batch_size"}:
            settings = _from_axolotl(settings)
        elif settings.keys() & {"stage", "finetuning_type"}:
            settings = _from_factory(settings)
        else:
            signs = (name for name, own in _SIGNS.items() if settings.keys() & {*own})
            settings["trainer"] = next(signs, "Trainer")
    if settings.get("max_seq_length") is None:
        settings.pop("max_seq_length", None)
    settings = _renamed(settings, _OLD_NAMES)
    if ratio := settings.pop("warmup_ratio", None):  # This is its name before transformers 5.
        settings["warmup_steps"] = settings.get("warmup_steps") or ratio
    if settings["trainer"] in _RATES:
        settings = {"learning_rate": _RATES[settings["trainer"]], "max_length": 1024} | settings
    if settings.get("use_peft"):
        settings = {"lora_r": 16, "lora_alpha": 32} | settings
    settings |= _quantisation(settings.get("model_init_kwargs"))
    return {k: v for k, v in settings.items() if k not in names.HARMLESS and k[:1] != "_"}


def _quantisation(loading: Any) -> Settings:
    """Return a BitsAndBytesConfig among a model's loading options, in the names of a recipe."""
    config = loading.get("quantization_config") if isinstance(loading, Mapping) else None
    if not isinstance(config, Mapping):
        return {}
    own = {str(name).lstrip("_"): value for name, value in config.items()}
    return {
        "load_in_4bit": own.get("load_in_4bit"),
        "load_in_8bit": own.get("load_in_8bit"),
        "bnb_4bit_quant_type": own.get("bnb_4bit_quant_type", "fp4"),
        "use_bnb_nested_quant": own.get("bnb_4bit_use_double_quant"),
    }


def _renamed(settings: Settings, new: Mapping[str, str]) -> Settings:
    kept = {name: value for name, value in settings.items() if name not in new}
    return kept | {new[name]: value for name, value in settings.items() if name in new}


def _from_axolotl(given: Settings) -> Settings:
    own = _renamed({k: v for k, v in given.items() if v is not None}, _AXOLOTL_NAMES)
    adapter, kind = own.pop("adapter", None), own.pop("rl", None)
    found: Settings = {"trainer": "axolotl", "use_peft": adapter in ("lora", "qlora")}
    found |= {} if found["use_peft"] or not adapter else {"adapter": adapter}
    found |= {"per_device_train_batch_size": 1, "num_train_epochs": 1, "max_length": 512}
    found |= {"lr_scheduler_type": "cosine", "use_bnb_nested_quant": True}
    found |= {"assistant_only_loss": not own.pop("train_on_inputs", False)}
    if "warmup_ratio" not in own:
        found["warmup_steps"] = 0.03  # axolotl also caps its default at 100 steps.
    if kind in ("dpo", "ipo"):
        found["loss_type"] = "sigmoid" if kind == "dpo" else kind
    elif kind:
        found["trainer"] = str(kind).upper()
    if own.pop("lora_target_linear", False):
        own["lora_target_modules"] = "all-linear"
    if own.get("bf16") == "auto":
        own["bf16"] = True
    if "chat_template" in own:
        own["template"] = own.pop("chat_template")
    if "chat_template_jinja" in own:
        own["chat_template"] = own.pop("chat_template_jinja")
    if isinstance(tokens := own.get("special_tokens"), Mapping):
        found |= {"eos_token": tokens["eos_token"]} if "eos_token" in tokens else {}
        usual = {"eos_token", "pad_token", "bos_token", "unk_token"}
        own["special_tokens"] = {k: v for k, v in tokens.items() if k not in usual}
    if isinstance(own.get("plugins"), list):
        own["plugins"] = [name for name in own["plugins"] if str(name) not in _KERNEL_PLUGINS]
    return found | {"packing_strategy": "bfd"} | own


def _from_factory(given: Settings) -> Settings:
    own = _renamed({k: v for k, v in given.items() if v is not None}, _FACTORY_NAMES)
    stage, kind = own.pop("stage", "sft"), own.pop("finetuning_type", "lora")
    found: Settings = {"trainer": "LlamaFactory" if stage in ("sft", "dpo", "rm") else stage}
    found |= {"use_peft": kind == "lora"} | (
        {} if kind in ("lora", "full") else {"finetuning_type": kind}
    )
    found |= {"max_length": 2048, "lora_r": 8, "use_bnb_nested_quant": True}
    found |= {"assistant_only_loss": not own.pop("train_on_prompt", False)}
    found["lora_alpha"] = 2 * own["lora_r"] if isinstance(own.get("lora_r"), int) else 16
    targets = str(own.pop("lora_target", "all")).replace(" ", "")
    found["lora_target_modules"] = "all-linear" if targets == "all" else targets.split(",")
    if own.get("quantization_bit") in (4, 8):
        found[f"load_in_{own.pop('quantization_bit')}bit"] = True
    if given.get("neat_packing"):  # Its plain packing lets documents attend to each other.
        found["packing_strategy"] = "bfd"
    return found | own
