"""Turns texts and chats into documents, with the tokens and labels that TRL's trainers use."""

import json
import logging
import math
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any, Literal

from torch import nn

from gramtorch.compat import trl
from gramtorch.data import images
from gramtorch.data import rows as layouts
from gramtorch.data import turns as checked
from gramtorch.data.chats import Chat, Span, require_template
from gramtorch.data.encoding import Encoding
from gramtorch.data.fields import IGNORED
from gramtorch.data.replies import reply_spans, shared_length
from gramtorch.data.rows import Row
from gramtorch.data.terms import WEIGHT, WEIGHTS, is_weight, weight_of
from gramtorch.data.tokenising import Limit, labelled, tokenise
from gramtorch.models import generating, structure
from gramtorch.models.interface import interface_of

LossOn = Literal["assistant", "last", "all"]


def encode(
    tokenizer: Any,
    rows: Iterable[Mapping[str, Any] | str],
    *,
    loss_on: LossOn = "assistant",
    eos: bool = True,
    model: nn.Module | None = None,
) -> list[dict[str, Any]]:
    """Return the documents that a trainer would make of these rows, ready for `gram`.

    A row has `text`, `messages`, `prompt` with `completion`, or `chosen` with `rejected`, or is in
    the ShareGPT or the Alpaca layout. A row that has `input_ids` is taken as it stands.

    Args:
        tokenizer: the model's tokenizer, or its processor if rows have images.
        rows: mappings, such as those of a `datasets.Dataset`, or plain strings.
        loss_on: which tokens are scored. "assistant" takes completions and each of the assistant's
            turns, and "last" only the last of those. "all" takes every token.
        eos: end each text and completion with the end token, as in training. Pass False for
            queries, to score them as they are written. A chat then ends with its last word.
        model: the model that the documents are for. An encoder-decoder model needs this. Without
            it, a row with a `label` is for a classifier, and any other for a causal model. With
            `eos=False`, a row may be a prompt alone, which gets this model's own greedy reply.
    """
    encoding = Encoding(loss_on) if eos else Encoding().for_queries(loss_on)
    return encoded(Encoder(tokenizer, encoding, model), rows)


def encoded(encoder: "Encoder", rows: Iterable[Mapping[str, Any] | str]) -> list[dict[str, Any]]:
    """Return a document for each row. The log names the columns that play no part."""
    if isinstance(rows, Mapping | str):
        raise TypeError(
            f"rows: expected a sequence with one mapping per row, got {type(rows).__name__}"
        )
    docs, unused = [], dict[str, None]()
    for index, given in enumerate(rows):
        try:
            layout = encoder.encoding.layout(given)
            docs.append(encoder(layout.row))
        except ValueError as error:
            raise ValueError(f"rows[{index}]: {error}") from None
        unused |= dict.fromkeys([*layout.unused, *encoder.ignored(layout.row)])
    if unused:
        logging.getLogger("gramtorch").warning("%s", unused_line(unused))
    return docs


def unused_line(columns: Iterable[str]) -> str:
    return f"These columns play no part in the loss: {', '.join(map(repr, columns))!s:.500}."


