"""Every kernel and tile compiles for each target, and fits it."""

import json
import os
import subprocess
import sys

import pytest

launch = pytest.importorskip("gramkernels.backends.gpu.launch")
tiles = launch.tiles

# sm_80 stands for every NVIDIA chip but Hopper, and some of those have 99 KiB.
SHARED = {"sm_80": 99 * 1024, "sm_90": 227 * 1024, "gfx942": 64 * 1024}


@pytest.mark.compiles
@pytest.mark.parametrize("target", SHARED)
def test_compiles(target, pytestconfig):
    output = subprocess.check_output(
        [sys.executable, "-m", "bench.compile_report", target, "--json"],
        cwd=pytestconfig.rootpath,
        env=os.environ | {"TRITON_INTERPRET": "0"},
    )
    rows = [json.loads(line) for line in output.splitlines()]
    half = [row for row in rows if row["operand"] in ("bf16", "fp16")]
    rest = [row for row in rows if row not in half]

    attention = [row for row in rows if row["tile"].startswith(("attend", "queries", "keys"))]
    products = {row["tile"] for row in rows if row["operand"]}

    assert {row["tile"] for row in rest} >= set(tiles.TILES)
    assert {row["tile"] for row in half} == products
    assert [row for row in half if not row["matrix"]] == []
    assert [row for row in rows if row["precision"] == launch.SPLIT and not row["matrix"]] == []
    assert {"dot32", "dot64", "dot128"} <= {
        r["tile"] for r in rows if r["precision"] == launch.SPLIT
    }
    assert [row for row in rows if row["spills"] and row not in attention] == []
    # Attention holds whole heads in registers, and wide ones overflow them.
    assert [row for row in attention if row["spills"] > 1024] == []
    assert [row for row in rows if row["tf32"]] == []
    assert [row for row in rows if row["shared"] > SHARED[target]] == []
