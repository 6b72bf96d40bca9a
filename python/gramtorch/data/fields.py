"""Turns what a user gives for a document into checked tensors with no padding, and names its task.

The task says how the document's loss is computed:

    "causal"       next-token cross-entropy, from tokens alone
    "tokens"       cross-entropy over labelled tokens, from any inputs, in a stock model
    "model"        whatever `model(**doc).loss` computes
    "preference"   DPO's loss, on a chosen and a rejected completion
    "reward"       a reward model's Bradley-Terry loss, on a chosen and a rejected text
    "loss_fn", "query_loss_fn"   the function of that name
"""

import re
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gramtorch.data.terms import Terms, terms_of
from gramtorch.models.interface import Interface
from gramtorch.models.structure import Limits

IGNORED = -100
#: The tasks whose losses are made of the cross-entropies of tokens.
TOKEN_TASKS = "causal", "tokens", "preference"
#: A field whose name starts with this has a first axis of its own, such as a list of images.
#: A batch joins it along that axis, and adds none.
JOINED = "*"
LOSS_MASKS = "completion_mask", "assistant_masks", "loss_mask"
#: Inputs that transformers' models take through `**kwargs`, and that change their loss.
_HIDDEN_INPUTS = {"shift_labels", "num_items_in_batch"}
_PER_TOKEN = "attention_mask", "token_type_ids", "mm_token_type_ids", "position_ids", "seq_idx"
_DECODER = "labels", "decoder_input_ids", "decoder_attention_mask"
_PIXELS_PER_PATCH = 768
_UNSIGNED = torch.uint16, torch.uint32, torch.uint64

Fields = dict[str, Tensor]  # on the CPU


class Example(NamedTuple):
    task: str
    fields: Fields
    ragged: Collection[str]  # the fields whose first dimension a batch may pad
    length: int  # about how many rows it gives the model's layers
    terms: Terms = Terms()


class Rules(NamedTuple):
    """What documents are checked against."""

    limits: Limits
    interface: Interface = Interface("causal")
    truncate: bool = False
    user_task: str | None = None  # the option that holds the user's loss, if there is one


def parse(doc: Mapping[str, Any], rules: Rules) -> Example:
    """Return a document's example, or raise ValueError with what is wrong with it."""
    if not isinstance(doc, Mapping):
        raise ValueError(f"expected a mapping with input_ids, got {type(doc).__name__}")
    doc = {key: value for key, value in doc.items() if value is not None}
    if rules.user_task:
        return _for_loss_fn(doc, rules, rules.user_task)
    example = _example(doc, rules)
    terms = terms_of(doc, rules.interface.inputs, pair=example.task == "preference")
    return example._replace(terms=terms)


def _example(doc: dict[str, Any], rules: Rules) -> Example:
    if "chosen_ids" in doc or "chosen_input_ids" in doc:
        return _pair({re.sub("_input(?=_ids)", "", key): v for key, v in doc.items()}, rules)
    interface = rules.interface
    for key in {"label", "label_ids"} & doc.keys() if interface.head != "causal" else ():
        doc.setdefault("labels", doc[key])  # Trainer's collators rename it so.
    others = (doc.keys() & (interface.inputs | _HIDDEN_INPUTS)) - {
        "input_ids",
        "labels",
        *_PER_TOKEN,
    }
    if interface.head == "module" and "input_ids" in doc and not others:
        takes_labels = {"input_ids", "labels"} <= interface.inputs or not interface.inputs
        if not (takes_labels and "labels" in doc):  # It returns logits for the next tokens.
            return _with_tokens(doc, rules._replace(interface=Interface("causal")), set())
    if interface.head in ("module", "other") or "input_ids" not in doc:
        return _as_it_stands(doc, rules)
    return _with_tokens(doc, rules, others)


def pieces_of(positions: Tensor) -> list[int]:
    """Return the lengths of a row's packed texts. A text ends where positions do not rise by 1."""
    starts = ((positions.diff() != 1).nonzero()[:, 0] + 1).tolist()
    return [end - start for start, end in zip([0, *starts], [*starts, len(positions)], strict=True)]


