"""Finds the assistant's replies in a rendered chat, each with the tokens that close it."""

import itertools
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from gramtorch.data.chats import Chat, Span, TemplateError
from gramtorch.data.rows import Row

# Up to this many turns, each reply is found by rendering the whole chat before it.
_FEW_TURNS = 32
_MARK = re.compile(r"qZ(\d+)([bce])Zq")
# A tag such as <|im_end|> or [INST] counts as one unit, so that two tags never match in part.
_UNIT = re.compile(r"<[^<>\s]+>|\[[^\[\]\s]+\]|.", re.DOTALL)


def reply_spans(chat: Chat) -> dict[int, Span]:
    """Return the span of each of the assistant's turns, by its index."""
    replies = [i for i, turn in enumerate(chat.turns) if turn["role"] == "assistant"]
    spans = dict(_by_prefixes(chat, replies))
    if len(spans) < len(replies):
        spans |= _by_marks(chat, replies, replies[len(spans) :])
    return spans


def shared_length(*sequences: Any) -> int:
    """Return the length of the prefix that texts or lists have in common."""
    first, last = min(sequences), max(sequences)  # All the others lie between these two.
    return next((i for i, own in enumerate(first) if own != last[i]), len(first))


def _by_prefixes(chat: Chat, replies: list[int]) -> Iterator[tuple[int, Span]]:
    """Yield spans for as long as the text of the chat so far is how the whole text begins."""
    turns, spans = chat.turns, list[Span]()

    def locate(own: list[Row], skip: int, place: int) -> Span | None:
        """Find the last of these turns, if their text from `skip` on stands at `place`."""
        with suppress(TemplateError):
            before, through = chat.render(own[:-1], prompt=True), chat.render(own)
            if through.startswith(before) and chat.text.startswith(through[skip:], place):
                return place + len(before) - skip, place + len(through) - skip
        return None

    for previous, i in zip([0, *replies], replies, strict=False):
        span = None
        if spans and i > _FEW_TURNS:  # The chat's opening stands in for all that came before.
            span = locate(
                turns[: replies[0] + 1] + turns[previous + 1 : i + 1], spans[0][1], spans[-1][1]
            )
        if not (span := span or locate(turns[: i + 1], 0, 0)):
            return
        spans.append(span)
        yield i, span


def _by_marks(chat: Chat, replies: list[int], wanted: list[int]) -> dict[int, Span]:
    """Find replies under a template that rewrites earlier turns as the chat grows.

    Each turn's content gets a mark at its end, which shows where it lies in the whole text. A reply
    starts with the generation prompt after the turn before, and ends as it would as the last turn.
    """
    first = next(
        (i for i, turn in enumerate(chat.turns) if turn["role"] == "user"), len(chat.turns)
    )
    turns = [_marked(turn, i, i < first and i in replies) for i, turn in enumerate(chat.turns)]
    whole, places = _unmarked(chat.render(turns))
    if whole != chat.text:
        raise ValueError(
            f"the chat template changes the content of turn {wanted[0]} or a later one, so its "
            "tokens cannot be told apart. Give the text as 'prompt' and 'completion'."
        )

    def end_of(own: list[Row], *, prompt: bool) -> tuple[int, int]:
        """Return where these turns' last mark is in the whole, and how much after it agrees."""
        text, marks = _unmarked(chat.render(own, prompt=prompt))
        shared = marks.keys() & places.keys()
        last = max(shared, key=lambda mark: (mark[0], marks[mark]), default=None)
        place, rest = (0, text) if last is None else (places[last], text[marks[last] :])
        ours, theirs = _UNIT.findall(rest), _UNIT.findall(whole[place : place + len(rest) + 100])
        same = theirs[: shared_length(ours, theirs) or int(bool(ours) and not prompt)]
        return place, sum(map(len, same))

    spans = {}
    for i in wanted:
        asked = next((j for j in range(i, -1, -1) if turns[j]["role"] == "user"), 0)
        skips = i > _FEW_TURNS and asked > replies[0]
        before = turns[: replies[0] + 1] + turns[asked:i] if skips else turns[:i]
        # A template may refuse the start of a chat in which no user has spoken yet.
        start, end = places.get((i, "b"), 0), places.get((i, "e"), 0)
        end += len("".join(_UNIT.findall(whole[end : end + 100])[:1]))
        with suppress(TemplateError):
            start = sum(end_of(before, prompt=True))
        with suppress(TemplateError):
            end = sum(end_of([*before, turns[i]], prompt=False))
        if start < end and (any((i, kind) in places for kind in "ce") or turns[i] == chat.turns[i]):
            spans[i] = start, end
    return spans


def _marked(turn: Row, i: int, opens: bool) -> Row:
    """Mark the end of a turn's content and its last call, and its start if it `opens` the chat."""

    def mark(text: str) -> str:
        begin = f"qZ{i}bZq" if opens else ""
        return (
            text.replace(text.strip(), f"{begin}{text.strip()}qZ{i}eZq", 1)
            if text.strip()
            else text
        )

    content, calls = turn.get("content"), turn.get("tool_calls", [])
    if isinstance(content, str):
        turn = turn | {"content": mark(content)}
    elif content and isinstance(content[-1].get("text"), str):
        turn = turn | {
            "content": [*content[:-1], content[-1] | {"text": mark(content[-1]["text"])}]
        }
    with suppress(LookupError, TypeError):
        function = calls[-1]["function"]
        last = calls[-1] | {"function": function | {"name": f"{function['name']}qZ{i}cZq"}}
        turn = turn | {"tool_calls": [*calls[:-1], last]}
    return turn


def _unmarked(text: str) -> tuple[str, dict[tuple[int, str], int]]:
    """Return the text without marks, and where each mark first stood in that."""
    parts, places = _MARK.split(text), dict[tuple[int, str], int]()
    ends = itertools.accumulate(map(len, parts[::3]))
    for turn, kind, place in zip(parts[1::3], parts[2::3], ends, strict=False):
        places.setdefault((int(turn), kind), place)
    return "".join(parts[::3]), places
