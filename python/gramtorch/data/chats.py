"""Renders a chat with its model's template, whichever shape of turns that template expects."""

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from gramtorch.compat.transformers import marked_chat
from gramtorch.data.rows import Row
from gramtorch.data.turns import text_of

Span = tuple[int, int]

#: A content that no template changes, and that no text holds.
MARK = "qZmarkZq"


class TemplateError(ValueError):
    pass


class Chat:
    """A chat's `turns` in the shape that its template takes, and the `text` that it makes of them.

    Args:
        template: the Jinja source.
        options: more variables of the template, such as `tools`.
    """

    def __init__(
        self, tokenizer: Any, template: str, turns: list[Row], options: Mapping[str, Any]
    ) -> None:
        self._tokenizer, self.template, self._options = tokenizer, template, options
        rendered, errors = [], []
        for shaped in _shapes(turns):
            try:
                rendered.append((shaped, self.render(shaped)))
            except TemplateError as error:
                errors.append(error)
                continue
            if _shows(*rendered[-1]):
                rendered.reverse()
                break
        if not rendered:
            raise errors[0]
        self.turns, self.text = rendered[0]

    def render(self, turns: list[Row], *, prompt: bool = False) -> str:
        """Return the text of these turns, with `prompt` up to where a reply would begin."""
        options = {**self._options, "chat_template": self.template, "add_generation_prompt": prompt}
        try:
            return self._tokenizer.apply_chat_template(turns, **options | {"tokenize": False})
        except Exception as error:  # A template is a program, and may fail in any way.
            raise TemplateError(f"the chat template refuses it: {error}") from None

    def as_written(self) -> str:
        """Return `text` without what the template puts after the last turn."""
        last = _plain(self.turns[-1]) | {"content": MARK}
        last.pop("tool_calls", None)
        ending = Chat(self._tokenizer, self.template, [*self.turns[:-1], last], self._options).text
        return self.text.removesuffix(ending.rpartition(MARK)[2]) if MARK in ending else self.text

    def marked_spans(self) -> list[Span]:
        """Return the spans of `text` that the template puts in `{% generation %}` blocks."""
        variables = {**self._tokenizer.special_tokens_map, **self._options}
        text, spans = marked_chat(self.turns, self.template, **variables)
        return spans if text == self.text else []


def require_template(tokenizer: Any) -> None:
    if not getattr(tokenizer, "chat_template", None):
        raise ValueError(
            "expected a model with a chat template, got one without. Use a chat model."
        )


def _shapes(turns: list[Row]) -> Iterator[list[Row]]:
    """Yield the turns as they were given, then with plain strings, then with content parts."""
    # A table gives every turn the keys of all the others, and templates test for keys.
    turns = [{k: v for k, v in turn.items() if v is not None} for turn in turns]
    yield turns
    plain = list(map(_plain, turns))
    yield plain
    yield [
        turn | {"content": [{"type": "text", "text": turn["content"]}]}
        if isinstance(turn["content"], str)
        else turn
        for turn in plain
    ]


def _plain(turn: Row) -> Row:
    """Return the turn with its content as a string, and its calls' arguments as objects."""
    content, calls = turn.get("content") or "", []
    if isinstance(content, list) and all(part.get("type") == "text" for part in content):
        content = "".join(str(part.get("text") or "") for part in content)
    for call in turn.get("tool_calls") or ():
        with suppress(LookupError, TypeError, ValueError):
            arguments = json.loads(call["function"]["arguments"])
            call = call | {"function": call["function"] | {"arguments": arguments}}
        calls.append(call)
    return turn | {"content": content} | ({"tool_calls": calls} if calls else {})


def _shows(turns: list[Row], text: str) -> bool:
    """Return whether a template has printed the turns' words, and not dropped or quoted them."""
    for turn in turns:
        content = turn.get("content") or ""
        if isinstance(content, list) and str(content) in text:
            return False
        last = content[-1] if isinstance(content, list) else content
        if (
            turn["role"] in ("system", "user", "assistant")
            and text_of(last).strip()[-8:] not in text
        ):
            return False
    return True