def _with_tokens(doc: dict[str, Any], rules: Rules, others: Collection[str]) -> Example:
    """Parse a document that has `input_ids`, for a model with a known kind of head."""
    interface, ids = rules.interface, _tokens(doc, "input_ids")
    head, fields = interface.head, {"input_ids": ids}
    for key in doc.keys() & interface.inputs & {"token_type_ids", "mm_token_type_ids"}:
        fields[key] = _tokens(doc, key, len(ids))
    others = {*others, *fields} - {"input_ids"}
    fields |= _packing(doc, len(ids), interface)
    if head in ("causal", "tokens"):
        fields["labels"] = _token_labels(doc, fields, head)
    kept = _kept(doc, len(ids), rules, fields.get("position_ids"))
    fields, ragged = {key: value[kept] for key, value in fields.items()}, {*fields}
    if rest := others - ragged:
        fields |= _inputs(doc, rest, batched=torch.as_tensor(doc["input_ids"]).ndim == 2)
    if head == "seq2seq":
        fields |= {key: _tokens(doc, key) for key in _DECODER if key in doc or key == "labels"}
        ragged |= {*_DECODER}
    elif head == "sequence":
        fields["labels"] = _class_labels(doc, interface)
    # The tokens that stand for an image may lie beyond the vocabulary of the text model.
    if not any("pixel" in key for key in fields):
        _check_vocabulary("input_ids", fields["input_ids"], rules.limits.vocabulary)
    if interface.labels_tokens:
        _check_targets(fields["labels"], rules)
    if not len(fields["input_ids"]):
        raise ValueError("expected at least one token, got none")
    task = "model"
    if interface.labels_tokens and interface.stock and not others & _HIDDEN_INPUTS:
        task = "causal" if head == "causal" and not others else "tokens"
    return Example(task, fields, ragged, _length(fields, head))


def _as_it_stands(doc: dict[str, Any], rules: Rules) -> Example:
    """Parse a document whose fields go to the model with no padding removed."""
    interface = rules.interface
    keys = doc.keys() & (interface.inputs | _HIDDEN_INPUTS)
    if interface.head == "module" and interface.takes_any:
        keys |= {key for key, value in doc.items() if numeric(value) is not None}
    if not keys - {"labels"}:
        wanted = "the key 'input_ids'" if "input_ids" in interface.inputs else "the model's inputs"
        raise ValueError(f"expected {wanted}, got {list(doc)}. Tokenise the text first.")
    # A processor returns one document as a batch of one.
    ranks = {"input_ids": 2, "pixel_values": 4, "input_features": 3, "input_values": 2}
    given = _tensors(doc, keys)
    batched = any(v.ndim == ranks.get(key) and len(v) == 1 for key, v in given.items())
    fields, ragged = {}, set[str]()
    for key, value in given.items():
        fields[key] = value[0] if batched and value.shape[:1] == (1,) else value
    if interface.head == "sequence":
        fields["labels"] = _class_labels(doc, interface)
    elif interface.head == "seq2seq":
        fields["labels"], ragged = _tokens(doc, "labels"), {*_DECODER}
        _check_targets(fields["labels"], rules)
    if "input_ids" in fields and not fields["input_ids"].is_floating_point():
        _check_vocabulary("input_ids", fields["input_ids"], rules.limits.vocabulary)
        _kept({}, fields["input_ids"].shape[-1], rules._replace(truncate=False))
    return Example("model", fields, ragged, _length(fields, interface.head))


def _pair(doc: dict[str, Any], rules: Rules) -> Example:
    """Parse a chosen and a rejected text into one row, whose positions restart at the second."""
    interface, rows = rules.interface, []
    if not (
        interface.head == "causal" or (interface.head == "sequence" and interface.classes == 1)
    ):
        raise ValueError(
            "expected a causal language model or a reward model with one output for chosen and "
            "rejected texts, got another kind of model"
        )
    if others := doc.keys() & interface.inputs - {"attention_mask"}:
        raise ValueError(f"expected tokens alone in a pair, got {min(others)!r} too. Use loss_fn.")
    prompt = _tokens({"prompt_ids": []} | doc, "prompt_ids")
    for key in "chosen_ids", "rejected_ids":
        ids = torch.cat([prompt, _tokens(doc, key)])
        ids = ids[_kept({}, len(ids), rules)]
        _check_vocabulary(key, ids, rules.limits.vocabulary)
        labels = torch.cat([torch.full_like(prompt, IGNORED), ids[len(prompt) :]])[: len(ids)]
        labels[:1] = IGNORED
        if (labels == IGNORED).all() if interface.head == "causal" else not len(ids):
            raise ValueError(f"expected a token to score in {key}, got none")
        rows.append((ids, labels, torch.arange(len(ids), device="cpu")))
    columns = map(torch.cat, zip(*rows, strict=True))
    fields = dict(zip(("input_ids", "labels", "position_ids"), columns, strict=True))
    ragged, references = {*fields}, ("ref_chosen_logps", "ref_rejected_logps")
    if interface.head == "sequence":
        return Example("reward", fields, ragged, len(fields["input_ids"]))
    if all(key in doc for key in references):
        known = [value.double().reshape(()) for value in _tensors(doc, references).values()]
        fields["reference"] = torch.stack(known)
    elif not interface.has_reference:
        raise ValueError(
            "expected ref_chosen_logps and ref_rejected_logps, since a model with no adapter has "
            "no reference model within it, got none"
        )
    return Example("preference", fields, ragged, len(fields["input_ids"]))


