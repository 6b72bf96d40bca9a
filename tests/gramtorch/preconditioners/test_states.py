"""Each optimizer's state, live and saved, gives the P that its own next step applies."""

import copy

import pytest
import torch
import transformers
from torch import nn

import gramtorch
from gramkernels import transform_gradients
from tests.support.layers import error
from tests.support.models import base_model, documents, lora_model, own_loss, with_lora

pytestmark = pytest.mark.cpu_default
DOCS = [doc | {"labels": doc["input_ids"]} for doc in documents((9, 13, 17))]


def optimizer_class(library, name):
    return getattr(pytest.importorskip(f"{library}.optim"), name)


def trained(model, folder, optim="adamw_torch", **options):
    run = {"max_steps": 3, "per_device_train_batch_size": 1, "learning_rate": 1e-3, "optim": optim}
    arguments = transformers.TrainingArguments(folder, use_cpu=True, report_to=[], **run)
    trainer = transformers.Trainer(model, arguments, train_dataset=DOCS, **options)
    trainer.train()
    return trainer.optimizer


def applied(root, gradient):
    half = transform_gradients(root, gradient[None])[0]
    half = half if root.diag is None else half * root.diag
    half = half if root.left is None else root.left @ half
    return half if root.right is None else half @ root.right.T


# With no momentum and a second moment that does not move, a step is -lr · P g.
STEPPERS = {
    "8-bit AdamW": lambda p: optimizer_class("bitsandbytes", "AdamW8bit")(
        p, 1.0, (0.0, 0.999), weight_decay=0
    ),
    "32-bit AdamW": lambda p: optimizer_class("bitsandbytes", "AdamW32bit")(
        p, 1.0, (0.0, 0.999), weight_decay=0
    ),
    "Adafactor": lambda p: transformers.Adafactor(
        p, 1.0, clip_threshold=1e9, relative_step=False, scale_parameter=False
    ),
    "scaled Adafactor": lambda p: transformers.Adafactor(
        p, 1e-3, clip_threshold=1e9, relative_step=False
    ),
    "torch's Adafactor": lambda p: torch.optim.Adafactor(p, 1e-3, d=1e9),
    "Muon": lambda p: torch.optim.Muon(p, 1.0, 0, nesterov=False, momentum=0.0),
    "matched Muon": lambda p: torch.optim.Muon(
        p, 1.0, 0, nesterov=False, momentum=0.0, adjust_lr_fn="match_rms_adamw"
    ),
}


@pytest.mark.parametrize("shape", [(128, 48), (48, 128)])
@pytest.mark.parametrize("name", STEPPERS)
def test_p_takes_the_last_gradient_to_the_last_step(name, shape):
    layer = nn.Linear(*shape[::-1], bias=False)
    optimizer = STEPPERS[name](list(layer.parameters()))
    for _ in range(3):
        before, gradient = (
            layer.weight.detach().clone(),
            torch.randn(shape) * torch.linspace(0.5, 2, shape[1]),
        )
        layer.weight.grad = gradient.clone()
        optimizer.step()
    step = (before - layer.weight.detach()) / optimizer.param_groups[0]["lr"]
    root = gramtorch.fit_preconditioner(layer, None, optimizer).roots["weight"]
    # Muon iterates in bfloat16, and 8-bit state is rounded after the step.
    assert error(applied(root, gradient), step) < (
        5e-2 if "Muon" in name or "8-bit" in name else 2e-3
    )


@pytest.mark.parametrize("name", ["AdamW8bit", "AdamW4bit"])
def test_torchaos_state_is_adams_within_its_rounding(name, tmp_path):
    layers = [nn.Linear(128, 64, bias=False) for _ in range(2)]
    optimizers = (
        optimizer_class("torchao", name)(layers[0].parameters()),
        torch.optim.AdamW(layers[1].parameters()),
    )
    with torch.compiler.set_stance("force_eager"):
        for gradient in 1 + torch.rand(3, 64, 128):
            for layer, optimizer in zip(layers, optimizers, strict=True):
                layer.weight.grad = gradient.clone()
                optimizer.step()
    torch.save(optimizers[0].state_dict(), tmp_path / "optimizer.pt")
    live, plain, saved = (
        gramtorch.fit_preconditioner(layers[i % 2], None, source).roots["weight"].diag
        for i, source in enumerate([*optimizers, tmp_path])
    )
    assert error(live, plain) < 0.05
    assert torch.equal(saved, live)


