from dataclasses import replace

import peft
import torch
import transformers

import gramtorch
from gramkernels.backends import split
from gramkernels.backends.gpu import launch, tiles
from tests.support.layers import error
from tests.support.models import loop_gram

NAME = "HuggingFaceTB/SmolLM2-135M"
TEXTS = ["The tide rises twice a day.", "Knead the dough, then let it rest for an hour."]


def test_real_text_through_every_kernel(accelerator, routes, monkeypatch):
    """The weights stay in bfloat16, and the answer is float64 autograd's."""
    base = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.bfloat16)
    model = peft.get_peft_model(base, peft.LoraConfig(r=2, target_modules=["q_proj", "up_proj"]))
    for name, param in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(param, std=0.01)
    docs = list(map(transformers.AutoTokenizer.from_pretrained(NAME), TEXTS))
    if accelerator.type == "sim":
        # The interpreter is too slow to split so many weights, and is quickest on large tiles.
        monkeypatch.setattr(split, "_THINNEST", 1000)
        sizes = {"dot32": {"depth": 4096}, "grouped16": {"cols": 2048}}
        sizes |= {"gate": {"rows": 32, "cols": 2048}, "cross_entropy": {"cols": 65536}}
        for name, change in sizes.items():
            monkeypatch.setitem(
                tiles.TILES, name, [replace(t, **change) for t in tiles.TILES[name]]
            )
    launched, run = set(), launch.run
    monkeypatch.setattr(
        launch, "run", lambda plan, *rest: launched.add(plan.name) or run(plan, *rest)
    )

    found = gramtorch.gram(model.eval().to(accelerator), docs, precision="float32")
    assert error(found, loop_gram(model.cpu().double(), docs)) < 1e-4
    (fused,) = (own for own in routes[0].shortcuts if own.name == "fused layers")
    assert (routes[0].name, len(fused.makers | fused.others)) == ("packed", 4 * 30 + 1)
    assert launched >= {"attend64", "gate", "cross_entropy", "grouped16", "dot32"}