def _for_loss_fn(doc: Mapping[str, Any], rules: Rules, task: str) -> Example:
    """Keep every numeric field. Text columns, which a data set often has, are left out."""
    fields = {key: tensor for key, value in doc.items() if (tensor := numeric(value)) is not None}
    if not fields:
        raise ValueError(f"expected numeric fields, got only {list(doc)}")
    if "input_ids" not in fields or fields["input_ids"].is_floating_point():
        ragged = {*fields} if "attention_mask" in fields else set()
        return Example(task, fields, ragged, len(fields.get("input_ids", [0])))
    ids = fields["input_ids"] = _tokens(doc, "input_ids")
    kept = torch.zeros_like(ids, dtype=torch.bool)
    kept[_kept(doc, len(ids), rules)] = True
    if not kept.any():
        raise ValueError("expected at least one token, got none")
    _check_vocabulary("input_ids", ids[kept], rules.limits.vocabulary)
    fields.setdefault("attention_mask", torch.ones_like(ids))
    # A decoder's fields may have the length of the input by chance.
    aligned = {"input_ids", "attention_mask", "token_type_ids"} & fields.keys()
    if not rules.limits.encoder_decoder:
        aligned |= {key for key, value in fields.items() if value.shape[:1] == ids.shape}
    if "labels" in aligned and not rules.truncate and fields["labels"].ndim == 1:
        dropped = fields["labels"][~kept]
        if ((dropped != IGNORED) & (dropped != ids[~kept])).any():
            aligned = set()
    fields = {key: value[kept] if key in aligned else value for key, value in fields.items()}
    return Example(task, fields, {*fields}, len(fields["input_ids"]))


def _packing(doc: Mapping[str, Any], length: int, interface: Interface) -> Fields:
    """Return the fields that tell packed texts apart, if the row has any."""
    found = {key: _tokens(doc, key, length) for key in ("position_ids", "seq_idx") if key in doc}
    if "seq_lengths" in doc:
        lengths = _tokens(doc, "seq_lengths")
        if lengths.sum() != length or (lengths < 1).any():
            raise ValueError(
                f"expected positive seq_lengths that add up to {length}, "
                f"got {lengths.tolist()!s:.60}"
            )
        owners = torch.repeat_interleave(lengths)
        starts = (lengths.cumsum(0) - lengths)[owners]
        found = {"position_ids": torch.arange(length, device="cpu") - starts, "seq_idx": owners}
    if "position_ids" not in found and (bounds := doc.keys() & {"cu_seq_lens_q", "seq_idx"}):
        raise ValueError(f"expected position_ids beside {min(bounds)}, got none")
    positions = found.get("position_ids")
    if positions is not None and length and positions.min() < 0:
        raise ValueError(f"expected position_ids from 0 on, got {int(positions.min())}")
    usual = torch.arange(length, device="cpu")
    plain = positions is None or (interface.counts_from_zero and positions.equal(usual))
    return {} if plain else found


def _token_labels(doc: Mapping[str, Any], fields: Fields, head: str) -> Tensor:
    """Return a label for each token, with the loss masks applied."""
    ids, given = fields["input_ids"], "labels" in doc or head != "causal"
    labels = _tokens(doc, "labels", len(ids)) if given else ids
    # TRL's trainers leave a mask that they have not used beside the labels.
    for key in doc.keys() & {*(LOSS_MASKS[2:] if "labels" in doc else LOSS_MASKS)}:
        labels = labels.where(_tokens(doc, key, len(ids)).bool(), IGNORED)
    if "position_ids" in fields and ("seq_lengths" in doc or not given):
        labels = labels.where(fields["position_ids"] > 0, IGNORED)  # No text predicts the next.
    return labels


def _class_labels(doc: Mapping[str, Any], interface: Interface) -> Tensor:
    """Return a document's class, or its targets for regression or for several labels."""
    if "labels" not in doc:
        raise ValueError(f"expected the key 'labels' for a classifier, got {list(doc)}")
    labels, count = _tensors(doc, ["labels"])["labels"].squeeze(), interface.classes or 1
    if labels.shape not in ((), (count,)):
        raise ValueError(
            f"expected one label, or one for each of {count} classes, got {labels.numel()}"
        )
    if count == 1 or labels.ndim:
        return labels if labels.is_floating_point() else labels.float()
    if labels != labels.long() or not 0 <= labels < count:
        raise ValueError(f"expected a label from 0 to {count - 1}, got {labels.item()}")
    return labels.long()


