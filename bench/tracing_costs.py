"""The tracing score's time, memory, index and exactness.

./run study tracing_costs [--parts time memory index exactness]

Each timed or measured call is the first in a new process.
"""

import argparse
import logging
import multiprocessing
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch

import gramtorch
import gramtorch.analysis.tracing
import gramtorch.job.api
from bench import corpus, measure, models, tracing_study
from bench.tracing import runs, tasks

QUERIES, K = 8, 10


def job(name: str, count: int, tokens: tuple[int, int], traces: bool) -> tuple[float, int]:
    """Return the seconds and the extra bytes of one call on random tokens."""
    logging.disable(logging.WARNING)
    if name == "small":
        model = models.with_adapter(corpus.small_model(torch.zeros(1, tokens[1]), steps=0))
    else:
        model = models.with_adapter(models.pretrained(name))
    docs = models.random_documents(model, count + QUERIES, tokens)
    for param in model.parameters():
        param.detach().sum()  # Weights that map their file become resident.
    call, start = gramtorch.trace if traces else gramtorch.top_k, time.perf_counter()
    peak, _ = measure.extra_bytes(lambda: call(model, docs[QUERIES:], docs[:QUERIES], K).values)
    return time.perf_counter() - start, peak


def anew(function: Callable[..., Any], *args: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *args).result()


def times(work: Path) -> None:
    for name, count, tokens, repeats in (
        (tasks.SMOL, 32, (16, 192), 3),
        (tasks.SMOL, 128, (16, 192), 1),
        (tasks.SMOL, 500, (8, 12), 1),
        (tasks.GPT2, 12, (1000, 1000), 1),
    ):
        pairs = [
            [anew(job, name, count, tokens, own) for own in (False, True)] for _ in range(repeats)
        ]
        step, trace = (statistics.median(pair[i][0] for pair in pairs) for i in (0, 1))
        peaks = " and ".join(f"{peak / 2**30:.2f}" for _, peak in pairs[0])
        line = f"{step:.1f} s for a step, {trace:.1f} s to trace: {trace / step:.2f}. {peaks} GiB"
        print(f"{name}, {count} documents of {tokens} tokens: {line}", flush=True)


def memory(work: Path) -> None:
    for tokens in 10, 1000:
        peaks = [
            anew(job, "small", count, (tokens, tokens), True)[1] >> 20 for count in (500, 5000)
        ]
        print(
            f"{tokens} tokens: {peaks[0]} MiB for 500 documents, {peaks[1]} for 5,000", flush=True
        )


def index(work: Path) -> None:
    for name, filler in ("facts", 900), ("many", 0):
        run = runs.tuned(tasks.PUBLISHED[name](), work / name)
        docs = run.encode(run.task.rows + tasks.PUBLISHED["many"]().rows[:filler])
        queries = run.encode(tracing_study.learned(run)[1], queries=True)[:QUERIES]
        with tempfile.TemporaryDirectory() as folder:
            built, passed = gramtorch.build_index(folder, run.model, docs, score="trace"), []
            sizes = {file.stem: file.stat().st_size for file in Path(folder).iterdir()}
            found = gramtorch.trace(run.model, built, queries, K, progress=passed.append)
            exact = gramtorch.gram(run.model, built, queries).T
        hits = (found.indices[:, :, None] == exact.topk(K).indices[:, None]).any(2)
        error = measure.relative_error(found.values, exact.gather(1, found.indices))
        fixed, again = sizes.pop("frozen"), sum(passed) - len(docs) - len(queries)
        print(
            f"{name}, {len(docs)} documents: {sum(sizes.values()) / len(docs) / 1000:.0f} KB each "
            f"and {fixed / 1e6:.0f} MB once. Recall {hits.float().mean():.3f}, error {error:.0e}, "
            f"{again} rescored for {len(queries)} queries.",
            flush=True,
        )


def exactness(work: Path) -> None:
    from tests.support.tracing import trace_gram

    for name in "facts", "prose":
        run = runs.tuned(tasks.PUBLISHED[name](), work / name)
        docs = run.encode(run.task.rows[:8])
        queries = run.encode(tracing_study.learned(run)[1][:4], queries=True)
        found = gramtorch.gram(run.model, docs, queries, score="trace")
        error = measure.relative_error(found, trace_gram(run.model, docs, queries)[:8, 8:])
        print(f"{run.task.model}: {error:.1e} from float64 autograd", flush=True)


PARTS = {"time": times, "memory": memory, "index": index, "exactness": exactness}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--work", type=Path, default=Path("build/tracing"))
    args = parser.parse_args()
    for part in args.parts:
        PARTS[part](args.work)


if __name__ == "__main__":
    main()
