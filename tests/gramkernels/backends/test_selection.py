import pytest
import torch

from gramkernels import backend_for, gram, use_backend
from gramkernels.backends import selection
from tests.support.backends import GPU
from tests.support.layers import assert_close


def test_defaults():
    assert backend_for(torch.ones(1)) == "cpu"
    assert backend_for(torch.ones(1).double()) == "reference"
    assert backend_for(torch.ones(1, device="meta")) == "reference"


def test_choices_nest_and_end():
    tensor = torch.ones(1, device=GPU)
    with use_backend("reference"):
        with use_backend("triton"):
            assert backend_for(tensor) == "triton"
        assert backend_for(tensor) == "reference"
    assert backend_for(torch.ones(1)) == "cpu"


def test_bad_choices():
    with pytest.raises(ValueError, match="got 'cuda'"), use_backend("cuda"):
        pass
    with use_backend("cpu"), pytest.raises(ValueError, match="on the CPU, got meta"):
        backend_for(torch.ones(1, device="meta"))


def test_a_missing_extension_warns_and_the_reference_runs(monkeypatch):
    monkeypatch.setattr(selection, "missing", lambda name: "No extension.")
    with pytest.warns(UserWarning, match="No extension"):
        assert gram(torch.ones(1, 3)).item() == 3
    with pytest.raises(RuntimeError, match="No extension"), use_backend("cpu"):
        pass


def test_bfloat16_is_right_in_the_interpreter_as_it_ships():
    f = torch.randn(5, 40, device=GPU).bfloat16()
    with use_backend("triton"):
        assert_close(gram(f), f.double() @ f.double().T, torch.bfloat16)
