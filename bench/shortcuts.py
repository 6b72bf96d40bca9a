"""Times the job with each shortcut taken out in turn, and prints what each one saves.

    ./run study shortcuts [--models NAME ...] [--docs 12]

Adapters are fresh, and documents are chats with a shared system prompt, so that every shortcut
applies. The ways take turns, and each shows its least time and its least peak of memory.
"""

import argparse
import time
from collections.abc import Iterator
from contextlib import contextmanager
from unittest import mock

from torch import nn

import gramtorch
from bench import measure, models
from gramtorch.passes import route
from gramtorch.shortcuts import SHORTCUTS

MODELS = ["HuggingFaceTB/SmolLM2-135M", "distilbert/distilgpt2"]


@contextmanager
def without(name: str) -> Iterator[None]:
    with mock.patch.object(route, "SHORTCUTS", [own for own in SHORTCUTS if own.name != name]):
        yield


def run(model: nn.Module, docs: models.Docs, name: str) -> tuple[float, int]:
    """Return the seconds and the peak of extra memory of a job whose self-check is done."""
    with without(name), gramtorch.prepared(model):
        gramtorch.plan(model, docs)
        start = time.perf_counter()
        peak, _ = measure.extra_bytes(lambda: gramtorch.gram(model, docs))
        return time.perf_counter() - start, peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--docs", type=int, default=12)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--shared", type=int, default=24, help="the system prompt's tokens")
    parser.add_argument("--tokens", type=int, help="take plain texts of this length instead")
    parser.add_argument("--only", nargs="+", default=[own.name for own in SHORTCUTS])
    args = parser.parse_args()
    names = ["", *args.only]
    for name in args.models:
        model = models.with_adapter(models.pretrained(name))
        for pair in gramtorch.lora_pairs(model):
            nn.init.zeros_(pair.b)
        docs = models.random_chats(model, args.docs, args.shared)
        if args.tokens:
            docs = models.random_documents(model, args.docs, (args.tokens, args.tokens))
        runs = [[run(model, docs, own) for own in names] for _ in range(args.repeats)]
        best = [[min(own) for own in zip(*way, strict=True)] for way in zip(*runs, strict=True)]
        print(f"\n| {name}, {best[0][0]:.1f} s | time saved | memory saved |\n|---|---|---|")
        for own, (took, peak) in zip(names[1:], best[1:], strict=True):
            print(
                f"| {own} | {1 - best[0][0] / took:.1%} | {1 - best[0][1] / peak:.1%} |", flush=True
            )


if __name__ == "__main__":
    main()
