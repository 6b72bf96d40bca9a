"""Retrains on what `select` chooses from a pool with near-duplicates, and from one without.

./run study selection_study

The model is the small byte-level one. Each trial has its own pool and queries.
"""

import argparse
import statistics
from pathlib import Path

import torch

import gramtorch
from bench import horizon_study

TRIALS, DISTINCT, COPIES, QUERIES, K = 6, 48, 6, 16, 12
RUN = {"optimizer": "adam", "lr": 1e-3, "steps": 16}


def near_copy(doc: dict[str, list[int]]) -> dict[str, list[int]]:
    """Return the text with two bytes replaced by letters."""
    ids = torch.tensor(doc["input_ids"])
    ids[torch.randint(len(ids), (2,))] = torch.randint(ord("a"), ord("z") + 1, (2,))
    return {"input_ids": ids.tolist()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--work", type=Path, default=Path("build/horizon"))
    work = parser.parse_args().work
    work.mkdir(parents=True, exist_ok=True)
    subject = argparse.Namespace(model="small", device="cpu", work=work, **horizon_study.SMALL)
    model, texts = horizon_study.subject(subject)
    for copies in COPIES, 1:
        changes: dict[str, list[float]] = {}
        for trial in range(TRIALS):
            torch.manual_seed(trial)
            drawn = [texts[i] for i in torch.randperm(len(texts))]
            queries, pool = drawn[:QUERIES], drawn[QUERIES:][: DISTINCT if copies > 1 else None]
            pool += [near_copy(doc) for doc in pool * (copies - 1)]
            precond = gramtorch.fit_preconditioner(model, pool, "adam")
            ways = {"random": torch.randperm(len(pool))[:K]} | {
                f"lambda0={own}": gramtorch.select(
                    model, pool, queries, K, lambda0=own, precond=precond
                )
                for own in (None, 1.0)
            }
            for name, rows in ways.items():
                docs = [pool[i] for i in rows] + queries
                change = gramtorch.retrain(model, docs, [range(K)], **RUN)[0, K:].mean()
                changes.setdefault(name, []).append(float(change))
        print(f"\n| {copies} of each text | change in nats | wins against plain ranking |")
        for name, own in changes.items():
            wins = sum(a < b for a, b in zip(own, changes["lambda0=None"], strict=True))
            spread = statistics.stdev(own) / TRIALS**0.5
            print(f"| {name} | {statistics.mean(own):+.4f} ± {spread:.4f} | {wins} of {TRIALS} |")


if __name__ == "__main__":
    main()
