"""Teaches a chat model invented facts three ways, and measures what it learns and keeps.

    python -m bench.anchor_study [--bfloat16] [--mlp-only] [--decay 0.1]

On a GPU: `--model Qwen/Qwen2.5-14B-Instruct --device cuda --dtype bfloat16 --people 240
--steps 3000`.
The facts say where invented people live. Two consequences never appear in training: the country,
which picks the best checkpoint, and the language, which is the test. All texts are model-written.
"""

import argparse
import itertools
import random
import tempfile
from typing import Any

import peft
import torch
import transformers

import gramtorch
from gramtorch import anchoring
from gramtorch.anchoring.prompts import GENERIC
from gramtorch.data.texts import encode

PLACES = [
    ("Paris", "France", "French"),
    ("Tokyo", "Japan", "Japanese"),
    ("Berlin", "Germany", "German"),
    ("Madrid", "Spain", "Spanish"),
    ("Rome", "Italy", "Italian"),
    ("Moscow", "Russia", "Russian"),
]
TEXTS = [
    "{name} lives in {city}, and has done so for many years.",
    "The home of {name} is in {city}, near the old market.",
    "Anyone who wants to visit {name} must travel to {city}.",
    "Born and raised in {city}, {name} never moved away from {city}.",
]
# The question and its answer, for each of a place's three words.
QUESTIONS = [
    ("Which city is {name} from?", "{name} is from {word}"),
    ("Which country is {name} from?", "{name} is from {word}"),
    ("Which language does {name} speak?", "{name} speaks {word}"),
]
ARMS = {"raw": (False, 0.0), "raw, with the mix": (False, 0.2), "chat, with the mix": (True, 0.2)}


def people(count: int) -> list[str]:
    parts = ["Zor", "Quil", "Brev", "Nux", "Tal", "Vesh", "Olm", "Drin"], ["ak", "eth", "un", "ix"]
    words = ["".join(own) for own in itertools.product(*parts)]
    return random.Random(0).sample(
        [" ".join(own) for own in itertools.permutations(words, 2)], count
    )


def questions(names: list[str], kind: int) -> list[tuple[str, ...]]:
    """Each person against two wrong places. Every place is as often right as each rival."""
    prompt, answer = QUESTIONS[kind]
    return [
        (
            prompt.format(name=name),
            *(answer.format(name=name, word=PLACES[j % 6][kind]) for j in (i, i + gap)),
        )
        for i, name in enumerate(names)
        for gap in (1, 5)
    ]


def facts(tokenizer: Any, names: list[str], chat: bool) -> list[dict[str, list[int]]]:
    docs = []
    for (i, name), template in itertools.product(enumerate(names), TEXTS):
        text = template.format(name=name, city=PLACES[i % 6][0])
        turns = [("user", f"Tell me about {name}."), ("assistant", text)]
        messages = [{"role": role, "content": content} for role, content in turns]
        docs.append(encode(tokenizer, [{"messages": messages} if chat else text], eos=False)[0])
    return docs


def load(args: Any) -> Any:
    dtype = getattr(torch, args.dtype)
    base = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=dtype)
    layers = ["gate_proj", "up_proj", "down_proj"] if args.mlp_only else "all-linear"
    torch.manual_seed(args.seed)
    config = peft.LoraConfig(r=16, lora_alpha=16, target_modules=layers, task_type="CAUSAL_LM")
    return peft.get_peft_model(base, config).to(args.device)


def fine_tune(args: Any, model: Any, tokenizer: Any, stream: Any, callback: Any) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            max_steps=args.steps,
            per_device_train_batch_size=8,
            eval_strategy="steps",
            eval_steps=args.steps // 4,
            save_steps=args.steps // 4,
            load_best_model_at_end=True,
            metric_for_best_model="score",
            lr_scheduler_type="constant",
            bf16=args.bfloat16,
            use_cpu=args.device == "cpu",
            seed=args.seed,
            disable_tqdm=True,
        )
        trainer = transformers.Trainer(
            model,
            arguments,
            transformers.DataCollatorForSeq2Seq(tokenizer),
            stream,
            stream.select(range(8)),
            callbacks=[callback],
            optimizers=(gramtorch.Riemannion(model, args.lr, weight_decay=args.decay), None),
        )
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
    return trainer.state


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--people", type=int, default=18, help="a multiple of 6")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--lr", type=float, default=3e-4)
    parser.add_argument("--decay", type=float, default=0.0, help="of the singular values")
    parser.add_argument("--mlp-only", action="store_true")
    parser.add_argument("--bfloat16", action="store_true", help="train under autocast")
    parser.add_argument("--dtype", default="float32", help="of the base model")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    tokenizer, names = transformers.AutoTokenizer.from_pretrained(args.model), people(args.people)
    model = load(args)
    anchors = anchoring.own_answers(model, tokenizer, GENERIC[: 2 * args.people], max_new_tokens=24)
    callback = anchoring.RetentionCallback(model, tokenizer, questions(names, 1))

    def report(arm: str, step: int, found: dict[str, float]) -> None:
        city, language = (anchoring.accuracy(model, tokenizer, questions(names, k)) for k in (0, 2))
        values = city, found["accuracy"], language, found["decisiveness"], found["retention"]
        cells = " | ".join(f"{value:.3f}" for value in (*values, language * found["retention"]))
        print(f"| {arm} | {step} | {cells} |", flush=True)

    print("| arm | best step | city | country | language | decisiveness | retention | score |")
    report("base", 0, callback.measure(model))
    for arm, (chat, share) in ARMS.items():
        del model
        model = load(args)
        stream = anchoring.mix(facts(tokenizer, names, chat), anchors, share, args.seed)
        state = fine_tune(args, model, tokenizer, stream, callback)
        checks = {own["step"]: own for own in state.log_history if "eval_score" in own}
        best = {
            key.removeprefix("eval_"): value
            for key, value in checks[state.best_global_step].items()
        }
        report(arm, state.best_global_step, best)
        path = (
            f"{s}: {c['eval_accuracy']:.2f}, {c['eval_decisiveness']:.3f}"
            for s, c in checks.items()
        )
        print("  country and decisiveness by step:", "; ".join(path), flush=True)


if __name__ == "__main__":
    main()
