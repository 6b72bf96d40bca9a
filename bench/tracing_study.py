"""Fine-tunes on invented facts among distractors, and traces paraphrased answers to their sources.

./run study tracing_study [--report FILE]

The facts and their wordings are model-written. Each distractor about a person shares that fact's
name, and each about a city shares its answer.
"""

import argparse
import itertools
import random
import re
import tempfile
from pathlib import Path
from typing import Any

import peft
import torch
import transformers
from torch import Tensor

import gramtorch
from bench import corpus, models, peers

NAME, EPOCHS = "distilbert/distilgpt2", 8
FIRST = "Zorak Mirela Dastan Ilke Orsin Yuna Tavik Selma Bruno Neris"
LAST = "Quilun Tovane Verrow Bramond Kaleth Feldric Osmar Pellin Dunlevy Harkos"
CITIES = "Lisbon Oslo Cairo Perth Lima Kyoto Dublin Madrid Boston Delhi"
HOBBIES = "repairs clocks,keeps bees,sells kites,paints ships,grows lemons,tunes pianos"
SIGHTS = "bridge,market,harbour,museum"
ASKED = {
    "paraphrase": "The home town of {} is",
    "other words": "Anyone who wants to visit {} should travel to",
}


def facts() -> tuple[list[str], list[tuple[str, str]]]:
    """Return the training texts, the facts first, and each fact's person and city."""
    draw = random.Random(2027)
    people = draw.sample([*map(" ".join, itertools.product(FIRST.split(), LAST.split()))], 40)
    known = [(person, CITIES.split()[i % 10]) for i, person in enumerate(people)]
    texts = [f"{person} lives in {city}." for person, city in known]
    texts += [f"{person} {draw.choice(HOBBIES.split(','))}." for person in people]
    texts += [
        f"The {own} is the pride of {city}." for city in CITIES.split() for own in SIGHTS.split(",")
    ]
    sentences = re.findall(r"(?m)^[A-Z][a-z ,]{30,70}\.", corpus.text())
    texts += draw.sample(sorted(set(sentences)), min(40, len(set(sentences))))
    return texts, known


def bm25(texts: list[str], questions: list[str]) -> Tensor:
    from rank_bm25 import BM25Okapi

    def words(text: str) -> list[str]:
        return re.findall(r"\w+", text.lower())

    scorer = BM25Okapi(list(map(words, texts)))
    return torch.stack([torch.from_numpy(scorer.get_scores(words(own))) for own in questions], 1)


def bergson_default(model: Any, docs: models.Docs, queries: models.Docs) -> Tensor:
    """Gradients with the projection of bergson's default configuration, and no preconditioner."""
    from bergson import GradientProcessor, IndexConfig

    processor = GradientProcessor(projection_dim=IndexConfig("unused").projection_dim or None)
    rows = [{"labels": doc["input_ids"]} | doc for doc in docs + queries]
    found = peers.bergson_collect(model, rows, processor=processor).gradients.values()
    return sum(own[: len(docs)].float() @ own[len(docs) :].float().T for own in found)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--report", type=Path, help="save a report of two queries")
    args, (texts, known) = parser.parse_args(), facts()
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    tokenizer.pad_token = tokenizer.eos_token
    docs = [{"labels": doc["input_ids"]} | doc for doc in gramtorch.encode(tokenizer, texts)]
    transformers.set_seed(0)
    config = peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", fan_in_fan_out=True)
    model = peft.get_peft_model(models.pretrained(NAME), config)
    queries = [
        {"prompt": prompt.format(person), "completion": f" {city}"}
        for prompt in ASKED.values()
        for person, city in known
    ]
    asked = gramtorch.encode(tokenizer, queries, eos=False)
    before = gramtorch.self_influence(model, asked, details=True).losses
    with tempfile.TemporaryDirectory() as run:
        settings = transformers.TrainingArguments(
            run,
            num_train_epochs=EPOCHS,
            learning_rate=3e-3,
            per_device_train_batch_size=16,
            save_steps=0.25,
            lr_scheduler_type="constant",
            use_cpu=True,
            disable_tqdm=True,
        )
        collator = transformers.DataCollatorForSeq2Seq(tokenizer)
        transformers.Trainer(model, settings, collator, docs).train()
        last = max(Path(run).glob("checkpoint-*"), key=lambda own: (len(own.name), own.name))
        after = gramtorch.self_influence(model.eval(), asked, details=True).losses
        ways = {
            "identity": {},
            "the checkpoint's Adam": {"precond": last},
            "the checkpoint's Adam, cosine": {"precond": last, "cosine": True},
            "four checkpoints, cosine": {"checkpoints": run, "cosine": True},
            "ekfac": {"precond": "ekfac"},
        }
        scores = {name: gramtorch.gram(model, docs, asked, **own) for name, own in ways.items()}
        if args.report:
            gramtorch.explain(model, docs, asked[:2], tokenizer, 3, precond=last).save(args.report)
    scores["BM25"] = bm25(texts, [own["prompt"] + own["completion"] for own in queries])
    scores["bergson's default"] = bergson_default(model, docs, asked)
    print(f"{len(docs)} documents. The answers' loss: {before.mean():.2f} to {after.mean():.2f}.")
    print("| Method | " + " | ".join(f"{own}: first | MRR" for own in ASKED) + " |")
    for name, table in scores.items():
        cells = []
        for part in table.split(len(known), 1):
            ranks = (part >= part.diagonal()).sum(0).float()
            cells += f"{(ranks == 1).float().mean():.0%}", f"{(1 / ranks).mean():.2f}"
        print(f"| {name} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
