import json
import subprocess
import sys


def test_rehearsal(tmp_path, pytestconfig):
    script = pytestconfig.rootpath / "bench" / "gpu_report.py"
    subprocess.run([sys.executable, script, "--toy"], cwd=tmp_path, check=True)
    report = json.loads((tmp_path / "gpu-report.json").read_text())
    for section in "values", "ops", "job", "optimizer", "sweeps":
        assert report[section]
        assert all(row["error"] < 1e-2 for row in report[section].values())
    assert min(report["ceilings"].values()) > 0
