"""Fixtures that run a test on every back end and give it the device to use."""

import importlib.util

import numpy as np
import pytest
import torch

import gramkernels

GPU = "cuda" if torch.cuda.is_available() else "cpu"
KERNELS = ["avx512_bf16", "avx512", "avx2", "baseline", "triton"]


def mend_interpreter(patch):
    """Give Triton's interpreter a GPU's bfloat16, so that the true 16-bit paths run in it."""
    import triton.language as tl
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    from gramkernels.backends.gpu import launch

    def widen(handle):
        if handle.dtype.scalar != tl.bfloat16:
            return handle
        return TensorHandle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)

    def create_dot(self, a, b, *rest, original=InterpreterBuilder.create_dot):
        return original(self, widen(a), widen(b), *rest)

    def cast_impl(self, source, to, original=InterpreterBuilder.cast_impl):
        if to.scalar == tl.bfloat16 and source.dtype.scalar.is_floating():
            rounded = torch.tensor(widen(source).data).bfloat16()
            return TensorHandle(rounded.view(torch.uint16).numpy(), tl.bfloat16)
        return original(self, widen(source), to)

    patch.setattr(InterpreterBuilder, "create_dot", create_dot)
    patch.setattr(InterpreterBuilder, "cast_impl", cast_impl)
    patch.setattr(launch, "half_operands", True)


def _use(name, patch):
    if name == "triton":
        if not importlib.util.find_spec("triton"):
            pytest.skip("Triton is not installed")
        if GPU == "cpu":
            mend_interpreter(patch)
    elif name != "reference":
        from gramkernels.backends import cpu

        if name not in cpu.ISAS:
            pytest.skip(f"this processor has no {name}")
        patch.setattr(cpu, "isa", name)
        name = "cpu"

    # New tensors start as NaN, so that an entry which no kernel wrote fails the test.
    def poisoned(self, *args, original=torch.Tensor.new_empty, **kwargs):
        out = original(self, *args, **kwargs)
        return out.fill_(torch.nan) if out.is_floating_point() else out

    patch.setattr(torch.Tensor, "new_empty", poisoned)
    with gramkernels.use_backend(name):
        yield GPU if name == "triton" else "cpu"


@pytest.fixture(params=[*KERNELS, "reference"])
def device(request, monkeypatch):
    yield from _use(request.param, monkeypatch)


@pytest.fixture(params=KERNELS[:-1])
def isa(request, monkeypatch):
    yield from _use(request.param, monkeypatch)


@pytest.fixture
def triton_device(monkeypatch):
    yield from _use("triton", monkeypatch)


@pytest.fixture
def small_panels(monkeypatch):
    """Makes toy inputs take the routes of large ones."""
    from gramkernels.backends import cpu
    from gramkernels.backends.gpu import backend, tiles

    for kernels in cpu, backend:
        monkeypatch.setattr(kernels, "PANEL_BYTES", 4096)
        monkeypatch.setattr(kernels, "PANEL_COLUMNS", 48)
        monkeypatch.setattr(kernels, "PAIR_TOKENS", 24)
    monkeypatch.setattr(tiles, "FUSED_WORK", 0)


@pytest.fixture
def threads():
    """Sets torch's thread count until the test ends."""
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
