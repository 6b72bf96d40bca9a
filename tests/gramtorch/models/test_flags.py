import copy
from functools import partial

import pytest
import torch

import gramtorch
from gramtorch.models import flags
from tests.support.layers import error

cuda, cudnn = torch.backends.cuda, torch.backends.cudnn


def state():
    own = cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision, cudnn.allow_tf32
    return cuda.cudnn_sdp_enabled(), cuda.matmul.fp32_precision, *own


@pytest.fixture
def on_cuda(monkeypatch):
    monkeypatch.setattr(flags, "cuda_device", lambda model: torch.device("cuda", 0))


def test_overlapping_jobs_leave_the_flags_as_they_were(on_cuda):
    before, (first, second) = state(), (flags.for_passes(None) for _ in range(2))
    first.__enter__()
    second.__enter__()
    first.__exit__(None, None, None)
    assert state() == (False, before[1], "ieee", "ieee", False)
    second.__exit__(None, None, None)
    assert state() == before


def test_tf32_stays_for_one_who_allows_it_unless_float32_is_asked_for(on_cuda, request):
    request.addfinalizer(
        partial(setattr, cuda.matmul, "fp32_precision", cuda.matmul.fp32_precision)
    )
    cuda.matmul.fp32_precision = "tf32"
    before = state()
    with flags.for_passes(None):
        assert state()[1:] == before[1:]
    with flags.without_tf32(None), flags.for_passes(None):
        assert state()[1:4] == ("ieee",) * 3
    assert state() == before


@pytest.mark.cpu_default
def test_a_job_on_the_cpu_sets_no_flag():
    seen, before = set(), state()

    def loss(model, batch):
        seen.add(state())
        return model(batch["x"]).square().sum((1, 2))

    docs = [{"x": torch.randn(3, 4)} for _ in range(2)]
    gramtorch.gram(torch.nn.Linear(4, 4), docs, loss_fn=loss, precision="float32")
    assert seen == {before}


def test_convolutions_keep_float32s_accuracy():
    model = torch.nn.Sequential(*(torch.nn.Conv2d(64, 64, 3) for _ in range(2)))
    images, exact = torch.randn(3, 64, 32, 32), copy.deepcopy(model).double()
    grads = (torch.autograd.grad(exact(x.double()).sin().sum(), exact.parameters()) for x in images)
    rows = torch.stack([torch.cat([g.flatten() for g in own]) for own in grads])
    found = gramtorch.gram(
        model, [{"x": x} for x in images], loss_fn=lambda m, b: m(b["x"]).sin().sum((1, 2, 3))
    )
    assert error(found, rows @ rows.T) < 1e-5
