"""A chat's turns, from the layouts of several trainers."""

import json
import re
from collections.abc import Mapping
from typing import Any

Turn = dict[str, Any]

_ROLES = {"human": "user", "gpt": "assistant", "bot": "assistant", "observation": "tool"}
# Each says whether a turn is trained on.
_WEIGHTS = "weight", "loss", "loss_weight", "train", "training", "trainable"
# A template may read these, and they mean nothing more.
_KEYS = {"role", "content", "name", "id", "tool_calls", "tool_call_id", "weight"}
_KEYS |= {"reasoning_content", "reasoning", "thinking"}
_MEDIA = re.compile("image|video|audio|input_(?!text)")


def turns_of(key: str, value: Any, texts: bool = False) -> list[Turn]:
    """Return turns with a role, a content and maybe a weight. With `texts`, a text is one turn."""
    if texts and isinstance(value, str):
        role = "user" if key == "prompt" else "assistant"
        return [{"role": role, "content": value}] if value else []
    if isinstance(value, list) and all(isinstance(turn, Mapping) for turn in value):
        turns = [_weighted(_from_sharegpt(t) if t.get("from") else dict(t)) for t in value]
        if all(isinstance(turn.get("role"), str) and _has_content(turn) for turn in turns):
            return list(map(_with_texts, turns))
    raise ValueError(
        f"expected {key!r} to be a list of turns, each with a 'role' and a 'content' or "
        f"'tool_calls', got {value!r:.60}"
    )


def text_of(value: Any) -> str:
    """Return the words of a text, of turns, or of a turn's content parts."""
    if isinstance(value, Mapping):
        return text_of(value.get("content") or value.get("text") or "")
    return " ".join(map(text_of, value)) if isinstance(value, list) else str(value)


def check(turns: list[Turn], template: str, *, images: bool, keys: bool) -> None:
    """Refuse a content part, or with `keys` a key, that neither we nor the template can read."""
    for turn in turns:
        for key in sorted(turn.keys() - _KEYS) if keys else ():
            if turn[key] not in (None, "", []) and not _is_read(key, template):
                raise ValueError(
                    f"expected turns whose keys are known, got {key!r}, which the chat template "
                    "does not read. A 'weight' of 0 or 1 says whether a turn is scored."
                )
        for part in turn["content"] if isinstance(turn.get("content"), list) else ():
            kind = str(part.get("type"))
            if _MEDIA.match(kind) and not (images and kind == "image"):
                raise ValueError(
                    f"expected text, or images in the row's 'images', got a part {kind!r}"
                )
            if not (
                isinstance(part.get("text"), str)
                if kind == "text"
                else kind == "image" or _is_read(kind, template)
            ):
                raise ValueError(f"expected content parts with 'text', got {part!r:.60}")


def _is_read(name: str, template: str) -> bool:
    return bool(re.search(rf"""[.'"]{re.escape(str(name))}\b""", template))


def _from_sharegpt(turn: Mapping[str, Any]) -> Turn:
    role, rest = str(turn["from"]), {k: v for k, v in turn.items() if k not in ("from", "value")}
    if role != "function_call":
        return rest | {"role": _ROLES.get(role, role), "content": turn.get("value")}
    try:
        call = (
            json.loads(turn["value"]) if isinstance(turn.get("value"), str) else turn.get("value")
        )
    except (json.JSONDecodeError, RecursionError) as error:
        raise ValueError(f"expected JSON in a function_call, got an error: {error}") from None
    calls = [{"type": "function", "function": call}]
    return rest | {"role": "assistant", "content": "", "tool_calls": calls}


def _weighted(turn: Turn) -> Turn:
    """Return the turn with any trainer's way to say whether it is scored as its "weight"."""
    if turn.get("weight") == 1 and turn.get("role") != "assistant":
        del turn["weight"]  # OpenAI's weight means nothing there.
    given = [own for key in _WEIGHTS if (own := turn.pop(key, None)) is not None]
    given += [] if (masked := turn.pop("masked", None)) is None else [not masked]
    if odd := [own for own in given if own not in (0, 1) or own != given[0]]:
        raise ValueError(f"expected turns of weight 0 or 1, got {odd[0]!r}")
    return turn | ({"weight": int(given[0])} if given else {})


def _has_content(turn: Turn) -> bool:
    content = turn.get("content")
    if isinstance(content, list):
        return all(isinstance(part, Mapping) for part in content)
    return isinstance(content, str) or (content is None and bool(turn.get("tool_calls")))


def _with_texts(turn: Turn) -> Turn:
    """Return the turn with the words of each part under "text", wherever its trainer had them."""

    def plain(part: Mapping[str, Any]) -> Any:
        words = [
            own for key in ("text", "value", "content") if isinstance(own := part.get(key), str)
        ]
        is_text = part.get("type") in (None, "text", "input_text", "output_text")
        return {"type": "text", "text": words[0]} if is_text and words else part

    parts = turn.get("content")
    return turn | {"content": list(map(plain, parts))} if isinstance(parts, list) else turn
