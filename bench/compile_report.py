"""Compiles every Triton kernel and tile for one target, with no GPU, and prints what each needs.

python -m bench.compile_report sm_90 [--json] [--only attend]
"""

import argparse
import json
import re
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import triton
from triton import knobs
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import create_function_from_signature

import gramkernels
from bench.configurations import configurations
from bench.hopper_faults import faults
from gramkernels.backends import trials
from gramkernels.backends.gpu import backend, launch, tiles

TARGETS = {
    **{f"sm_{number}": GPUTarget("cuda", number, 32) for number in (75, 80, 89, 90, 120)},
    "gfx942": GPUTarget("hip", "gfx942", 64),
}


def launches(arch: str) -> Iterator[tuple[str, tuple[Any, ...]]]:
    """What the ops would launch on `arch`, recorded from CPU tensors."""
    chip = tiles.Chip(arch, 132)
    with (
        mock.patch.object(launch, "run") as run,
        mock.patch.object(backend, "INTERPRETED", True),
        mock.patch.object(launch, "chip_of", return_value=chip),
        mock.patch.object(trials, "_problem", return_value=None),
        # No kernel runs, so results are undefined. Riemannion would reject a NaN among them.
        mock.patch.object(torch.Tensor, "new_empty", torch.Tensor.new_zeros),
        gramkernels.use_backend("triton"),
    ):
        for _, call, shape, dtype in configurations():
            call(shape.layer(dtype))
            for recorded in run.call_args_list:
                yield f"{shape} {dtype}", recorded.args
            run.reset_mock()


def compile_all(arch: str, only: str = "") -> Iterator[dict[str, Any]]:
    target, seen = TARGETS[arch], set()
    compiler = make_backend(target)
    for case, (plan, kernel, _, args, constants) in launches(arch):
        if not re.search(only, plan.name):
            continue
        # Binding as the JIT does gives the compiler the same alignment hints.
        bind = create_function_from_signature(kernel.signature, kernel.params, compiler)
        bound, specialization, options = bind(*args, **constants)
        key = kernel.__name__, str(specialization), str(options)
        if key in seen:
            continue
        seen.add(key)
        options, *source = kernel._pack_args(compiler, constants, bound, specialization, options)
        # Triton prints the log of ptxas only when it really compiles.
        with knobs.nvidia.scope(), knobs.compilation.scope(), redirect_stdout(StringIO()) as log:
            knobs.nvidia.dump_ptxas_log = knobs.compilation.always_compile = True
            compiled = triton.compile(ASTSource(kernel, *source), target, vars(options))
        yield {
            "kernel": kernel.__name__,
            "tile": plan.name,
            "precision": constants.get("PRECISION", ""),
            "operand": str(constants.get("OPERAND", "")),
            "case": case,
            "shared": compiled.metadata.shared,
            **(
                _amd(compiled.asm["amdgcn"])
                if arch == "gfx942"
                else _nvidia(compiled.asm["ptx"], compiled.asm["cubin"], log.getvalue())
            ),
        }


def _number(pattern: str, text: str) -> int:
    return int(re.findall(pattern, text)[0])


def _machine_code(cubin: bytes) -> str:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(cubin)
        return subprocess.check_output([knobs.nvidia.cuobjdump.path, "-sass", file.name], text=True)


def _nvidia(ptx: str, cubin: bytes, log: str) -> dict[str, Any]:
    return {
        "registers": _number(r"Used (\d+) registers", log),
        "spills": _number(r"(\d+) bytes spill stores", log),
        "matrix": next((name for name in ("wgmma", "mma.sync") if name in ptx), ""),
        "tf32": "tf32" in ptx,
        "pipelined": "cp.async" in ptx,
        "faults": faults(_machine_code(cubin)) if "wgmma" in ptx else [],
    }


def _amd(assembly: str) -> dict[str, Any]:
    return {
        "registers": _number(r"\.vgpr_count:\s+(\d+)", assembly),
        "spills": _number(r"\.vgpr_spill_count:\s+(\d+)", assembly),
        "matrix": "mfma" if "v_mfma" in assembly else "",
        "tf32": "xf32" in assembly,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", choices=TARGETS)
    parser.add_argument("--json", action="store_true", help="print JSON Lines")
    parser.add_argument("--only", default="", help="a pattern for the names of tiles")
    args = parser.parse_args()
    for row in compile_all(args.target, args.only):
        print(json.dumps(row) if args.json else "  ".join(f"{k}={v}" for k, v in row.items()))


if __name__ == "__main__":
    main()
