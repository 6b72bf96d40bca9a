"""Adversarial training with and without control of the head's ridge, over paired seeds.

    python -m bench.ridge_study [--overhead]

Each seed draws its own data. A pilot seed, which is not scored, picks the weight decay and the
target by robust validation loss.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from gramtorch import EffectiveRidge

STEPS, EVERY, BATCH, RATE = 2000, 100, 64, 0.03
DECAYS = [1e-3, 3e-3, 1e-2, 3e-2, 1e-1, 3e-1, 1.0, 3.0]
METHODS = ["adversarial SGD", "fixed weight decay", "published sign", "ours"]
Data = tuple[Tensor, Tensor]


class Published(EffectiveRidge):
    """gradient += rate · (estimate - target) · w, behind the same gate."""

    def next_strength(self, error: float, drift: float) -> float:
        return self.rate * error


class Task(NamedTuple):
    model: nn.Sequential  # features, then the head
    draw: Callable[[int], Data]
    size: int
    radius: float
    moves: int  # of the attack


def regression() -> Task:
    """One move of the attack is exact on a linear model."""
    scales, truth = torch.logspace(-0.5, 0.3, 32), torch.randn(32, 1) / 32**0.5

    def draw(count: int) -> Data:
        x = torch.randn(count, 32) * scales
        return x, x @ truth + 0.3 * torch.randn(count, 1)

    return Task(nn.Sequential(nn.Identity(), nn.Linear(32, 1)), draw, 128, 0.2, 1)


def mixture() -> Task:
    """Two classes of two clusters each, with one-hot targets."""
    centres = 2.5 * nn.functional.normalize(torch.randn(4, 20))

    def draw(count: int) -> Data:
        cluster = torch.randint(4, (count,))
        return centres[cluster] + torch.randn(count, 20), torch.eye(2)[cluster % 2]

    features = nn.Sequential(nn.Linear(20, 64), nn.ReLU())
    return Task(nn.Sequential(features, nn.Linear(64, 2)), draw, 256, 0.5, 5)


def loss(model: Callable[[Tensor], Tensor], x: Tensor, y: Tensor) -> Tensor:
    return (model(x) - y).square().sum(1).mean() / 2


def attack(task: Task, model: Callable[[Tensor], Tensor], x: Tensor, y: Tensor) -> Tensor:
    """Projected gradient ascent in the Euclidean ball."""
    shift = torch.zeros_like(x)
    for _ in range(task.moves):
        (slope,) = torch.autograd.grad(loss(model, x + shift.requires_grad_(), y), shift)
        move = 2 * task.radius / task.moves * nn.functional.normalize(slope, eps=1e-30)
        shift = (shift.detach() + move).renorm(2, 0, task.radius)
    return x + shift


def train(make: Callable[[], Task], seed: int, method: str, setting: float) -> tuple[Tensor, float]:
    """Clean loss, robust loss and the two accuracies at each check, and the last λ̂.

    The pilot's method "sweep" returns the target that `pick_target` finds instead.
    """
    torch.manual_seed(seed)
    task = make()
    model, (xs, ys), (held, labels) = task.model, task.draw(task.size), task.draw(2000)
    features, head = model
    controlled = method in METHODS[2:]
    ridge = (Published if method == METHODS[2] else EffectiveRidge)(
        head, setting if controlled else None
    )
    optimizer, curve = torch.optim.SGD(model.parameters(), RATE), []
    for step in range(1, STEPS + 1):
        rows = torch.randint(task.size, (BATCH,))
        x, y = xs[rows], ys[rows]
        optimizer.zero_grad()
        loss(model, attack(task, model, x, y), y).backward()
        ridge.observe(features(x), y)
        ridge.correct()
        if method == METHODS[1]:
            head.weight.grad.add_(head.weight.detach(), alpha=setting)
        optimizer.step()
        if step % EVERY == 0:
            inputs = held, attack(task, model, held, labels)
            right = [(model(own).argmax(1) == labels.argmax(1)).float().mean() for own in inputs]
            curve.append(
                [value.item() for value in (*(loss(model, o, labels) for o in inputs), *right)]
            )

    def robust(weight: Tensor, bias: Tensor) -> float:
        def swapped(x: Tensor) -> Tensor:
            return features(x) @ weight.T + bias

        return loss(swapped, attack(task, swapped, held, labels), labels).item()

    return torch.tensor(curve), ridge.pick_target(robust) if method == "sweep" else ridge.estimate


def study(make: Callable[[], Task], seeds: int) -> None:
    decay = min(DECAYS, key=lambda value: train(make, 0, METHODS[1], value)[0][-1, 1])
    target = train(make, 0, "sweep", 0)[1]
    print(f"\n{make.__name__}: weight decay {decay:g}, target {target:.3g}")
    runs = {
        method: [train(make, seed, method, setting) for seed in range(1, seeds + 1)]
        for method, setting in zip(METHODS, [0, decay, target, target], strict=True)
    }
    curves = {method: torch.stack([curve for curve, _ in own]) for method, own in runs.items()}
    # For each seed, the clean accuracy that all the methods end at or above.
    level = torch.stack([own[:, -1, 2] for own in curves.values()]).amin(0)[:, None]
    print("| method | λ̂ | clean | robust | its spread | paired change | late rise | accuracy |")
    for method, own in curves.items():
        robust = own[:, -1, 1]
        change = robust - curves[METHODS[0]][:, -1, 1]
        matched = own[:, :, 3].where(own[:, :, 2] >= level, 0).amax(1).mean()
        cells = [
            f"{statistics.median(estimate for _, estimate in runs[method]):.3f}",
            *(f"{value:.4f}" for value in (own[:, -1, 0].mean(), robust.mean(), robust.std())),
            f"{change.mean():+.4f} ± {change.std() / seeds**0.5:.4f}",
            f"{(robust - own[:, :, 1].amin(1)).mean():.4f}",
            f"{matched:.1%}" if make is mixture else "",
        ]
        print(f"| {method} | " + " | ".join(cells) + " |", flush=True)


def overhead(
    inputs: int, width: int, outputs: int, batch: int, moves: int, steps: int = 6000
) -> None:
    """The time inside `observe` and `correct`, over that of the rest of each step."""
    features, head = nn.Sequential(nn.Linear(inputs, width), nn.ReLU()), nn.Linear(width, outputs)
    optimizer = torch.optim.SGD([*features.parameters(), *head.parameters()], 0.01)
    # An open gate makes every step pay for the correction, and a tiny rate makes that harmless.
    ridge, ours = EffectiveRidge(head, 0.1, tolerance=1e9, rate=1e-18), 0.0
    x, y = torch.randn(8, batch, inputs), torch.randn(8, batch, outputs)
    task = mixture()._replace(model=nn.Sequential(features, head), moves=moves)
    begin = time.perf_counter()
    for step in range(steps):
        optimizer.zero_grad()
        h = features(attack(task, task.model, x[step % 8], y[step % 8]) if moves else x[step % 8])
        loss(head, h, y[step % 8]).backward()
        start = time.perf_counter()
        ridge.observe(h, y[step % 8])
        ridge.correct()
        ours += time.perf_counter() - start
        optimizer.step()
    rest = time.perf_counter() - begin - ours
    sizes = f"{inputs}, {width}, {outputs} | {batch} | {moves} | {rest / steps * 1e6:.0f} µs"
    print(f"| {sizes} | {ours / steps * 1e6:.0f} µs | {ours / rest:.1%} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--overhead", action="store_true", help="time the controller instead")
    args = parser.parse_args()
    if args.overhead:
        for sizes in (
            (20, 64, 2, 64),
            (256, 256, 10, 256),
            (784, 256, 10, 128),
            (512, 1024, 10, 256),
        ):
            overhead(*sizes, moves=0)
            overhead(*sizes, moves=2)
        return
    for make in regression, mixture:
        study(make, args.seeds)


if __name__ == "__main__":
    main()
