"""Models and documents for timing the whole job, and ways to its Gram in plain torch."""

from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

import peft
import torch
import transformers
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from bench.inputs import Shape
from gramtorch.compat.transformers import limit_hub_timeout

Docs = list[dict[str, list[int]]]


def with_adapter(model: nn.Module, rank: int = 16) -> nn.Module:
    """LoRA on every linear layer, with no factor zero, as after some training."""
    torch.manual_seed(0)
    config = peft.LoraConfig(r=rank, lora_alpha=rank, target_modules="all-linear")
    config.fan_in_fan_out = model.config.model_type == "gpt2"
    model = peft.get_peft_model(model, config).eval()
    for name, param in model.named_parameters():
        if "lora_B" in name:
            nn.init.normal_(param, std=0.01)
    return model


def pretrained(name: str) -> nn.Module:
    transformers.utils.logging.disable_progress_bar()
    limit_hub_timeout()
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)


# Published sizes. A toy model has the same kinds of layers.
_SIZES = "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "head_dim"
_HEADS = "num_attention_heads", "num_key_value_heads"
SHAPES = {
    "Gemma 3 1B": ("gemma3_text", (262144, 1152, 6912, 26, 256, 4, 1), {"sliding_window": 512}),
    "Llama 3 8B": ("llama", (128256, 4096, 14336, 32, 128, 32, 8), {"rope_theta": 5e5}),
    "Qwen 3 4B": ("qwen3", (151936, 2560, 9728, 36, 128, 32, 8), {}),
    "Gemma 3 270M": ("gemma3_text", (262144, 640, 2048, 18, 256, 4, 1), {"sliding_window": 512}),
    "Qwen 2.5 0.5B": ("qwen2", (151936, 896, 4864, 24, 64, 14, 2), {"tie_word_embeddings": True}),
    "toy": ("gemma3_text", (64, 16, 32, 1, 8, 2, 1), {"sliding_window": 4}),
}


def random_model(
    name: str, device: str, dtype: torch.dtype = torch.bfloat16, rank: int = 16
) -> nn.Module:
    """Random weights in one of `SHAPES`, with an adapter."""
    kind, sizes, rest = SHAPES[name]
    settings = dict(zip(_SIZES + _HEADS, sizes, strict=True)) | rest
    config = transformers.AutoConfig.for_model(kind, max_position_embeddings=32768, **settings)
    torch.manual_seed(0)
    with torch.device(device):
        return with_adapter(
            transformers.AutoModelForCausalLM.from_config(config, dtype=dtype), rank
        )


def random_documents(model: nn.Module, count: int, tokens: tuple[int, int]) -> Docs:
    generator = torch.Generator().manual_seed(0)
    return [
        {"input_ids": torch.randint(model.config.vocab_size, (n,), generator=generator).tolist()}
        for n in Shape(count, 0, 0, tokens).lengths()
    ]


def random_chats(model: nn.Module, count: int, shared: int) -> Docs:
    """Chats with a system prompt of `shared` tokens, a question, and a reply that has the loss."""
    generator, docs = torch.Generator().manual_seed(0), []

    def draw(length: int) -> list[int]:
        return torch.randint(model.config.vocab_size, (length,), generator=generator).tolist()

    system = draw(shared)
    for lengths in torch.randint(12, 48, (count, 2), generator=generator).tolist():
        prompt, reply = system + draw(lengths[0]), draw(lengths[1])
        docs.append({"input_ids": prompt + reply, "labels": [-100] * len(prompt) + reply})
    return docs


def trainable(model: nn.Module) -> list[Tensor]:
    return [param for param in model.parameters() if param.requires_grad]


