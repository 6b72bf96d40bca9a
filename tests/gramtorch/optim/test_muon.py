import copy

import torch
from torch import nn

import gramtorch


def test_retraining_and_the_preconditioner_both_take_a_convolution_as_a_matrix():
    convolution, linear = nn.Conv2d(2, 3, 2, bias=False), nn.Linear(8, 3, bias=False)
    linear.weight.data = convolution.weight.data.flatten(1).clone()
    docs, found = [{"x": x} for x in torch.randn(5, 2, 2, 2)], []
    for layers in [convolution, nn.Flatten()], [nn.Flatten(), linear]:
        model = copy.deepcopy(nn.Sequential(*layers))
        loss = {"loss_fn": lambda model, batch: (model(batch["x"]) - 1).square().sum(1)}
        changes = gramtorch.retrain(
            model, docs, [[0, 1, 2]], optimizer="muon", lr=0.02, steps=3, **loss
        )
        found.append((changes, gramtorch.gram(model, docs, precond="muon", **loss)))
    torch.testing.assert_close(*found, rtol=1e-3, atol=1e-4)
