"""Reads a file of documents into records, each with its place in the file."""

import csv
import dataclasses
import hashlib
import io
import itertools
import json
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from gramtorch.cli import stored_rows
from gramtorch.data import rows as layouts

_KEYS = {"id", *layouts.KEYS}
_MANIFEST = "manifest.safetensors"
_TITLE_LINES = 10  # how many may stand above a table's header
_LONGEST, _DEEPEST = 100_000_000, 100  # a document's characters, and its levels of nesting

Rows = Iterator[tuple[str, Any]]


class Record(NamedTuple):
    place: str  # for errors: the file and the line
    id: str | None
    fields: dict[str, Any]  # a row that `layouts.normalise` has checked
    row: dict[str, Any]  # as it stood in the file, for writing it to another

    @property
    def text(self) -> str:
        """The document's words, for display."""
        return " ".join(map(layouts.text_of, layouts.contents(self.fields).values()))


class Indexed(list[Record]):
    """The records of an index, whose own documents go to the job."""

    source: Any


def read_all(docs: Path, queries: Path | None = None) -> dict[str, list[Record]]:
    found = read(docs)
    if alone := next((own for own in found if layouts.form_of(own.fields) == "prompt"), None):
        raise ValueError(f"{alone.place}: {layouts.PROMPT_ALONE}")
    return {"docs": found} | ({} if queries is None else {"queries": read(queries)})


def read(path: Path) -> list[Record]:
    if (path / _MANIFEST).is_file():
        return _from_index(path)
    reader = _READERS.get(path.suffix.lower())
    if path.is_dir() or (reader is None and not path.exists()):
        reader = _data_set
    if reader is None:
        raise ValueError(f"{path}: expected a name that ends in one of {', '.join(_READERS)}")
    records = [_record(f"{path}, {where}", row, path) for where, row in reader(path)]
    if not records:
        raise ValueError(f"{path}: expected at least one document, got none")
    return records


def index_in(folder: Path) -> Any:
    """Return the whole `Index` that a folder holds, or None."""
    from gramtorch.job.index import CONTENTS, Index

    return Index(folder) if (folder / f"{CONTENTS}.safetensors").is_file() else None


def read_settings(path: Path) -> dict[str, Any]:
    """Read a JSON or YAML file that holds one object."""
    import yaml

    if path.suffix.lower() not in (".json", ".yaml", ".yml"):
        raise ValueError(f"{path}: expected JSON or YAML, by its name. Pickled files are not read.")
    try:
        text = _decoded(path)
        found = _json(str(path), text) if path.suffix.lower() == ".json" else yaml.safe_load(text)
    except (yaml.YAMLError, RecursionError) as error:
        raise ValueError(f"{path}: expected YAML, got an error: {error}") from None
    if not isinstance(found, dict):
        raise ValueError(f"{path}: expected settings by name, got {type(found).__name__}")
    return found


def _from_index(path: Path) -> Indexed:
    """An index has each document's row if the command built it, and otherwise only its numbers."""
    from gramtorch.job.index import Index

    records = Indexed()
    records.source = Index(path)
    for number, doc in enumerate(records.source):
        if isinstance(doc.get("row"), str):
            records.append(
                _record(f"{path}, document {number}", stored_rows.loads(doc["row"]), path / "_")
            )
        else:
            row = {key: v if isinstance(v, str) else v.tolist() for key, v in doc.items()}
            records.append(Record(f"{path}, document {number}", row.get("id"), row, row))
    return records


def fingerprint(records: Iterable[Record]) -> str:
    """Return a hash of the documents' texts in order, whatever file they came from."""
    contents = json.dumps(
        [layouts.contents(record.fields) for record in records], sort_keys=True, default=str
    )
    return hashlib.sha256(contents.encode()).hexdigest()


def ids_of(ids: Iterable[str | None]) -> list[str]:
    """Return the documents' ids. A document with no id goes by its position."""
    return [str(i) if own in (None, "") else str(own) for i, own in enumerate(ids)]


