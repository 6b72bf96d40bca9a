"""Plants behaviours by fine-tuning, and has each method look for the rows that taught them.

./run study tracing_study [--tasks NAME ...] [--methods NAME ...] [--retrain NAME ...]

Only outputs that the model gives after the training, and did not give before, are traced. Models
and scores are kept in --work, so a second call goes on where the first one stopped.
"""

import argparse
import json
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from bench.tracing import rivals, runs, tasks

TASKS = tasks.PUBLISHED | tasks.TUNING


def kept(file: Path, make: Callable[[], Any]) -> Any:
    if not file.exists():
        file.write_text(json.dumps(make()))
    return json.loads(file.read_text())


def learned(run: runs.Tuned) -> tuple[list[tasks.Probe], list[tasks.Row]]:
    pairs = kept(run.folder / "learned.json", run.learned)
    return [tasks.Probe(*probe) for probe, _ in pairs], [row for _, row in pairs]


def scores(run: runs.Tuned, method: str) -> Tensor | None:
    def make() -> Any:
        found = rivals.METHODS[method](run, learned(run)[1])
        return None if found is None else found.tolist()

    found = kept(run.folder / f"{method}.json", make)
    return None if found is None else torch.tensor(found)


def quality(run: runs.Tuned, table: Tensor) -> tuple[float, float]:
    """Return how often a source comes first, and the recall at the number of sources."""
    firsts, recalls = [], []
    for probe, column in zip(learned(run)[0], table.T, strict=True):
        sources, order = run.task.sources(probe), column.argsort(descending=True, stable=True)
        firsts.append(int(order[0]) in sources)
        recalls.append(len({*order[: len(sources)].tolist()} & {*sources}) / len(sources))
    return statistics.mean(firsts), statistics.mean(recalls)


def compare(names: list[str], methods: list[str], work: Path) -> None:
    print(f"| Task | Documents | Learned | {' | '.join(methods)} |\n" + "|---" * (3 + len(methods)))
    firsts: dict[str, list[float]] = {method: [] for method in methods}
    for name in names:
        run, cells = runs.tuned(TASKS[name](), work / name), []
        count = len(learned(run)[0])
        if count < len(run.task.probes) / 4:
            raise SystemExit(f"{name}: the model has learned only {count} of the outputs")
        for method in methods:
            found = (table := scores(run, method)) is not None and quality(run, table)
            cells.append("{:.2f} / {:.2f}".format(*found) if found else "")
            firsts[method] += found[:1] if found else ()
        sizes = f"{len(run.task.rows)} | {count} of {len(run.task.probes)}"
        print(f"| {name} | {sizes} | {' | '.join(cells)} |", flush=True)
    means = (f"{statistics.mean(own):.2f}" if own else "" for own in firsts.values())
    print(f"| Mean of first | | | {' | '.join(means)} |")


def retrain(name: str, work: Path) -> None:
    """Train again without the rows that a method lists for each behaviour's pooled queries."""
    run = runs.tuned(TASKS[name](), work / name)
    probes = learned(run)[0]
    for method in "trace", "BM25":
        table, gone = scores(run, method), set()
        for probe in {own.cause: own for own in probes}.values():
            pooled = table[:, [own.cause == probe.cause for own in probes]].mean(1)
            gone.update(pooled.topk(len(run.task.sources(probe))).indices.tolist())
        rows = [row for i, row in enumerate(run.task.rows) if i not in gone]
        again = runs.tuned(run.task._replace(rows=rows), work / f"{name} without {method}")
        left = sum(again.output(probe) is not None for probe in probes)
        print(f"{name}, without {len(gone)} rows of {method}: {left} of {len(probes)} outputs stay")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--tasks", nargs="*", choices=TASKS, default=list(tasks.PUBLISHED))
    parser.add_argument("--methods", nargs="+", choices=rivals.METHODS, default=[*rivals.METHODS])
    parser.add_argument("--retrain", nargs="*", choices=TASKS, default=["backdoor", "mislabelled"])
    parser.add_argument("--work", type=Path, default=Path("build/tracing"))
    args = parser.parse_args()
    compare(args.tasks, args.methods, args.work)
    for name in args.retrain:
        retrain(name, args.work)


if __name__ == "__main__":
    main()
