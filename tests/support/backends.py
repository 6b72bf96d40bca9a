"""Fixtures that run a test on every back end and give it the device to use."""

import importlib.util

import pytest
import torch

import gramkernels
from tests.support.interpreter import mend_interpreter

GPU = "cuda" if torch.cuda.is_available() else "cpu"
KERNELS = ["avx512_bf16", "avx512", "avx2", "baseline", "triton"]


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


def specialisation(kernel, args, constants):
    """All that Triton would compile this launch for. The interpreter has no function for that."""
    params = getattr(kernel, "do_not_specialize", None) or getattr(kernel, "kwargs", {}).get(
        "do_not_specialize"
    )
    kinds = dict(constants)
    for name, value in zip(kernel.arg_names, args, strict=False):
        number = value.data_ptr() if isinstance(value, torch.Tensor) else value
        known = isinstance(number, int) and name not in (params or ())
        kinds[name] = (
            getattr(value, "dtype", type(value)),
            known and (number == 1, number % 16 == 0),
        )
    return kernel.__name__, *map(str, sorted(kinds.items()))


@pytest.fixture
def untried(monkeypatch):
    """The variants of kernels that have been launched before a trial launched them."""
    from gramkernels.backends import trials
    from gramkernels.backends.gpu import launch

    tried, others, depth, run, problem = set(), set(), [], launch.run, trials._problem

    def trying(*arguments):
        depth.append(None)
        try:
            return problem(*arguments)
        finally:
            depth.pop()

    def watched(plan, kernel, grid, args, constants):
        key = specialisation(kernel, args, constants)
        if key not in tried:
            (tried if depth else others).add(key)
        run(plan, kernel, grid, args, constants)

    monkeypatch.setattr(trials, "verdicts", {})
    monkeypatch.setattr(trials, "_problem", trying)
    monkeypatch.setattr(launch, "run", watched)
    return others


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