class Encoder:
    """Does `encode`'s work for one normalised row at a time."""

    def __init__(
        self,
        tokenizer: Any,
        encoding: Encoding,
        model: nn.Module | None,
        limit: Limit | None = None,
    ) -> None:
        """A text that is far beyond the `limit` is not tokenised to its end."""
        self._processor, self._tokenizer = tokenizer, getattr(tokenizer, "tokenizer", tokenizer)
        self.encoding, self._model, self._limit = encoding, model, limit or Limit()
        if encoding.max_length and encoding.max_length <= (self._limit.tokens or math.inf):
            self._limit = Limit() if encoding.keep_end else Limit(encoding.max_length, True)
        self._loss_on, self._queries = encoding.loss_on, encoding.reply_tokens is not None
        self._eos = (getattr(self._tokenizer, "eos_token", None) or "") if encoding.eos else ""
        transformer = None if model is None else structure.transformer_of(model)
        self._head = None if transformer is None else interface_of(transformer).head
        self._classes = getattr(getattr(transformer, "config", None), "label2id", None) or {}

    def __call__(self, row: Row) -> dict[str, Any]:
        ignored = self.ignored(row)
        row = {key: value for key, value in row.items() if key not in ignored}
        doc = row if layouts.is_tokenised(row) else self._tokenised(row)
        weight = {} if doc is row or (own := weight_of(row)) is None else {WEIGHT: own}
        return self.encoding.finished(doc | weight)

    def ignored(self, row: Row) -> list[str]:
        """Return the fields of a normalised row that this run's trainer or model does not read."""
        trainer, form = self.encoding.trainer, layouts.form_of(row)
        names = {key for key in WEIGHTS if trainer or (key in row and not is_weight(key, row[key]))}
        if layouts.is_tokenised(row):
            only = self.encoding.completion_only
            only = {"prompt", "completion"} <= row.keys() if only is None else only
            names |= {"loss_mask", *(() if only else ["completion_mask"])} if trainer else set()
            return [key for key in row if key in names]
        names |= {"text"} if form == "chat" and (self._loss_on != "all" or self._queries) else set()
        if self._head_for(row) != "sequence" or form == "pair":
            names |= {"text_pair", *(["labels"] if trainer or not _is_verdict(row) else ())}
        return [key for key in row if key in names]

    def _head_for(self, row: Row) -> str:
        labelled = "labels" in row and layouts.form_of(row) in ("text", "image")
        return self._head or ("sequence" if labelled else "causal")

    def _tokenised(self, row: Row) -> dict[str, Any]:
        # JSON can hold half a surrogate pair, which no tokenizer takes.
        json.dumps(row, ensure_ascii=False, default=str).encode()
        form, head = layouts.form_of(row), self._head_for(row)
        chats = bool(getattr(self._tokenizer, "chat_template", None))
        if form == "pair":
            return self._pair(layouts.with_prompt(row, chat=chats, wrapped=True))
        if (
            self._queries
            and self._model is not None
            and head in ("causal", "seq2seq")
            and layouts.is_prompt(row)
        ):
            return self._answered(row, head)
        if form == "prompt":
            raise ValueError(layouts.PROMPT_ALONE)
        if head == "sequence":
            return self._classified(row)
        if "labels" in row and head == "causal":
            raise ValueError(
                "expected no true or false 'label' on a reply, as KTO's loss depends on the other "
                "rows of a batch. Give each row a 'weight' of 1 or -1 instead."
            )
        row = layouts.with_prompt(row, chat=chats and head == "causal", wrapped=head == "causal")
        if head == "seq2seq" and isinstance(row.get("completion"), str) and "images" not in row:
            target = self._tokenizer(text_target=row["completion"], verbose=False)["input_ids"]
            return dict(tokenise(self._tokenizer, row["prompt"], self._limit)) | {"labels": target}
        if head != "causal" or form == "image":
            wanted = (
                "'prompt' with 'completion'" if head == "seq2seq" else "'input_ids' and 'labels'"
            )
            raise ValueError(f"expected {wanted} for this kind of model, got {[*row]}")
        return self._causal(row)

    def _causal(self, row: Row) -> dict[str, Any]:
        spans: list[Span] | None = None  # With none, every token is labelled.
        only = self.encoding.completion_only
        if layouts.is_chat(row) and "text" not in row:
            chat, spans = self._as_trl(row) if self.encoding.trainer else self._chat(row)
            text, special = chat.as_written() if self._queries else chat.text, False
        else:
            prompt = row.get("prompt", "")
            text = prompt + self._ended(row["completion" if "completion" in row else "text"])
            if "completion" in row and (
                only is not False if self.encoding.trainer else self._loss_on != "all"
            ):
                spans = [(len(prompt), len(text))]
            special = self._needs_bos(text)
        if spans is None:
            ids = tokenise(self._tokenizer, text, self._limit, add_special_tokens=special)[
                "input_ids"
            ]
            tokens = {"input_ids": ids, "labels": list(ids)}
        else:
            tokens = labelled(self._tokenizer, text, spans, self._limit, special=special)
        if "images" in row:
            return images.process(self._processor, row["images"], text, tokens)
        return tokens

    def _as_trl(self, row: Row) -> tuple[Chat, list[Span] | None]:
        """Score a chat as SFTTrainer does: by `loss_on`, within any completion, with no weights."""
        prompt = row.get("prompt", [])
        turns = [
            {**turn, "weight": None} for turn in prompt + row.get("completion", row.get("messages"))
        ]
        rest = {key: value for key, value in row.items() if key not in ("prompt", "completion")}
        chat, spans = self._chat(rest | {"messages": turns})
        if not prompt or self.encoding.completion_only is False:
            return chat, spans
        start = shared_length(chat.render(chat.turns[: len(prompt)], prompt=True), chat.text)
        whole = [(0, len(chat.text))] if spans is None else spans
        return chat, [(max(a, start), b) for a, b in whole if b > start]

    def _answered(self, row: Row, head: str) -> dict[str, Any]:
        """Return a prompt with the model's own reply, which alone is scored."""
        if "images" in row:
            raise ValueError("expected a reply to a prompt with images, got none")
        text, special = row.get("prompt") or row["messages"], False
        if isinstance(text, list):
            chat = self._rendered(row, text)
            text = chat.render(chat.turns, prompt=True)
        else:
            special = self._needs_bos(text)
        ids = tokenise(self._tokenizer, text, self._limit, add_special_tokens=special)["input_ids"]
        reply = generating.greedy_reply(
            self._model, self._tokenizer, ids, self.encoding.reply_tokens or 1
        )
        if head == "seq2seq":
            return {"input_ids": ids, "labels": reply}
        return {"input_ids": ids + reply, "labels": [IGNORED] * len(ids) + reply}

    def _chat(self, row: Row) -> tuple[Chat, list[Span] | None]:
        """Return a rendered chat, and the spans that are scored."""
        first = len(row["prompt"]) if "completion" in row else 0
        turns = row["prompt"] + row["completion"] if "completion" in row else row["messages"]
        replies = [i for i in range(first, len(turns)) if turns[i]["role"] == "assistant"]
        others = {turn.get("weight") for turn in turns if turn["role"] != "assistant"}
        if (self._loss_on != "all") in others:
            raise ValueError(
                f"expected a weight only on the assistant's turns under loss_on={self._loss_on!r}, "
                "got one that changes which other turns are scored"
            )
        chosen = [i for i in replies if turns[i].get("weight") != 0]
        chosen = chosen[-1:] if self._loss_on == "last" else chosen
        # SFTTrainer's `assistant_only_loss` takes a template that marks the replies.
        marking = self._marking_template if self._loss_on == "assistant" and not first else None
        chat = self._rendered(row, turns, marking)
        added = len(chat.turns) - len(turns)  # A row's `system` becomes a turn.
        if self._loss_on == "all":
            skipped = [reply_spans(chat)[i + added] for i in replies if i not in chosen]
            ends = [0, *(end for span in skipped for end in span), len(chat.text)]
            return chat, list(zip(ends[::2], ends[1::2], strict=True)) if skipped else None
        if first and chosen == list(range(first, len(turns))):
            prompt = chat.render(chat.turns[: first + added], prompt=True)
            return chat, [(shared_length(prompt, chat.text), len(chat.text))]
        marked = chat.marked_spans() if "endgeneration" in chat.template else []
        if marked and not first and chosen == replies:
            return chat, marked
        found = reply_spans(chat)
        spans = [found[i + added] for i in chosen if i + added in found]
        within = [(a, b) for a, b in marked if any(a < end and start < b for start, end in spans)]
        return chat, within or spans

    def _rendered(self, row: Row, turns: list[Row], template: str | None = None) -> Chat:
        owner = (
            self._processor if getattr(self._processor, "chat_template", None) else self._tokenizer
        )
        require_template(owner)
        options = row.get("chat_template_kwargs", {})
        if not isinstance(options, Mapping):
            raise ValueError(f"expected chat_template_kwargs to be an object, got {options!r:.60}")
        options = {"tools": row.get("tools") or None, **options}
        own = owner.chat_template
        if isinstance(own, Mapping):
            own = own["tool_use" if options["tools"] and "tool_use" in own else "default"]
        if "system" in row and turns and turns[0]["role"] != "system":
            turns = [{"role": "system", "content": row["system"]}, *turns]
        elif "system" in row and checked.text_of(turns[:1]) != row["system"]:
            raise ValueError("expected one system prompt, got a 'system' and another as a turn")
        checked.check(turns, own, images="images" in row, keys=not self.encoding.trainer)
        if "images" in row:
            turns = trl.with_images(turns, row["images"])
        return Chat(self._tokenizer, template or own, turns, options)

    @cached_property
    def _marking_template(self) -> str | None:
        template = getattr(self._processor, "chat_template", None)
        return trl.marking_template(self._processor) if template else None

    def _pair(self, row: Row) -> dict[str, Any]:
        """Tokenise as DPOTrainer does. The completions start where either leaves the prompt."""
        if "images" in row:
            raise ValueError("expected a pair of texts or chats, got images too. Use loss_fn.")
        if not (row["chosen"] and row["rejected"]) and "prompt" not in row:
            raise ValueError("expected a chosen and a rejected text, got an empty one")
        row = row if "prompt" in row else trl.with_prompt(row)
        prompt, sides = row["prompt"], (row["chosen"], row["rejected"])
        if isinstance(prompt, list):
            chats = [self._rendered(row, prompt + side) for side in sides]
            asked = chats[0].turns[: len(chats[0].turns) - len(sides[0])]
            texts = [chats[0].render(asked, prompt=True) if asked else "", *(c.text for c in chats)]
        else:
            texts = [prompt, *(prompt + self._ended(side) for side in sides)]
        ids = []
        for text in texts:
            special = isinstance(prompt, str) and self._needs_bos(text)
            ids.append(
                tokenise(self._tokenizer, text, self._limit, add_special_tokens=special)[
                    "input_ids"
                ]
            )
        cut = shared_length(*ids)
        found = {
            "prompt_ids": ids[0][:cut],
            "chosen_ids": ids[1][cut:],
            "rejected_ids": ids[2][cut:],
        }
        return found | {key: float(value) for key, value in row.items() if key.startswith("ref_")}

    def _classified(self, row: Row) -> dict[str, Any]:
        """A classifier's input gets no end token but its tokenizer's own."""
        predicted = (
            self._queries and "labels" not in row and "text" in row and len(self._classes) > 1
        )
        if not predicted and ("labels" not in row or not row.keys() & {"text", "images"}):
            raise ValueError(
                f"expected 'text' or 'image' with a 'label' for a classifier, got {[*row]}"
            )
        label = row.get("labels")
        if isinstance(label, str):
            try:
                label = (
                    self._classes[label.strip()] if label.strip() in self._classes else float(label)
                )
            except ValueError:
                raise ValueError(
                    f"expected a label that is a number or one of {[*self._classes]!s:.200}, "
                    f"got {label!r:.60}"
                ) from None
        if "images" in row:
            return images.process(self._processor, row["images"], None, {}) | {"labels": label}
        options = {
            "text_pair": row.get("text_pair"),
            "add_special_tokens": self._needs_bos(row["text"]),
        }
        if self._limit.truncate:  # The tokenizer keeps its closing token when it cuts.
            options |= {"truncation": True, "max_length": self._limit.tokens}
        inputs = dict(tokenise(self._tokenizer, row["text"], self._limit, **options))
        label = generating.likeliest_class(self._model, inputs) if predicted else label
        return inputs | {"labels": label}

    def _ended(self, text: str) -> str:
        return text if text.endswith(self._eos) else text + self._eos

    def _needs_bos(self, text: str) -> bool:
        return not ((bos := self._tokenizer.bos_token) and text.startswith(bos))


def _is_verdict(row: Row) -> bool:
    """Return whether a reply has a label that says if it is good, as for KTO."""
    replies = layouts.form_of(row) in ("chat", "completion", "instruction", "exchange")
    return replies and str(row.get("labels")).strip().lower() in ("true", "false", "0", "1")
