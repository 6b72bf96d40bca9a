"""How transformers chooses attention and a loss, and other facts that it does not document."""

import inspect
import sys
from collections.abc import Callable
from typing import Any

from torch import nn

from gramtorch.compat import looked_up

#: Where TrainingArguments keeps its number of GPUs.
GPU_COUNT = "_n_gpu"


def attention_of(config: Any) -> str:
    """Return the name of a configuration's attention, such as "sdpa", or "" if it has none."""
    return getattr(config, "_attn_implementation", None) or ""


def with_attention(config: Any, name: str) -> tuple[dict[str, Any], str, str]:
    """Return the change that gives a configuration another attention, for `patching.replaced`."""
    return vars(config), "_attn_implementation_internal", name


def can_redirect_attention(transformer: Any) -> bool:
    """Return whether a model looks its attention and its masks up by their name."""
    return getattr(transformer, "is_backend_compatible", bool)()


def attention_function(name: str, module: nn.Module) -> Callable[..., Any]:
    """Return the function that an attention module calls under this name."""
    from transformers import AttentionInterface

    if name == "eager":
        return sys.modules[type(module).__module__].eager_attention_forward
    return AttentionInterface()[name]


def is_causal_mask(function: Any, window: int | None) -> bool:
    """Return whether a mask's function is the plain causal one, with this window if any."""
    home = "transformers.masking_utils"
    known = looked_up(home, "causal_mask_function")
    if window is not None:
        known = (make := looked_up(home, "sliding_window_causal_mask_function")) and make(window)
    return _same_closure(function, known)


def _same_closure(first: Any, second: Any) -> bool:
    """Return whether two functions have one body and equal captured values."""
    if isinstance(first, tuple) and isinstance(second, tuple):
        return len(first) == len(second) and all(map(_same_closure, first, second))
    if not (inspect.isfunction(first) and inspect.isfunction(second)):
        return type(first) is type(second) is int and first == second
    cells = (tuple(c.cell_contents for c in f.__closure__ or ()) for f in (first, second))
    return first.__code__ is second.__code__ and _same_closure(*cells)


def has_users_loss(transformer: nn.Module) -> bool:
    """Return whether the user has replaced the model's `loss_function`."""
    return "_loss_function" in vars(transformer)


def has_causal_loss_type(transformer: Any) -> bool:
    """Return whether Trainer knows that the model's loss predicts each next token."""
    from transformers.loss.loss_utils import LOSS_MAPPING, ForCausalLMLoss

    return LOSS_MAPPING.get(getattr(transformer, "loss_type", None)) is ForCausalLMLoss


def decayed_names(model: nn.Module) -> set[str]:
    """Return the names of the parameters that Trainer's weight decay applies to."""
    from transformers import Trainer

    return set(Trainer.get_decay_parameter_names(None, model))


def marked_chat(turns: list[Any], template: str, **variables: Any) -> tuple[str, list[Any]]:
    """Return a chat's text, and the spans that its template puts in `{% generation %}` blocks."""
    from transformers.utils.chat_template_utils import render_jinja_template

    texts, spans = render_jinja_template(
        [turns], chat_template=template, return_assistant_tokens_mask=True, **variables
    )
    return texts[0], spans[0]


def from_config(kind: Any, config: Any, **options: Any) -> Any:
    """Build a model of a class, or of an automatic class, with untrained weights."""
    return (getattr(kind, "from_config", None) or kind._from_config)(config, **options)


def limit_hub_timeout() -> None:
    """Cut the hub's timeout to the 24 days that a system can wait.

    Behind some proxies it is set to decades, and the hub's client then crashes when it reconnects.
    """
    from huggingface_hub import constants

    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, 24 * 86_400)


def file_of(model: str, file: str) -> str | None:
    """Return the path of a file in a model's folder or on a hub, or None if it is not there."""
    from transformers.utils import cached_file

    limit_hub_timeout()
    return cached_file(
        model,
        file,
        _raise_exceptions_for_missing_entries=False,
        _raise_exceptions_for_connection_errors=False,
    )


def settings_in(config: Any) -> str:
    """Return a text that changes with any setting of a configuration, or of one within it."""
    own = getattr(config, "__dict__", {}).items()
    return repr({k: settings_in(v) if hasattr(v, "sub_configs") else v for k, v in own})
