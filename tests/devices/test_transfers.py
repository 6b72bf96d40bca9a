from threading import get_ident
from unittest import mock

import pytest
import torch

import gramtorch
from gramkernels.backends import trials
from gramtorch.job import planner, tiling
from gramtorch.passes import budget
from gramtorch.sources import transfers
from tests.support.layers import error
from tests.support.models import base_model, documents, loop_gram, with_lora


@pytest.fixture(autouse=True)
def _streams(accelerator, monkeypatch):
    """The stand-in device gets idle streams, so that it takes the worker thread and the pieces."""
    if accelerator.type == "sim":
        monkeypatch.setattr(transfers, "has_streams", lambda device: device.type == "sim")
        monkeypatch.setattr(transfers, "_pinned", lambda like: torch.empty_like(like, device="cpu"))
        for name in "Stream", "current_stream", "stream", "set_device":
            monkeypatch.setattr(torch.cuda, name, mock.MagicMock())


@pytest.mark.parametrize("shape", [(7, 30), (3, 250), (0, 4)])
def test_pieces_make_the_whole(accelerator, monkeypatch, shape):
    monkeypatch.setattr(transfers, "_PIECE_BYTES", 400)
    source = torch.randn(shape[0], shape[1] + 5)[:, 2:-3]
    with transfers.open_transfers(accelerator) as mover:
        target = torch.empty(shape, device=accelerator)
        mover.submit(lambda: mover.upload(target, source)).result()
        doubled = 2 * target
        assert torch.equal(mover.submit(lambda: mover.download(doubled)).result(), 2 * source)


@pytest.mark.parametrize("keep", ["device", "host", "disk"])
@pytest.mark.parametrize("lora", [True, False], ids=["lora", "signals"])
def test_many_shards_and_panels(accelerator, monkeypatch, keep, lora):
    model, docs = base_model(num_hidden_layers=1), documents((5, 4, 2, 6, 3))
    if lora:
        model = with_lora(model, target_modules=["q_proj", "down_proj"])
    else:
        model.requires_grad_(False).model.layers[0].mlp.requires_grad_()
    monkeypatch.setattr(planner, "choose", lambda *arguments: planner.Plan(keep, 1, 0, 0, 0, 0))
    monkeypatch.setattr(budget, "_GPU_BATCH_TOKENS", 9)
    monkeypatch.setattr(tiling, "BAND_DOCS", 3)
    monkeypatch.setattr(budget, "_GPU_PANEL_BYTES", 2000)
    expected = loop_gram(model, docs)
    assert error(gramtorch.gram(model.to(accelerator), docs), expected) < 1e-5


def test_the_worker_starts_on_the_models_device(accelerator, monkeypatch):
    chosen = []
    monkeypatch.setattr(torch.cuda, "set_device", lambda to: chosen.append((get_ident(), to)))
    with transfers.open_transfers(accelerator) as mover:
        assert (mover.submit(get_ident).result(), accelerator) == chosen[0]


def test_pinned_transfers_that_fail_their_trial_give_way(accelerator, monkeypatch):
    monkeypatch.setattr(trials, "verdicts", {})
    monkeypatch.setattr(transfers, "_unpack", lambda arrived, target, pinned: target.zero_())
    source = torch.randn(5, 9)
    warning = pytest.warns(gramtorch.SlowPathWarning, match="pinned memory failed its check")
    with warning, transfers.open_transfers(accelerator) as mover:
        assert torch.equal(mover.download(source.to(accelerator)), source)
