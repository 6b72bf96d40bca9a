"""The Gram equals one backward pass a document, whatever is trained, and by the expected route."""

import peft
import pytest
import torch
import transformers

import gramtorch
from gramkernels import use_backend
from tests.support.layers import error
from tests.support.models import (
    ARCHITECTURES,
    base_model,
    documents,
    loop_gram,
    lora_model,
    own_loss,
    shaken,
    with_lora,
)

DOCS = documents()


def check(model, routes, route="packed", docs=DOCS):
    assert error(gramtorch.gram(model, docs), loop_gram(model, docs)) < 1e-5
    assert routes[-1].name == route


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_lora(name, routes):
    check(lora_model(name), routes, ARCHITECTURES[name][0])
    assert routes[0].takes("head")


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_full_fine_tuning(name, routes):
    check(base_model(name), routes, ARCHITECTURES[name][0], documents((5, 20, 2, 14)))


@pytest.mark.parametrize("name", ["llama", "gemma2", "gemma3_text", "gpt2"])
def test_eager_attention(name, routes):
    model = base_model(name)
    model.set_attn_implementation("eager")
    check(with_lora(model), routes)


@pytest.mark.parametrize("name", ["llama", "gpt2"])
@pytest.mark.parametrize(
    "settings",
    [
        {"use_rslora": True},
        {"rank_pattern": {"q_proj": 2, "c_fc": 40}, "alpha_pattern": {"v_proj": 1, "c_attn": 1}},
        {"use_dora": True},
        {"bias": "all"},
        {"lora_bias": True},
        {"modules_to_save": ["lm_head", "norm", "ln_f"]},
        {"target_modules": ["embed_tokens", "wte", "lm_head", "q_proj", "c_attn"]},
        {"trainable_token_indices": [5, 6, 40]},
    ],
    ids=lambda settings: next(iter(settings)),
)
@pytest.mark.filterwarnings("ignore:::peft")
def test_lora_variants(name, settings, routes):
    check(lora_model(name, **settings), routes)


def test_a_fresh_adapter(routes):
    check(peft.get_peft_model(base_model(), peft.LoraConfig(target_modules="all-linear")), routes)


def test_several_active_adapters_one_half_frozen(routes):
    model = lora_model()
    model.add_adapter("second", peft.LoraConfig(r=3, target_modules=["q_proj", "down_proj"]))
    model.add_adapter("idle", peft.LoraConfig(r=2, target_modules=["q_proj"]))
    model.base_model.set_adapter(["default", "second"])
    for name, param in model.named_parameters():
        param.requires_grad_(param.requires_grad and "lora_A.second" not in name)
    check(shaken(model), routes)


@pytest.mark.parametrize(
    ("config", "route"),
    [
        (peft.IA3Config(task_type="CAUSAL_LM"), "packed"),
        (peft.LoHaConfig(target_modules=["q_proj"], init_weights=False), "packed"),
        (peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=5), "single"),
    ],
    ids=["ia3", "loha", "prompt"],
)
@pytest.mark.filterwarnings("ignore::gramtorch.SlowPathWarning")
def test_other_adapters(config, route, routes):
    model = peft.get_peft_model(base_model(), config).eval()
    labelled = [{"labels": doc["input_ids"]} | doc for doc in DOCS]
    assert error(gramtorch.gram(model, DOCS), loop_gram(model, labelled, own_loss)) < 1e-5
    assert routes[-1].name == route


def test_adapters_on_stacked_experts(routes):
    targets = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
    check(lora_model("mixtral", target_parameters=targets), routes)


def test_tied_and_reused_weights(routes):
    model = base_model(tie_word_embeddings=True)
    first, second = model.model.layers
    second.mlp = first.mlp
    second.self_attn.o_proj.weight = first.self_attn.q_proj.weight
    check(model, routes, docs=documents((5, 8, 3)))


def test_one_odd_parameter_leaves_the_rest_batched(routes):
    model = lora_model()
    model.base_model.model.model.norm.weight.requires_grad_()
    shapes = []
    model.base_model.model.model.layers[0].register_forward_pre_hook(
        lambda module, args: shapes.append(args[0].shape[1])
    )
    gramtorch.gram(model, documents((20, 21, 22, 23)))
    assert shapes[-1] == 86 - 4  # A last token is only a target.
    check(model, routes)


def test_a_batch_with_as_many_tokens_as_heads(routes):
    model = base_model("gemma3_text")
    model.requires_grad_(False).model.layers[0].self_attn.q_norm.requires_grad_()
    check(model, routes, docs=documents((30, 2, 2)))


def test_frequencies_that_switch_with_length(routes):
    rope = {
        "rope_type": "longrope",
        "short_factor": [1.0] * 4,
        "long_factor": [3.0] * 4,
        "original_max_position_embeddings": 20,
    }
    model = base_model("phi3", rope_parameters=rope, original_max_position_embeddings=20)
    check(with_lora(model), routes)


def test_wrapped_models(routes):
    model = lora_model()
    assert error(gramtorch.gram(torch.compile(model), DOCS), loop_gram(model, DOCS)) < 1e-5


def test_float64():
    model = lora_model("gpt2").double()
    result = gramtorch.gram(model, DOCS)
    assert result.dtype == torch.float64
    assert error(result, loop_gram(model, DOCS)) < 1e-12


@pytest.mark.parametrize("make", [lora_model, base_model])
def test_through_triton(triton_device, make, routes):
    docs = documents((5, 12, 3))
    model = make().to(triton_device)
    check(model, routes, docs=docs)
    with use_backend("reference"):
        expected = gramtorch.gram(model, docs, precond="adam")
    assert error(gramtorch.gram(model, docs, precond="adam"), expected) < 1e-4


def test_smollm2(routes):
    name = "HuggingFaceTB/SmolLM2-135M"
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    model = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear")).eval()
    for name, param in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(param, std=0.01)
    tokenizer = transformers.AutoTokenizer.from_pretrained(model.name_or_path)
    texts = [
        "The tide rises twice a day.",
        "Knead the dough, then let it rest for an hour.",
        "Hi there",
    ]
    docs = [tokenizer(text) for text in texts]
    assert error(gramtorch.gram(model, docs), loop_gram(model, docs)) < 1e-4
    assert routes[0].name == "packed"
