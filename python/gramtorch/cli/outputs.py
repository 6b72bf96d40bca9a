"""Files that the commands write. Their names are checked before the work, not after it."""

import csv
import io
import itertools
import json
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

TABLES = (".json", ".csv")
PAGES, DATA = (".html", ".htm"), (".jsonl", ".json", ".parquet")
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


def check_ending(path: Path | None, overwrite: bool, endings: Sequence[str]) -> None:
    if path is not None and path.suffix.lower() not in endings:
        raise ValueError(f"{path}: expected a name that ends in one of {', '.join(endings)}")
    check(path, overwrite)


def check_top(top: int | None, documents: int) -> None:
    if top is not None and top > documents:
        raise ValueError(f"--top: expected at most {documents}, the number of documents, got {top}")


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
    try:
        if path.suffix.lower() != ".parquet":
            lines = [rows] if path.suffix.lower() == ".json" else rows
            return "".join(json.dumps(line) + "\n" for line in lines).encode()
        import pyarrow.parquet

        keys = dict.fromkeys(key for row in rows for key in row)
        table = pyarrow.table({key: [row.get(key) for row in rows] for key in keys})
        pyarrow.parquet.write_table(table, file := io.BytesIO())
        return file.getvalue()
    except (TypeError, ValueError, NotImplementedError) as error:
        raise ValueError(
            f"{path}: these rows do not fit that kind of file: {error!s:.200}"
        ) from None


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
    path: Path, rows: Sequence[str], cols: Sequence[str], values: list[Any], overwrite: bool
) -> None:
    from gramtorch.files.drafts import drafted

    if path.suffix.lower() == ".csv":
        write_table(
            path,
            ["id", *cols],
            ([name, *own] for name, own in zip(rows, values, strict=True)),
            overwrite,
        )
        return
    with drafted(path, overwrite=overwrite) as draft:
        draft.write_text(json.dumps({"rows": rows, "columns": cols, "gram": values}))


def _inert(cell: Any) -> Any:
    """Put a quote before text that a spreadsheet would run as a formula."""
    if (
        isinstance(cell, str)
        and re.match(r"\s*[=+\-@]|[\t\r]", cell)
        and not re.fullmatch(r"-\d+", cell)
    ):
        return f"'{cell}"
    return cell
