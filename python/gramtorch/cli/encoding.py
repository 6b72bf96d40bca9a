"""Records as documents."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from gramtorch.cli.records import Record
from gramtorch.data.documents import DocumentError
from gramtorch.data.texts import Limit, encode
from gramtorch.models import structure


class Encoded(Sequence[dict[str, list[int]]]):
    """Records that are tokenised when they are read, so that their tokens are never all held."""

    def __init__(
        self, tokenizer: Any, records: Sequence[Record], model: Any, truncate: bool
    ) -> None:
        self._limit = Limit(structure.limits(model).context, truncate)
        self._tokenizer, self._records = tokenizer, records

    def __len__(self) -> int:
        return len(self._records)

    def __getitem__(self, index: Any) -> Any:
        return encode(self._tokenizer, self._records[index].fields, limit=self._limit)


@contextmanager
def placed_errors(sources: Mapping[str, Sequence[Record]]) -> Iterator[None]:
    """Put a bad document's file and line before its error."""
    try:
        yield
    except DocumentError as error:
        raise ValueError(f"{sources[error.source][error.index].place}: {error}") from None
