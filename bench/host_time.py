"""Times the host's part of a batch on the GPU's route, beside that of einsum hooks, with no GPU.

    ./run study host_time

The model has Llama 3 8B's layers at a tiny width, so torch's own kernels take next to no time.
Triton's launches are stubbed out. The time of a batch is that between two jobs of different sizes.
"""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from unittest import mock

import torch
from torch import nn

os.environ["TRITON_INTERPRET"] = "1"

import gramkernels
import gramtorch
from bench import models
from gramkernels.backends import trials
from gramkernels.backends.gpu import launch
from gramtorch.passes import budget
from gramtorch.passes.gradients import Gradients
from gramtorch.passes.route import candidate_routes
from gramtorch.preparation import opening

TOKENS, BATCHES = 8, 8


def _nothing(*arguments: object) -> None:
    """A mock would keep its arguments, and take longer."""


@contextmanager
def stubbed() -> Iterator[None]:
    """No kernel runs, so no result can be checked."""
    with (
        mock.patch.object(launch, "run", _nothing),
        mock.patch.object(launch, "half_operands", True),
        mock.patch.object(trials, "_problem", _nothing),
        mock.patch.object(Gradients, "finite", return_value=True),
        mock.patch.object(budget, "_CPU_BATCH_TOKENS", TOKENS),
        mock.patch.object(budget, "_LONG_JOB_BATCHES", 1000),
        mock.patch("gramtorch.job.sinks.check_range", _nothing),
        mock.patch.object(
            opening, "choose_route", lambda own, *_: next(candidate_routes(own, "causal"))
        ),
        gramkernels.use_backend("triton"),
    ):
        yield


def tiny_llama() -> nn.Module:
    with mock.patch.dict(models.SHAPES, tiny=("llama", (16, 8, 16, 32, 4, 2, 1), {})):
        return models.random_model("tiny", "cpu", rank=2)


def batch_seconds(job: Callable[[models.Docs], object], docs: models.Docs) -> list[float]:
    """Return the times of a job of one batch and of a longer one."""
    found = []
    for own in docs[:2], docs:
        start = time.perf_counter()
        job(own)
        found.append(time.perf_counter() - start)
    return found


def main() -> None:
    torch.set_num_threads(1)
    model = tiny_llama()
    docs = models.random_documents(model, 2 * (BATCHES + 1), (TOKENS // 2, TOKENS // 2))
    ways = {
        "gramtorch": partial(gramtorch.gram, model),
        "einsum hooks": partial(models.einsum_hooks, tiny_llama().bfloat16(), tokens=TOKENS),
    }
    with stubbed():
        runs = [[batch_seconds(job, docs) for job in ways.values()] for _ in range(9)]
    for name, (short, long) in zip(ways, torch.tensor(runs).amin(0).tolist(), strict=True):
        each = (long - short) / BATCHES
        print(f"{name}: {1e3 * each:.0f} ms a batch, and {1e3 * (short - each):.0f} ms a call")


if __name__ == "__main__":
    main()
