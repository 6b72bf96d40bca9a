import subprocess
import sys

import pytest

PROGRAM = """
import psutil, torch
from gramkernels.memory import release
from gramtorch.passes.matmul import linear
x, weight = torch.randn(700, 256), torch.randn(256, 256)
linear(x, weight)
release()
before = psutil.Process().memory_info().rss
for rows in range(100, 700):
    linear(x[:rows], weight)
release()  # glibc keeps 25 to 75 MiB of freed outputs, by chance.
print(psutil.Process().memory_info().rss - before)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="measured on Linux")
def test_memory_does_not_grow_with_the_number_of_shapes():
    assert int(subprocess.check_output([sys.executable, "-c", PROGRAM])) < 50 << 20
