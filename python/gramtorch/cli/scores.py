"""Who gains and who loses from training on a subset."""

import re
from collections.abc import Sequence
from pathlib import Path

import torch
from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text
from torch import Tensor

from gramkernels import ridge_path
from gramtorch.cli import records, terminal
from gramtorch.cli.gramfile import GramFile

_SHOWN_PATH = [0.01, 0.1, 1, 10, 100, 1000]


def run(
    file: Path, subset: str, lambda0: float, top: int, docs: Path | None, plot: Path | None
) -> None:
    gram, facts = GramFile.load(file)
    if "queries" in facts:
        raise ValueError(
            f"{file}: expected a Gram of documents with themselves, got one with queries"
        )
    known = facts.get("docs", {})
    names = [name or "" for name in known.get("ids", [None] * len(gram))]
    if docs is not None:
        own = records.read(docs)
        if len(own) != len(gram) or known.get("sha256") not in (None, records.fingerprint(own)):
            raise ValueError(
                f"{docs}: expected the documents that {file} was made from, got others"
            )
        names = [_describe(record) for record in own]
    report(gram, parse_subset(subset, len(gram)), names, lambda0, top, plot)


def _describe(record: records.Record) -> str:
    return f"{record.id}: {record.text[:200]}" if record.id else record.text[:200]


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
) -> None:
    path = ridge_path(gram, [subset], [lambda0, *_SHOWN_PATH])[0]
    scores, members = path[0].tolist(), set(subset)
    ranked = sorted(set(range(len(gram))) - members, key=lambda i: (-scores[i], i))
    gains = [i for i in ranked if scores[i] >= 0][:top]
    losses = [i for i in reversed(ranked) if scores[i] < 0][:top]

    console = Console()
    terminal.say(f"Ridge scores at λ₀ = {lambda0:g}. Positive: training lowers that loss.")
    for title, chosen in ("Trained on", subset[:top]), ("Gain most", gains), ("Lose most", losses):
        table = _table(
            title, "score", Column("", no_wrap=True, max_width=max(console.width - 26, 20))
        )
        for i in chosen:
            table.add_row(str(i), f"{scores[i]:+.4g}", Text(terminal.visible(names[i])))
        console.print(table if chosen else f"\n{title}: no document outside the subset")
    shown = gains[:5] + losses[:3] or subset[:5]
    table = _table("The path: scores at each λ₀", *(f"{value:g}" for value in _SHOWN_PATH))
    for i in shown:
        table.add_row(str(i), *(f"{score:+.2e}" for score in path[1:, i].tolist()))
    console.print(table)

    if plot is not None:
        from gramtorch.cli import plots

        lambdas = torch.logspace(-3, 3, 49)
        curves = ridge_path(gram, [subset], lambdas)[0]
        plots.path(plot, lambdas, curves, ranked, {i: names[i] for i in shown}, lambda0)
        terminal.say(f"Saved a plot of the path to {plot}")


def _table(title: str, *columns: str | Column) -> Table:
    own = [
        Column(c, justify="right", no_wrap=True) if isinstance(c, str) else c
        for c in ("doc", *columns)
    ]
    style = {"title_justify": "left", "title_style": "bold", "min_width": len(title)}
    return Table(*own, title=f"\n{title}", box=box.SIMPLE_HEAD, show_edge=False, **style)  # type: ignore[arg-type]
