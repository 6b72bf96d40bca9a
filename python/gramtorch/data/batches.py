"""Groups documents into batches, and says which rows of a layer's signal belong to which."""

import heapq
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import cached_property, partial

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from gramtorch.data.documents import Document
from gramtorch.data.fields import IGNORED, JOINED, Fields, pieces_of
from gramtorch.models import structure


class Batch:
    """Documents for one pass. They share a row if `packed`, or have a padded row each."""

    def __init__(
        self, docs: Sequence[Document], *, packed: bool, fields: Sequence[Fields] | None = None
    ) -> None:
        """`fields` replace the documents' own, as for one side of preference pairs."""
        self.docs, self.packed, self.task = docs, packed and len(docs) > 1, docs[0].task
        self.fields = fields or [doc.fields for doc in docs]
        #: Each document's tokens. One with no `input_ids` counts as one.
        self.lengths = [len(own["input_ids"]) if "input_ids" in own else 1 for own in self.fields]
        self.tokens = sum(self.lengths)

    def __len__(self) -> int:
        return len(self.docs)

    def field(self, key: str, pad_id: int = 0) -> Tensor:
        """Return one field of all the documents, as the model takes it."""
        values = [fields[key] for fields in self.fields]
        if key.startswith(JOINED):
            return torch.cat(values)
        if self.packed:
            return torch.cat(values)[None]
        if len({value.shape for value in values}) == 1:
            return torch.stack(values)
        padding = {"input_ids": pad_id, "decoder_input_ids": pad_id, "labels": IGNORED}
        return pad_sequence(values, batch_first=True, padding_value=padding.get(key, 0))

    @cached_property
    def pieces(self) -> list[int]:
        """The lengths of the texts that attention keeps apart. A document may pack several."""
        if "position_ids" not in self.fields[0]:
            return self.lengths
        return [length for own in self.fields for length in pieces_of(own["position_ids"])]

    def next_labels(self) -> list[Tensor]:
        """Return the label that each position of each document predicts in a causal model."""
        shifted = (functional.pad(own["labels"][1:], (0, 1), value=IGNORED) for own in self.fields)
        return [own[:length] for own, length in zip(shifted, self.lengths, strict=True)]

    def sides(self) -> list["Batch"]:
        """Return the chosen texts of a batch of pairs, and then the rejected ones, both padded."""
        halves = [
            {key: own[key].split(pieces_of(own["position_ids"])) for key in ("input_ids", "labels")}
            for own in self.fields
        ]
        sides = ([{key: both[i] for key, both in own.items()} for own in halves] for i in (0, 1))
        return [Batch(self.docs, packed=False, fields=side) for side in sides]

    def axis(self, shape: Sequence[int]) -> int | None:
        """Return the first axis of a tensor's `shape` that can hold the batch's documents."""
        return next((i for i in range(len(shape)) if self.sizes(shape, i)), None)

    def sizes(self, shape: Sequence[int], axis: int) -> list[int] | None:
        """Return each document's share of an axis, or None if that axis cannot hold them."""
        count = len(self)
        if self.packed:
            return self.lengths if shape[axis] == self.tokens else None
        whole = shape[0] in (count, count * max(self.lengths))
        # Each document of a batch has equally many images, and so equally many patches.
        whole |= shape[0] % count == 0 and any(key.startswith(JOINED) for key in self.fields[0])
        return [shape[0] // count] * count if whole and axis == 0 else None

    def bounds(self, shape: Sequence[int]) -> list[int] | None:
        """Return where each document's rows start and end once `shape` is flattened.

        The result is None if a document's rows are not consecutive.
        """
        rows = math.prod(shape)
        if len(self) == 1:
            return [0, rows]
        axis = self.axis(shape)
        if axis is None or math.prod(shape[:axis]) != 1:
            return None
        ends = itertools.accumulate(self.sizes(shape, axis) or ())
        return [0, *(end * (rows // shape[axis]) for end in ends)]


def padding_mask(lengths: Sequence[int]) -> Tensor:
    """Return where rows of these lengths have entries once they are padded: (rows, longest)."""
    return torch.arange(max(lengths), device="cpu") < torch.tensor(lengths, device="cpu")[:, None]


def regime_of(model: nn.Module) -> Callable[[Document], Hashable]:
    """Return a function that tells apart the documents which must not share a batch.

    LongRoPE picks its frequencies by the longest document of a batch, and some models can be padded
    only up to a length. No probe would show either.
    """
    switches = [
        setting["original_max_position_embeddings"]
        for setting in structure.rope_settings(model)
        if setting.get("rope_type") == "longrope"
    ]
    longest = structure.longest_padded(model)

    def regime(doc: Document) -> Hashable:
        if doc.length > longest:
            return doc.length, doc.reach  # An encoder-decoder's length counts its target too.
        return sum(doc.reach > switch for switch in switches)

    return regime


def group(
    docs: Sequence[Document],
    *,
    tokens: int,
    most: int,
    packed: bool,
    regime: Callable[[Document], Hashable],
) -> Iterator[Sequence[Document]]:
    """Yield batches of about `tokens` tokens and at most `most` documents.

    A batch has documents of one kind, for which the function `regime` gives one value. The longest
    go first, so that a lack of memory shows at once and later batches reuse buffers.
    """
    kinds = defaultdict(list)
    for doc in sorted(docs, key=lambda doc: -doc.length):
        kinds[doc.kind, regime(doc)].append(doc)
    # A packed batch pads in attention alone, so it can mix lengths more freely.
    cut = partial(_cut, tokens=tokens, most=most, waste=3.0 if packed else 1.25)
    for same in kinds.values():
        ways = [list(cut(same))]
        if packed:
            ways.append([batch for own in _dealt(same, tokens, most) for batch in cut(own)])
        yield from min(ways, key=len)


def _cut(
    docs: Sequence[Document], tokens: int, most: int, waste: float
) -> Iterator[Sequence[Document]]:
    """Cut documents, the longest first, into batches. Padding may grow one `waste` times."""
    left = sum(doc.length for doc in docs)
    batch: list[Document] = []
    filled = target = 0
    for doc in docs:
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


def _dealt(docs: Sequence[Document], tokens: int, most: int) -> list[list[Document]]:
    """Give each document to the emptiest batch, so that no batch has only `most` short ones."""
    count = math.ceil(max(1.05 * sum(doc.length for doc in docs) / tokens, len(docs) / most))
    batches: list[list[Document]] = [[] for _ in range(min(count, len(docs)))]
    unfilled = [(0, i) for i in range(len(batches))]
    for doc in docs:
        filled, i = heapq.heappop(unfilled)
        batches[i].append(doc)
        if len(batches[i]) < most:
            heapq.heappush(unfilled, (filled + doc.length, i))
    return batches
