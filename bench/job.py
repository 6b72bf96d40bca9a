"""Times the whole job beside the other ways to the same Gram, and prints a table.

    ./run peers [--docs 32 256] [--model NAME] [--ways loop opacus ...] [--shared 24] [--save]

Each timing is the first call in a new process. The ways take turns, and each shows its median.
"""

import argparse
import importlib.util
import logging
import multiprocessing
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any

import torch
from torch import nn

import gramtorch.job.api
from bench import measure, models, peers
from bench.models import Docs
from gramkernels.backends import blas
from gramkernels.layers import matmul
from gramtorch.models import structure


def ours(model: nn.Module, docs: Docs, precond: str = "identity") -> peers.Job:
    return partial(gramtorch.gram, model, docs, precond=precond)


def on_mkl(way: Callable[[nn.Module, Docs], Any], model: nn.Module, docs: Docs) -> Any:
    blas.ONEDNN, blas.OWN_ISAS = False, set()
    return way(model, docs)


def with_fresh_adapter(model: nn.Module, docs: Docs) -> peers.Job:
    for pair in gramtorch.lora_pairs(model):
        nn.init.zeros_(pair.b)
    return ours(model, docs)


def token_scores(model: nn.Module, docs: Docs) -> peers.Job:
    return lambda: torch.cat(gramtorch.token_scores(model, docs, docs[0]))


def in_bfloat16(model: nn.Module, docs: Docs) -> peers.Job:
    return torch.autocast("cpu", torch.bfloat16)(ours(model, docs))


def fitted_ekfac(model: nn.Module, docs: Docs) -> peers.Job:
    precond = gramtorch.fit_preconditioner(model, docs, "ekfac")
    return partial(gramtorch.gram, model, docs, precond=precond)


def matmuls(model: nn.Module, docs: Docs) -> Callable[[], None]:
    """The floor: each frozen weight's two products, on 768 tokens at a time."""
    layers = [m for m in model.modules() if structure.is_linear(m) and not m.weight.requires_grad]
    weights = [part for layer in layers for part in layer.weight.detach().split(4096)]
    tokens = sum(len(doc["input_ids"]) for doc in docs)
    rows = {size: torch.randn(768, size) for weight in weights for size in weight.shape}

    def run() -> None:
        for start in range(0, tokens, 768):
            for weight in weights:
                matmul.linear(rows[weight.shape[1]][: tokens - start], weight)
                matmul.linear(rows[weight.shape[0]][: tokens - start], weight.T)

    return run


PEERS = "opacus", "bergson", "dattri_llm", "kronfluence"
# way: (how to set it up, the way whose Gram it must equal)
WAYS: dict[str, tuple[Callable[[nn.Module, Docs], Any], str | None]] = {
    "gramtorch": (ours, "loop"),
    "loop": (lambda model, docs: partial(models.loop, model, docs), None),
    **{name: (getattr(peers, name), "loop") for name in PEERS[:3]},
    "matmuls": (matmuls, None),
    "mkl_matmuls": (partial(on_mkl, matmuls), None),
    "on_mkl": (partial(on_mkl, ours), "loop"),
    "fresh": (with_fresh_adapter, None),
    "token_scores": (token_scores, None),
    "8_queries": (lambda model, docs: partial(gramtorch.gram, model, docs, docs[:8]), "opacus_8"),
    "opacus_8": (lambda model, docs: peers.opacus(model, docs, docs[:8]), None),
    "bfloat16": (in_bfloat16, "loop"),
    **{kind: (partial(ours, precond=kind), None) for kind in ("adam", "muon", "riemannion")},
    "fitted_ekfac": (fitted_ekfac, None),
    "ekfac": (partial(ours, precond="ekfac"), None),
    "kronfluence": (peers.kronfluence, "ekfac"),
}


def once(way: str, name: str, count: int, shared: int) -> tuple[float, int, Any]:
    """Return the seconds, the peak of memory above the loaded model's, and the result."""
    logging.disable(logging.INFO)
    if name in models.SHAPES:
        model = models.random_model(name, "cpu", torch.float32)
    else:
        model = models.with_adapter(models.pretrained(name))
    docs = models.random_documents(model, count, (16, 192))
    job = WAYS[way][0](model, models.random_chats(model, count, shared) if shared else docs)
    for param in model.parameters():
        param.detach().sum()  # Weights that map their file become resident.
    took = 0.0

    def timed() -> Any:
        nonlocal took
        start, result = time.perf_counter(), job()
        took = time.perf_counter() - start
        return result

    peak, gram = measure.extra_bytes(timed)
    return took, peak, None if gram is None else gram.tolist()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help="or a shape")
    parser.add_argument("--shared", type=int, default=0, help="take chats with this long a prefix")
    parser.add_argument("--save", action="store_true", help="write to bench/results")
    parser.add_argument("--docs", type=int, nargs="+", default=[32])
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=list(WAYS))
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    ways = [way for way in args.ways if way not in PEERS or importlib.util.find_spec(way)]
    for count in args.docs:
        runs: dict[str, list[Any]] = {way: [] for way in ways}
        for way in ways * args.repeats:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                runs[way].append(process.submit(once, way, args.model, count, args.shared).result())
        unit = statistics.median(run[0] for run in runs[ways[0]])
        title = f"{args.model.split('/')[-1]}, {count} "
        title += f"chats, {args.shared} shared tokens" if args.shared else "documents"
        print(f"\n| {title} | s | range | × {ways[0]} | extra GiB | error |")
        saved = {}
        print("|---" * 6 + "|")
        for way, own in runs.items():
            times, peaks, grams = zip(*own, strict=True)
            took, error, other = statistics.median(times), "", WAYS[way][1]
            truth = runs.get("opacus" if other == "loop" and other not in runs else other or "")
            if truth:
                gap = measure.relative_error(torch.tensor(grams[0]), torch.tensor(truth[0][2]))
                error = f"{gap:.1e}"
            spread, peak = f"{min(times):.1f}–{max(times):.1f}", max(peaks) / 2**30
            print(f"| {way} | {took:.1f} | {spread} | {took / unit:.2f} | {peak:.2f} | {error} |")
            saved[way] = {"seconds": round(took, 2), "extra GiB": round(peak, 2)}
        if args.save:
            measure.save("job", f"{title}: {ways[0]}", saved)


if __name__ == "__main__":
    main()
