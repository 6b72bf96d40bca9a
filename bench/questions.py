"""Times questions to an index inside `prepared`, a report, and the command, beside their floors.

    ./run study questions [--docs 32] [--tokens 16 192] [--model NAME] [--parts step report]

The plain pass is one forward and one backward pass of the query, in stock torch.
"""

import argparse
import json
import logging
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

from torch import nn

import gramtorch.analysis.tokens
from bench import models
from bench.measure import seconds
from gramtorch.passes.route import Route

LOADING = "import sys, gramtorch; gramtorch.load_checkpoint(sys.argv[1]).tokenizer"


def read(folder: Path) -> None:
    buffer = bytearray(1 << 20)
    for path in folder.glob("features*"):
        with path.open("rb", buffering=0) as file:
            while file.readinto(buffer):
                pass


def in_passes(work: Callable[[], object]) -> tuple[float, float]:
    """Return the seconds of some work, and those of them in passes over real documents."""
    spent = [0.0]

    def timed(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        start = time.perf_counter()
        try:
            return function(*args, **kwargs)
        finally:
            spent[0] += (time.perf_counter() - start) * (kwargs.get("only") is None)

    run, forward = Route.run, gramtorch.analysis.tokens._by_label
    with (
        mock.patch.object(Route, "run", lambda *a, **k: timed(run, *a, **k)),
        mock.patch("gramtorch.analysis.tokens._by_label", lambda *a: timed(list, forward(*a))),
    ):
        start = time.perf_counter()
        work()
        return time.perf_counter() - start, spent[0]


def ask(
    model: nn.Module, docs: models.Docs, queries: models.Docs, folder: Path, score: str
) -> None:
    plain = seconds(partial(models.plain_passes, model, queries[:1], 1000), least=5)
    index = gramtorch.build_index(folder, model, docs, score=score)
    question = partial(gramtorch.top_k, model, index, queries[:1], 5)
    alone, reading = seconds(question, least=1), seconds(partial(read, folder))
    with gramtorch.prepared(model):
        later, done = seconds(question, least=5), list[int]()
        question(progress=done.append)
    again = sum(done) - len(docs) - 1
    rescoring = 0.0
    if again:
        with gramtorch.prepared(model):
            question()
            rescoring = max(in_passes(question)[1] - plain, 0)
    print(
        f"{score}: {alone:.2f} s alone, {later:.3f} s later. The plain pass takes {plain:.3f}, a "
        f"read {reading:.3f}, and {again} more passes {rescoring:.3f}: "
        f"{later / plain:.2f} of the pass, {later / (plain + reading + rescoring):.2f} of all three"
    )


def command(model: Any, docs: models.Docs, queries: models.Docs, home: Path) -> None:
    model.save_pretrained(home / "model")
    for name, rows in ("docs", docs), ("q", queries[:1]):
        (home / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))

    def run(*words: str) -> None:
        subprocess.run([sys.executable, *words], cwd=home, check=True, capture_output=True)

    loading = seconds(partial(run, "-c", LOADING, "model"), least=2)
    for score in "step", "trace":
        run(
            "-m",
            "gramtorch",
            "index",
            "model",
            "docs.jsonl",
            "--out",
            f"{score}2",
            "--score",
            score,
        )
        words = "-m", "gramtorch", "query", "model", f"{score}2", "--queries", "q.jsonl"
        took = seconds(partial(run, *words), least=2)
        print(f"query, {score}: {took:.1f} s, of which importing and loading take {loading:.1f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--docs", type=int, default=32)
    parser.add_argument("--tokens", type=int, nargs=2, default=(16, 192))
    parser.add_argument("--parts", nargs="+", default=["step", "trace", "report", "command"])
    args = parser.parse_args()
    logging.disable(logging.WARNING)
    model = models.with_adapter(models.pretrained(args.model), args.rank)
    docs = models.random_documents(model, args.docs, tuple(args.tokens))
    queries = [{"input_ids": doc["input_ids"][:24]} for doc in docs[:4]]
    with tempfile.TemporaryDirectory() as home:
        for score in sorted({"step", "trace"} & {*args.parts}):
            ask(model, docs, queries, Path(home, score), score)
        if "report" in args.parts:
            took, passes = in_passes(partial(gramtorch.explain, model, docs, queries, None))
            print(f"report: {took:.1f} s, {took / passes:.2f} of its passes")
        if "command" in args.parts:
            command(model, docs, queries, Path(home))


if __name__ == "__main__":
    main()
