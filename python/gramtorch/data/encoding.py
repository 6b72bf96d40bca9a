"""The settings by which rows become documents, and a trainer's limit on their length."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from gramtorch.data.fields import IGNORED, LOSS_MASKS
from gramtorch.data.rows import Layout, is_tokenised, normalise, renamed
from gramtorch.data.terms import PAIR_LOSSES, WEIGHT

Doc = dict[str, Any]

_SKIPPED_BY_TRL = {"text", "messages", "system", "input", "context", "history", "question"}
_SKIPPED_BY_TRL |= {"instruction", "loss_scale", "loss_mask"}


@dataclass(frozen=True)
class Encoding:
    """How rows become documents.

    Attributes:
        loss_on: which tokens are scored, as for `encode`.
        eos: whether texts and completions get the end token.
        max_length, keep_end: the most tokens that a document keeps, and from which end.
        trainer: "SFT", "DPO" or "Reward", if the rows are to be read just as TRL's trainer does.
        completion_only: SFTTrainer's `completion_only_loss`.
        columns: fields, each with the column that holds it. A field with none is left out.
        beta, loss_type: the loss of preference pairs.
        reply_tokens: if it is set, the rows are queries, and a prompt alone gets so long a reply.
    """

    loss_on: str = "assistant"
    eos: bool = True
    max_length: int | None = None
    keep_end: bool = False
    trainer: str | None = None
    completion_only: bool | None = None
    columns: tuple[tuple[str, str], ...] = ()
    beta: float | None = None
    loss_type: str | None = None
    reply_tokens: int | None = None

    def __post_init__(self) -> None:
        if self.loss_on not in ("assistant", "last", "all"):
            raise ValueError(
                f"loss_on: expected 'assistant', 'last' or 'all', got {self.loss_on!r}"
            )
        if self.loss_type not in (None, *PAIR_LOSSES):
            raise ValueError(f"loss_type: expected one of {PAIR_LOSSES}, got {self.loss_type!r}")
        if self.max_length is not None and self.max_length < 2:
            raise ValueError(f"max_length: expected at least 2 tokens, got {self.max_length}")

    def layout(self, given: Any) -> Layout:
        """Return a row in one of the usual forms, with the fields that this run took from it."""
        row = renamed(given, dict(self.columns))
        if not (self.trainer and isinstance(row, Mapping)) or is_tokenised(row):
            return normalise(row)
        # TRL's trainers take the first of these layouts that a row has, and no other column.
        for keys in ("chosen", "rejected"), ("prompt", "completion"), ("messages",):
            if all(row.get(key) is not None for key in keys):
                skipped = [key for key in row if key in _SKIPPED_BY_TRL and key not in keys]
                found = normalise({key: value for key, value in row.items() if key not in skipped})
                return found._replace(unused=found.unused + skipped)
        return normalise(row)

    def for_queries(self, loss_on: str = "assistant", reply_tokens: int = 64) -> "Encoding":
        """Return the encoding of queries, which are scored whole and as they are written."""
        own: Any = {"beta": self.beta, "loss_type": self.loss_type, "columns": self.columns}
        return Encoding(loss_on, eos=False, reply_tokens=reply_tokens, **own)

    def scoring(self, loss_on: str) -> "Encoding":
        """Return this encoding with other scored tokens, for chats and completions alike."""
        return replace(
            self, loss_on=loss_on, completion_only=loss_on != "all" if self.trainer else None
        )

    def finished(self, doc: Doc) -> Doc:
        """Return a document that is cut to `max_length`, and a pair with its loss."""
        if "chosen_ids" not in doc:
            return self._cut(doc) if self.max_length and "input_ids" in doc else doc
        doc = doc | ({} if self.beta in (None, 0.1) else {"beta": self.beta})
        doc |= {} if self.loss_type in (None, "sigmoid") else {"loss_type": self.loss_type}
        return self._cut_pair(doc, self.max_length) if self.max_length else doc

    def _cut(self, doc: Doc) -> Doc:
        """A trainer drops a document that has no scored token left, which is a weight of 0."""
        length, most = len(doc["input_ids"]), self.max_length or 0
        if length <= most:
            return doc
        if odd := doc.keys() & {"pixel_values", "seq_lengths"}:
            raise ValueError(
                f"expected at most max_length={most} tokens beside {min(odd)}, got {length}"
            )
        kept = slice(-most, None) if self.keep_end else slice(most)
        aligned = (key for key, own in doc.items() if _length(own) == length)
        doc = doc | {key: doc[key][kept] for key in aligned}
        masks = [doc[key] for key in LOSS_MASKS if key in doc]
        if _length(doc.get("labels")) == most:
            masks = [[label != IGNORED for label in doc["labels"]]]
        if masks and not any(map(all, list(zip(*masks, strict=True))[1:])):
            return {"input_ids": doc["input_ids"][:2], WEIGHT: 0.0}
        return doc

    def _cut_pair(self, doc: Doc, most: int) -> Doc:
        prompt, sides = doc.get("prompt_ids", []), ("chosen_ids", "rejected_ids")
        if (length := len(prompt) + max(len(doc[key]) for key in sides)) <= most:
            return doc
        if self.keep_end and self.trainer != "Reward":
            raise ValueError(
                f"expected a pair of at most max_length={most} tokens under truncation_mode "
                f"'keep_end', got {length}"
            )
        if len(prompt) >= most or self.trainer == "Reward":
            short = {key: doc[key][: 2 - bool(len(prompt))] for key in sides}
            return doc | short | {"prompt_ids": prompt[:1], WEIGHT: 0.0}
        return doc | {key: doc[key][: most - len(prompt)] for key in sides}


def _length(value: Any) -> int | None:
    if isinstance(value, str) or not hasattr(value, "__len__") or getattr(value, "ndim", 1) == 0:
        return None
    return len(value)
