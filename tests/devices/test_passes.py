"""The fused pass, the split products and the loss scale, against autograd on the CPU."""

import copy

import pytest
import torch
import transformers

import gramtorch
from gramkernels.backends import split, trials
from gramkernels.backends.gpu import launch
from tests.support.layers import error
from tests.support.models import base_model, documents, loop_gram, lora_model, with_lora

DOCS = documents((5, 20, 2, 14))
# name: the kernels that it must launch, beside attention, the head's and the grouped one
FAMILIES = {
    **dict.fromkeys(["llama", "mistral", "qwen3", "gemma3_text"], ("rms_norm", "rotate", "gate")),
    "phi3": ("rms_norm", "rotate", "gate"),
    "cohere": ("gate",),
    "gpt2": (),
}


@pytest.fixture
def launched(monkeypatch):
    """The names of the tiles that have been launched outside a trial."""
    names, run, problem = set(), launch.run, trials._problem

    def unrecorded(*arguments):
        before, found = set(names), problem(*arguments)
        names.intersection_update(before)
        return found

    monkeypatch.setattr(trials, "_problem", unrecorded)
    monkeypatch.setattr(launch, "run", lambda plan, *rest: names.add(plan.name) or run(plan, *rest))
    return names


def check(model, device, tolerance=1e-5, docs=DOCS, **options):
    expected = loop_gram(copy.deepcopy(model).float(), docs)
    model.to(device).tie_weights()  # A move to the stand-in device unties them.
    assert error(gramtorch.gram(model, docs, **options), expected) < tolerance


@pytest.mark.parametrize("name", FAMILIES)
def test_families_take_their_fused_layers(accelerator, launched, name):
    check(lora_model(name), accelerator)
    assert {"attend64", "cross_entropy", "grouped16"} <= launched
    assert launched & {"rms_norm", "rotate", "gate"} == set(FAMILIES[name])


@pytest.mark.parametrize(("name", "fused"), [("gemma2", True), ("gpt_oss", False)])
def test_eager_attention_with_a_cap_or_with_sinks(accelerator, launched, name, fused):
    model = base_model(name, **{"attn_logit_softcapping": 0.5} if fused else {})
    model.set_attn_implementation("eager")
    model.set_experts_implementation("eager")
    check(with_lora(model, target_modules=["q_proj", "v_proj"]), accelerator)
    assert ("attend64" in launched) == fused


def test_trained_norms_and_full_weights(accelerator):
    check(
        base_model("gemma3_text", num_hidden_layers=1, layer_types=["sliding_attention"]),
        accelerator,
    )


def test_a_changed_layer_runs_as_it_is(accelerator, launched):
    class Shifted(transformers.models.llama.modeling_llama.LlamaRMSNorm):
        def forward(self, x):
            return super().forward(x) + 0.1

    model = lora_model()
    for module in model.modules():
        if isinstance(module, Shifted.__base__):
            module.__class__ = Shifted
        if hasattr(module, "act_fn"):
            module.act_fn.register_forward_hook(lambda module, args, y: y.clamp(max=0.2))
    check(model, accelerator)
    assert launched & {"rms_norm", "rotate", "gate"} == {"rotate"}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_float32s_answer_from_split_products(accelerator, launched, monkeypatch, dtype):
    monkeypatch.setattr(split, "_THINNEST", 1)
    model = base_model(num_hidden_layers=1).to(dtype)
    check(with_lora(model, target_modules=["q_proj", "up_proj"]), accelerator, precision="float32")
    assert "split" in launched


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_models(accelerator, routes, dtype):
    check(with_lora(base_model().to(dtype)), accelerator, 3e-2)
    assert routes[0].takes("fused layers")


def test_autocast(accelerator, routes):
    model = lora_model("qwen3")
    expected = loop_gram(model, DOCS)
    with torch.autocast(accelerator.type, torch.bfloat16):
        assert 1e-5 < error(gramtorch.gram(model.to(accelerator), DOCS), expected) < 3e-2
    assert routes[0].takes("fused layers")


@pytest.mark.parametrize(
    "broken", ["rms_norm", "rotate", "gate", "keys64", "cross_entropy", "grouped16", "split"]
)
def test_a_kernel_that_fails_on_this_device_is_left_out(accelerator, monkeypatch, broken):
    run = launch.run
    monkeypatch.setattr(launch, "run", lambda plan, *rest: plan.name == broken or run(plan, *rest))
    monkeypatch.setattr(trials, "verdicts", {})
    monkeypatch.setattr(torch.Tensor, "new_empty", torch.Tensor.new_zeros)
    monkeypatch.setattr(split, "_THINNEST", 1)
    model = with_lora(
        base_model(num_hidden_layers=1).bfloat16(), target_modules=["q_proj", "k_proj"]
    )
    options = {"precision": "float32"} if broken == "split" else {}
    with pytest.warns(gramtorch.SlowPathWarning, match="failed its check on"):
        check(model, accelerator, 1e-5 if options else 3e-2, DOCS[:2], **options)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"precision": "float32"},
        {"score": "trace"},
        {"precond": "adam", "storage": "bfloat16", "store": "store"},
    ],
    ids=str,
)
@pytest.mark.parametrize("name", ["llama", "gemma3_text"])
def test_every_launch_of_a_job_has_had_a_trial(
    accelerator, untried, monkeypatch, tmp_path, name, options
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(split, "_THINNEST", 1)
    model = with_lora(base_model(name).bfloat16(), target_modules=["q_proj", "v_proj"])
    gramtorch.gram(model.to(accelerator), DOCS[:3], DOCS[3:], **options)
    assert trials.verdicts
    assert untried == set()
