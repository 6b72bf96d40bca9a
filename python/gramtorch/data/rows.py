"""The layouts in which data sets hold texts, chats and labels, brought to a few forms."""

import json
from collections.abc import Mapping
from typing import Any

Row = dict[str, Any]

#: The keys that make a row of each form. The first form that a row has decides.
FORMS = {
    "tokens": ("input_ids",),
    "tokenised pair": ("chosen_ids", "rejected_ids"),
    "pair": ("chosen", "rejected"),
    "chat": ("messages",),
    "completion": ("prompt", "completion"),
    "text": ("text",),
    "instruction": ("instruction", "output"),
    "image": ("images",),
    "prompt": ("prompt",),  # Only a query may be a prompt alone.
}
_ALIASES = {"conversations": "messages", "image": "images", "label": "labels"}
_ALIASES |= {"chosen_input_ids": "chosen_ids", "rejected_input_ids": "rejected_ids"}
_EXTRAS = {"labels", "text_pair", "tools", "chat_template_kwargs", "input", "system", "history"}
_EXTRAS |= {"ref_chosen_logps", "ref_rejected_logps"}
#: These would change a trainer's loss, in ways that are not modelled.
_REFUSED = {"audio", "audios", "video", "videos", "margin"}
KEYS = {*_ALIASES, *_EXTRAS, *_REFUSED, *(key for keys in FORMS.values() for key in keys)}
WANTED = (
    "'text', 'messages', 'prompt' with 'completion', 'chosen' with 'rejected', "
    "'instruction' with 'output', 'image', or 'input_ids'"
)
PROMPT_ALONE = f"expected exactly one of {WANTED}, got a 'prompt' alone. Only a query may be one, and it needs the model."
_ROLES = {"human": "user", "gpt": "assistant", "bot": "assistant", "observation": "tool"}
# The prompts of Stanford's Alpaca, for a model with no chat template.
_ALPACA = (
    "Below is an instruction that describes a task{paired}. Write a response that appropriately "
    "completes the request.\n\n### Instruction:\n{instruction}\n\n{input}### Response:"
)
_PAIRED = ", paired with an input that provides further context"


def form_of(row: Mapping[str, Any]) -> str | None:
    names = {_ALIASES.get(key, key) for key in row}
    return next((form for form, keys in FORMS.items() if names.issuperset(keys)), None)


def is_chat(row: Row) -> bool:
    return any(isinstance(row.get(key), list) for key in ("messages", "prompt", "chosen"))


def is_prompt(row: Row) -> bool:
    """Return whether a normalised row waits for a reply."""
    form = form_of(row)
    if form == "chat":
        return bool(row["messages"]) and row["messages"][-1]["role"] in ("user", "tool")
    return form == "prompt" or (form == "completion" and _is_blank(row["completion"]))


def normalise(given: Any) -> Row:
    """Return a row with the keys of one of `FORMS` and what else bears on its loss.

    A tokenised row keeps every field. Any other is checked, and has its turns in the usual layout.
    """
    given = {"text": given} if isinstance(given, str) else given
    if not isinstance(given, Mapping):
        raise ValueError(f"expected an object with {WANTED}, got {type(given).__name__}")
    row = {str(key).strip().lower(): value for key, value in given.items() if value is not None}
    for alias, key in _ALIASES.items():
        if alias in row and key not in row:
            row[key] = row.pop(alias)
    forms = [
        f
        for f, keys in FORMS.items()
        if {*keys} <= row.keys() and not all(_is_blank(row[k]) for k in keys)
    ]
    rivals = [form for form in forms if form in ("chat", "completion", "text")]
    if not forms or (forms[0] in rivals and len(rivals) > 1):
        got = " and ".join(repr(FORMS[form][0]) for form in rivals)
        raise ValueError(
            f"expected exactly one of {WANTED}, got {got or f'no text in the fields {list(row)}'}"
        )
    form = forms[0]
    if form in ("tokens", "tokenised pair"):
        return {k: _unpacked(k, v) for k, v in row.items() if not _is_blank(v)}
    if refused := [key for key in sorted(_REFUSED & row.keys()) if not _is_blank(row[key])]:
        raise ValueError(
            f"expected no {refused[0]!r}, which would change the loss. Give the model's own inputs "
            "with input_ids, or use loss_fn."
        )
    main = [*FORMS[form], *(["prompt"] if form == "pair" and "prompt" in row else [])]
    found = {key: row[key] for key in main}
    found |= {k: row[k] for k in sorted({*_EXTRAS, "images"} & row.keys()) if not _is_blank(row[k])}
    chat = form == "chat" or isinstance(row[FORMS[form][-1]], list)
    if form == "pair" and chat and isinstance(found.get("prompt"), str):
        main.remove("prompt")  # Both chats begin with that prompt already.
        del found["prompt"]
    for key in () if form == "image" else main:
        if chat:
            found[key] = _turns(key, found[key])
        elif not isinstance(found[key], str):
            raise ValueError(f"expected {key!r} to be a string, got {found[key]!r:.60}")
    for key in found.keys() & {"tools", "chat_template_kwargs", "history", "labels"}:
        found[key] = _unpacked(key, found[key])
    if "images" in found and not isinstance(found["images"], list):
        found["images"] = [found["images"]]
    return found


