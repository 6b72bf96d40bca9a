from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

import gramtorch
from gramtorch import Preconditioner
from tests.support.layers import error
from tests.support.models import documents, lora_model

DOCS = documents()
SAMPLE = Path(__file__).parents[2] / "samples" / "preconditioner-v1.safetensors"


@pytest.mark.parametrize("kind", ["identity", "adam", "muon", "riemannion", "ekfac"])
def test_fit_save_load_and_reuse(kind, tmp_path):
    model, path, done = lora_model(), tmp_path / "p.safetensors", []
    gramtorch.fit_preconditioner(model, DOCS, kind).save(path)
    expected = gramtorch.gram(model, DOCS, precond=kind)
    assert Preconditioner.load(path).kind == kind
    assert (
        error(gramtorch.gram(model, DOCS[:3], precond=path, progress=done.append), expected[:3, :3])
        < 1e-5
    )
    assert sum(done) == 3


def test_version_1_still_opens():
    precond = Preconditioner.load(SAMPLE)
    docs = [{"x": [1.0, 0.0]}, {"x": [0.0, 1.0]}]
    gram = gramtorch.gram(
        torch.nn.Linear(2, 2), docs, precond=precond, loss_fn=lambda model, b: model(b["x"]).sum(1)
    )
    # The weight's transformed gradients are [[0, 0], [0, 2]] and [[0, 0], [2, 0]], under the
    # diagonal [[1, 2], [3, 4]]. The bias adds 5 + 6.
    assert gram.tolist() == [[27, 11], [11, 23]]


def test_another_model_is_refused():
    precond = gramtorch.fit_preconditioner(lora_model(), DOCS, "adam")
    with pytest.raises(ValueError, match="fitted for another shape"):
        gramtorch.gram(lora_model(r=2), DOCS, precond=precond)
    with pytest.raises(ValueError, match="only in the preconditioner"):
        gramtorch.gram(lora_model(target_modules=["q_proj"]), DOCS, precond=precond)


def test_other_files_are_refused(tmp_path):
    path = tmp_path / "p.safetensors"
    path.write_bytes(SAMPLE.read_bytes()[:-3])
    with pytest.raises(ValueError, match="expected a whole safetensors file"):
        Preconditioner.load(path)
    save_file({}, path, {"format": "gramkernels.preconditioner", "format_version": "2"})
    with pytest.raises(ValueError, match="expected format version 1, got 2"):
        Preconditioner.load(path)
