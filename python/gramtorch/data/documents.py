"""Users' documents, checked and stripped of padding."""

import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from gramtorch.files.digests import digest
from gramtorch.models.structure import Limits, loaded_class

IGNORED = -100
# Documents past this much are read again when they are needed, so a corpus is never copied whole.
_KEPT_BYTES, _TENSOR_BYTES = 4 << 20, 500
Docs = Iterable[Mapping[str, Any]]


class DocumentError(ValueError):
    """A fault of one document. `source` is "docs" or "queries", and `index` its place there."""

    def __init__(self, source: str, index: int, problem: str) -> None:
        super().__init__(source, index, problem)
        self.source, self.index, self.problem = source, index, problem

    def __str__(self) -> str:
        kind = "query" if self.source == "queries" else "document"
        return f"{kind} {self.index} ({self.source}[{self.index}]): {self.problem}"


Fields = dict[str, Tensor]  # on the CPU, with no padding


class Document:
    """With `reread`, the fields are not kept: it makes them again from the index."""

    __slots__ = ("_fields", "index", "key", "kind", "length", "size", "source")

    def __init__(
        self, source: str, index: int, fields: Fields, reread: Callable[[int], Fields] | None = None
    ) -> None:
        self.source, self.index, self._fields = source, index, reread or fields
        ids = fields.get("input_ids")
        #: Its tokens. A document with no `input_ids` counts as one.
        self.length = 1 if ids is None else len(ids)
        self.size = sum(value.numel() for value in fields.values())
        self.key = digest(fields)
        #: Documents of one kind can share a batch. With no tokens to mask, nothing is padded.
        free = int("attention_mask" in fields or not (ids is None or ids.is_floating_point()))
        self.kind = sys.intern(
            str([(key, v.dtype, v.ndim, v.shape[free:]) for key, v in sorted(fields.items())])
        )

    @property
    def fields(self) -> Fields:
        if isinstance(self._fields, dict):
            return self._fields
        fields = self._fields(self.index)
        if digest(fields) != self.key:
            raise self.error("expected the same fields each time it is read, got others")
        return fields

    def error(self, problem: str) -> DocumentError:
        return DocumentError(self.source, self.index, problem)


def read(
    source: str, docs: Docs, limits: Limits, *, causal: bool, truncate: bool
) -> list[Document]:
    """Check every document before any work starts. `causal` is for the next-token loss."""
    if isinstance(docs, Mapping | str) or not isinstance(docs, Iterable):
        raise TypeError(
            f"{source}: expected a sequence with one mapping a document, got {type(docs).__name__}"
        )
    indexed = isinstance(docs, (Sequence, loaded_class("datasets", "Dataset")))
    items: Any = docs if indexed else list(docs)

    def parse(index: int) -> Fields:
        try:
            return (_causal if causal else _any)(items[index], limits, truncate)
        except ValueError as error:
            raise DocumentError(source, index, str(error)) from None

    documents, kept = [], 0
    for index in range(len(items)):
        fields = parse(index)
        kept += sum(value.nbytes + _TENSOR_BYTES for value in fields.values())
        documents.append(Document(source, index, fields, parse if kept > _KEPT_BYTES else None))
    if not documents:
        raise ValueError(f"{source}: expected at least one document, got none")
    return documents


def _causal(doc: Mapping[str, Any], limits: Limits, truncate: bool) -> dict[str, Tensor]:
    _check_mapping(doc)
    ids = _tokens(doc, "input_ids")
    labels = ids if doc.get("labels") is None else _tokens(doc, "labels", len(ids))
    kept = _kept(doc, len(ids), limits, truncate)
    ids, labels = ids[kept], labels[kept]
    targets = labels[1:][labels[1:] != IGNORED]
    if not len(targets):
        raise ValueError(
            f"expected a labelled token after the first, got no labelled token among {len(ids)}"
        )
    _check_vocabulary("input_ids", ids, limits)
    _check_vocabulary("labels", targets, limits)
    return {"input_ids": ids, "labels": labels}


def _any(doc: Mapping[str, Any], limits: Limits, truncate: bool) -> dict[str, Tensor]:
    """Every numeric field. Text columns, which a data set often keeps, are left out."""
    _check_mapping(doc)
    fields = {key: tensor for key, value in doc.items() if (tensor := _numeric(value)) is not None}
    if not fields:
        raise ValueError(f"expected numeric fields, got only {list(doc)}")
    if "input_ids" not in fields or fields["input_ids"].is_floating_point():
        return fields
    ids = fields["input_ids"] = _tokens(doc, "input_ids")
    kept = _kept(doc, len(ids), limits, truncate)
    if not kept.any():
        raise ValueError("expected at least one token, got none")
    _check_vocabulary("input_ids", ids[kept], limits)
    fields.setdefault("attention_mask", torch.ones_like(ids))
    # A decoder's fields may have the length of the input by chance.
    aligned = {"input_ids", "attention_mask", "token_type_ids"} & fields.keys()
    if not limits.encoder_decoder:
        aligned |= {key for key, value in fields.items() if value.shape[:1] == ids.shape}
    if "labels" in aligned and not truncate and fields["labels"].ndim == 1:
        dropped = fields["labels"][~kept]
        if ((dropped != IGNORED) & (dropped != ids[~kept])).any():
            return fields
    return {key: value[kept] if key in aligned else value for key, value in fields.items()}


def _check_mapping(doc: object) -> None:
    if not isinstance(doc, Mapping):
        raise ValueError(f"expected a mapping with input_ids, got {type(doc).__name__}")


def _numeric(value: Any) -> Tensor | None:
    try:
        return torch.as_tensor(value, device="cpu").detach().clone()
    except (TypeError, ValueError, RuntimeError):
        return None


def _tokens(doc: Mapping[str, Any], key: str, length: int | None = None) -> Tensor:
    if key not in doc:
        raise ValueError(f"expected the key {key!r}, got {list(doc)}. Tokenise the text first.")
    values = _numeric(doc[key])
    if values is not None and values.ndim == 2 and len(values) == 1:
        values = values[0]  # as a tokenizer returns one text with return_tensors="pt"
    if values is None or values.ndim != 1 or (values != values.long()).any():
        raise ValueError(f"expected {key} to be a list of integers, got {doc[key]!r:.60}")
    if length is not None and len(values) != length:
        raise ValueError(f"expected {length} entries in {key}, like input_ids, got {len(values)}")
    return values.long()


def _kept(doc: Mapping[str, Any], length: int, limits: Limits, truncate: bool) -> Tensor:
    """A mask of the tokens that are not padding and, if so asked, that fit the context."""
    kept = torch.ones(length, dtype=torch.bool, device="cpu")
    if doc.get("attention_mask") is not None:
        kept = _tokens(doc, "attention_mask", length).bool()
    if limits.context is None or (count := int(kept.sum())) <= limits.context:
        return kept
    if not truncate:
        raise ValueError(
            f"expected at most {limits.context} tokens, the model's context length, got {count}. "
            "Split it, or ask to truncate."
        )
    return kept & (kept.cumsum(0) <= limits.context)


def _check_vocabulary(key: str, ids: Tensor, limits: Limits) -> None:
    size = limits.vocabulary
    if size is not None and (outside := ids[(ids < 0) | (ids >= size)]).numel():
        raise ValueError(
            f"expected {key} within the vocabulary, 0 to {size - 1}, got {int(outside[0])}"
        )
