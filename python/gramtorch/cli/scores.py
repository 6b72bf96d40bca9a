"""Who gains and who loses from training on a subset."""

import csv
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import torch
from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text
from torch import Tensor

from gramkernels import ridge_path
from gramtorch.cli import outputs, records, terminal
from gramtorch.files.gramfile import GramFile

_SHOWN_PATH = [0.01, 0.1, 1, 10, 100, 1000]


#: The values of --subset and --ids.
Wanted = tuple[str | None, str | None]


def run(
    file: Path,
    wanted: Wanted,
    lambda0: float,
    top: int,
    docs: Path | None,
    plot: Path | None,
    out: Path | None,
) -> None:
    gram, facts = GramFile.load(file)
    if "queries" in facts:
        raise ValueError(
            f"{file}: expected a Gram of documents with themselves, got one with queries"
        )
    known = facts.get("docs", {})
    ids = known.get("ids", [None] * len(gram))
    names = [name or "" for name in ids]
    if docs is not None:
        own = records.read(docs)
        if len(own) != len(gram) or known.get("sha256") not in (None, records.fingerprint(own)):
            raise ValueError(
                f"{docs}: expected the documents that {file} was made from, got others"
            )
        ids, names = [record.id for record in own], list(map(describe, own))
    subset = select(wanted, records.ids_of(ids))
    scores = report(gram, subset, names, lambda0, top, plot)
    save(out, records.ids_of(ids), subset, "score", scores)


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
) -> list[float]:
    path = ridge_path(gram, [subset], [lambda0, *_SHOWN_PATH])[0]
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
        curves = ridge_path(gram, [subset], lambdas)[0]
        others = sorted(set(range(len(gram))) - set(subset), key=scores.__getitem__)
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
            listing.add_row(str(i), f"{values[i]:+.4g}", Text(terminal.visible(names[i])))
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
    style = {"title_justify": "left", "title_style": "bold", "min_width": len(title)}
    return Table(*own, title=f"\n{title}", box=box.SIMPLE_HEAD, show_edge=False, **style)  # type: ignore[arg-type]
