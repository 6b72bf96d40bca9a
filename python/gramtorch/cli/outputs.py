"""Files that the commands write. Their names are checked before the work, not after it."""

import csv
import io
import itertools
import json
import math
import os
import re
from collections.abc import Iterable, Sequence
from fractions import Fraction
from pathlib import Path
from typing import Any

from gramtorch.compat import extra
from gramtorch.data import values

TABLES = (".json", ".csv")
PAGES, DATA = (".html", ".htm"), (".jsonl", ".ndjson", ".json", ".parquet", ".csv", ".tsv", ".txt")
PLOTS = (".png", ".svg", ".pdf", ".jpg", ".jpeg", ".eps", ".ps", ".tif", ".tiff", ".webp")


def check(path: Path | None, overwrite: bool, *, table: bool = False) -> None:
    if path is None:
        return
    if path.is_dir():
        raise ValueError(f"{path}: expected a file name, got a folder")
    if path.exists() and not overwrite:
        raise ValueError(f"{path} exists. Choose another name, or pass --overwrite.")
    if not path.parent.is_dir():
        raise ValueError(f"{path}: the folder {path.parent} does not exist")
    if not os.access(path.parent, os.W_OK):
        raise ValueError(f"{path}: the folder {path.parent} cannot be written to")
    if table and not is_table(path):
        raise ValueError(f"{path}: expected a name that ends in .json or .csv")


def check_distinct(inputs: Iterable[Path], **written: Path | None) -> None:
    """Refuse to write over an input, or to write one file twice."""
    taken = {path.resolve(): "an input" for path in inputs}
    for name, path in written.items():
        if path is not None and taken.setdefault(path.resolve(), f"--{name}") != f"--{name}":
            raise ValueError(f"--{name}: expected a file of its own, got {taken[path.resolve()]}")


def check_ending(path: Path | None, overwrite: bool, endings: Sequence[str]) -> None:
    if path is not None and path.suffix.lower() not in endings:
        raise ValueError(f"{path}: expected a name that ends in one of {', '.join(endings)}")
    check(path, overwrite)


def count_of(top: str, documents: int) -> int:
    """Return how many documents --top stands for. A percentage is rounded up."""
    if not (found := re.fullmatch(r"\s*(?:(\d{1,12})|(\d{0,3}\.?\d{1,12})\s*%)\s*", top)):
        raise ValueError(f"--top: expected a number such as 10, or a share such as 2%, got {top!r}")
    count = int(found[1]) if found[1] else math.ceil(Fraction(found[2]) * documents / 100)
    if not 1 <= count <= documents:
        wanted = f"at most {documents}, the number of documents" if count else "at least 1"
        raise ValueError(f"--top: expected {wanted}, got {top}")
    return count


def check_rows(path: Path, rows: Iterable[Any]) -> None:
    """Refuse rows that the data file could not hold, such as an image's bytes in JSON."""
    rest = iter(rows)
    while some := list(itertools.islice(rest, 1024)):
        _encoded(path, some)


def write_rows(path: Path, rows: Sequence[Any], overwrite: bool) -> None:
    """Write rows as a data file, with the fields that they were read with."""
    from gramtorch.files.drafts import drafted

    with drafted(path, overwrite=overwrite) as draft:
        draft.write_bytes(_encoded(path, rows))


def _encoded(path: Path, rows: Sequence[Any]) -> bytes:
    ending, keys = path.suffix.lower(), dict.fromkeys(key for row in rows for key in row)
    try:
        if ending in (".json", ".jsonl", ".ndjson"):
            lines = [rows] if ending == ".json" else rows
            return "".join(json.dumps(o, default=values.plain) + "\n" for o in lines).encode()
        if ending == ".txt":
            if any([*row] != ["text"] or "\n" in row["text"] for row in rows):
                raise ValueError("it holds only texts of one line, with no other column")
            return "".join(row["text"] + "\n" for row in rows).encode()
        if (
            ending != ".parquet"
        ):  # A trainer reads these cells, so none is changed for a spreadsheet.
            writer = csv.writer(text := io.StringIO(), "excel" if ending == ".csv" else "excel-tab")
            writer.writerows([keys, *([_cell(row.get(key)) for key in keys] for row in rows)])
            return text.getvalue().encode()
        pyarrow, parquet = (extra(own, "Writing Parquet") for own in ("pyarrow", "pyarrow.parquet"))
        table = pyarrow.table({key: [row.get(key) for row in rows] for key in keys})
        parquet.write_table(table, file := io.BytesIO())
        return file.getvalue()
    except (TypeError, ValueError, NotImplementedError) as error:
        raise ValueError(
            f"{path}: these rows do not fit that kind of file: {error!s:.200}"
        ) from None


def _cell(value: Any) -> Any:
    nested = isinstance(value, dict | list | bytes)
    return json.dumps(value, ensure_ascii=False, default=values.plain) if nested else value


def is_table(path: Path) -> bool:
    return path.suffix.lower() in TABLES


def new_folder(chosen: Path | None, default: str) -> Path:
    """Return the name of an empty or absent folder, without making it."""
    if chosen is None:
        free = (f"{default}{f'-{n}' if n > 1 else ''}" for n in itertools.count(1))
        return next(folder for folder in map(Path, free) if not folder.exists())
    if chosen.exists() and any(chosen.iterdir()):
        raise ValueError(f"{chosen} is not empty. Choose a new folder.")
    return chosen


def write_table(
    path: Path, columns: Sequence[str], rows: Iterable[Sequence[Any]], overwrite: bool = True
) -> None:
    """Write CSV under a header, or a JSON array with an object per row."""
    from gramtorch.files.drafts import drafted

    with drafted(path, overwrite=overwrite) as draft:
        if path.suffix.lower() == ".json":
            draft.write_text(
                json.dumps([dict(zip(columns, r, strict=True)) for r in rows], indent=1)
            )
            return
        # The byte-order mark is how a spreadsheet knows UTF-8.
        with draft.open("w", encoding="utf-8-sig", errors="backslashreplace", newline="") as file:
            csv.writer(file).writerows(map(_inert, row) for row in itertools.chain([columns], rows))


def write_matrix(
    path: Path, rows: Sequence[str], cols: Sequence[str], gram: list[Any], overwrite: bool
) -> None:
    from gramtorch.files.drafts import drafted

    if path.suffix.lower() == ".csv":
        write_table(
            path,
            ["id", *cols],
            ([name, *own] for name, own in zip(rows, gram, strict=True)),
            overwrite,
        )
        return
    with drafted(path, overwrite=overwrite) as draft:
        draft.write_text(json.dumps({"rows": rows, "columns": cols, "gram": gram}))


def _inert(cell: Any) -> Any:
    """Put a quote before text that a spreadsheet would run as a formula."""
    if (
        isinstance(cell, str)
        and re.match(r"\s*[=+\-@]|[\t\r]", cell)
        and not re.fullmatch(r"-\d+", cell)
    ):
        return f"'{cell}"
    return cell
