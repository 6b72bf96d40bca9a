"""Checks and times the library on a GPU, with no network or install.

    python bench/gpu_report.py [--out gpu-report.json] [--sections job ops] [--pretrained FOLDER]

With --toy it rehearses every step at a tiny size, in Triton's interpreter if there is no GPU.
The JSON is rewritten after each row. The exit status is 1 unless every row ran, was right,
and was at least as fast as each of its baselines.
"""

import argparse
import itertools
import json
import os
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import asdict, replace
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any

import torch

ROOT = Path(__file__).resolve().parents[1]
sys.path[:1] = [str(ROOT), str(ROOT / "python")]
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
if DEVICE == "cpu":
    os.environ["TRITON_INTERPRET"] = "1"

import triton  # noqa: E402

import gramkernels  # noqa: E402
import gramtorch  # noqa: E402
from bench import baselines, gpu_job, models  # noqa: E402
from bench.configurations import Call, configurations, lora_gram  # noqa: E402
from bench.inputs import Layer, Shape, adapter_pairs  # noqa: E402
from bench.measure import Ceilings, relative_error, seconds  # noqa: E402
from gramkernels.backends.gpu import launch  # noqa: E402

Row = dict[str, Any]
Steps = Iterator[tuple[str, Callable[[], Row]]]

SECTIONS = "job", "pretrained", "ops", "gram", "ridge", "optimizer", "values"
JOBS = [gpu_job.Case("Gemma 3 1B", 512, 128, 8192), gpu_job.Case("Llama 3 8B", 128, 32, 3072)]
WAYS = {"bfloat16": gpu_job.in_bfloat16, "tracing": gpu_job.tracing, "float32": gpu_job.in_float32}
TIMED = [
    Shape(256, 4096, 4096, 512),
    Shape(128, 4096, 14336, (64, 2048)),
    Shape(1024, 1152, 6912, (16, 192)),
    Shape(64, 4096, 4096, 1024, rank=64),
    Shape(32, 576, 1536, (16, 192)),
    Shape(8, 1001, 3003, 100, rank=8),
]
TOY = Shape(18, 32, 48, (2, 9))


def checked(call: Call, layer: Layer) -> Row:
    result = call(layer)
    error = relative_error(result, call(layer.double()))
    tolerance = 1e-5 if layer.x.dtype == torch.float32 else 1e-2
    return {"error": error, "ok": error <= tolerance and torch.equal(result, call(layer))}


