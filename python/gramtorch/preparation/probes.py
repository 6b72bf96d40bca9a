"""The few small documents that the self-check runs. The second of them is the probe."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from gramtorch.data.documents import Document
from gramtorch.data.fields import IGNORED, Example

_PROBE_TOKENS = 7


def probe_documents(docs: Sequence[Document]) -> list[Document]:
    """Return at least three documents of the same form as `docs`."""
    return (
        _short_texts(docs) if docs[0].task in ("causal", "preference") else _small_documents(docs)
    )


def _short_texts(docs: Sequence[Document]) -> list[Document]:
    """Return three short texts from the user's tokens. The first two begin alike.

    If the user's documents are packed rows or pairs, each of these has two pieces too.
    """
    doc = max(docs, key=lambda doc: doc.length)
    own, found = doc.fields, []
    ids = own["input_ids"]
    for text in (
        ids[:3],
        ids[: min(_PROBE_TOKENS, max(len(ids) - 1, 2))],
        ids[-_PROBE_TOKENS - 2 :],
    ):
        fields = {"input_ids": text, "labels": _other(text)}
        if len(text) > 5:  # A route may leave out unlabelled positions, so the probe has some.
            fields["labels"][[3, -1]] = IGNORED
        if "position_ids" in own:
            lengths = torch.tensor([len(text), len(text[:3])], device="cpu")
            row = torch.cat([text, text.flip(0)[:3]])
            places = torch.cat([torch.arange(n, device="cpu") for n in lengths.tolist()])
            fields = {
                "input_ids": row,
                "labels": _other(row).where(places > 0, IGNORED),
                "position_ids": places,
            }
            fields |= {"seq_idx": torch.repeat_interleave(lengths)} if "seq_idx" in own else {}
            fields |= {"reference": own["reference"] * 0} if "reference" in own else {}
        example = Example(
            doc.task, fields, {*fields}, len(fields["input_ids"]), doc.terms._replace(weight=1.0)
        )
        found.append(Document(doc.source, doc.index, example))
    return found


def _small_documents(docs: Sequence[Document]) -> list[Document]:
    """The smallest document, second among others that make each of its fields padded if any can."""
    ordered = sorted(docs, key=lambda doc: (not doc.terms.weight, doc.size))
    probe = ordered[0]
    others = [doc for doc in ordered[1:] if doc.kind == probe.kind]
    longer = (
        next((doc for doc in others if doc.fields[key].numel() > value.numel()), None)
        for key, value in probe.fields.items()
    )
    chosen = list(dict.fromkeys(doc for doc in longer if doc is not None))
    # Their number differs from every size in them, so that no other axis passes for the batch's.
    sizes = {
        size for doc in (probe, *chosen) for value in doc.fields.values() for size in value.shape
    }
    count = next(n for n in itertools.count(max(len(chosen) + 1, 3)) if n not in sizes)
    chosen = list(itertools.islice(itertools.cycle(chosen or others[:1] or [probe]), count - 1))
    if probe.task == "tokens":
        labels = probe.fields["labels"]
        fields = probe.fields | {"labels": _other(labels).where(labels != IGNORED, IGNORED)}
        probe = probe.with_fields(fields)
    return [chosen[0], probe, *chosen[1:]]


def _other(tokens: Tensor) -> Tensor:
    """Return labels that the model has not learned. A learned token's gradient is rounding."""
    return (tokens - 1).abs()
