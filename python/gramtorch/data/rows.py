"""The layouts in which data sets hold texts, chats and labels, brought to a few forms."""

import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from gramtorch.data.fields import LOSS_MASKS
from gramtorch.data.terms import WEIGHTS
from gramtorch.data.turns import text_of, turns_of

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
    "exchange": ("question", "answer"),
    "image": ("images",),
    "prompt": ("prompt",),  # Only a query may be a prompt alone.
}
_ALIASES = {"conversations": "messages", "image": "images", "label": "labels", "kto_tag": "labels"}
_ALIASES |= {"chosen_input_ids": "chosen_ids", "rejected_input_ids": "rejected_ids"}
_ALIASES |= {"preferred_output": "chosen", "chosen_response": "chosen"}
_ALIASES |= {"non_preferred_output": "rejected", "rejected_response": "rejected"}
_ALIASES |= {"rejected_messages": "rejected", "query": "question", "problem": "question"}
# What a reply may be called, by the key of the prompt that it follows.
_REPLIES = {
    "prompt": ("response",),
    "instruction": ("response",),
    "question": ("response", "solution"),
}
_SPOKEN = "messages", "prompt", "completion", "chosen", "rejected"  # texts, or lists of turns
_FOR_CHATS = "system", "tools", "chat_template_kwargs"
_REFERENCES = "ref_chosen_logps", "ref_rejected_logps"
#: These would change a trainer's loss, in ways that are not modelled.
_REFUSED = {"audio", "audios", "video", "videos", "margin", "loss_scale", *LOSS_MASKS}
#: These belong to a prompt or a pair, so a row of a form that has no place for them is refused.
_PLACED = {"input", "context", "system", "history", "chosen", "rejected"}
KEYS = {*_ALIASES, *_REFUSED, *_PLACED, *_FOR_CHATS, *_REFERENCES, *WEIGHTS}
KEYS |= {"labels", "text_pair", "response", "solution", *(k for own in FORMS.values() for k in own)}
WANTED = (
    "'text', 'messages', 'prompt' with 'completion', 'chosen' with 'rejected', "
    "'instruction' with 'output', 'question' with 'answer', 'image', or 'input_ids'"
)
PROMPT_ALONE = (
    f"expected exactly one of {WANTED}, got a 'prompt' alone. Only a query may be one, and it "
    "needs the model."
)
# The prompts of Stanford's Alpaca, for a model with no chat template.
_ALPACA = (
    "Below is an instruction that describes a task{paired}. Write a response that appropriately "
    "completes the request.\n\n### Instruction:\n{instruction}\n\n{input}### Response:"
)
_PAIRED = ", paired with an input that provides further context"


class Layout(NamedTuple):
    """A row in one of `FORMS`, and the names of its columns that play no part in that."""

    row: Row
    unused: list[str]


def form_of(row: Mapping[str, Any]) -> str | None:
    names = _canonical(dict.fromkeys(row, True)).keys()
    return next((form for form, keys in FORMS.items() if names >= {*keys}), None)


def is_tokenised(row: Mapping[str, Any]) -> bool:
    return form_of(row) in ("tokens", "tokenised pair")


def is_chat(row: Row) -> bool:
    return any(isinstance(row.get(key), list) for key in _SPOKEN)


def is_prompt(row: Row) -> bool:
    """Return whether a normalised row waits for a reply."""
    form = form_of(row)
    if form == "chat":
        return bool(row["messages"]) and row["messages"][-1]["role"] in ("user", "tool")
    return form == "prompt" or (form == "completion" and _is_blank(row["completion"]))


