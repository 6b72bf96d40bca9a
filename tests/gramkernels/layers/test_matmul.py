import subprocess
import sys

import pytest
import torch

import gramtorch
from gramkernels.backends import blas
from tests.support.layers import error
from tests.support.models import documents, loop_gram, lora_model

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")

PROGRAM = """
import psutil, torch
from gramkernels.memory import release
from gramkernels.backends import blas
from gramkernels.layers import matmul
blas.ONEDNN, linear = True, matmul.linear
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
    assert int(subprocess.check_output([sys.executable, "-c", PROGRAM])) < 100 << 20


@pytest.mark.parametrize("onednn", [False, True])
@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_either_library_gives_the_loops_gram(monkeypatch, onednn, kind):
    monkeypatch.setattr(blas, "ONEDNN", onednn)
    model, docs = lora_model(kind), documents()
    expected = loop_gram(model, docs)
    assert error(gramtorch.gram(model, docs), expected) < 1e-5
    with torch.autocast("cpu", torch.bfloat16):
        assert error(gramtorch.gram(model, docs), expected) < 0.05
