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
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from fsspec.compression import compr
from fsspec.utils import infer_compression

from gramtorch.compat import extra
from gramtorch.data import rows as layouts
from gramtorch.data import values
from gramtorch.data.encoding import Encoding
from gramtorch.data.turns import text_of

STANDARD_INPUT = Path("-")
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
    unused: tuple[str, ...] = ()  # its columns that play no part in `fields`

    @property
    def text(self) -> str:
        """The document's words, for display."""
        return " ".join(map(text_of, layouts.contents(self.fields).values()))


class Indexed(list[Record]):
    """The records of an index, whose own documents go to the job."""

    source: Any


def read(path: Path, encoding: Encoding | None = None) -> list[Record]:
    """Read a file, a data set or an index. The `encoding` says which columns hold which fields."""
    if (path / _MANIFEST).is_file():
        return _from_index(path)
    encoding, reader = encoding or Encoding(), _READERS.get(_ending(path))
    if path.is_dir() or (reader is None and not path.exists()):
        reader = _data_set
    if reader is None:
        raise ValueError(f"{path}: expected a name that ends in one of {', '.join(_READERS)}")
    rows = _table(path, dict(encoding.columns)) if reader is _table else reader(path)
    records = [_record(f"{path}, {where}", row, path, encoding) for where, row in rows]
    if not records:
        raise ValueError(f"{path}: expected at least one document, got none")
    return records


def typed(number: int, line: bytes, encoding: Encoding) -> Record:
    """Read a line of the standard input: an object in JSON, or else a text."""
    place = f"standard input, line {number}"
    try:
        text = line.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise ValueError(f"{place}: expected UTF-8, got another encoding") from None
    row = _json(place, text) if text.lstrip().startswith("{") else text
    return _record(place, row, STANDARD_INPUT, encoding)


def index_in(folder: Path) -> Any:
    """Return the whole `Index` that a folder holds, or None."""
    from gramtorch.sources.index import CONTENTS, Index

    return Index(folder) if (folder / f"{CONTENTS}.safetensors").is_file() else None


def stored(record: Record, encoding: Encoding) -> dict[str, str]:
    """Return the fields in which an index keeps a document's row, and how that was encoded."""
    own = {k: v for k, v in dataclasses.asdict(encoding).items() if v != getattr(Encoding, k)}
    return {"row": values.dumps(record.row), "encoding": json.dumps(own)}


def stored_encoding(doc: Mapping[str, Any]) -> Encoding | None:
    if not (isinstance(doc.get("row"), str) and isinstance(doc.get("encoding"), str)):
        return None
    own = json.loads(doc["encoding"])
    return Encoding(**own | {"columns": tuple(map(tuple, own.get("columns", ())))})


def _from_index(path: Path) -> Indexed:
    """An index has each document's row if the command built it, and otherwise only its fields."""
    from gramtorch.sources.index import Index

    records = Indexed()
    records.source = Index(path)
    for number, doc in enumerate(records.source):
        row = fields = {k: v.tolist() if hasattr(v, "tolist") else v for k, v in doc.items()}
        place, name = f"{path}, document {number}", fields.get("id")
        # An earlier release may have taken a row that would now be refused. Its tokens stand.
        with suppress(ValueError):
            if isinstance(doc.get("row"), str) and isinstance(
                own := values.loads(doc["row"]), dict
            ):
                row = own
                fields = (stored_encoding(doc) or Encoding()).layout(row).row
        records.append(Record(place, None if name is None else str(name), fields, row))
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


def _record(place: str, row: Any, file: Path, encoding: Encoding) -> Record:
    name = None
    if isinstance(row, dict):
        _check_unique(place, row)
        named = {
            k.strip().lower(): v for k, v in layouts.renamed(row, dict(encoding.columns)).items()
        }
        _check_size(place, {key: value for key, value in named.items() if key in _KEYS})
        name = named.get("id")
    try:
        fields, unused = encoding.layout(row)
    except ValueError as error:
        raise ValueError(f"{place}: {error}") from None
    _check_size(place, fields)
    if isinstance(images := fields.get("images"), list):  # Their paths start at the file's folder.
        fields["images"] = [file.parent / own if isinstance(own, str) else own for own in images]
    if not isinstance(row, dict):
        row = dict(fields)
    elif _ending(file) in (".csv", ".tsv"):
        row = layouts.from_cells(row, fields)
    if isinstance(images, list) and all(isinstance(own, str) for own in images):
        paths = [str(own.resolve()) for own in fields["images"]]
        key = next((key for key in row if key.strip().lower() in ("image", "images")), "images")
        row = row | {key: paths[0] if isinstance(row.get(key), str) else paths}
    return Record(place, None if name is None else str(name), fields, row, tuple(unused))


def _check_unique(place: str, keys: Iterable[str]) -> None:
    names = [key.strip().lower() for key in keys]
    if twice := [name for name in _KEYS if names.count(name) > 1]:
        raise ValueError(f"{place}: expected one field named {twice[0]!r}, got several")


def _ending(path: Path) -> str:
    """Return a file's ending, or the one before it if the file is compressed."""
    return (Path(path.stem) if infer_compression(path.name) else path).suffix.lower()


def _bytes(path: Path) -> bytes:
    with path.open("rb") as file:
        try:
            return compr[infer_compression(path.name)](file, mode="rb").read()
        except Exception as error:  # Each compression has errors of its own.
            raise ValueError(
                f"{path}: expected a file that can be read whole, got: {error}"
            ) from None


def _decoded(path: Path) -> str:
    try:
        text = io.TextIOWrapper(io.BytesIO(_bytes(path)), "utf-8-sig").read()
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


def _table(path: Path, columns: Mapping[str, str] | None = None) -> Rows:
    """The header is the first line that names a document's fields. Titles may stand above it."""
    text = _decoded(path)
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    lines, default = io.StringIO(text), "\t" if _ending(path) == ".tsv" else ","
    if stated := re.match(r'\s*"?sep=(.)"?', text):  # Excel reads such a line.
        default = stated[1]
    filled = ((number, line) for number, line in enumerate(lines, 1) if line.strip())
    for start, line in itertools.islice(filled, _TITLE_LINES + 1):  # noqa: B007
        delimiter, spaced = default, False
        with suppress(csv.Error):  # A single column has no delimiter to find.
            dialect = csv.Sniffer().sniff(line, default if stated else ",;\t|")
            delimiter, spaced = dialect.delimiter, dialect.skipinitialspace
        header = next(csv.reader([line], delimiter=delimiter, skipinitialspace=spaced))
        if layouts.form_of(layouts.renamed({n.strip().lower(): "" for n in header}, columns or {})):
            break
    else:
        if not text.strip():
            return
        first = text.lstrip().partition("\n")[0]
        raise ValueError(
            f"{path}, line 1: expected a header with {layouts.WANTED}, got {first!r:.80}. "
            "--columns maps other names to those."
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
    pyarrow, parquet = (extra(name, "Reading Parquet") for name in ("pyarrow", "pyarrow.parquet"))
    try:
        rows = parquet.read_table(pyarrow.BufferReader(_bytes(path))).to_pylist()
    except ValueError as error:
        raise ValueError(f"{path}: expected Parquet, got an error: {error}") from None
    return ((f"row {number}", row) for number, row in enumerate(rows, 1))


def _data_set(path: Path) -> Rows:
    """Read a folder or a hub's name, with an optional :CONFIG and @SPLIT. No code of it is run."""
    datasets = extra("datasets", f"{path} is no file, and reading a data set")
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
