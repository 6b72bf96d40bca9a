"""Retrains on what `select` chooses under each score, and measures the loss on unseen text.

./run study selection_study

The model is distilgpt2, with a fresh adapter or with that of a tracing task. The pool has texts of
the wanted kind among other kinds and gibberish. In a second pool each text has near-copies.
"""

import argparse
import random
import statistics
from pathlib import Path

import gramtorch
from bench import corpus, models
from bench.tracing import runs, tasks, words

K, QUERIES, EACH, COPIES, TRIALS = 8, 6, 16, 3, 6
RUN = {"optimizer": "adam", "lr": 3e-4, "steps": 6}
WAYS = {
    "step": {"score": "step"},
    "step, adam": {"score": "step", "precond": "adam"},
    "trace": {"score": "trace"},
    "trace, lambda0=1": {"score": "trace", "lambda0": 1.0},
}


def kinds(draw: random.Random) -> list[list[str]]:
    """Python's reference, short remarks, and questions with answers."""
    things, prose = [own for kind in words.KINDS.values() for own in kind], corpus.text().split()
    starts = draw.sample(range(len(prose) - 9), 40)
    return [
        [" ".join(prose[i : i + 9]) for i in starts],
        [draw.choice(words.MENTIONS).format(own) for own in draw.sample(things, 40)],
        [
            f"{draw.choice(words.ASKING).format(own)} {draw.choice(words.REMARKS)}"
            for own in draw.sample(things, 40)
        ],
    ]


def trial(run: runs.Tuned, seed: int, copies: int) -> dict[str, tuple[float, int]]:
    """Return each way's change of the unseen texts' loss, and how much gibberish it chose."""
    draw = random.Random(seed)
    texts, vocabulary = kinds(draw), range(run.tokenizer.vocab_size)
    asked = run.encode([{"text": text} for text in texts[seed % len(texts)][EACH:]])
    pool = [{"input_ids": draw.sample(vocabulary, 12)} for _ in range(EACH)]
    pool += run.encode([{"text": text} for own in texts for text in own[:EACH]])
    for doc in pool * (copies - 1):  # A near-copy lacks one token.
        ids, gone = doc["input_ids"], draw.randrange(len(doc["input_ids"]))
        pool.append({"input_ids": ids[:gone] + ids[gone + 1 :]})
    chosen = {"random": draw.sample(range(len(pool)), K)} | {
        name: gramtorch.select(run.model, pool, asked[:QUERIES], K, **options).tolist()
        for name, options in WAYS.items()
    }
    changes = gramtorch.retrain(run.model, pool, [*chosen.values()], queries=asked[QUERIES:], **RUN)
    return {
        name: (float(change.mean()), sum(i % (4 * EACH) < EACH for i in rows))
        for (name, rows), change in zip(chosen.items(), changes, strict=True)
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--work", type=Path, default=Path("build/tracing"))
    name = "tuning-mislabelled"
    trained = runs.tuned(tasks.TUNING[name](), parser.parse_args().work / name)
    fresh = trained._replace(model=models.with_adapter(models.pretrained(tasks.GPT2)))
    for pair in gramtorch.lora_pairs(fresh.model):
        pair.b.data.zero_()
    print(f"| Adapter and pool | random | {' | '.join(WAYS)} |")
    for title, run, copies in (
        ("trained", trained, 1),
        ("fresh", fresh, 1),
        ("copies", fresh, COPIES),
    ):
        results, cells = [trial(run, seed, copies) for seed in range(TRIALS)], []
        for way in results[0]:
            changes, gibberish = zip(*(own[way] for own in results), strict=True)
            wins = sum(own[way][0] < own["step"][0] for own in results)
            share = sum(gibberish) / K / TRIALS
            cells.append(f"{statistics.mean(changes):+.2f}, {share:.0%} gibberish, {wins} wins")
        print(f"| {title} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
