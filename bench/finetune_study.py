"""Fine-tunes a pretrained model with four optimizers, and plots held-out loss by step and by time.

    python -m bench.finetune_study [--bfloat16] [--out docs/finetune.png]

The text is Python's language reference, which ships with Python (Python Software Foundation
License). Each optimizer tries the same learning rates on one seed, and is judged on a validation
split. Its best rate then runs on three new seeds, which are scored on a separate held-out split.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from typing import Any

import peft
import torch
import transformers
from matplotlib.figure import Figure
from peft.optimizers import create_riemannian_optimizer
from torch import Tensor, nn

import gramtorch
from bench import corpus, models

RATES = [1e-4, 3e-4, 1e-3, 3e-3, 1e-2, 3e-2]
SEEDS = [1, 2, 3]
OPTIMIZERS: dict[str, Callable[[nn.Module, float], torch.optim.Optimizer]] = {
    "Riemannion": gramtorch.Riemannion,
    "AdamW": lambda model, lr: torch.optim.AdamW(models.trainable(model), lr, weight_decay=0),
    "Muon on each factor": lambda model, lr: torch.optim.Muon(
        models.trainable(model), lr, weight_decay=0, adjust_lr_fn="match_rms_adamw"
    ),
    "PEFT's Riemannian AdamW": lambda model, lr: create_riemannian_optimizer(
        model, torch.optim.AdamW, lr=lr, weight_decay=0
    ),
}
Curve = list[tuple[int, float, float]]  # steps, seconds of training, loss


def splits(name: str, length: int) -> tuple[Tensor, Tensor, Tensor]:
    """Windows of tokens for training, validation and testing."""
    windows = corpus.token_windows(name, length)
    return windows[48:], windows[:24], windows[24:48]


def train(
    args: Any, name: str, lr: float, seed: int, data: Tensor, held: Tensor, every: int
) -> Curve:
    base = models.pretrained(args.model)
    config = peft.LoraConfig(r=16, lora_alpha=16, target_modules="all-linear")
    config.fan_in_fan_out = base.config.model_type == "gpt2"
    torch.manual_seed(seed)
    model = peft.get_peft_model(base, config).eval().to(args.device)
    batches = data[torch.randperm(len(data))].split(args.batch)
    optimizer = OPTIMIZERS[name](model, lr)
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, args.steps // 10, args.steps)

    def loss(ids: Tensor) -> Tensor:
        with torch.autocast(model.device.type, torch.bfloat16, enabled=args.bfloat16):
            return models.losses(model, {"input_ids": ids, "labels": ids}).mean()

    curve, spent = [], 0.0
    for step in range(1, args.steps + 1):
        start = time.perf_counter()
        optimizer.zero_grad()
        value = loss(batches[step % len(batches)])
        if not value.isfinite():
            return [*curve, (step, spent, torch.inf)]
        value.backward()
        optimizer.step()
        schedule.step()
        spent += time.perf_counter() - start
        if step % every == 0 or step == args.steps:
            with torch.no_grad():
                curve.append((step, spent, statistics.mean(loss(w).item() for w in held.split(4))))
    return curve


def plot(results: dict[str, list[Curve]], path: str) -> None:
    figure = Figure(figsize=(10, 4), layout="constrained")
    panels = figure.subplots(1, 2, sharey=True)
    for name, curves in results.items():
        points = torch.tensor(curves)  # seeds, evaluations, 3
        for column, axes in enumerate(panels):
            across, losses = points[:, :, column].mean(0), points[:, :, 2]
            axes.plot(across, losses.mean(0), marker=".", label=name)
            axes.fill_between(across, losses.amin(0), losses.amax(0), alpha=0.15)
    panels[0].set(xlabel="steps", ylabel="held-out loss, nats (mean and range of 3 seeds)")
    panels[1].set(xlabel="seconds of training")
    panels[1].legend()
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--batch", type=int, default=4, help="windows of 64 tokens a step")
    parser.add_argument("--bfloat16", action="store_true", help="run the model under autocast")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--out", default="docs/finetune.png")
    args = parser.parse_args()
    data, validation, test = splits(args.model, 64)

    print("| optimizer | " + " | ".join(f"{lr:g}" for lr in RATES) + " |", flush=True)
    best = {}
    for name in OPTIMIZERS:
        losses = [train(args, name, lr, 0, data, validation, args.steps)[-1][2] for lr in RATES]
        best[name] = RATES[losses.index(min(losses))]
        print(f"| {name} | " + " | ".join(f"{loss:.3f}" for loss in losses) + " |", flush=True)

    results: dict[str, list[Curve]] = {name: [] for name in OPTIMIZERS}
    for seed in SEEDS:
        for name, curves in results.items():
            curves.append(train(args, name, best[name], seed, data, test, max(args.steps // 6, 1)))
    print("\n| optimizer | rate | held-out loss by seed | mean | seconds |")
    for name, curves in results.items():
        _, times, losses = zip(*(curve[-1] for curve in curves), strict=True)
        each = ", ".join(f"{loss:.3f}" for loss in losses)
        means = f"{statistics.mean(losses):.3f} | {statistics.mean(times):.1f}"
        print(f"| {name} | {best[name]:g} | {each} | {means} |")
    plot(results, args.out)


if __name__ == "__main__":
    main()
