"""The helpers with which TRL's trainers turn rows into tokens.

They decide a document's loss, so one that has changed is an error.
"""

import inspect
from collections.abc import Callable
from functools import partial
from importlib.metadata import version
from typing import Any

from gramtorch.compat import extra


class ChangedError(ImportError):
    """This release of TRL lacks a helper, or the helper takes other arguments."""


def _call(purpose: str, name: str, *args: Any, **kwargs: Any) -> Callable[[], Any]:
    """Return a call of TRL's function `name`, whose signature is known to take these arguments."""
    extra("trl", purpose)
    module, _, own = name.rpartition(".")
    try:
        function = getattr(extra(module, purpose), own)
        inspect.signature(function).bind(*args, **kwargs)
    except (ImportError, AttributeError, TypeError) as error:
        raise ChangedError(
            f"{purpose} needs {name}, which has changed in TRL {version('trl')}: {error}. "
            "Upgrade gramkernels, or install an earlier TRL."
        ) from None
    return partial(function, *args, **kwargs)


def marking_template(processor: Any) -> str | None:
    """Return the template with which SFTTrainer marks the replies, or None if it has none."""
    name = "trl.chat_template_utils.get_training_chat_template"
    purpose = "Scoring the assistant's turns of a chat"
    call = _call(purpose, name, processor, require_prefix_preservation=False)
    try:
        return call()
    except ValueError:  # That is how TRL says that it does not know a template.
        return None


def with_prompt(pair: dict[str, Any]) -> dict[str, Any]:
    """Return a preference pair with the start that its two sides share as its prompt."""
    return pair | _call("A pair with no prompt", "trl.data_utils.extract_prompt", pair)()


def with_images(turns: list[Any], images: list[Any]) -> list[Any]:
    """Return a chat's turns with a place for each image."""
    name = "trl.data_utils.prepare_multimodal_messages"
    return _call("A chat with images", name, turns, images)()


def config_class(trainer: str) -> Any:
    """Return the class of the settings of a trainer such as "SFT"."""
    return getattr(extra("trl", "Checking a setting of TRL that is new"), f"{trainer}Config")
