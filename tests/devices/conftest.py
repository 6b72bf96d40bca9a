"""These tests need an accelerator: a GPU, or the stand-in that `test_standin.py` provides."""

import os

import pytest
import torch

from tests.support.interpreter import mend_interpreter


@pytest.fixture
def accelerator(monkeypatch):
    if torch.cuda.is_available():
        return torch.device("cuda", 0)
    if not os.environ.get("GRAMKERNELS_STANDIN"):
        pytest.skip("test_standin.py runs this in a process of its own")
    mend_interpreter(monkeypatch)
    return torch.device("sim", 0)


@pytest.fixture
def standin(accelerator, monkeypatch):
    if accelerator.type != "sim":
        pytest.skip("only the stand-in device can tell")
    from tests.support import standin

    monkeypatch.setattr(standin, "lacking", set())
    return standin
