import copy

import peft
import pytest
import torch

import gramtorch
from tests.support.layers import error
from tests.support.manifold import product
from tests.support.models import base_model, documents, lora_model, mean_loss

(DOC,) = documents([16])  # Its gradient has rank 15 at most, which the sketch holds whole.


def fresh(name, **settings):
    config = peft.LoraConfig(r=3, lora_alpha=5, target_modules="all-linear", **settings)
    config.fan_in_fan_out = name == "gpt2"
    return peft.get_peft_model(base_model(name), config).eval()


def test_the_start_comes_from_the_gradients_singular_vectors():
    model, base = fresh("llama"), base_model()
    before = mean_loss(base, DOC)
    before.backward()
    gramtorch.locally_optimal_init(model, lambda: mean_loss(model, DOC))
    assert mean_loss(model, DOC).item() == pytest.approx(before.item(), rel=1e-6)
    layer = model.base_model.model.model.layers[1].mlp.up_proj
    (pair,) = gramtorch.lora_pairs(layer)
    u, _, vt = torch.linalg.svd(base.model.layers[1].mlp.up_proj.weight.grad.double())
    core = u[:, :3].T @ product(*pair) @ vt[3:6].T  # Each singular vector's sign is free.
    assert error(core.abs(), 0.01 / 3**0.5 * torch.eye(3)) < 1e-3


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("gpt2", {}),
        (
            "llama",
            {"use_rslora": True, "rank_pattern": {"k_proj": 12}, "modules_to_save": ["norm"]},
        ),
    ],
)
def test_the_export_loads_on_the_untouched_base(name, settings, tmp_path):
    model = fresh(name, **settings)
    start = gramtorch.locally_optimal_init(model, lambda: mean_loss(model, DOC))
    optimizer, config = gramtorch.Riemannion(model, 1e-3), copy.deepcopy(model.peft_config)
    for _ in range(3):
        optimizer.zero_grad()
        mean_loss(model, DOC).backward()
        optimizer.step()
    start.export(tmp_path)
    loaded, ids = (
        peft.PeftModel.from_pretrained(base_model(name), tmp_path),
        torch.tensor([DOC["input_ids"]]),
    )
    assert error(loaded(ids).logits, model(ids).logits) < 1e-5
    assert model.peft_config == config


def test_unsuitable_models():
    for model, message in (lora_model(), "fresh adapter"), (fresh("llama").bfloat16(), "float32"):
        with pytest.raises(ValueError, match=message):
            gramtorch.locally_optimal_init(model, lambda model=model: mean_loss(model, DOC))
