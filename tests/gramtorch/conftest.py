"""With a GPU, it is the default device, so these tests' models and tensors lie on it."""

import contextlib

import pytest
import torch

from tests.support.backends import GPU


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    with _default(GPU):
        return (yield)


@pytest.fixture(autouse=True)
def _on_the_gpu(request):
    backend = request.getfixturevalue("device") if "device" in request.fixturenames else GPU
    with _default("cpu" if request.node.get_closest_marker("cpu_default") else backend):
        yield


def _default(device):
    return contextlib.nullcontext() if device == "cpu" else torch.device(device, 0)
