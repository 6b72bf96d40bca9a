"""Times the common tasks beside one backward pass per document, and encoding beside its job.

./run study tasks [--docs 32] [--tasks classifier "masked LM" ...]
"""

import argparse
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import peft
import torch
import transformers
from torch import Tensor, nn
from torch.nn import functional

import gramtorch
from bench import measure, models

TOKENS = 16, 96
Loss = Callable[[Any, dict[str, Any]], Tensor]


def own_loss(model: Any, doc: dict[str, Any]) -> Tensor:
    return model(**{key: torch.as_tensor(value)[None] for key, value in doc.items()}).loss


def dpo_loss(model: Any, doc: dict[str, Any]) -> Tensor:
    def margin() -> Tensor:
        sums = []
        for reply in doc["chosen_ids"], doc["rejected_ids"]:
            logits = model(torch.tensor([doc["prompt_ids"] + reply])).logits[
                0, -len(reply) - 1 : -1
            ]
            sums.append(functional.cross_entropy(logits, torch.tensor(reply), reduction="sum"))
        return sums[1] - sums[0]

    with torch.no_grad(), model.disable_adapter():
        reference = margin()
    return -functional.logsigmoid(0.1 * (margin() - reference))


def reward_loss(model: Any, doc: dict[str, Any]) -> Tensor:
    chosen, rejected = (model(torch.tensor([ids])).logits.sum() for ids in doc.values())
    return -functional.logsigmoid(chosen - rejected)


def loop(model: nn.Module, docs: list[Any], loss: Loss) -> Tensor:
    params = models.trainable(model)
    features = torch.empty(len(docs), sum(param.numel() for param in params))
    for doc, row in zip(docs, features, strict=True):
        grads = torch.autograd.grad(loss(model, doc), params, materialize_grads=True)
        torch.cat([grad.flatten() for grad in grads], out=row)
    return features @ features.T


def masked(ids: list[int]) -> dict[str, Any]:
    return {"input_ids": ids, "labels": [t if i % 7 == 1 else -100 for i, t in enumerate(ids)]}


def pair(ids: list[int]) -> dict[str, Any]:
    third = len(ids) // 3
    return {"prompt_ids": ids[:third], "chosen_ids": ids[third::2], "rejected_ids": ids[:third:-2]}


BERT, SMOL = "distilbert/distilbert-base-uncased", "HuggingFaceTB/SmolLM2-135M"
# task: (the model, its class, how to load it, a document from tokens, the loss)
TASKS: dict[str, tuple[str, str, dict[str, Any], Callable[[list[int]], Any], Loss]] = {
    "classifier": (
        BERT,
        "SequenceClassification",
        {},
        lambda t: {"input_ids": t, "labels": t[0] % 2},
        own_loss,
    ),
    "token labels": (
        BERT,
        "TokenClassification",
        {},
        lambda t: {"input_ids": t, "labels": [i % 2 for i in t]},
        own_loss,
    ),
    "masked LM": (BERT, "MaskedLM", {}, masked, own_loss),
    "encoder-decoder": (
        "google-t5/t5-small",
        "Seq2SeqLM",
        {},
        lambda t: {"input_ids": t, "labels": t[::2]},
        own_loss,
    ),
    "DPO": (SMOL, "CausalLM", {}, pair, dpo_loss),
    "reward": (
        SMOL,
        "SequenceClassification",
        {"num_labels": 1},
        lambda t: {"chosen_ids": t[::2], "rejected_ids": t[1::2]},
        reward_loss,
    ),
}


def timed(function: Callable[[], Any]) -> tuple[float, Any]:
    start, result = time.perf_counter(), function()
    return time.perf_counter() - start, result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--docs", type=int, default=32)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    args = parser.parse_args()
    transformers.logging.set_verbosity_error()
    print(f"| {args.docs} documents | model | s | × loop | error |\n" + "|---" * 5 + "|")
    for task in args.tasks:
        name, kind, options, document, loss = TASKS[task]
        base = getattr(transformers, f"AutoModelFor{kind}").from_pretrained(
            name, dtype=torch.float32, **options
        )
        config = peft.LoraConfig(r=16, target_modules="all-linear", init_lora_weights="gaussian")
        model = peft.get_peft_model(base, config).eval()
        for factors in gramtorch.lora_pairs(model):
            nn.init.normal_(factors.b, std=0.01)
        docs = [document(d["input_ids"]) for d in models.random_documents(model, args.docs, TOKENS)]
        ways = partial(gramtorch.gram, model, docs), partial(loop, model, docs, loss)
        (ours, gram), (theirs, truth) = map(min_of_two, ways)
        error = measure.relative_error(gram, truth)
        print(f"| {task} | {name.split('/')[1]} | {ours:.1f} | {theirs / ours:.2f} | {error:.0e} |")

    model = models.with_adapter(models.pretrained(f"{SMOL}-Instruct"))
    tokenizer = transformers.AutoTokenizer.from_pretrained(f"{SMOL}-Instruct")
    turns = [("user", "What is {} and seven?"), ("assistant", "{} and seven make a larger number.")]
    rows = [
        {"messages": [{"role": role, "content": text.format(i)} for role, text in turns * 2]}
        for i in range(64)
    ]
    gramtorch.encode(tokenizer, rows[:1])  # This imports TRL, once in a process.
    encoding, docs = timed(partial(gramtorch.encode, tokenizer, rows))
    job = timed(partial(gramtorch.gram, model, docs))[0]
    print(f"\nEncoding {len(rows)} chats: {encoding:.3f} s, {encoding / job:.1%} of their job.")


def min_of_two(function: Callable[[], Tensor]) -> tuple[float, Tensor]:
    return min(timed(function), timed(function), key=lambda pair: pair[0])


if __name__ == "__main__":
    main()