def _check_targets(labels: Tensor, rules: Rules) -> None:
    causal = rules.interface.head == "causal"
    targets = labels[causal:]
    targets = targets.masked_select(targets != IGNORED)
    if not len(targets):
        wanted = "a labelled token after the first" if causal else "a labelled token"
        raise ValueError(f"expected {wanted}, got no labelled token among {len(labels)}")
    _check_vocabulary("labels", targets, rules.interface.classes or rules.limits.vocabulary)


def _inputs(doc: Mapping[str, Any], keys: Collection[str], *, batched: bool) -> Fields:
    """Return the inputs that are not tokens. Those with a first axis of their own are `JOINED`."""
    tensors, tiled = _tensors(doc, keys), bool(doc.keys() & {"pixel_attention_mask", "image_sizes"})
    gridded = any(key.endswith("grid_thw") for key in tensors)
    ranks = {"pixel_values": 2 if gridded else 4 + tiled, "pixel_attention_mask": 4}
    ranks |= dict.fromkeys(["image_sizes", "image_grid_thw", "video_grid_thw"], 2)
    ranks["pixel_values_videos"] = 2 if gridded else 5
    return {
        JOINED * (value.ndim >= (1 if batched else ranks.get(key, 99))) + key: value
        for key, value in tensors.items()
    }


def _length(fields: Fields, head: str) -> int:
    media = sum(v.numel() for v in fields.values() if v.is_floating_point()) // _PIXELS_PER_PATCH
    tokens = fields["input_ids"].numel() if "input_ids" in fields else 0
    return max(tokens + media + (len(fields["labels"]) if head == "seq2seq" else 0), 1)


def _tensors(doc: Mapping[str, Any], keys: Collection[str]) -> Fields:
    found = {}
    for key in keys:
        if (tensor := numeric(doc[key])) is None:
            raise ValueError(f"expected {key} to be numbers of one shape, got {doc[key]!r:.60}")
        found[key] = tensor
    return found


def numeric(value: Any) -> Tensor | None:
    """Return a field as a tensor of its own on the CPU, or None if it is not numbers."""
    try:
        tensor = torch.as_tensor(value, device="cpu").detach()
        # Few of torch's operations take the wider unsigned types.
        return tensor.long() if tensor.dtype in _UNSIGNED else tensor.clone()
    except (TypeError, ValueError, RuntimeError, OverflowError, KeyError):
        return None


def _tokens(doc: Mapping[str, Any], key: str, length: int | None = None) -> Tensor:
    if key not in doc:
        raise ValueError(f"expected the key {key!r}, got {list(doc)}")
    values = numeric(doc[key])
    if values is not None and values.ndim == 2 and len(values) == 1:
        values = values[0]  # as a tokenizer returns one text with return_tensors="pt"
    if (
        values is None
        or values.ndim != 1
        or (values.dtype != torch.int64 and (values != values.long()).any())
    ):
        raise ValueError(f"expected {key} to be a list of integers, got {doc[key]!r:.60}")
    if length is not None and len(values) != length:
        raise ValueError(f"expected {length} entries in {key}, like input_ids, got {len(values)}")
    return values.long()


def _kept(
    doc: Mapping[str, Any], length: int, rules: Rules, positions: Tensor | None = None
) -> Tensor | slice:
    """Return an index of the tokens that are not padding and, if so asked, that fit the context."""
    context = rules.limits.context
    if "attention_mask" not in doc and positions is None and (context is None or length <= context):
        return slice(None)
    kept = torch.ones(length, dtype=torch.bool, device="cpu")
    if "attention_mask" in doc:
        kept = _tokens(doc, "attention_mask", length).bool()
    counts = kept.cumsum(0) if positions is None else (positions + 1) * kept
    if context is None or not length or (count := int(counts.max())) <= context:
        return kept
    if not rules.truncate:
        raise ValueError(
            f"expected at most {context} tokens, the model's context length, got {count}. "
            "Split it, or ask to truncate."
        )
    return kept & (counts <= context)


def _check_vocabulary(key: str, ids: Tensor, size: int | None) -> None:
    if size is not None and ids.numel() and not (int(ids.min()) >= 0 and int(ids.max()) < size):
        outside = ids[(ids < 0) | (ids >= size)]
        raise ValueError(
            f"expected {key} within the vocabulary, 0 to {size - 1}, got {int(outside[0])}"
        )
