"""Who gains and who loses from training on a subset."""

import csv
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text
from torch import Tensor

import gramtorch
from gramtorch.analysis.text import visible
from gramtorch.cli import outputs, records, terminal
from gramtorch.data.encoding import Encoding
from gramtorch.files.gramfile import GramFile
from gramtorch.scores.ridge import RidgePath

_SHOWN_PATH = [0.01, 0.1, 1, 10, 100, 1000]


#: The values of --subset and --ids.
Wanted = tuple[str | None, str | None]


def run(
    file: Path,
    wanted: Wanted,
    lambda0: float,
    top: int,
    docs: Path | None,
    queries: Path | None,
    plot: Path | None,
    out: Path | None,
) -> None:
    gram, facts = GramFile.load(file)
    if "queries" in facts:
        raise ValueError(
            f"{file}: expected a Gram of documents with themselves, got one with queries"
        )
    ids, names = _labels(file, facts, len(gram), docs)
    subset, cross = select(wanted, ids), None
    if queries is not None:
        cross, others = GramFile.load(queries)
        _check_alike(file, facts, queries, others)
        if len(cross) != len(gram):
            raise ValueError(f"{queries}: expected {len(gram)} rows, like {file}, got {len(cross)}")
        ids = names = records.ids_of(others.get("queries", {}).get("ids", [None] * cross.shape[1]))
    scores = report(gram, subset, names, lambda0, top, plot, cross)
    save(out, ids, subset if cross is None else [], "score", scores)


def draw(file: Path, docs: Path | None, out: Path, overwrite: bool) -> None:
    gram, facts = GramFile.load(file)
    ids, names = _labels(file, facts, len(gram), docs)
    queries = None
    if "queries" in facts:
        queries = records.ids_of(facts["queries"].get("ids", [None] * gram.shape[1]))
    labels = [name or own for own, name in zip(ids, names, strict=True)]
    gramtorch.heat_map(gram, labels, queries).save(out, overwrite=overwrite)
    terminal.say(f"Saved the heat map to {out}")


def _labels(file: Path, facts: Any, count: int, docs: Path | None) -> tuple[list[str], list[str]]:
    """Return the ids of a Gram file's documents, and what to show for each."""
    known = facts.get("docs", {})
    if docs is None:
        ids = known.get("ids", [None] * count)
        return records.ids_of(ids), [name or "" for name in ids]
    own = records.read(docs, Encoding(columns=tuple(facts.get("columns", {}).items())))
    if len(own) != count or known.get("sha256") not in (None, records.fingerprint(own)):
        raise ValueError(f"{docs}: expected the documents that {file} was made from, got others")
    return records.ids_of(record.id for record in own), list(map(describe, own))


def _check_alike(file: Path, facts: Any, other: Path, theirs: Any) -> None:
    """Refuse a Gram with queries that has other documents, weights or options."""
    if theirs and "queries" not in theirs:
        raise ValueError(f"{other}: expected a Gram with queries, got one without")
    names = (facts.keys() & theirs.keys()) - {"gramkernels", "backend", "query_loss_on"}
    names |= {"checkpoints"} if facts and theirs else set()
    if odd := sorted(name for name in names if facts.get(name) != theirs.get(name)):
        raise ValueError(f"{other}: expected the same {odd[0]} as in {file}, got another")


def describe(record: records.Record) -> str:
    return f"{record.id}: {record.text[:200]}" if record.id else record.text[:200]


def select(wanted: Wanted, ids: Sequence[str]) -> list[int]:
    positions, names = wanted
    if (positions is None) == (names is None):
        raise ValueError("expected exactly one of --subset and --ids")
    if positions is not None:
        return parse_subset(positions, len(ids))
    chosen = [name.strip() for name in next(csv.reader([names or " "], skipinitialspace=True))]
    counts = Counter(ids)
    for name in chosen:
        if counts[name] != 1:
            raise ValueError(
                f"--ids: expected one document with the id {name!r}, got {counts[name]}"
            )
    return list(dict.fromkeys(map(ids.index, chosen)))


