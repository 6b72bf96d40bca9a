"""Checks and times the Triton kernels on a GPU, in under 8 minutes, with no network or install.

    python bench/gpu_report.py [--out gpu-report.json]

With --toy it rehearses every step at a tiny size, in Triton's interpreter if there is no GPU.
The JSON is rewritten after each row. The exit status is 1 if any value is wrong or any step fails.
"""

import argparse
import itertools
import json
import os
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch

ROOT = Path(__file__).resolve().parents[1]
sys.path[:1] = [str(ROOT), str(ROOT / "python")]
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
if DEVICE == "cpu":
    os.environ["TRITON_INTERPRET"] = "1"

import triton  # noqa: E402

import gramkernels  # noqa: E402
from bench import baselines  # noqa: E402
from bench.configurations import Call, configurations, lora_gram  # noqa: E402
from bench.inputs import Layer, Shape, adapter_pairs  # noqa: E402
from bench.measure import Ceilings, relative_error, seconds  # noqa: E402
from gramkernels.backends.gpu import launch, tiles  # noqa: E402

Row = dict[str, Any]
Steps = Iterator[tuple[str, Callable[[], Row]]]

TIMED = [
    Shape(256, 4096, 4096, 512),
    Shape(128, 4096, 14336, (64, 2048)),
    Shape(1024, 1152, 6912, (16, 192)),
    Shape(64, 4096, 4096, 1024, rank=64),
    Shape(32, 576, 1536, (16, 192)),
    Shape(8, 1001, 3003, 100, rank=8),
]
# tile: a shape on which its kernel takes much of the time
SWEPT = {
    "sweep16": Shape(256, 2048, 8192, (64, 1024)),
    "project16": Shape(256, 4096, 4096, 512),
    "dot128": Shape(4096, 2048, 2048, 16),
    "sweep64": Shape(128, 2048, 8192, 512, rank=64),
    "sweep32": Shape(128, 2048, 8192, 512, rank=32),
}
TOY = Shape(18, 32, 48, (2, 9))


def checked(call: Call, layer: Layer) -> Row:
    result = call(layer)
    error = relative_error(result, call(layer.double()))
    tolerance = 1e-5 if layer.x.dtype == torch.float32 else 1e-2
    return {"error": error, "ok": error <= tolerance and torch.equal(result, call(layer))}


class Report:
    def __init__(self, toy: bool) -> None:
        self.toy = toy
        self.time = partial(seconds, budget=0, least=1) if toy else partial(seconds, budget=0.1)
        sizes = (32, 4096) if toy else (8192, 1 << 31)
        self.ceilings = Ceilings.measure(DEVICE, torch.bfloat16, *sizes)

    def values(self) -> Steps:
        for name, call, shape, dtype in itertools.islice(configurations(), 1 if self.toy else None):
            shape = replace(TOY, docs=3) if self.toy else shape
            yield f"{name} {shape} {dtype}", partial(checked, call, shape.layer(dtype, DEVICE))

    def ops(self) -> Steps:
        for shape in [TOY] if self.toy else TIMED:
            yield str(shape), partial(self._op, shape)

    def job(self) -> Steps:
        yield "Gemma 3, random weights", self._job

    def optimizer(self) -> Steps:
        for rank in [4] if self.toy else [16, 64]:
            yield f"Riemannion, rank {rank}", partial(self._riemannion, rank)

    def sweeps(self) -> Steps:
        for name, shape in {"sweep16": TOY}.items() if self.toy else SWEPT.items():
            layer, tile = shape.layer(torch.bfloat16, DEVICE), tiles.TILES[name][0]
            changes = [{}, {"depth": 2 * tile.depth}]
            if not self.toy:
                changes += [{"warps": 12 - tile.warps}, {"stages": 2}, {"stages": tile.stages + 1}]
                changes += [{"depth": 2 * tile.depth, "stages": 2, "warps": 4}]
                if name.startswith("sweep"):
                    changes += [{"cols": tile.cols // 2}, {"cols": tile.cols // 2, "warps": 4}]
            for change in changes:
                yield f"{name} {change}", partial(self._tile, name, replace(tile, **change), layer)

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

    def _tile(self, name: str, tile: tiles.Tile, layer: Layer) -> Row:
        with mock.patch.dict(tiles.TILES, {name: (tile, tile)}):
            try:
                row = checked(lora_gram, layer)
            except triton.OutOfResources as error:
                return {"ok": True, "skipped": str(error)}
            return row | asdict(tile) | {"ms": 1e3 * self.time(lambda: lora_gram(layer))}

    def _riemannion(self, rank: int) -> Row:
        import gramtorch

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

    def _job(self) -> Row:
        import gramtorch
        from bench import models

        with torch.device(DEVICE):
            model = models.with_adapter(models.random_gemma(toy=self.toy))
        docs = models.random_documents(model, *((3, (3, 9)) if self.toy else (128, (64, 1024))))
        error = relative_error(gramtorch.gram(model, docs), models.einsum_hooks(model, docs, 8192))
        ours, hooks, plain = (
            seconds(partial(function, model, docs, *rest), budget=0, least=1)
            for function, *rest in [
                (gramtorch.gram,),
                (models.einsum_hooks, 8192),
                (models.plain_passes, 8192),
            ]
        )
        # Both sides run a bfloat16 model, and round it differently.
        row = {"error": error, "ok": error < 5e-2, "ms": 1e3 * ours}
        return row | {"times_einsum_hooks": hooks / ours, "of_plain_passes": ours / plain}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--out", type=Path, default=Path("gpu-report.json"))
    parser.add_argument("--toy", action="store_true", help="rehearse at a tiny size")
    args, start = parser.parse_args(), time.monotonic()
    if DEVICE == "cpu" and not args.toy:
        parser.error("there is no GPU here. Pass --toy to rehearse without one.")

    report, ok = Report(args.toy), True
    results: Row = {
        "device": torch.cuda.get_device_name() if DEVICE == "cuda" else "Triton's interpreter",
        "chip": asdict(launch.chip_of(torch.empty(0, device=DEVICE).device)),
        "torch": torch.__version__,
        "triton": triton.__version__,
        "toy": args.toy,
        "ceilings": report.ceilings._asdict(),
    }
    # A section starts no step after its deadline, in seconds from the start.
    deadlines = {"values": 200, "ops": 300, "job": 330, "optimizer": 400, "sweeps": 440}
    for section, deadline in deadlines.items():
        rows = results[section] = {}
        for name, step in getattr(report, section)():
            try:
                with gramkernels.use_backend("triton"):
                    late = time.monotonic() - start > deadline
                    row = {"ok": section != "values", "skipped": "out of time"} if late else step()
            except Exception as error:  # The other rows are still worth the GPU's time.
                row = {"ok": False, "exception": repr(error)[:2000]}
            rows[name], ok = row, ok and row["ok"]
            args.out.write_text(json.dumps(results, indent=1))
            shown = (f"{k}={v:.3g}" if isinstance(v, float) else f"{k}={v}" for k, v in row.items())
            print(section, name, *shown, flush=True)
    print(f"{'All right' if ok else 'FAILED'} after {time.monotonic() - start:.0f} s: {args.out}")
    return int(not ok)


if __name__ == "__main__":
    sys.exit(main())
