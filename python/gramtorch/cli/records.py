"""Reads a file of documents into records, each with its place in the file."""

import csv
import hashlib
import io
import json
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

_FORMS = (("messages",), ("prompt", "completion"), ("text",))
_KEYS = {"id", *(key for form in _FORMS for key in form)}
_WANTED = "'text', 'prompt' with 'completion', or 'messages'"
_LONGEST, _DEEPEST = 100_000_000, 100  # a document's characters, and its levels of nesting

Rows = Iterator[tuple[str, Any]]


class Record(NamedTuple):
    place: str  # for errors: the file and the line
    id: str | None
    fields: dict[str, Any]  # the keys of exactly one form

    @property
    def text(self) -> str:
        """For display."""
        return " ".join(
            value if isinstance(value, str) else " ".join(turn["content"] for turn in value)
            for value in self.fields.values()
        )


def read(path: Path) -> list[Record]:
    reader = _READERS.get(path.suffix.lower())
    if path.is_dir() or (reader is None and not path.exists()):
        reader = _data_set
    if reader is None:
        raise ValueError(f"{path}: expected a name that ends in one of {', '.join(_READERS)}")
    records = [_record(f"{path}, {where}", row) for where, row in reader(path)]
    if not records:
        raise ValueError(f"{path}: expected at least one document, got none")
    return records


def fingerprint(records: Iterable[Record]) -> str:
    """The same for the same documents in the same order, whatever file they came from."""
    contents = json.dumps([record.fields for record in records], sort_keys=True, default=str)
    return hashlib.sha256(contents.encode()).hexdigest()


def ids_of(ids: Iterable[str | None]) -> list[str]:
    """A document with no id goes by its position."""
    return [str(i) if own in (None, "") else str(own) for i, own in enumerate(ids)]


def _record(place: str, row: Any) -> Record:
    if isinstance(row, str):
        row = {"text": row}
    if not isinstance(row, dict):
        raise ValueError(f"{place}: expected an object with {_WANTED}, got {type(row).__name__}")
    _check_unique(place, row)
    row = {key.strip().lower(): value for key, value in row.items() if value is not None}
    forms = [
        form for form in _FORMS if set(form) <= row.keys() and any(row[key] != "" for key in form)
    ]
    if len(forms) != 1:
        got = " and ".join(repr(form[0]) for form in forms) or f"no text in the fields {list(row)}"
        raise ValueError(f"{place}: expected exactly one of {_WANTED}, got {got}")
    fields = {key: row[key] for key in forms[0]}
    chat = "messages" in fields or isinstance(fields.get("completion"), list)
    for key, value in fields.items():
        if chat:
            fields[key] = _turns(place, key, value)
        elif not isinstance(value, str):
            raise ValueError(f"{place}: expected {key!r} to be a string, got {value!r:.60}")
    _check_size(place, fields | {"id": row.get("id")})
    return Record(place, str(row["id"]) if "id" in row else None, fields)


def _check_unique(place: str, keys: Iterable[str]) -> None:
    names = [key.strip().lower() for key in keys]
    if twice := [name for name in _KEYS if names.count(name) > 1]:
        raise ValueError(f"{place}: expected one field named {twice[0]!r}, got several")


def _turns(place: str, key: str, value: Any) -> list[dict[str, Any]]:
    turns = _json(place, value) if isinstance(value, str) else value  # as a CSV cell holds them
    if not isinstance(turns, list) or not all(
        isinstance(turn, dict) and all(isinstance(turn.get(k), str) for k in ("role", "content"))
        for turn in turns
    ):
        raise ValueError(
            f"{place}: expected {key!r} to be a list of turns, each with a string 'role' and "
            f"'content', got {value!r:.60}"
        )
    return turns


def _decoded(path: Path) -> str:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(
            f"{path}: expected UTF-8, got another encoding at byte {error.start}. Save it as UTF-8."
        ) from None
    if "\0" in text:
        raise ValueError(f"{path}: expected UTF-8 text, got NUL bytes, as in UTF-16")
    return text


def _json(place: str, text: str) -> Any:
    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        _check_unique(place, (key for key, _ in pairs))
        return dict(pairs)

    try:
        return json.loads(text, object_pairs_hook=unique)
    except json.JSONDecodeError as error:
        raise ValueError(f"{place}: expected JSON, got an error: {error}") from None
    except RecursionError:
        raise _too_deep(place) from None


def _too_deep(place: str) -> ValueError:
    return ValueError(f"{place}: expected at most {_DEEPEST} levels of nesting, got more")


