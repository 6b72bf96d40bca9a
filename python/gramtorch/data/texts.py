"""Turns texts and chats into tokens, with labels on the part that is trained on."""

import json
from collections.abc import Mapping
from typing import Any

from gramtorch.data.documents import IGNORED


def encode(
    tokenizer: Any, fields: Mapping[str, Any], *, special: bool = True
) -> dict[str, list[int]]:
    """`fields` has `text`, `prompt` with `completion`, or `messages`.

    Without `special`, a prompt is taken to have its special tokens already.
    """
    from jinja2 import TemplateError

    try:
        # JSON can hold half a surrogate pair, which no tokenizer takes.
        json.dumps(fields, ensure_ascii=False, default=str).encode()
        if "text" in fields:
            return {"input_ids": tokenizer(fields["text"], verbose=False)["input_ids"]}
        if "messages" in fields:
            return _chat(tokenizer, fields["messages"], 0)
        prompt, whole = fields["prompt"], fields["prompt"] + fields["completion"]
        if isinstance(prompt, list):
            return _chat(tokenizer, whole, len(prompt))
        return _labelled(tokenizer, whole, [(len(prompt), len(whole))], special=special)
    except TemplateError as error:
        raise ValueError(f"the chat template refuses it: {error}") from None


def require_template(tokenizer: Any) -> None:
    if not tokenizer.chat_template:
        raise ValueError(
            "expected a model with a chat template, got one without. Use a chat model."
        )


def _chat(tokenizer: Any, turns: list[dict[str, Any]], first: int) -> dict[str, list[int]]:
    """Labels the assistant's turns from turn `first` on, each with its closing tokens."""
    require_template(tokenizer)

    def render(count: int, *, prompt: bool = False) -> str:
        return tokenizer.apply_chat_template(
            turns[:count], tokenize=False, add_generation_prompt=prompt
        )

    whole, spans = render(len(turns)), []
    for i in range(first, len(turns)):
        if turns[i]["role"] == "assistant":
            before, through = render(i, prompt=True), render(i + 1)
            if not (through.startswith(before) and whole.startswith(through)):
                raise ValueError(
                    f"the chat template rewrites turn {i} as the chat grows, so its tokens cannot "
                    "be told apart. Give the text as 'prompt' and 'completion'."
                )
            spans.append((len(before), len(through)))
    # The template has put in the special tokens already.
    return _labelled(tokenizer, whole, spans, special=False)


def _labelled(
    tokenizer: Any, text: str, spans: list[tuple[int, int]], *, special: bool
) -> dict[str, list[int]]:
    """The text is tokenised whole. A token is labelled if it overlaps a span of characters."""
    tokens = tokenizer(text, add_special_tokens=special, return_offsets_mapping=True, verbose=False)
    labels = [
        token if any(start < stop and end > begin for begin, stop in spans) else IGNORED
        for token, (start, end) in zip(tokens["input_ids"], tokens["offset_mapping"], strict=True)
    ]
    return {"input_ids": tokens["input_ids"], "labels": labels}
