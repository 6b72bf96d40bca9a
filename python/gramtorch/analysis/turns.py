"""Turns a document's tokens back into text, with a chat's turns in place of its template."""

import bisect
import itertools
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from gramtorch.data.chats import MARK, Chat, TemplateError

_ROLES = "system", "user", "assistant", "user", "assistant"


class Turn(NamedTuple):
    role: str  # It is empty for a text that is no chat.
    tokens: list[tuple[str, float]]  # each token's text and value
    template: float = 0.0  # the sum of the values of the template's tokens around it

    @property
    def text(self) -> str:
        return "".join(word for word, _ in self.tokens)


def words_of(tokenizer: Any, ids: Sequence[int]) -> list[str]:
    """Return each token's text. A character of several tokens goes to the last of them."""
    words, start, done = list[str](), 0, 0
    for end in range(1, len(ids) + 1):
        # The tokens before show whether this one starts with a space.
        before, text = (tokenizer.decode(ids[start:stop]) for stop in (done, end))
        whole = not text.endswith("\ufffd") or end - done > 3 or end == len(ids)
        words.append(text[len(before) :] if whole else "")
        start, done = (done, end) if whole else (start, done)
    return words


class Splitter:
    """Learns what a tokenizer's chat template writes around each turn, by rendering a chat."""

    def __init__(self, tokenizer: Any) -> None:
        self._roles: dict[str, str] = {}  # the role that follows each of the template's texts
        template: Any = getattr(tokenizer, "chat_template", None)
        patterns = list[str]()
        template = template.get("default") if isinstance(template, dict) else template
        for roles in (_ROLES, _ROLES[1:]) if template else ():
            turns = [{"role": role, "content": MARK} for role in roles]
            with suppress(TemplateError):  # Some templates take no system prompt.
                first, *between, last = Chat(tokenizer, template, turns, {}).text.split(MARK)
                # An opening that extends another holds a default system prompt.
                if len(between) + 1 == len(roles) and not first.startswith((*self._roles,)):
                    self._roles |= dict(zip([first, *between], roles, strict=True))
                    patterns += [rf"\A{re.escape(first)}"] * bool(first)
                    patterns += [re.escape(own) for own in between if own.strip()]
                    patterns += [rf"{re.escape(last.rstrip())}\s*\Z"] * bool(last.strip())
        self._roles.pop("", None)
        self._pattern = re.compile("|".join(sorted(patterns, key=len, reverse=True)) or r"(?!)")

    def __call__(self, words: Sequence[str], values: Sequence[float]) -> list[Turn]:
        """Group tokens into turns. A token belongs to the template if all its text does."""
        text, ends = "".join(words), list(itertools.accumulate(map(len, words)))
        found = list(self._pattern.finditer(text))
        if not any(own.group() in self._roles for own in found):
            found = []
        stops = [own.end() for own in found]
        roles = ["", *(self._roles.get(own.group(), "") for own in found)]
        tokens: list[list[tuple[str, float]]] = [[] for _ in roles]
        templates = [0.0] * len(roles)
        for word, value, end in zip(words, values, ends, strict=True):
            number = bisect.bisect_left(stops, end)
            if number < len(found) and end - len(word) >= found[number].start():
                templates[max(number, not found[0].start())] += value
            else:
                tokens[number].append((word, value))
        turns = map(Turn, roles, tokens, templates)
        return [turn for turn in turns if turn.tokens or turn.role]