def _check_size(place: str, fields: dict[str, Any]) -> None:
    level, characters = list(fields.values()), 0
    for _ in range(_DEEPEST):
        characters += sum(len(value) for value in level if isinstance(value, str))
        nested = (
            v.values() if isinstance(v, dict) else v for v in level if isinstance(v, dict | list)
        )
        if not (level := [value for own in nested for value in own]):
            break
    else:
        raise _too_deep(place)
    if characters > _LONGEST:
        raise ValueError(f"{place}: expected at most {_LONGEST:,} characters, got {characters:,}")


def _lines(path: Path) -> Rows:
    for number, line in enumerate(_decoded(path).split("\n"), 1):
        if line.strip():
            yield f"line {number}", line


def _json_lines(path: Path) -> Rows:
    return ((where, _json(f"{path}, {where}", line)) for where, line in _lines(path))


def _json_array(path: Path) -> Rows:
    rows = _json(f"{path} (name it .jsonl if it has a document a line)", _decoded(path))
    for number, row in enumerate(rows if isinstance(rows, list) else [rows], 1):
        yield f"item {number}", row


def _table(path: Path) -> Rows:
    text = _decoded(path)
    delimiter, spaced = "\t" if path.suffix.lower() == ".tsv" else ",", False
    with suppress(csv.Error):  # A single column has no delimiter to find.
        dialect = csv.Sniffer().sniff(text.lstrip().partition("\n")[0], ",;\t|")
        delimiter, spaced = dialect.delimiter, dialect.skipinitialspace
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    reader = csv.reader(
        io.StringIO(text), delimiter=delimiter, skipinitialspace=spaced, strict=True
    )
    rows = (row for row in reader if any(cell.strip() for cell in row))
    try:
        header = next(rows, [])
        _check_unique(f"{path}, line {reader.line_num}", header)
        if header and _KEYS.isdisjoint(name.strip().lower() for name in header):
            raise csv.Error(f"expected a header with {_WANTED}, got {header!r:.80}")
        for row in rows:
            if len(row) != len(header):
                raise csv.Error(
                    f"expected {len(header)} cells, like the header, got {len(row)}. "
                    f"Put text that holds {delimiter!r} in double quotes."
                )
            yield f"line {reader.line_num}", dict(zip(header, row, strict=True))
    except csv.Error as error:
        raise ValueError(f"{path}, line {reader.line_num}: {error}") from None


def _parquet(path: Path) -> Rows:
    import pyarrow.parquet

    with path.open("rb") as file:
        try:
            rows = pyarrow.parquet.read_table(file).to_pylist()
        except ValueError as error:
            raise ValueError(f"{path}: expected Parquet, got an error: {error}") from None
    return ((f"row {number}", row) for number, row in enumerate(rows, 1))


def _data_set(path: Path) -> Rows:
    """A folder or a hub's name, then maybe :CONFIG and @SPLIT. `datasets` runs none of its code."""
    import datasets

    datasets.disable_progress_bars()
    name, _, split = (str(path), "", "") if path.is_dir() else str(path).partition("@")
    name, _, config = (name, "", "") if Path(name).is_dir() else name.partition(":")
    try:
        if any(Path(name, mark).exists() for mark in ("state.json", "dataset_dict.json")):
            found = datasets.load_from_disk(name)
        elif Path(name).is_dir():
            # `datasets` takes brackets in a path for a pattern, and would cache a copy of the text.
            with tempfile.TemporaryDirectory() as home:
                links = shutil.copytree(
                    Path(name).resolve(), f"{home}/set", copy_function=os.symlink
                )
                options = {"cache_dir": f"{home}/cache", "keep_in_memory": True}
                found = datasets.load_dataset(links, config or None, split=split or None, **options)
        else:
            found = datasets.load_dataset(name, config or None, split=split or None)
    except Exception as error:  # It has many kinds of its own, with the cause a level down.
        raise ValueError(
            f"{path}: expected a file or a data set, got neither: {error.__cause__ or error!s:.300}"
        ) from None
    if isinstance(found, dict):
        split = split or (next(iter(found)) if len(found) == 1 else "train")
        if split not in found:
            raise ValueError(f"{path}: expected @SPLIT after it, with one of {list(found)}")
        found = found[split]
    found = found.select_columns(
        [c for c in found.column_names if c.strip().lower() in _KEYS] or found.column_names
    )
    return ((f"row {number}", row) for number, row in enumerate(found, 1))


_READERS: dict[str, Callable[[Path], Rows]] = {
    ".jsonl": _json_lines,
    ".ndjson": _json_lines,
    ".json": _json_array,
    ".csv": _table,
    ".tsv": _table,
    ".parquet": _parquet,
    ".txt": _lines,
}
