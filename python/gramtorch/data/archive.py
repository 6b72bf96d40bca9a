"""Documents as they were given, packed into a few tensors for a file."""

import json
import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from gramtorch.data import values
from gramtorch.data.fields import numeric
from gramtorch.files.digests import digest

# A file is read whole for any one of its documents.
_MOST_DOCS, _MOST_BYTES = 256, 8 << 20


def pack(docs: Iterable[Mapping[str, Any]]) -> Iterator[tuple[int, dict[str, Tensor]]]:
    """Yield the number of documents and the tensors of each file. Every field is kept."""
    entries, numbers, size = list[dict[str, Any]](), defaultdict[str, list[Tensor]](list), 0
    for doc in docs:
        entries.append({})
        for key, value in doc.items():
            if isinstance(value, str):
                entries[-1][key], size = value, size + len(value)
            elif isinstance(value, float) or (tensor := numeric(value)) is None:
                entries[-1][key] = {
                    "json": (text := values.dumps(value))
                }  # A float keeps its digits.
                size += len(text)
            else:
                kind = str(tensor.dtype).removeprefix("torch.")
                entries[-1][key], size = [kind, list(tensor.shape)], size + tensor.nbytes
                numbers[kind].append(tensor.flatten())
        if len(entries) == _MOST_DOCS or size >= _MOST_BYTES:
            yield len(entries), _joined(entries, numbers)
            entries, numbers, size = [], defaultdict(list), 0
    if entries:
        yield len(entries), _joined(entries, numbers)


def unpack(tensors: Mapping[str, Tensor]) -> list[dict[str, Any]]:
    """Return the documents of one file, with tensors for their numbers."""
    docs, used = from_json(tensors["fields"]), Counter[str]()
    numbers = {kind: tensor.clone() for kind, tensor in tensors.items()}
    for doc in docs:
        for key, value in doc.items():
            if isinstance(value, dict):
                doc[key] = values.loads(value["json"])
            elif not isinstance(value, str):
                (kind, shape), start = value, used[value[0]]
                used[kind] += math.prod(shape)
                doc[key] = numbers[kind][start : used[kind]].view(shape)
    return docs


def identity(doc: Mapping[str, Any], ignored: Collection[str] = ()) -> str:
    """Return a hash of all a document's fields, which is the same once it has been stored."""
    fields = {}
    for key, value in doc.items():
        if key not in ignored and value is not None:
            tensor = None if isinstance(value, str) else numeric(value)
            fields[key] = values.dumps(value) if tensor is None else digest({"": tensor.double()})
    return digest({}, sorted(fields.items()))


def to_json(value: Any) -> Tensor:
    """Return JSON as a tensor of bytes, which has no limit on its size, unlike metadata."""
    return torch.frombuffer(bytearray(json.dumps(value).encode()), dtype=torch.uint8)


def from_json(tensor: Tensor) -> Any:
    return json.loads(tensor.numpy().tobytes())


def _joined(entries: list[Any], numbers: Mapping[str, list[Tensor]]) -> dict[str, Tensor]:
    return {"fields": to_json(entries)} | {kind: torch.cat(own) for kind, own in numbers.items()}
