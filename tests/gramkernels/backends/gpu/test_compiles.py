"""Every kernel and tile compiles for each target, and fits it."""

import json
import os
import subprocess
import sys

import pytest

launch = pytest.importorskip("gramkernels.backends.gpu.launch")
tiles = launch.tiles

# In KiB. sm_80 also stands for sm_86, which has less than the A100.
SHARED = {"sm_90": 227, "sm_120": 99, "sm_89": 99, "sm_80": 99, "sm_75": 64, "gfx942": 64}
ATTENTION = "attend", "queries", "keys"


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

    attention = [row for row in rows if row["tile"].startswith(ATTENTION)]
    products = {row["tile"] for row in rows if row["operand"]}
    split = [row for row in rows if row["precision"] == launch.SPLIT]

    if tiles.Chip(target, 1).has_bfloat16_units:
        assert {row["tile"] for row in rest} >= set(tiles.TILES)
        assert {row["tile"] for row in half} == products
        assert {"dot32", "dot64", "dot128"} <= {row["tile"] for row in split}
    else:
        assert half == split == attention == []
        declined = "split", *ATTENTION
        assert {row["tile"] for row in rest} >= {
            t for t in tiles.TILES if not t.startswith(declined)
        }
    assert [row for row in half + split if not row["matrix"]] == []
    if target == "sm_90":
        assert [row for row in half if row in attention and row["matrix"] != "wgmma"] == []
    assert [row for row in rows if row.get("faults")] == []
    assert [row for row in rows if row["spills"] and row not in attention] == []
    # Attention holds whole heads in registers, and wide ones overflow them.
    assert [row for row in attention if row["spills"] > 1024] == []
    assert [row for row in rows if row["tf32"]] == []
    assert [row for row in rows if row["shared"] > 1024 * SHARED[target]] == []
