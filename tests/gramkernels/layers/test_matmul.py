import subprocess
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import gramtorch
from gramkernels.backends import blas, cpu
from gramkernels.layers import Affine, Weight, affines, linear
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


@pytest.fixture
def own_kernel(isa, monkeypatch):
    monkeypatch.setattr(blas, "ONEDNN", False)
    monkeypatch.setattr(blas, "OWN_ISAS", {cpu.isa})


@given(
    sizes=st.tuples(
        st.integers(1, 40), st.sampled_from([1, 7, 64, 577, 1200]), st.integers(1, 230)
    ),
    dtype=st.sampled_from([torch.float32, torch.bfloat16, torch.float16]),
    turned=st.booleans(),
    count=st.integers(1, 3),
)
def test_our_kernel_on_any_shape(own_kernel, threads, sizes, dtype, turned, count):
    threads(count)
    rows, depth, cols = sizes
    x, bias, start = torch.randn(rows, depth + 3)[:, 3:], torch.randn(cols), torch.randn(rows, cols)
    weight = (torch.randn(depth, cols).T if turned else torch.randn(cols, depth)).to(dtype)
    thin = torch.randn(rows, 5), torch.randn(cols, 5).T
    assert blas.own_kernel(x, [weight])
    product = x.double() @ weight.double().T
    sums = affines([Affine([(x, Weight(weight))] * 2, [thin], bias), Affine([(x, Weight(weight))])])
    for found, expected in [
        (linear(x, weight, bias, add=start.clone()), product + bias + start),
        (sums[0], 2 * product + thin[0].double() @ thin[1].double() + bias),
        (sums[1], product),
    ]:
        assert (found - expected).abs().max() < 1e-5 * (depth + 5) ** 0.5


def test_our_kernel_refuses_shapes_that_do_not_multiply(own_kernel):
    with pytest.raises(ValueError, match="expected matrices that multiply"):
        linear(torch.ones(3, 4), torch.ones(5, 6))


@pytest.mark.parametrize("library", ["mkl", "onednn", "ours"])
@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_each_library_gives_the_loops_gram(monkeypatch, library, kind):
    monkeypatch.setattr(blas, "ONEDNN", library == "onednn")
    monkeypatch.setattr(blas, "OWN_ISAS", {cpu.isa} if library == "ours" else set())
    model, docs = lora_model(kind), documents()
    expected = loop_gram(model, docs)
    assert error(gramtorch.gram(model, docs), expected) < 1e-5
    with torch.autocast("cpu", torch.bfloat16):
        assert error(gramtorch.gram(model, docs), expected) < 0.05
