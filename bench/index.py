"""Times an index beside a pass over the corpus, and measures a sketched one's recall.

./run study index [--exact 2000] [--sketched 5000]

Each call is the first in a new process. An exact index is asked several times, since the
first calls after a build may find only a part of its files in the page cache.
"""

import argparse
import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch

import gramtorch
import gramtorch.job.diagonal
import gramtorch.job.indexing
from bench import corpus, measure, models

NAME, TOKENS, RANK, K = "distilbert/distilgpt2", 12, 8, 10
SKETCH = {"project": 31_488, "storage": "bfloat16"}


def once(work: str, count: int, folder: Path, queries: int) -> tuple[float, int, Any]:
    """Return the seconds, the peak of extra memory, and the result."""
    model = models.with_adapter(models.pretrained(NAME), RANK)
    rows = [{"input_ids": ids} for ids in corpus.token_windows(NAME, TOKENS).tolist()]
    docs, asked, done = rows[20 : 20 + count], rows[:queries], list[int]()
    assert len(docs) == count
    precond = folder.with_name("adam.safetensors")
    if not precond.exists():
        gramtorch.fit_preconditioner(model, docs[:200], "adam").save(precond)
    for param in model.parameters():
        param.detach().sum()  # Weights that map their file become resident.
    calls = {
        "pass": lambda: gramtorch.gram(model, docs, asked, precond=precond).tolist(),
        "diagonal": lambda: len(gramtorch.self_influence(model, docs, precond=precond)),
        "build": lambda: len(gramtorch.build_index(folder, model, docs, precond=precond)),
        "sketch": lambda: len(
            gramtorch.build_index(folder, model, docs, precond=precond, **SKETCH)
        ),
        "ask": lambda: [
            own.tolist()
            for own in gramtorch.top_k(
                model, gramtorch.Index(folder), asked, K, progress=done.append
            )
        ],
    }
    measure.reset_peak()
    before, start = measure.resident_bytes("VmRSS"), time.perf_counter()
    result = calls[work]()
    took = time.perf_counter() - start
    return took, measure.resident_bytes("VmHWM") - before, (result, sum(done) - count)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--exact", type=int, default=2000)
    parser.add_argument("--sketched", type=int, default=5000)
    args = parser.parse_args()
    print("| Work | documents | queries | s | extra MiB | |\n" + "|---" * 6 + "|")
    with tempfile.TemporaryDirectory() as home:

        def run(work: str, count: int, queries: int = 0, truth: Any = None) -> Any:
            folder, note = Path(home, str(count)), ""
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                took, peak, (result, passed) = process.submit(
                    once, work, count, folder, queries
                ).result()
            if work in ("build", "sketch"):
                note = (
                    f"{sum(f.stat().st_size for f in folder.iterdir()) / count / 1000:.1f} KB each"
                )
            if truth:
                values, indices = map(torch.tensor, result)
                scores = torch.tensor(truth).T[:queries]
                found = (indices[:, :, None] == scores.topk(K).indices[:, None]).any(2)
                error = measure.relative_error(values, scores.gather(1, indices))
                note = f"recall {found.float().mean():.3f}, error {error:.0e}, {passed} passes"
            print(
                f"| {work} | {count} | {queries} | {took:.1f} | {peak >> 20} | {note} |", flush=True
            )
            return result

        for count in args.exact // 10, args.exact:
            truth = run("pass", count, 10)
            run("build", count)
            run("ask", count, 10, truth)
            os.sync()
            for _ in range(3):
                run("ask", count, 10, truth)
            run("diagonal", count)
        if not args.sketched:
            return
        truth = run("pass", args.sketched, 20)
        run("sketch", args.sketched)
        for queries in 1, 20:
            run("ask", args.sketched, queries, truth)


if __name__ == "__main__":
    main()
