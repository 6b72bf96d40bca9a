import pytest
import torch

import gramtorch
from bench.baselines import PerLayerRiemannion
from bench.inputs import adapter_pairs

MODELS = {
    "SmolLM2-135M": (30, 576, 192, 1536),
    "8 layers, 2048 wide": (8, 2048, 512, 5504),
    "3 layers, 333 wide": (3, 333, 111, 1001),
}


@pytest.mark.parametrize("rank", [16, 64])
@pytest.mark.parametrize("model", MODELS)
def test_step(compare, model, rank):
    """Every call gives the first layer's change in the first step, which all ways must agree on."""

    def stepper(make):
        pairs = adapter_pairs(*MODELS[model], rank)
        optimizer, (a, b) = make(pairs), pairs[0]
        gradients = {}
        for first, second in pairs:
            shape = len(second), first.shape[1]
            if shape not in gradients:
                gradients[shape] = torch.randn(shape, generator=torch.Generator().manual_seed(0))
            first.grad, second.grad = second.T @ gradients[shape], gradients[shape] @ first.T
            first.grad, second.grad = first.grad.detach(), second.grad.detach()
        before = (b @ a).detach()
        optimizer.step()
        change = (b @ a).detach() - before
        return lambda: (optimizer.step(), change)[1]

    ours = stepper(lambda pairs: gramtorch.Riemannion(pairs, 1e-2, adjust_lr=False))
    usual = stepper(lambda pairs: PerLayerRiemannion(pairs, 1e-2))
    compare("Riemannion", f"{model}, r{rank}", ours, {"QR and SVD": usual})