class Report:
    """Each section yields the names of its rows, with the functions that measure them."""

    def __init__(self, toy: bool, pretrained_model: str | None) -> None:
        self.toy, self._pretrained = toy, pretrained_model
        self.time = partial(seconds, budget=0, least=1) if toy else partial(seconds, budget=0.1)

    @cached_property
    def ceilings(self) -> Ceilings:
        sizes = (32, 4096) if self.toy else (8192, 1 << 31)
        return Ceilings.measure(DEVICE, torch.bfloat16, *sizes)

    def job(self) -> Steps:
        for case in [gpu_job.Case("toy", 3, 3, 16, (3, 9))] if self.toy else JOBS:
            model = cache(partial(models.random_model, case.shape, DEVICE))
            for name, way in WAYS.items():
                yield f"{case.shape}, {name}", lambda w=way, m=model, c=case: w(m(), c)
            model.cache_clear()

    def pretrained(self) -> Steps:
        if self._pretrained:
            name = Path(self._pretrained).name
            yield name, partial(gpu_job.on_real_text, self._pretrained, DEVICE)

    def ops(self) -> Steps:
        for shape in [TOY] if self.toy else TIMED:
            yield str(shape), partial(self._op, shape)

    def gram(self) -> Steps:
        large = [(1024, 0, 1 << 22), (128, 0, 1 << 24), (32, 8, 1 << 25)]
        for rows, cols, width in [(5, 0, 64)] if self.toy else large:
            yield f"{rows} by {cols or rows}, {width} wide", partial(self._gram, rows, cols, width)

    def ridge(self) -> Steps:
        large = [(1024, 96, 32), (4096, 512, 64), (4096, 256, 128), (1501, 40, 203)]
        for docs, count, size in [(9, 2, 4)] if self.toy else large:
            yield f"N{docs}-K{count}-S{size}-L13", partial(self._ridge, docs, count, size)

    def optimizer(self) -> Steps:
        for rank in [2] if self.toy else [16, 32, 64]:
            yield f"Riemannion, rank {rank}", partial(self._riemannion, rank)

    def values(self) -> Steps:
        for name, call, shape, dtype in itertools.islice(configurations(), 1 if self.toy else None):
            shape = replace(TOY, docs=3) if self.toy else shape
            yield f"{name} {shape} {dtype}", partial(checked, call, shape.layer(dtype, DEVICE))

    def _op(self, shape: Shape) -> Row:
        layer = shape.layer(torch.bfloat16, DEVICE)
        row, ours = checked(lora_gram, layer), self.time(lambda: lora_gram(layer))
        args = *baselines.padded(layer), layer.a, layer.b, *layer.precond
        torch.compiler.reset()
        backend = "aot_eager" if self.toy else "inductor"
        compiled = torch.compile(baselines.lora_einsum, dynamic=False, backend=backend)
        return row | {
            "ms": 1e3 * ours,
            "times_einsum": self.time(lambda: baselines.lora_einsum(*args)) / ours,
            "times_compiled": self.time(lambda: compiled(*args)) / ours,
            "share_of_roofline": self.ceilings.lora_floor(layer, panels=True) / ours,
        }

    def _gram(self, rows: int, cols: int, width: int) -> Row:
        """Features with a common part, so that rounding toward zero would add up."""
        f = torch.randn(rows, width, device=DEVICE).add_(0.5)
        g = f[:cols].clone() if cols else None
        exact = f[:4].double() @ f[:8].double().T
        error = relative_error(gramkernels.gram(f, g)[:4, :8], exact)
        ours = self.time(lambda: gramkernels.gram(f, g))
        plain = self.time(lambda: f @ (f if g is None else g).T)
        return {"error": error, "ok": error < 1e-5, "ms": 1e3 * ours, "times_matmul": plain / ours}

    def _ridge(self, docs: int, count: int, size: int) -> Row:
        gram = gramkernels.gram(torch.randn(docs, 2 * docs, device=DEVICE))
        subsets = torch.rand(count, docs, device=DEVICE).argsort(1)[:, :size].contiguous()
        lambdas = torch.logspace(-3, 3, 13, dtype=torch.float64, device=DEVICE)

        def plain(solve: Callable[..., torch.Tensor]) -> torch.Tensor:
            x = solve(baselines.blocks_of(gram, subsets), lambdas)
            return baselines.ridge_scores(gram, subsets, x)

        path = partial(gramkernels.ridge_path, gram, subsets, lambdas)
        error, ours = relative_error(path(), plain(baselines.ridge_solves)), self.time(path)
        return {
            "error": error,
            "ok": error < 1e-5,
            "ms": 1e3 * ours,
            "times_batched_solves": self.time(lambda: plain(baselines.ridge_solves)) / ours,
            "times_eigh": self.time(lambda: plain(baselines.ridge_eigh), least=1) / ours,
        }

    def _riemannion(self, rank: int) -> Row:
        sizes = (1, 16, 8, 16) if self.toy else (30, 576, 192, 1536)
        pairs = adapter_pairs(*sizes, rank, DEVICE)
        params = [factor for pair in pairs for factor in pair]
        ours, adamw = gramtorch.Riemannion(pairs, 1e-3), torch.optim.AdamW(params, fused=True)
        for param in params:
            param.grad = torch.randn_like(param)
        took, (a, _) = self.time(ours.step), pairs[0]
        error = relative_error(a.detach() @ a.detach().T, torch.eye(rank, device=DEVICE))
        row = {"error": error, "ok": error < 1e-4, "ms": 1e3 * took}
        return row | {"of_fused_adamw": took / self.time(adamw.step)}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--out", type=Path, default=Path("gpu-report.json"))
    parser.add_argument("--sections", nargs="+", choices=SECTIONS, default=SECTIONS)
    parser.add_argument("--pretrained", help="a causal language model's folder or name")
    parser.add_argument("--seconds", type=float, default=900, help="start no row after so many")
    parser.add_argument("--toy", action="store_true", help="rehearse at a tiny size")
    args, start = parser.parse_args(), time.monotonic()
    if DEVICE == "cpu" and not args.toy:
        parser.error("there is no GPU here. Pass --toy to rehearse without one.")

    report = Report(args.toy, args.pretrained)
    verdicts = dict.fromkeys(SECTIONS, "not run")
    results: Row = {
        "device": torch.cuda.get_device_name() if DEVICE == "cuda" else "Triton's interpreter",
        "chip": asdict(launch.chip_of(torch.empty(0, device=DEVICE).device)),
        "torch": torch.__version__,
        "triton": triton.__version__,
        "toy": args.toy,
        "ceilings": report.ceilings._asdict(),
        "sections": verdicts,
    }
    for section in args.sections:
        rows = results[section] = {}
        for name, step in getattr(report, section)():
            late = time.monotonic() - start > args.seconds
            rows[name] = row = {"ok": False, "skipped": "out of time"} if late else _measure(step)
            if not args.toy and (lost := lost_to(row)):
                row |= {"ok": False, "lost": lost}
            args.out.write_text(json.dumps(results, indent=1))
            shown = (f"{k}={v:.3g}" if isinstance(v, float) else f"{k}={v}" for k, v in row.items())
            print(f"{time.monotonic() - start:.0f} s", section, name, *shown, flush=True)
        if wrong := [row for row in rows.values() if not row["ok"]]:
            verdicts[section] = "skipped" if all("skipped" in row for row in wrong) else "failed"
        elif rows:
            verdicts[section] = "passed"
        if DEVICE == "cuda":
            results["shortcuts"] = [own._asdict() for own in gramkernels.speed_verdicts()]
        args.out.write_text(json.dumps(results, indent=1))
    print(", ".join(f"{section}: {verdict}" for section, verdict in verdicts.items()))
    return int(bool({"failed", "skipped"} & set(verdicts.values())))


def lost_to(row: Row) -> list[str]:
    """Return the row's ratios to baselines that are below 1."""
    return [name for name, ratio in row.items() if "times_" in name and not ratio >= 1]


def _measure(step: Callable[[], Row]) -> Row:
    """A shortcut that falls back counts as a failure."""
    try:
        with gramkernels.use_backend("triton"), warnings.catch_warnings():
            warnings.simplefilter("error", gramkernels.SlowPathWarning)
            return step()
    except Exception as error:  # The other rows are still worth the GPU's time.
        return {"ok": False, "exception": repr(error)[:2000]}


if __name__ == "__main__":
    sys.exit(main())