def normalise(given: Any) -> Layout:
    """Return a row with the keys of one of `FORMS` and what else bears on its loss.

    A tokenised row keeps every field. Any other is checked, and has its turns in the usual layout.
    """
    given = {"text": given} if isinstance(given, str) else given
    if not isinstance(given, Mapping):
        raise ValueError(f"expected an object with {WANTED}, got {type(given).__name__}")
    names = _canonical({str(k).strip().lower(): k for k, v in given.items() if v is not None})
    left = {name: given[key] for name, key in names.items()}
    form = _form(left)
    if form in ("tokens", "tokenised pair"):
        return Layout({k: _unpacked(k, v) for k, v in left.items() if not _is_blank(v)}, [])
    row = _pair(left) if form == "pair" else {key: left.pop(key) for key in FORMS[form]}
    left = {key: value for key, value in left.items() if not _is_blank(value)}
    chat = form == "chat" or any(isinstance(row.get(key), list) for key in _SPOKEN)
    for key in row.keys() & {*_SPOKEN, *FORMS[form]} - {"images"}:
        if chat:
            row[key] = turns_of(key, _unpacked("messages", row[key]), form != "chat")
        elif not isinstance(row[key], str):
            raise ValueError(f"expected {key!r} to be a string, got {row[key]!r:.60}")
    extras = [*WEIGHTS, "images", "labels", *(_REFERENCES if form == "pair" else ())]
    extras += _FOR_CHATS if chat or row.keys() & {"instruction", "question"} else ()
    extras += {"chat": ["text"], "text": ["text_pair"]}.get(form, [])
    if "instruction" in row:
        left |= {"input": left.pop("context")} if "context" in left and "input" not in left else {}
        extras += "input", "history"
    row |= {key: left.pop(key) for key in extras if key in left}
    for key in row.keys() & {"tools", "chat_template_kwargs", "history", "labels"}:
        row[key] = _unpacked(key, row[key])
    if "images" in row and not isinstance(row["images"], list):
        row["images"] = [row["images"]]
    _refuse_leftovers(form, row, left)
    return Layout(row, [str(names.get(key, key)) for key in left if key != "id"])


def _canonical(row: Row) -> Row:
    """Return the row with other trainers' keys renamed. A key that it has already stays."""
    row = dict(row)
    if "rejected" not in row and row.keys() & {"rejected_response", "rejected_messages"}:
        # ms-swift's chosen text is the chat itself, or the plain reply.
        key = next(
            (own for own in ("chosen", "chosen_response", "response", "messages") if own in row), ""
        )
        row |= {"chosen": row.pop(key)} if key else {}
    for alias, key in _ALIASES.items():
        if alias in row and key not in row:
            row[key] = row.pop(alias)
    for asked, answered in (FORMS[form] for form in ("completion", "instruction", "exchange")):
        for alias in (
            _REPLIES[asked] if asked in row and "text" not in row and "messages" not in row else ()
        ):
            if alias in row and answered not in row:
                row[answered] = row.pop(alias)
    return row


def _form(row: Row) -> str:
    filled = {key for key, value in row.items() if not _is_blank(value)}
    forms = [form for form, keys in FORMS.items() if {*keys} <= row.keys() and filled & {*keys}]
    rivals = [form for form in forms if form in ("chat", "completion", "text")]
    if rivals == ["chat", "text"] and _is_rendering(row["text"], row["messages"]):
        rivals.pop()
    if not forms or (forms[0] in rivals and len(rivals) > 1):
        got = " and ".join(repr(FORMS[form][0]) for form in rivals)
        raise ValueError(
            f"expected exactly one of {WANTED}, got {got or f'no text in the fields {list(row)}'}. "
            "--columns maps other names to those."
        )
    return forms[0]


def _is_rendering(text: Any, messages: Any) -> bool:
    last = turns_of("messages", _unpacked("messages", messages))[-1:]
    return isinstance(text, str) and text_of(last).strip() in text


def _pair(left: Row) -> Row:
    """Take a pair and its prompt out of a row, however its trainer has laid them out."""
    chosen, rejected = (_as_turns(left.pop(key)) for key in FORMS["pair"])
    if isinstance(asked := _as_turns(left.get("input")), list) and "messages" in asked[0]:
        left |= asked[0]  # This is OpenAI's layout.
        del left["input"]
    if isinstance(chosen, list) and isinstance(rejected, str):
        rejected = [*turns_of("chosen", chosen)[:-1], {"role": "assistant", "content": rejected}]
    row = {"chosen": chosen, "rejected": rejected}
    keys = [
        k
        for k in ("prompt", "instruction", "question", "messages", "input")
        if not _is_blank(left.get(k, ""))
    ]
    opening = turns_of("chosen", chosen)[:1] if isinstance(chosen, list) else []
    if opening and opening[0]["role"] != "assistant":  # Both chats begin with their prompt.
        words = text_of(turns_of("chosen", chosen)[:-1])
        for key in [own for own in keys if own == "messages" or isinstance(left[own], str)]:
            if key == "messages" or left[key].strip() in words:
                keys.remove(key)
                left |= {"the pair's prompt": left.pop(key)} if key == "input" else {}
    if not keys:
        return row
    prompt = _as_turns(left.pop(keys[0]))
    if isinstance(prompt, list) or isinstance(chosen, list):
        return row | {"prompt": prompt}
    return row | {"prompt" if keys[0] in ("prompt", "input") else keys[0]: prompt}


