"""From a run's settings to its way of encoding rows, and to the model that it starts from."""

from typing import Any

from gramtorch.data.encoding import Encoding
from gramtorch.data.terms import PAIR_LOSSES
from gramtorch.recorded import names
from gramtorch.recorded.dialects import Settings
from gramtorch.recorded.settings import first_unknown

TRL = "SFT", "DPO", "Reward"
MODELLED = *TRL, "axolotl", "LlamaFactory", "Trainer"
_NEXT_TOKEN = None, "nll", "chunked_nll"
_KNOWN = names.ENCODING | names.MODEL | names.STEPS | names.OTHER_STEPS


def encoding_of(settings: Settings, loss_type: str | None = None) -> Encoding:
    """Return how the run encoded its rows, or refuse a loss that is not modelled.

    A `loss_type` takes the place of the run's own loss, whatever that was.
    """
    trainer, get = settings["trainer"], settings.get
    if loss_type is None:
        loss_type = _loss_type(settings)
    if (get("dataset_kwargs") or {}).get("skip_prepare_dataset"):
        return Encoding()  # Its own code made the documents.
    loss_on = "last" if get("last_turn_only") else "assistant"
    if not get("assistant_only_loss", trainer != "SFT"):
        loss_on = "all"
    field = get("dataset_text_field")
    # Before `max_prompt_length` went, the mode was that of a pair's prompt alone.
    keep_end = get("truncation_mode") == "keep_end" and "max_prompt_length" not in settings
    try:
        return Encoding(
            loss_on,
            max_length=int(get("max_length") or 0) or None,
            keep_end=keep_end and not get("packing"),
            trainer=trainer if trainer in TRL else None,
            completion_only=get("completion_only_loss"),
            columns=() if field in (None, "text") else (("text", str(field)),),
            beta=None if get("beta") is None else float(settings["beta"]),
            loss_type=None if loss_type in _NEXT_TOKEN else loss_type,
        )
    except (TypeError, ValueError) as error:
        raise ValueError(f"expected numbers for the run's max_length and beta: {error}") from None


def _loss_type(settings: Settings) -> str | None:
    kind, problem = settings.get("loss_type"), None
    kind = kind[0] if isinstance(kind, list) and len(kind) == 1 else kind
    if settings["trainer"] not in MODELLED:
        problem = f"the loss of {settings['trainer']}"
    elif kind not in (*_NEXT_TOKEN, *PAIR_LOSSES):
        problem = f"loss_type={kind!r:.60}"
    elif settings.get("packing") and settings.get("packing_strategy") not in ("bfd", "ffd"):
        problem = "packing that cuts documents apart or lets them see each other"
    elif name := first_unknown(settings, _KNOWN):
        problem = f"{name}={settings[name]!r:.60}"
    if problem:
        raise ValueError(
            f"expected a run whose loss is modelled, got one with {problem}. To score a plain loss "
            f"instead, pass --loss-type with nll, or with one of {', '.join(PAIR_LOSSES)}."
        )
    return kind


def auxiliary_weight(settings: Settings, config: Any) -> float:
    """Return the weight of the experts' balancing loss, which TRL turns on by itself."""
    if not hasattr(config, "output_router_logits"):
        return 0.0
    weight = getattr(config, "router_aux_loss_coef", 0.0)
    if settings["trainer"] not in ("SFT", "DPO"):
        return weight * bool(config.output_router_logits)
    own = settings.get("router_aux_loss_coef")
    return float(weight if own is None else own)


def adapter_of(settings: Settings) -> dict[str, Any] | None:
    """Return the arguments of the LoraConfig that a recipe describes, if it has one."""
    if not settings.get("use_peft"):
        return None
    keys = {"lora_r": "r", "lora_target_modules": "target_modules"}
    keys |= {"lora_modules_to_save": "modules_to_save"}
    keys |= {name: name for name in ("lora_alpha", "use_rslora", "use_dora")}
    return {"target_modules": None} | {keys[k]: v for k, v in settings.items() if k in keys}


def quantisation_of(settings: Settings) -> str | None:
    """Return the base's quantisation under its name for `--quantize`."""
    if settings.get("load_in_4bit"):
        double = "-double" * bool(settings.get("use_bnb_nested_quant"))
        return f"{settings.get('bnb_4bit_quant_type') or 'nf4'}{double}"
    return "int8" if settings.get("load_in_8bit") else None
