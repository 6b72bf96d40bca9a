import json
import subprocess
import sys

import pytest


@pytest.fixture
def report(tmp_path, pytestconfig):
    def run(*options):
        script = pytestconfig.rootpath / "bench" / "gpu_report.py"
        done = subprocess.run([sys.executable, script, "--toy", *options], cwd=tmp_path)
        return done.returncode, json.loads((tmp_path / "gpu-report.json").read_text())

    return run


@pytest.mark.long
@pytest.mark.standin
def test_rehearsal(report):
    status, found = report()
    assert found["sections"].pop("pretrained") == "not run"
    assert (status, set(found["sections"].values())) == (0, {"passed"}), found
    for section in found["sections"]:
        assert all(row["error"] < 5e-2 for row in found[section].values())
    assert min(found["ceilings"].values()) > 0


def test_a_row_that_is_slower_than_a_baseline_has_lost():
    script = (
        "from bench.gpu_report import lost_to;"
        "assert lost_to({'ms': 0.5, 'times_a': 1.2, 'times_b': 0.9}) == ['times_b']"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_a_skipped_section_has_not_passed(report):
    status, found = report("--sections", "ridge", "--seconds", "0")
    assert (status, found["sections"]["ridge"], found["sections"]["job"]) == (
        1,
        "skipped",
        "not run",
    )