def _as_turns(value: Any) -> Any:
    """Return one turn as a list of turns, also from a table's cell. A text stays as it is."""
    if isinstance(value, str) and re.match(r'\s*\[?\s*\{\s*"(role|from|content|messages)"', value):
        value = _unpacked("messages", value)
    return [value] if isinstance(value, Mapping) else value


def _refuse_leftovers(form: str, row: Row, left: Row) -> None:
    """Refuse a field that would change the loss, or that holds words which the row lacks."""
    if refused := sorted(_REFUSED & left.keys()):
        raise ValueError(
            f"expected no {refused[0]!r}, which would change the loss. Give the model's own inputs "
            "with input_ids, or use loss_fn."
        )
    words = " ".join(map(text_of, row.values())) if left.keys() & _PLACED else ""
    for key in () if form in ("text", "image") else sorted(_PLACED & left.keys()):
        if text_of(left[key]).strip() not in words:
            raise ValueError(
                f"expected no {key!r} beside {FORMS[form][0]!r}, which has no place for it. Put it "
                f"into the text, or leave it out with --columns {key}="
            )


def with_prompt(row: Row, *, chat: bool, wrapped: bool) -> Row:
    """Return a row's instruction or question as a `chat`'s turns, or else as a plain prompt.

    A plain instruction may be `wrapped` in Alpaca's words. Any other row is returned as it is.
    """
    if not row.keys() & {"instruction", "question"}:
        return row
    row, context, history = dict(row), str(row.get("input", "")), row.get("history", [])
    alpaca, words = (
        "instruction" in row,
        row.pop("instruction" if "instruction" in row else "question"),
    )
    asked = f"{words}\n{context}" if context else words
    if "chosen" not in row:
        row["completion"] = row.pop("output" if alpaca else "answer")
    if chat:
        if not all(isinstance(own, list) and len(own) == 2 for own in history):
            raise ValueError(f"expected 'history' to be pairs of texts, got {history!r:.60}")
        texts = [*(text for own in history for text in own), asked]
        turns = [{"role": ("user", "assistant")[i % 2], "content": t} for i, t in enumerate(texts)]
        replies = {
            k: turns_of(k, row.pop(k), True)
            for k in ("chosen", "rejected", "completion")
            if k in row
        }
        return row | (
            {"prompt": turns} | replies
            if "chosen" in replies
            else {"messages": turns + replies["completion"]}
        )
    if extra := row.keys() & {"system", "history"}:
        raise ValueError(
            f"expected a model with a chat template for {min(extra)!r}, got one without"
        )
    if wrapped and alpaca:
        given = f"### Input:\n{context}\n\n" if context else ""
        asked = _ALPACA.format(paired=_PAIRED * bool(context), instruction=words, input=given)
    elif wrapped and "chosen" not in row:
        raise ValueError(
            "expected a model with a chat template for a question and its answer, got one without. "
            "To join them as they are, pass --columns prompt=question,completion=answer."
        )
    return row | {"prompt": asked}


def contents(row: Row) -> Row:
    """Return the fields that hold a normalised row's text, or else its tokens."""
    order = [form for form in FORMS if form != "image"]
    order = order[2:] + order[:2]
    keys = next((FORMS[form] for form in order if {*FORMS[form]} <= row.keys()), ())
    return {key: row[key] for key in keys}


def renamed(row: Any, columns: Mapping[str, str]) -> Any:
    """Return a row whose fields come from the named `columns`. An empty name leaves a field out."""
    if not (columns and isinstance(row, Mapping)):
        return row
    keys = {str(key).strip().lower(): key for key in row}
    new = {f: row[keys[c.lower()]] for f, c in columns.items() if c.lower() in keys}
    gone = {c.lower() for c in columns.values()} | {
        f for f, c in columns.items() if f in new or not c
    }
    return {key: row[key] for name, key in keys.items() if name not in gone} | new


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
