"""Tiny random models, documents, and the Gram from one plain backward pass a document."""

import torch
import transformers
from peft import LoraConfig, get_peft_model
from torch.nn import functional

VOCABULARY = 97
_COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "initializer_range": 0.1,
}
_LLAMA = {"intermediate_size": 48, "num_key_value_heads": 2, "max_position_embeddings": 64}
_WINDOW = {"sliding_window": 12}  # longer than the probe, shorter than most documents
_MIXED = {**_WINDOW, "head_dim": 8, "layer_types": ["sliding_attention", "full_attention"]}
_EXPERTS = {"num_experts_per_tok": 2}

# name: (the route that it must take, its configuration)
ARCHITECTURES = {
    "llama": ("packed", _LLAMA),
    "mistral": ("packed", _LLAMA | _WINDOW),
    "qwen2": ("packed", _LLAMA | _WINDOW | {"use_sliding_window": True, "max_window_layers": 1}),
    "qwen3": ("packed", _LLAMA | {"head_dim": 8}),
    "gemma2": ("packed", _LLAMA | _MIXED | {"final_logit_softcapping": 30.0}),
    "gemma3_text": ("packed", _LLAMA | _MIXED),
    "gpt2": ("packed", {"max_position_embeddings": 64}),
    "gpt_neox": ("packed", {"intermediate_size": 48}),
    "opt": ("packed", {"ffn_dim": 48, "word_embed_proj_dim": 32}),
    "phi3": ("packed", _LLAMA),
    "cohere": ("packed", _LLAMA | {"logit_scale": 0.5}),
    "granite": ("packed", _LLAMA | {"logits_scaling": 3.0}),
    "mixtral": ("packed", _LLAMA | _EXPERTS | {"num_local_experts": 4}),
    "gpt_oss": ("packed", _LLAMA | _MIXED | _EXPERTS | {"num_local_experts": 4}),
    "bloom": ("padded", {}),
    "falcon": ("padded", {}),
    "mpt": ("padded", {}),
    "lfm2": ("padded", _LLAMA | {"layer_types": ["conv", "full_attention"]}),
    "mamba": ("padded", {"state_size": 4}),
}


def base_model(name="llama", **changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(name, **_COMMON | ARCHITECTURES[name][1] | changes)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def with_lora(model, **settings):
    """An adapter as after some training: no factor is zero."""
    conv1d = model.config.model_type == "gpt2"
    defaults = {"r": 4, "lora_alpha": 6, "target_modules": "all-linear", "fan_in_fan_out": conv1d}
    return shaken(get_peft_model(model, LoraConfig(**defaults | settings)))


def shaken(model):
    with torch.no_grad():
        for name, param in model.named_parameters():
            if "lora_" in name:
                param += 0.1 * torch.randn_like(param)
    return model.eval()


def lora_model(name="llama", **settings):
    if name == "mamba":
        settings.setdefault("target_modules", ["in_proj", "x_proj"])
    if name in ("mixtral", "gpt_oss"):
        settings.setdefault("target_modules", ["q_proj", "v_proj"])
    return with_lora(base_model(name), **settings)


def documents(lengths=(9, 30, 2, 17, 24, 17), seed=1):
    """Every other one has an unlabelled prompt."""
    generator, docs = torch.Generator().manual_seed(seed), []
    for i, length in enumerate(lengths):
        ids = torch.randint(3, VOCABULARY, (length,), generator=generator, device="cpu").tolist()
        prompt = length // 2
        docs.append({"input_ids": ids})
        if i % 2:
            docs[-1]["labels"] = [-100] * prompt + ids[prompt:]
    return docs


def token_losses(model, doc):
    ids = torch.as_tensor(doc["input_ids"], device=next(model.parameters()).device)
    labels = torch.as_tensor(doc.get("labels", ids), device=ids.device)
    logits = model(input_ids=ids[None]).logits[0, -len(ids) : -1].double()
    return functional.cross_entropy(logits, labels[1:], reduction="none"), labels[1:] != -100


def mean_loss(model, doc):
    losses, labelled = token_losses(model, doc)
    return losses.sum() / labelled.sum()


def own_loss(model, doc):
    device = next(model.parameters()).device
    return model(**{key: torch.as_tensor(v, device=device)[None] for key, v in doc.items()}).loss


def loop_gradients(model, docs, loss=mean_loss):
    """{name: (N, *shape)} in float64."""
    params = {name: p for name, p in model.named_parameters() if p.requires_grad}
    rows = []
    model.zero_grad()
    for doc in docs:
        loss(model, doc).backward()
        rows.append([torch.zeros_like(p) if p.grad is None else p.grad for p in params.values()])
        model.zero_grad()
    columns = zip(params, zip(*rows, strict=True), strict=True)
    return {name: torch.stack([g.to_dense() for g in own]).double() for name, own in columns}


def inner_products(grads, others=None):
    others = others or grads
    return sum(
        g.reshape(len(g), -1) @ others[n].reshape(len(others[n]), -1).T for n, g in grads.items()
    )


def loop_gram(model, docs, loss=mean_loss):
    return inner_products(loop_gradients(model, docs, loss))