def _record(place: str, row: Any, file: Path) -> Record:
    name = None
    if isinstance(row, dict):
        _check_unique(place, row)
        _check_size(place, {k: v for k, v in row.items() if k.strip().lower() in _KEYS})
        name = next((value for key, value in row.items() if key.strip().lower() == "id"), None)
    try:
        fields = layouts.normalise(row)
    except ValueError as error:
        raise ValueError(f"{place}: {error}") from None
    _check_size(place, fields)
    if isinstance(images := fields.get("images"), list):  # Their paths start at the file's folder.
        fields["images"] = [file.parent / own if isinstance(own, str) else own for own in images]
    if not isinstance(row, dict):
        row = dict(fields)
    elif file.suffix.lower() in (".csv", ".tsv"):
        row = layouts.from_cells(row, fields)
    if isinstance(images, list) and all(isinstance(own, str) for own in images):
        row = {
            key: value
            for key, value in row.items()
            if key.strip().lower() not in ("image", "images")
        }
        row["images"] = [str(own.resolve()) for own in fields["images"]]
    return Record(place, None if name is None else str(name), fields, row)


def _check_unique(place: str, keys: Iterable[str]) -> None:
    names = [key.strip().lower() for key in keys]
    if twice := [name for name in _KEYS if names.count(name) > 1]:
        raise ValueError(f"{place}: expected one field named {twice[0]!r}, got several")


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
    """The header is the first line that names a document's fields. Titles may stand above it."""
    text = _decoded(path)
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    lines, default = io.StringIO(text), "\t" if path.suffix.lower() == ".tsv" else ","
    if stated := re.match(r'\s*"?sep=(.)"?', text):  # Excel reads such a line.
        default = stated[1]
    filled = ((number, line) for number, line in enumerate(lines, 1) if line.strip())
    for start, line in itertools.islice(filled, _TITLE_LINES + 1):  # noqa: B007
        delimiter, spaced = default, False
        with suppress(csv.Error):  # A single column has no delimiter to find.
            dialect = csv.Sniffer().sniff(line, default if stated else ",;\t|")
            delimiter, spaced = dialect.delimiter, dialect.skipinitialspace
        header = next(csv.reader([line], delimiter=delimiter, skipinitialspace=spaced))
        if layouts.form_of({name.strip().lower(): None for name in header}):
            break
    else:
        if not text.strip():
            return
        first = text.lstrip().partition("\n")[0]
        raise ValueError(
            f"{path}, line 1: expected a header with {layouts.WANTED}, got {first!r:.80}"
        )
    _check_unique(f"{path}, line {start}", header)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=spaced, strict=True)
    try:
        for row in (row for row in reader if any(cell.strip() for cell in row)):
            if len(row) != len(header):
                raise csv.Error(
                    f"expected {len(header)} cells, like the header, got {len(row)}. "
                    f"Put text that holds {delimiter!r} in double quotes."
                )
            yield f"line {start + reader.line_num}", dict(zip(header, row, strict=True))
    except csv.Error as error:
        raise ValueError(f"{path}, line {start + reader.line_num}: {error}") from None


def _parquet(path: Path) -> Rows:
    import pyarrow.parquet

    with path.open("rb") as file:
        try:
            rows = pyarrow.parquet.read_table(file).to_pylist()
        except ValueError as error:
            raise ValueError(f"{path}: expected Parquet, got an error: {error}") from None
    return ((f"row {number}", row) for number, row in enumerate(rows, 1))


def _data_set(path: Path) -> Rows:
    """Read a folder or a hub's name, with an optional :CONFIG and @SPLIT. No code of it is run."""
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
    for name, feature in found.features.items():  # Media that no loss reads stay as their bytes.
        if getattr(feature, "decode", False) and name.strip().lower() not in _KEYS:
            found = found.cast_column(name, dataclasses.replace(feature, decode=False))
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