def from_alpaca(row: Row, *, chat: bool, wrapped: bool) -> Row:
    """Return an instruction as a `chat`, or as a prompt that may be `wrapped` in Alpaca's words."""
    row, context = dict(row), str(row.get("input", ""))
    instruction, output = row.pop("instruction"), row.pop("output")
    asked = f"{instruction}\n{context}" if context else instruction
    if chat:
        history = row.get("history", [])
        if not all(isinstance(own, list) and len(own) == 2 for own in history):
            raise ValueError(f"expected 'history' to be pairs of texts, got {history!r:.60}")
        texts = [*(text for own in history for text in own), asked, output]
        roles = ["user", "assistant"] * (len(history) + 1)
        return row | {
            "messages": [{"role": r, "content": t} for r, t in zip(roles, texts, strict=True)]
        }
    if extra := row.keys() & {"system", "history"}:
        raise ValueError(
            f"expected a model with a chat template for {min(extra)!r}, got one without"
        )
    if wrapped:
        given = f"### Input:\n{context}\n\n" if context else ""
        asked = _ALPACA.format(paired=_PAIRED * bool(context), instruction=instruction, input=given)
    return row | {"prompt": asked, "completion": output}


def contents(row: Row) -> Row:
    """Return the fields that hold a normalised row's text, or else its tokens."""
    order = [form for form in FORMS if form != "image"]
    order = order[2:] + order[:2]
    keys = next((FORMS[form] for form in order if {*FORMS[form]} <= row.keys()), ())
    return {key: row[key] for key in keys}


def from_cells(cells: Mapping[str, str], row: Row) -> Row:
    """Return a table's cells as a trainer would take them from JSON, given their normalised row."""
    found = {}
    for key, cell in cells.items():
        name = key.strip().lower()
        nested = isinstance(row.get(_ALIASES.get(name, name)), list | dict)
        found[name if name in KEYS or name == "id" else key] = (
            _unpacked("messages", cell) if nested else cell
        )
    return found


def text_of(value: Any) -> str:
    """Return the words of a text, of turns, or of a turn's content parts."""
    if isinstance(value, Mapping):
        return text_of(value.get("content") or value.get("text") or "")
    return " ".join(map(text_of, value)) if isinstance(value, list) else str(value)


def _is_blank(value: Any) -> bool:
    return isinstance(value, str | list) and len(value) == 0


def _unpacked(key: str, value: Any) -> Any:
    """A table's cell holds a list or an object as JSON."""
    structured = key in KEYS - {"text", "prompt", "completion"} or key.endswith(
        ("ids", "mask", "masks", "lengths")
    )
    if not (structured and isinstance(value, str) and value.lstrip()[:1] in ("[", "{")):
        return value
    try:
        return json.loads(value)
    except (json.JSONDecodeError, RecursionError) as error:
        raise ValueError(f"expected JSON in {key!r}, got an error: {error}") from None


def _turns(key: str, value: Any) -> list[Row]:
    turns = _unpacked("messages", value)
    if isinstance(turns, list) and all(isinstance(turn, Mapping) for turn in turns):
        turns = [_from_sharegpt(turn) if turn.get("from") else dict(turn) for turn in turns]
        if all(isinstance(turn.get("role"), str) and _has_content(turn) for turn in turns):
            return turns
    raise ValueError(
        f"expected {key!r} to be a list of turns, each with a 'role' and a 'content' or "
        f"'tool_calls', got {value!r:.60}"
    )


def _from_sharegpt(turn: Mapping[str, Any]) -> Row:
    role, rest = str(turn["from"]), {k: v for k, v in turn.items() if k not in ("from", "value")}
    if role == "function_call":
        call = {"type": "function", "function": _unpacked("tools", turn.get("value"))}
        return rest | {"role": "assistant", "content": "", "tool_calls": [call]}
    return rest | {"role": _ROLES.get(role, role), "content": turn.get("value")}


def _has_content(turn: Row) -> bool:
    content = turn.get("content")
    if isinstance(content, list):
        return all(isinstance(part, Mapping) for part in content)
    return isinstance(content, str) or (content is None and bool(turn.get("tool_calls")))