def sorted_batches(docs: Docs, tokens: int) -> Iterator[list[int]]:
    """Indices of documents of similar length, with at most `tokens` once padded."""
    order = sorted(range(len(docs)), key=lambda i: -len(docs[i]["input_ids"]))
    while order:
        count = max(tokens // len(docs[order[0]]["input_ids"]), 1)
        yield order[:count]
        order = order[count:]


def collate(docs: Docs) -> dict[str, Tensor]:
    ids = [torch.tensor(doc["input_ids"]) for doc in docs]
    labels = [torch.tensor(doc.get("labels", doc["input_ids"])) for doc in docs]
    padded = pad_sequence(ids, batch_first=True, padding_value=-100)
    return {
        "input_ids": padded.clamp(min=0),
        "attention_mask": (padded >= 0).long(),
        "labels": pad_sequence(labels, batch_first=True, padding_value=-100),
    }


def losses(model: nn.Module, batch: dict[str, Tensor], margins: bool = False) -> Tensor:
    """Each document's mean loss. Padding is on the right, where a causal model needs no mask."""
    device = next(model.parameters()).device
    logits = model(input_ids=batch["input_ids"].to(device), use_cache=False).logits
    labels = functional.pad(batch["labels"][:, 1:], (0, 1), value=-100).to(device)
    logits, targets = logits.flatten(0, 1), labels.flatten()
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    each = functional.cross_entropy(logits, targets, reduction="none")
    if margins:  # This is the inverse of softplus.
        each = (each + torch.log(-torch.expm1(-each.where(targets >= 0, 1)))) * (targets >= 0)
    return each.view_as(labels).sum(1) / (labels >= 0).sum(1)


def loop(model: nn.Module, docs: Docs) -> Tensor:
    """One backward pass a document."""
    params = trainable(model)
    features = params[0].new_empty(len(docs), sum(param.numel() for param in params))
    for doc, row in zip(docs, features, strict=True):
        grads = torch.autograd.grad(losses(model, collate([doc])).sum(), params)
        torch.cat([grad.flatten() for grad in grads], out=row)
    return features @ features.T


def plain_passes(model: nn.Module, docs: Docs, tokens: int) -> None:
    """Forward and backward over length-sorted batches, as in training."""
    for batch in sorted_batches(docs, tokens):
        total = losses(model, collate([docs[i] for i in batch])).sum()
        torch.autograd.grad(total, trainable(model))


def einsum_hooks(model: nn.Module, docs: Docs, tokens: int) -> Tensor:
    """Length-sorted batches, with a hook on each LoRA factor that forms its gradients.

    The backward pass goes to the embeddings, so that it forms no gradient of the batch.
    """
    layers = [m for m in model.modules() if isinstance(m, nn.Linear) and m.weight.requires_grad]
    features = {m: m.weight.new_empty(len(docs), *m.weight.shape) for m in layers}
    batches, start = list(sorted_batches(docs, tokens)), 0

    def watch(module: nn.Module, args: tuple[Tensor], output: Tensor) -> None:
        def keep(dy: Tensor) -> None:
            x = args[0].detach()
            features[module][start : start + len(dy)] = torch.einsum("nto,nti->noi", dy, x)

        output.register_hook(keep)

    inputs: list[Tensor] = []

    def embedded(module: nn.Module, args: tuple[Tensor], output: Tensor) -> None:
        inputs.append(output.requires_grad_())

    with ExitStack() as stack:
        for layer in layers:
            stack.enter_context(layer.register_forward_hook(watch))
        stack.enter_context(model.get_input_embeddings().register_forward_hook(embedded))
        for batch in batches:
            total = losses(model, collate([docs[i] for i in batch])).sum()
            torch.autograd.grad(total, inputs.pop())
            start += len(batch)
    back = torch.tensor([i for batch in batches for i in batch]).argsort()
    return sum((f.flatten(1) @ f.flatten(1).T).float() for f in features.values())[back][:, back]


def tracing_hooks(
    model: nn.Module, roots: dict[str, Any], queries: Docs, docs: Docs, tokens: int
) -> Tensor:
    """The tracing score under fitted `roots`, from whitened gradients that hooks form in turn."""
    held: dict[str, Tensor] = {}

    def run(batch: Docs) -> tuple[Tensor, Tensor]:
        """Each document's squared norm and products with the queries. Those come first."""
        sums, inputs, first = [0, 0], list[Tensor](), not held

        def watch(name: str, module: nn.Module, args: tuple[Tensor], output: Tensor) -> None:
            def add(dy: Tensor) -> None:
                left, right = (
                    dy.float() @ roots[name].left,
                    args[0].detach().float() @ roots[name].right,
                )
                gradients = torch.einsum("nto,nti->noi", left, right).flatten(1)
                sums[0] += gradients.square().sum(1)
                if first:
                    held[name] = gradients
                else:
                    sums[1] += gradients @ held[name].T

            output.register_hook(add)

        def embedded(module: nn.Module, args: tuple[Tensor], output: Tensor) -> None:
            inputs.append(output.requires_grad_())

        with ExitStack() as stack:
            for name in roots:
                layer = model.get_submodule(name.removesuffix(".weight"))
                stack.enter_context(layer.register_forward_hook(partial(watch, name)))
            stack.enter_context(model.get_input_embeddings().register_forward_hook(embedded))
            torch.autograd.grad(losses(model, collate(batch), margins=True).sum(), inputs)
        return sums[0], sums[1]

    norms = run(queries)[0].sqrt()
    scores = norms.new_empty(len(docs), len(queries))
    for batch in sorted_batches(docs, tokens):
        squares, products = run([docs[i] for i in batch])
        scores[batch] = products / squares.sqrt()[:, None] / norms
    return scores
