"""The job past its budget: memory, time, many documents, two processes, and kills.

    python -m bench.scale [budget] [stream] [ranks] [kills] [errors] [estimate]

Each job is a new process. Its peak is resident memory above the model, mapped files included.
"""

import argparse
import json
import math
import multiprocessing
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, distributed

import gramtorch
from bench import corpus, measure, models
from gramtorch.job import planner

SMOL, GPT2 = "HuggingFaceTB/SmolLM2-135M", "distilbert/distilgpt2"


def work(
    folder: str, model: str, docs: int, queries: int = 0, tokens: int = 96, **options: Any
) -> None:
    network = models.with_adapter(models.pretrained(model))
    for param in network.parameters():
        param.data = param.data.clone()  # The weights are mapped, and would load during the job.
    drawn = models.random_documents(network, docs + queries, (tokens // 3, tokens))
    if "RANK" in os.environ:
        distributed.init_process_group("gloo")
        distributed.barrier()
    found: dict[str, Any] = {"done": 0}

    def run() -> None:
        Path(folder, "started").touch()
        start = time.perf_counter()
        found["gram"] = gramtorch.gram(
            network, drawn[:docs], drawn[docs:] or None, progress=count, **options
        )
        found["seconds"] = time.perf_counter() - start

    def count(documents: int) -> None:
        found["done"] += documents
        with Path(folder, "batches").open("a") as log:
            print(documents, file=log)

    found["peak"] = measure.extra_bytes(run)[0]
    if os.environ.get("RANK", "0") == "0":
        torch.save(found, Path(folder, "result"))


def start(folder: str, ranks: int = 0, threads: int | None = None, **job: Any) -> subprocess.Popen:
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    launcher = [*torchrun, f"--nproc-per-node={ranks}"] if ranks else []
    command = [
        sys.executable,
        *launcher,
        "-m",
        "bench.scale",
        "--work",
        json.dumps(job | {"folder": folder}),
    ]
    return subprocess.Popen(
        command, env=os.environ | ({"OMP_NUM_THREADS": str(threads)} if threads else {})
    )


def measured(**job: Any) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        if start(folder, **job).wait():
            raise SystemExit(f"The job failed: {job}")
        return torch.load(Path(folder, "result"))


def gap(found: Tensor, expected: Tensor) -> str:
    return f"{(found - expected).norm() / expected.norm():.0e}"


def row(*cells: Any) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def budget() -> None:
    row("model", "budget", "documents", "peak", "seconds", "in memory", "ratio", "difference")
    for model, size, mebibytes in (
        (SMOL, 19_537_920, 1024),
        (SMOL, 19_537_920, 512),
        (GPT2, 4_718_592, 256),
    ):
        job = {"model": model, "docs": math.ceil(8 * mebibytes * 2**20 / size)}
        small, whole = measured(memory=mebibytes * 2**20, **job), measured(memory="15GiB", **job)
        times = small["seconds"], whole["seconds"]
        peak, ratio = (
            f"{small['peak'] / 2**20 / mebibytes:.2f} budgets",
            f"{times[0] / times[1]:.2f}",
        )
        row(
            model,
            f"{mebibytes} MiB",
            job["docs"],
            peak,
            *(f"{t:.1f}" for t in times),
            ratio,
            gap(small["gram"], whole["gram"]),
        )


def stream() -> None:
    row("documents", "seconds", "peak")
    for docs in 100, 1000:
        found = measured(model=GPT2, docs=docs, queries=8, memory="1GiB")
        row(docs, f"{found['seconds']:.1f}", f"{found['peak'] / 2**20:.0f} MiB")


def ranks() -> None:
    row("documents", "queries", "one process", "two", "ratio", "difference")
    for docs, queries in (128, 0), (128, 4), (384, 0), (384, 4):
        one, two = (
            measured(model=SMOL, docs=docs, queries=queries, ranks=n, threads=1) for n in (0, 2)
        )
        times = one["seconds"], two["seconds"]
        row(
            docs,
            queries,
            *(f"{t:.1f}" for t in times),
            f"{times[0] / times[1]:.2f}",
            gap(two["gram"], one["gram"]),
        )


def kills(count: int = 20) -> None:
    """Each job gets SIGKILL at a uniform moment of an unbroken one's time, and then resumes."""
    torch.set_num_threads(1)  # A forked process cannot use its parent's thread pool.
    generator, outcomes = random.Random(0), []
    with tempfile.TemporaryDirectory() as home:
        network = corpus.small_model(torch.zeros(1, 96, dtype=torch.int64), steps=0)
        network.save_pretrained(f"{home}/model")
        job = {"model": f"{home}/model", "docs": 1100, "tokens": 24, "precond": "adam"}
        job["memory"] = "64MiB"

        def forked(folder: str) -> Any:
            Path(folder).mkdir(exist_ok=True)
            options = job | {"store": f"{folder}/store"}
            process = multiprocessing.get_context("fork").Process(
                None, work, None, [folder], options
            )
            process.start()
            return process

        forked(f"{home}/whole").join()
        whole = torch.load(f"{home}/whole/result")
        while len(outcomes) < count:
            with tempfile.TemporaryDirectory() as folder:
                process = forked(folder)
                while not Path(folder, "started").exists() and process.is_alive():
                    time.sleep(0.005)
                time.sleep(generator.uniform(0, whole["seconds"]))
                process.kill()
                process.join()
                if not Path(folder, "result").exists():
                    forked(folder).join()
                    batches = list(map(int, Path(folder, "batches").read_text().split()))
                    same = torch.equal(torch.load(Path(folder, "result"))["gram"], whole["gram"])
                    outcomes.append((same, sum(batches) - whole["done"], max(batches)))
    same, lost, largest = zip(*outcomes, strict=True)
    row("kills", "bit for bit the same", "most documents computed twice", "largest batch")
    row(count, sum(same), max(lost), max(largest))


def errors() -> None:
    network = models.with_adapter(models.pretrained(GPT2))
    docs = [{"input_ids": ids} for ids in corpus.token_windows(GPT2, 48)[:48]]
    precond = gramtorch.fit_preconditioner(network, docs, "adam")
    exact, apart = gramtorch.gram(network, docs, precond=precond), ~torch.eye(48, dtype=torch.bool)
    row("option", "relative error", "off the diagonal")
    for options in {"storage": "bfloat16"}, *({"project": 4**n} for n in (6, 7, 8)):
        with tempfile.TemporaryDirectory() as store:
            found = gramtorch.gram(network, docs, precond=precond, store=store, **options)
        row(options, gap(found, exact), gap(found[apart], exact[apart]))


def estimate() -> None:
    """The planner's model for Llama 3 8B at rank 16, and 1M documents of 512 tokens."""
    gradient, count = 41_943_040 * 4, 10**6
    docs = planner.Side(count, 512 * count, gradient * count)
    jobs = {
        "256 queries": planner.Load(docs, planner.Side(256, 512 * 256, gradient * 256), 8 * 10**9),
        "all pairs": planner.Load(docs, None, 8 * 10**9, stored=True),
        "all pairs, projected": planner.Load(
            docs._replace(nbytes=4 * 65536 * count), None, 8 * 10**9, projected=True
        ),
    }
    row("job", "GPUs", "plan", "memory", "disk", "hours")
    for (name, load), gpus in ((job, gpus) for job in jobs.items() for gpus in (8, 64)):
        room = planner.Room(45 * 10**9, 100 * 10**9, 10**14)
        plan = planner.choose(load._replace(ranks=gpus), room, planner.SPEEDS["cuda"])
        row(
            name,
            gpus,
            plan.keep,
            f"{plan.memory / 1e9:.0f} GB",
            f"{plan.disk / 1e12:.1f} TB",
            f"{plan.seconds / 3600:,.1f}",
        )


def main() -> None:
    parts = {part.__name__: part for part in (budget, stream, ranks, kills, errors, estimate)}
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--work", type=json.loads, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.work:
        work(**args.work)
    for name in () if args.work else args.parts:
        parts[name]()


if __name__ == "__main__":
    main()
