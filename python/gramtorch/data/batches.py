"""Groups documents into batches, and says which rows of a layer's signal belong to which."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from gramtorch.data.documents import IGNORED, Document


class Batch:
    """Documents in one row with no padding (`packed`), or in a row each, padded on the right."""

    def __init__(self, docs: Sequence[Document], *, packed: bool) -> None:
        self.docs, self.packed = docs, packed and len(docs) > 1
        self.fields = [doc.fields for doc in docs]
        self.lengths = [doc.length for doc in docs]
        self.tokens = sum(self.lengths)

    def __len__(self) -> int:
        return len(self.docs)

    def field(self, key: str, pad_id: int = 0) -> Tensor:
        values = [fields[key] for fields in self.fields]
        if self.packed:
            return torch.cat(values)[None]
        if len({value.shape for value in values}) == 1:
            return torch.stack(values)
        padding = {"input_ids": pad_id, "decoder_input_ids": pad_id, "labels": IGNORED}
        return pad_sequence(values, batch_first=True, padding_value=padding.get(key, 0))

    @cached_property
    def cu_seqlens(self) -> Tensor:
        """The bounds of the documents in a packed row."""
        return torch.tensor([0, *itertools.accumulate(self.lengths)], device="cpu")

    @cached_property
    def mask(self) -> Tensor:
        """(documents, longest): where a padded batch has tokens."""
        return torch.arange(max(self.lengths), device="cpu") < self.cu_seqlens.diff()[:, None]

    def axis(self, shape: Sequence[int]) -> int | None:
        """The first axis of `shape` along which the documents can lie."""
        return next((i for i in range(len(shape)) if self.sizes(shape, i)), None)

    def sizes(self, shape: Sequence[int], axis: int) -> list[int] | None:
        """Each document's share of an axis, or None if the documents cannot lie along it."""
        count = len(self)
        if self.packed:
            return self.lengths if shape[axis] == self.tokens else None
        whole = axis == 0 and shape[0] in (count, count * max(self.lengths))
        return [shape[0] // count] * count if whole else None

    def bounds(self, shape: Sequence[int]) -> list[int] | None:
        """Each document's rows once `shape` is flattened, or None if they are not consecutive."""
        rows = math.prod(shape)
        if len(self) == 1:
            return [0, rows]
        axis = self.axis(shape)
        if axis is None or math.prod(shape[:axis]) != 1:
            return None
        ends = itertools.accumulate(self.sizes(shape, axis) or ())
        return [0, *(end * (rows // shape[axis]) for end in ends)]


def group(
    docs: Sequence[Document],
    *,
    tokens: int,
    most: int,
    packed: bool,
    regime: Callable[[int], Hashable],
) -> Iterator[Sequence[Document]]:
    """Batches of about `tokens` and at most `most` documents, of one kind and `regime` of length.

    The longest go first, so that a lack of memory shows at once and later batches reuse buffers.
    """
    kinds = defaultdict(list)
    for doc in sorted(docs, key=lambda doc: -doc.length):
        kinds[doc.kind, regime(doc.length)].append(doc)
    # A packed batch pads in attention alone, so it can mix lengths more freely.
    waste = 3.0 if packed else 1.25
    for same in kinds.values():
        left = sum(doc.length for doc in same)
        batch: list[Document] = []
        filled = target = 0
        for doc in same:
            grown = filled + doc.length
            if batch and (
                len(batch) == most
                or grown > tokens
                or filled >= target
                or (len(batch) + 1) * batch[0].length > waste * grown
            ):
                yield batch
                batch, left, filled = [], left - filled, 0
            if not batch:  # Even sizes leave no small last batch.
                target = math.ceil(left / math.ceil(left / tokens))
            batch.append(doc)
            filled += doc.length
        yield batch