def parse_subset(text: str, size: int) -> list[int]:
    members: list[int] = []
    for part in re.split(r"[,\s]+", text.strip(", ")):
        match = re.fullmatch(r"(\d+)(?:-(\d+))?", part)
        first, last = (int(match[1]), int(match[2] or match[1])) if match else (0, -1)
        if not first <= last < size:
            raise ValueError(
                f"--subset: expected numbers or ranges from 0 to {size - 1}, like 0,3,5-8, "
                f"got {part!r}"
            )
        members += range(first, last + 1)
    return list(dict.fromkeys(members))


def report(
    gram: Tensor,
    subset: list[int],
    names: Sequence[str],
    lambda0: float,
    top: int,
    plot: Path | None,
    queries: Tensor | None = None,
) -> list[float]:
    """Show the scores of the documents, or of the columns of `queries`, and return them."""
    path = RidgePath([lambda0, *_SHOWN_PATH])(gram, [subset], queries)[0]
    members, subset = subset, subset if queries is None else []
    scores: list[float] = path[0].tolist()
    terminal.say(f"Ridge scores at λ₀ = {lambda0:g}. Positive: training lowers that loss.")
    gains, losses = show(scores, subset, names, top, "score", gain=1)
    shown = gains[:5] + losses[:3] or subset[:5]
    steps = table("The path: scores at each λ₀", "doc", *(f"{value:g}" for value in _SHOWN_PATH))
    for i in shown:
        steps.add_row(str(i), *(f"{score:+.2e}" for score in path[1:, i].tolist()))
    Console().print(steps)

    if plot is not None:
        from gramtorch.cli import plots

        lambdas = torch.logspace(-3, 3, 49)
        curves = RidgePath(lambdas)(gram, [members], queries)[0]
        others = sorted(set(range(len(scores))) - set(subset), key=scores.__getitem__)
        plots.path(plot, lambdas, curves, others, {i: names[i] for i in shown}, lambda0)
        terminal.say(f"Saved a plot of the path to {plot}")
    return scores


def show(
    values: Sequence[float], subset: list[int], names: Sequence[str], top: int, unit: str, gain: int
) -> tuple[list[int], list[int]]:
    """List, and return, who gains most and who loses most. `gain` is the sign of a gain."""
    ranked = sorted(set(range(len(values))) - set(subset), key=lambda i: (-gain * values[i], i))
    gains = [i for i in ranked if gain * values[i] >= 0][:top]
    losses = [i for i in reversed(ranked) if gain * values[i] < 0][:top]
    console = Console()
    for title, chosen in ("Trained on", subset[:top]), ("Gain most", gains), ("Lose most", losses):
        listing = table(
            title, "doc", unit, Column("", no_wrap=True, max_width=max(console.width - 26, 20))
        )
        for i in chosen:
            listing.add_row(str(i), f"{values[i]:+.4g}", Text(visible(names[i])))
        if chosen or title != "Trained on":
            console.print(listing if chosen else f"\n{title}: no document outside the subset")
    return gains, losses


def save(
    out: Path | None, ids: Sequence[str], subset: list[int], unit: str, values: list[float]
) -> None:
    if out is not None:
        members = set(subset)
        rows = ((i, ids[i], i in members, value) for i, value in enumerate(values))
        outputs.write_table(out, ["doc", "id", "in_subset", unit], rows)
        terminal.say(f"Saved every document's {unit} to {out}")


def table(title: str, *columns: str | Column) -> Table:
    own = [Column(c, justify="right", no_wrap=True) if isinstance(c, str) else c for c in columns]
    style: Any = {"title_justify": "left", "title_style": "bold", "min_width": len(title)}
    return Table(
        *own, title=f"\n{title}" if title else None, box=box.SIMPLE_HEAD, show_edge=False, **style
    )
