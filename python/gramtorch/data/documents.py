"""A corpus as a list of checked documents, which does not hold all their tokens."""

import copy
import sys
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

from gramtorch.compat import loaded_class
from gramtorch.data.fields import Example, Fields, Rules, parse
from gramtorch.data.terms import Terms
from gramtorch.files.digests import digest

# Documents past this much are read again when they are needed, so a corpus is never copied whole.
_KEPT_BYTES, _TENSOR_BYTES = 4 << 20, 500
_OPENING = 12  # tokens
_PLAIN = Terms()
Docs = Iterable[Mapping[str, Any]]


class DocumentError(ValueError):
    """A fault of one document. `source` is "docs" or "queries", and `index` its place there."""

    def __init__(self, source: str, index: int, problem: str) -> None:
        super().__init__(source, index, problem)
        self.source, self.index, self.problem = source, index, problem

    def __str__(self) -> str:
        kind = "query" if self.source == "queries" else "document"
        return f"{kind} {self.index} ({self.source}[{self.index}]): {self.problem}"


class Document:
    """One document of a job.

    Attributes:
        task: how its loss is computed. `gramtorch.data.fields` lists the tasks.
        form: its task and its fields' names and types. The self-check runs once per form.
        kind: its form and those sizes that cannot be padded. A batch has documents of one kind.
        length: about how many rows it gives the model's layers. For a text, that is its tokens.
        reach: the highest position in it, plus one.
        opening: a hash of a plain text's first tokens, which finds documents that share a prefix.
        terms: its weight, and the loss of a pair.
        key: a hash of its contents.
    """

    __slots__ = (
        "_fields",
        "form",
        "index",
        "key",
        "kind",
        "length",
        "opening",
        "reach",
        "size",
        "source",
        "task",
        "terms",
    )

    def __init__(
        self,
        source: str,
        index: int,
        example: Example,
        reread: Callable[[int], Example] | None = None,
    ) -> None:
        """With `reread`, the fields are not kept: that function makes them again from an index."""
        self.task, fields, ragged, self.length, self.terms = example
        self.source, self.index, self._fields = source, index, reread or fields
        self.size = sum(value.numel() for value in fields.values())
        self.reach = len(fields["input_ids"]) if "input_ids" in fields else self.length
        if "position_ids" in fields:
            self.reach = int(fields["position_ids"].max()) + 1
        plain = self.task == "causal" and fields.keys() == {"input_ids", "labels"}
        self.opening = hash(tuple(fields["input_ids"][:_OPENING].tolist())) if plain else None
        self.key, items = self._digest(fields), sorted(fields.items())
        self.terms = self.terms if self.terms != _PLAIN else _PLAIN  # It then takes no memory.
        shapes = [(key, value.dtype, value.ndim) for key, value in items]
        self.form = sys.intern(str([self.task, self.terms.loss_type, *shapes]))
        self.kind = sys.intern(self.form + str([v.shape[key in ragged :] for key, v in items]))

    @property
    def fields(self) -> Fields:
        if isinstance(self._fields, dict):
            return self._fields
        fields = self._fields(self.index).fields
        if self._digest(fields) != self.key:
            raise self.error("expected the same fields each time it is read, got others")
        return fields

    def with_fields(self, fields: Fields) -> "Document":
        """Return a document like this one, with other values in fields of the same shapes."""
        other = copy.copy(self)
        other._fields = fields
        return other

    def error(self, problem: str) -> DocumentError:
        return DocumentError(self.source, self.index, problem)

    def _digest(self, fields: Fields) -> str:
        """A pair has the fields of a packed row, so its task is part of its hash."""
        task = self.task if self.task in ("preference", "reward") else None
        return digest(fields, task if self.terms == _PLAIN else [task, *self.terms])


def listed(source: str, docs: Docs) -> Any:
    """Return the documents as something with a length and indices, as a copy if need be."""
    if isinstance(docs, Mapping | str) or not isinstance(docs, Iterable):
        raise TypeError(
            f"{source}: expected a sequence with one mapping per document, "
            f"got {type(docs).__name__}"
        )
    return docs if isinstance(docs, (Sequence, loaded_class("datasets", "Dataset"))) else list(docs)


class Picked(Sequence[Mapping[str, Any]]):
    """Documents that are fetched when they are read. Item i is `fetch(rows[i])`."""

    #: Whether these are only some of a call's documents, on which an option may then be idle.
    is_part = False
    #: If it is set, it stands for their contents, so that a prepared model checks them only once.
    key: Hashable = None

    def __init__(self, fetch: Callable[[int], Mapping[str, Any]], rows: Sequence[int]) -> None:
        self._fetch, self._rows = fetch, rows

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: Any) -> Any:
        rows = self._rows[index]
        return list(map(self._fetch, rows)) if isinstance(index, slice) else self._fetch(rows)


def read(source: str, docs: Docs, rules: Rules) -> list[Document]:
    """Check every document before any work starts. `source` is what errors call the list."""
    items = listed(source, docs)

    def example_at(index: int) -> Example:
        try:
            return parse(items[index], rules)
        except ValueError as error:
            raise DocumentError(source, index, str(error)) from None

    documents, kept = [], 0
    for index in range(len(items)):
        example = example_at(index)
        kept += sum(value.nbytes + _TENSOR_BYTES for value in example.fields.values())
        documents.append(
            Document(source, index, example, example_at if kept > _KEPT_BYTES else None)
        )
    if not documents:
        raise ValueError(f"{source}: expected at least one document, got none")
    return documents


def by_form(docs: Sequence[Document]) -> dict[str, list[Document]]:
    forms = defaultdict(list)
    for doc in docs:
        forms[doc.form].append(doc)
    return forms
