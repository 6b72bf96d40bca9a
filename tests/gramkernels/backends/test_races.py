"""A shortcut that clearly loses is dropped, and that verdict holds in later processes."""

import pytest
import torch

import gramkernels as gk
from gramkernels.backends import races
from gramkernels.layers import gated
from gramtorch.cli import installation


@pytest.fixture
def clock(monkeypatch, tmp_path):
    """The times that the next races will measure: ours, then plain torch's."""
    times = []

    def milliseconds(device, call):
        call()
        return times.pop(0)

    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device=None: "Chip/9 GB")
    monkeypatch.setattr(races, "is_timed", lambda device: True)
    monkeypatch.setattr(races, "milliseconds", milliseconds)
    monkeypatch.setattr(races, "ENTRIES", 64)
    monkeypatch.setattr(races, "decided", {})
    races._setup.cache_clear()
    yield times
    races._setup.cache_clear()


def is_fused(device, width=16):
    gates, ups = torch.randn(2, 3, width, device=device).requires_grad_()
    result = gated(gates, ups, "silu")
    assert torch.allclose(result, torch.nn.functional.silu(gates) * ups, atol=1e-6)
    return "Gate" in type(result.grad_fn).__name__


@pytest.mark.parametrize(("ours", "kept"), [(0.5, True), (1.2, True), (1.3, False)])
def test_a_verdict_outlasts_the_process(triton_device, clock, ours, kept):
    clock += ours, 1.0
    assert is_fused(triton_device) == kept
    races.decided.clear()
    assert is_fused(triton_device) == kept  # A second race would find no times.
    assert gk.speed_verdicts() == [("The fused gate", "float32, silu, 16", ours, 1.0)]


def test_each_shape_has_its_own_verdict(triton_device, clock):
    clock += 2.0, 1.0, 1.0, 2.0
    assert [is_fused(triton_device, width) for width in (16, 32, 16)] == [False, True, False]


@pytest.mark.parametrize("damage", [b"", b"[1, 2]", b"\xff\xfe", b'["a", "b", null, 1]'])
def test_a_damaged_verdict_is_timed_again(triton_device, clock, damage):
    clock += 2.0, 1.0, 1.0, 2.0
    assert not is_fused(triton_device)
    (file,) = gk.verdict_folder().iterdir()
    file.write_bytes(damage)
    races.decided.clear()
    assert is_fused(triton_device)
    assert [own.kept for own in gk.speed_verdicts()] == [True]


def test_a_cache_that_cannot_be_written(triton_device, clock, monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "file"))
    clock += 2.0, 1.0
    assert [is_fused(triton_device), is_fused(triton_device)] == [False, False]


def test_info_shows_the_verdicts(triton_device, clock, capsys):
    clock += 2.0, 1.0
    is_fused(triton_device)
    installation._verdicts()
    assert "dropped: The fused gate (float32, silu, 16), 2 ms against" in capsys.readouterr().out
