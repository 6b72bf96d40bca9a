"""Every kernel and tile compiles for each target, and fits it."""

import json
import os
import subprocess
import sys

import pytest

from gramkernels.backends.gpu import tiles

# sm_80 stands for every NVIDIA chip but Hopper, and some of those have 99 KiB.
SHARED = {"sm_80": 99 * 1024, "sm_90": 227 * 1024, "gfx942": 64 * 1024}


@pytest.mark.parametrize("target", SHARED)
def test_compiles(target, pytestconfig):
    pytest.importorskip("triton")
    output = subprocess.check_output(
        [sys.executable, "-m", "bench.compile_report", target, "--json"],
        cwd=pytestconfig.rootpath,
        env=os.environ | {"TRITON_INTERPRET": "0"},
    )
    rows = [json.loads(line) for line in output.splitlines()]
    half = [row for row in rows if row["operand"] in ("bf16", "fp16")]
    rest = [row for row in rows if row not in half]

    assert {row["tile"] for row in rest} == set(tiles.TILES)
    assert {row["tile"] for row in half} == {
        t for t in tiles.TILES if not t.startswith(("reduce", "stack"))
    }
    assert [row for row in half if not row["matrix"]] == []
    assert [row for row in rows if row["spills"]] == []
    assert [row for row in rows if row["tf32"]] == []
    assert [row for row in rows if row["shared"] > SHARED[target]] == []
