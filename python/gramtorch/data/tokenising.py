"""Tokenises a text as a whole, and labels the tokens in some of its spans."""

import bisect
from typing import Any, NamedTuple

from gramtorch.data.chats import Span
from gramtorch.data.fields import IGNORED

# A text with more characters than this for each token of the context is read only in part.
_CHARACTERS = 16


class Limit(NamedTuple):
    """The model's context, and whether a longer document is cut to it or refused."""

    tokens: int | None = None
    truncate: bool = False


def labelled(
    tokenizer: Any, text: str, spans: list[Span], limit: Limit, *, special: bool
) -> dict[str, list[int]]:
    """Label each token that overlaps one of the rising spans. `special` adds a BOS and the like."""
    tokens = tokenise(
        tokenizer, text, limit, add_special_tokens=special, return_offsets_mapping=True
    )
    stops, labels = [stop for _, stop in spans], []
    for token, (start, end) in zip(tokens["input_ids"], tokens["offset_mapping"], strict=True):
        i = bisect.bisect_right(stops, start)
        labels.append(token if i < len(spans) and end > spans[i][0] else IGNORED)
    return {"input_ids": tokens["input_ids"], "labels": labels}


def tokenise(tokenizer: Any, text: str, limit: Limit, **options: Any) -> Any:
    """Call the tokenizer. A long text is read only until it has twice the context's tokens."""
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
