"""Turns texts and chats into tokens, with labels on the part that is trained on."""

import bisect
import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from gramtorch.data.documents import IGNORED

# Up to this many turns, each is found by rendering the whole chat before it.
_FEW_TURNS = 32
# A text with more characters than this for each token of the context is read only in part.
_CHARACTERS = 16


class Limit(NamedTuple):
    """The model's context, and whether a longer document is cut to it or refused."""

    tokens: int | None = None
    truncate: bool = False


_UNLIMITED = Limit()


def encode(
    tokenizer: Any, fields: Mapping[str, Any], *, special: bool = True, limit: Limit = _UNLIMITED
) -> dict[str, list[int]]:
    """`fields` has `text`, `prompt` with `completion`, or `messages`.

    Without `special`, a prompt is taken to have its special tokens already. A text far beyond the
    `limit` is not tokenised to its end.
    """
    from jinja2 import TemplateError

    try:
        # JSON can hold half a surrogate pair, which no tokenizer takes.
        json.dumps(fields, ensure_ascii=False, default=str).encode()
        if "text" in fields:
            return {"input_ids": _tokenise(tokenizer, fields["text"], limit)["input_ids"]}
        if "messages" in fields:
            return _chat(tokenizer, fields["messages"], 0, limit)
        prompt, whole = fields["prompt"], fields["prompt"] + fields["completion"]
        if isinstance(prompt, list):
            return _chat(tokenizer, whole, len(prompt), limit)
        return _labelled(tokenizer, whole, [(len(prompt), len(whole))], limit, special=special)
    except TemplateError as error:
        raise ValueError(f"the chat template refuses it: {error}") from None


def require_template(tokenizer: Any) -> None:
    if not tokenizer.chat_template:
        raise ValueError(
            "expected a model with a chat template, got one without. Use a chat model."
        )


def _chat(
    tokenizer: Any, turns: list[dict[str, Any]], first: int, limit: Limit
) -> dict[str, list[int]]:
    """Labels the assistant's turns from turn `first` on, each with its closing tokens."""
    require_template(tokenizer)

    def render(own: list[dict[str, Any]], *, prompt: bool = False) -> str:
        return tokenizer.apply_chat_template(own, tokenize=False, add_generation_prompt=prompt)

    def locate(own: list[dict[str, Any]], skip: int, place: int) -> tuple[int, int] | None:
        """The span of the last of these turns, if their text from `skip` on stands at `place`."""
        before, through = render(own[:-1], prompt=True), render(own)
        if through.startswith(before) and whole.startswith(through[skip:], place):
            return place + len(before) - skip, place + len(through) - skip
        return None

    whole, spans = render(turns), list[tuple[int, int]]()
    replies = [i for i in range(first, len(turns)) if turns[i]["role"] == "assistant"]
    for previous, i in zip([0, *replies], replies, strict=False):
        span = None
        if spans and i > _FEW_TURNS:  # The chat's opening stands in for all that came before.
            opening = turns[: replies[0] + 1]
            span = locate(opening + turns[previous + 1 : i + 1], spans[0][1], spans[-1][1])
        if not (span := span or locate(turns[: i + 1], 0, 0)):
            raise ValueError(
                f"the chat template rewrites turn {i} as the chat grows, so its tokens cannot "
                "be told apart. Give the text as 'prompt' and 'completion'."
            )
        spans.append(span)
    # The template has put in the special tokens already.
    return _labelled(tokenizer, whole, spans, limit, special=False)


def _labelled(
    tokenizer: Any, text: str, spans: list[tuple[int, int]], limit: Limit, *, special: bool
) -> dict[str, list[int]]:
    """The text is tokenised as one. A token is labelled if it overlaps one of the rising spans."""
    tokens = _tokenise(
        tokenizer, text, limit, add_special_tokens=special, return_offsets_mapping=True
    )
    stops, labels = [stop for _, stop in spans], []
    for token, (start, end) in zip(tokens["input_ids"], tokens["offset_mapping"], strict=True):
        i = bisect.bisect_right(stops, start)
        labels.append(token if i < len(spans) and end > spans[i][0] else IGNORED)
    return {"input_ids": tokens["input_ids"], "labels": labels}


def _tokenise(tokenizer: Any, text: str, limit: Limit, **options: Any) -> Any:
    """A long text is read in growing pieces, until one has twice the context's tokens."""
    size = len(text) if limit.tokens is None else _CHARACTERS * limit.tokens
    while True:
        tokens = tokenizer(text[:size], verbose=False, **options)
        if limit.tokens is None or size >= len(text):
            return tokens
        if (count := len(tokens["input_ids"])) > 2 * limit.tokens:
            if limit.truncate:
                return tokens
            raise ValueError(
                f"expected at most {limit.tokens} tokens, the model's context length, got over "
                f"{count}. Split it, or ask to truncate."
            )
        size *= 2
