import pytest
import torch

from gramtorch.passes.options import Settings
from gramtorch.prediction.expansion import changes_at
from gramtorch.prediction.training import Recipe, open_fine_tuner
from tests.support.layers import error
from tests.support.models import documents, lora_model

DOCS, QUERIES = documents([9, 12]), documents([7, 12, 15, 9, 20, 11], 5)


@pytest.mark.parametrize(
    "sizes",
    [[0.0] * 8, [1e-3] * 12, [0.3] * 12, [1e-5] * 3 + [1e-2] * 9, torch.logspace(-4, 0, 12)],
    ids=["equal", "near", "far", "some tiny", "mixed"],
)
def test_each_row_is_near_a_forward_pass_however_the_weights_lie(sizes):
    with open_fine_tuner(lora_model(), DOCS, Recipe("sgd", 0, 0), Settings(), QUERIES) as tuner:
        before, shared = tuner.starting_losses(tuner.targets), torch.randn_like(tuner.start)
        ends = [tuner.start + size * (shared + torch.randn_like(shared)) for size in sizes]
        found = changes_at(tuner, ends, before)
        truth = changes_at(tuner, ends, before, expand=False)
    for row, real in zip(found, truth, strict=True):
        assert row.dist(real) < 1e-5 or error(row, real) < 0.1
