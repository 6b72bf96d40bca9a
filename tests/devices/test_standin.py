import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

FILES = sorted(set(Path(__file__).parent.glob("test_*.py")) - {Path(__file__)})


@pytest.mark.skipif(torch.cuda.is_available(), reason="the GPU runs these tests itself")
@pytest.mark.skipif("GRAMKERNELS_STANDIN" in os.environ, reason="this is that process")
@pytest.mark.long
@pytest.mark.standin
@pytest.mark.parametrize("files", [FILES[:2], FILES[2:]], ids=["first half", "second half"])
def test_on_the_standin_device(files, pytestconfig):
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", *files]
    environment = os.environ | {"GRAMKERNELS_STANDIN": "1"}
    done = subprocess.run(
        command, cwd=pytestconfig.rootpath, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout[-6000:] + done.stderr[-2000:]
    assert " passed" in done.stdout
    assert " skipped" not in done.stdout