TRAINERS = {
    "8-bit AdamW": lambda model: {"optim": "adamw_bnb_8bit"},
    "paged AdamW": lambda model: {"optim": "paged_adamw_8bit"},
    "Adafactor": lambda model: {"optim": "adafactor"},
    "SGD": lambda model: {"optim": "sgd"},
    "Muon": lambda model: {"optimizer_cls_and_kwargs": (torch.optim.Muon, {"lr": 1e-3})},
    "Riemannion": lambda model: {"optimizers": (gramtorch.Riemannion(model, 1e-3), None)},
    "Trainer's Riemannion": lambda model: {
        "optimizer_cls_and_kwargs": (gramtorch.Riemannion, {"lr": 1e-3})
    },
}


@pytest.mark.parametrize("name", TRAINERS)
def test_a_checkpoint_equals_the_live_optimizer(name, tmp_path):
    if "AdamW" in name:
        pytest.importorskip("bitsandbytes")
    others = {"modules_to_save": ["norm", "lm_head"]} if "Riemannion" in name else {}
    model = with_lora(base_model(hidden_size=64), r=64 if "AdamW" in name else 4, **others)
    optimizer = trained(model, tmp_path, **TRAINERS[name](model))
    expected = gramtorch.gram(model, DOCS, precond=optimizer)
    assert (expected.diagonal() > 0).all()
    assert error(gramtorch.gram(model, DOCS, precond=tmp_path / "checkpoint-3"), expected) < 1e-6


def test_trainer_builds_the_same_riemannion(tmp_path):
    first = lora_model()
    second = copy.deepcopy(first)
    for model, name in (first, "Riemannion"), (second, "Trainer's Riemannion"):
        trained(model, tmp_path, **TRAINERS[name](model))
    torch.testing.assert_close(first.state_dict(), second.state_dict())


@pytest.mark.parametrize("weights", ["fresh", "later", "fresh, with the state alone"])
def test_state_that_belongs_to_other_weights_is_refused(weights, tmp_path):
    model, checkpoint = lora_model(), tmp_path / "checkpoint-3"
    trained(model, tmp_path)
    for _, b, _ in gramtorch.lora_pairs(model):
        b.data.mul_(1.01 if weights == "later" else 0)
    if "alone" in weights:
        (checkpoint / "adapter_model.safetensors").unlink()
    with pytest.raises(ValueError, match=r"other weights|a fresh adapter"):
        gramtorch.gram(model, DOCS, precond=checkpoint)


def test_several_optimizers_share_the_parameters():
    model = with_lora(base_model(), modules_to_save=["norm"])
    params = [param for param in model.parameters() if param.requires_grad]
    both = [
        torch.optim.Muon([p for p in params if p.ndim == 2]),
        torch.optim.AdamW([p for p in params if p.ndim == 1]),
    ]
    own_loss(model, DOCS[0]).backward()
    for optimizer in both:
        optimizer.step()
    roots = gramtorch.fit_preconditioner(model, None, both).roots
    assert {name: root.diag is not None for name, root in roots.items()} == {
        name: "lora" not in name for name in roots
    }


def test_a_parameter_that_was_never_stepped_is_fine_while_its_gradient_is_zero(tmp_path):
    model = nn.ModuleDict({"used": nn.Linear(3, 2), "idle": nn.Linear(3, 2)})
    docs, optimizer = [{"x": x} for x in torch.randn(4, 3)], torch.optim.Adam(model.parameters())
    model["used"](torch.randn(5, 3)).square().sum().backward()
    optimizer.step()
    gramtorch.fit_preconditioner(model, None, optimizer).save(tmp_path / "p")

    def gram(name, precond):
        return gramtorch.gram(
            model, docs, precond=precond, loss_fn=lambda m, b: m[name](b["x"]).square().sum(1)
        )

    found = gram("used", optimizer)
    for precond in optimizer, tmp_path / "p":
        with pytest.raises(ValueError, match=r"idle.* has not stepped it"):
            gram("idle", precond)
    model["idle"].requires_grad_(False)
    assert error(found, gram("used", optimizer)) < 1e-6
