"""Any column's values as JSON, also those that JSON lacks, such as dates and bytes."""

import base64
import datetime
import decimal
import io
import json
import uuid
from collections.abc import Callable
from typing import Any

_TAG = "gramkernels/"
# Each kind's name, its class, and the functions that turn it into text and back.
_KINDS: dict[str, tuple[type, Callable[[Any], Any], Callable[[Any], Any]]] = {
    "datetime": (datetime.datetime, str, datetime.datetime.fromisoformat),
    "date": (datetime.date, str, datetime.date.fromisoformat),
    "time": (datetime.time, str, datetime.time.fromisoformat),
    "timedelta": (
        datetime.timedelta,
        lambda own: [own.days, own.seconds, own.microseconds],
        lambda parts: datetime.timedelta(*parts),
    ),
    "decimal": (decimal.Decimal, str, decimal.Decimal),
    "uuid": (uuid.UUID, str, uuid.UUID),
    "bytes": (bytes, lambda own: base64.b64encode(own).decode(), base64.b64decode),
}


def dumps(row: Any) -> str:
    return json.dumps(row, default=_tagged)


def loads(text: str) -> Any:
    return json.loads(text, object_hook=_untagged)


def plain(value: Any) -> Any:
    """Return what a JSON file holds for a value that JSON lacks, or raise TypeError."""
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if isinstance(value, decimal.Decimal | uuid.UUID | datetime.timedelta):
        return str(value)
    raise TypeError(f"JSON cannot hold {type(value).__name__}. Parquet can hold bytes.")


def _tagged(value: Any) -> Any:
    for name, (kind, written, _) in _KINDS.items():
        if isinstance(value, kind):
            return {_TAG + name: written(value)}
    if hasattr(value, "tolist"):
        return value.tolist()
    if hasattr(value, "getpixel"):  # A data set has decoded an image.
        value.save(file := io.BytesIO(), "PNG")
        return {"bytes": file.getvalue(), "path": None}
    raise ValueError(f"expected columns that an index can keep, got a {type(value).__name__}")


def _untagged(fields: dict[str, Any]) -> Any:
    key = next(iter(fields), "")
    if len(fields) == 1 and key.startswith(_TAG) and key.removeprefix(_TAG) in _KINDS:
        return _KINDS[key.removeprefix(_TAG)][2](fields[key])
    return fields
