"""Clocks, memory gauges and the machine's ceilings."""

import ctypes
import json
import re
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bench.inputs import Layer

RESULTS = Path(__file__).with_name("results")


def save(file: str, name: str, result: Any) -> None:
    """Put a result into bench/results/<file>.json, under `name`. The plots are drawn from there."""
    path = RESULTS / f"{file}.json"
    known = json.loads(path.read_text()) if path.exists() else {}
    RESULTS.mkdir(exist_ok=True)
    path.write_text(json.dumps(known | {name: result}, indent=1) + "\n")


def relative_error(actual: Tensor, expected: Tensor) -> float:
    return float((actual.double() - expected.double()).norm() / expected.double().norm())


def seconds(function: Callable[[], object], budget: float = 0.3, least: int = 3) -> float:
    """The median time of a call, after one to warm up. A GPU is waited for each time."""
    times: list[float] = []
    while len(times) <= least or sum(times[1:]) < budget:
        start = time.perf_counter()
        function()
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


def resident_bytes(field: str) -> int:
    """VmRSS (now) or VmHWM (the peak) of this process, on Linux."""
    return int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) * 1024


def reset_peak() -> None:
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")


def extra_bytes(function: Callable[[], Tensor]) -> tuple[int, Tensor]:
    """How far a call raises the resident memory, its result included, and that result."""
    reset_peak()
    before = resident_bytes("VmRSS")
    result = function()
    return max(resident_bytes("VmHWM") - before, 0), result


class Ceilings(NamedTuple):
    bytes_per_second: float  # in a large copy: those read on a CPU, read plus written on a GPU
    flops: float  # in a large matmul

    @classmethod
    def measure(cls, device: str, dtype: torch.dtype, side: int, size: int) -> "Ceilings":
        from gramkernels.layers.matmul import linear

        source = torch.randn(size // 4, device=device)
        target, matrix = source.clone(), torch.randn(side, side, device=device, dtype=dtype)
        copy, product = (
            seconds(lambda: target.copy_(source)),
            seconds(lambda: linear(matrix, matrix)),
        )
        return cls((1 if device == "cpu" else 2) * size / copy, 2 * side**3 / product)

    def lora_floor(self, layer: Layer, *, panels: bool = False) -> float:
        """Seconds for `lora_gram`'s flops or for reading its input, whichever takes longer.

        With `panels`, the narrower of x and dy counts twice.
        """
        x, dy, a, b, cu_seqlens, _ = layer
        flops = (4 * len(x) + (len(cu_seqlens) - 1) ** 2) * (a.numel() + b.numel())
        read = x.nbytes + dy.nbytes + panels * min(x.nbytes, dy.nbytes)
        return max(flops / self.flops, read / self.bytes_per_second)
