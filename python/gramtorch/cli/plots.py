"""Plots of a Gram, of a ridge path and of LDS."""

import itertools
import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor

from gramtorch.analysis.text import visible


def heat_map(file: Path, gram: Tensor, topics: Sequence[str]) -> None:
    """Cosines, with the diagonal of ones left blank. Each topic's documents are consecutive."""
    norms = gram.diagonal().sqrt()
    cosines = (gram / norms / norms[:, None]).fill_diagonal_(torch.nan)
    limit = float(cosines.nan_to_num().abs().max())
    figure = Figure(figsize=(7.5, 6), layout="constrained")
    axes = figure.subplots()
    image = axes.imshow(cosines.numpy(), cmap="RdBu_r", vmin=-limit, vmax=limit)
    figure.colorbar(image, label="cosine of the preconditioned gradients")
    middles, start = {}, -0.5
    for topic, run in itertools.groupby(topics):
        count = len(list(run))
        middles[topic], start = start + count / 2, start + count
        axes.axhline(start, color="black", linewidth=0.5)
        axes.axvline(start, color="black", linewidth=0.5)
    axes.set_xticks(list(middles.values()), middles)
    axes.set_yticks(list(middles.values()), middles, rotation=90, va="center")
    axes.set_title("Red: a step on one document lowers the other's loss")
    figure.savefig(file, dpi=130)


def path(
    file: Path,
    lambdas: Tensor,
    curves: Tensor,
    others: Sequence[int],
    named: Mapping[int, str],
    chosen: float,
) -> None:
    """`curves` is (lambdas, documents). `others` are drawn in grey, and the `named` in colour."""
    # Scores shrink as 1 / (1 + λ₀). Undoing that leaves the changes of ranking to be seen.
    scaled = (curves * (1 + lambdas[:, None])).numpy()
    figure = Figure(figsize=(10, 5), layout="constrained")
    axes = figure.subplots()
    for i in others[:: len(others) // 200 + 1]:
        axes.plot(lambdas.numpy(), scaled[:, i], color="0.85", linewidth=0.7)
    for i, name in named.items():
        label = textwrap.fill(f"{i}  {visible(name)}", 44, max_lines=1, placeholder="…")
        axes.plot(lambdas.numpy(), scaled[:, i], label=label)
    axes.axhline(0, color="black", linewidth=0.5)
    axes.axvline(chosen, color="black", linestyle=":")
    axes.set(xscale="log", xlabel="λ₀", ylabel="score × (1 + λ₀)", title="The ridge path")
    for text in figure.legend(loc="outside right upper", frameon=False).get_texts():
        text.set_parse_math(False)
    figure.savefig(file, dpi=130)


def by_lambda(axes: Axes, lambdas: Tensor, scores: Mapping[int, Sequence[float]]) -> None:
    """LDS against λ₀, with a line for each number of steps."""
    for steps, own in scores.items():
        axes.plot(lambdas.numpy(), own, label=f"{steps} steps")
    axes.axvline(40, color="black", linestyle=":")
    axes.set(xscale="log", xlabel="λ₀", ylabel="LDS")


def horizons(axes: Axes, steps: Sequence[int], scores: Sequence[Mapping[str, Any]]) -> None:
    """LDS and its interval against steps, with a line for each predictor."""
    for name in scores[0]:
        score, low, high = zip(*(own[name] for own in scores), strict=True)
        axes.plot(steps, score, marker=".", label=name)
        axes.fill_between(steps, low, high, alpha=0.08)
    axes.set(xscale="log", xlabel="steps", ylabel="LDS")
    axes.set_xticks(steps, list(map(str, steps)))
    axes.minorticks_off()


def validation(folder: Path, lambdas: Tensor, found: Sequence[Any]) -> None:
    for name in "lambda", "steps":
        figure = Figure(figsize=(9, 5), layout="constrained")
        if name == "lambda":
            by_lambda(figure.subplots(), lambdas, {own.steps: own.by_lambda for own in found})
        else:
            horizons(figure.subplots(), [own.steps for own in found], [own.scores for own in found])
        figure.legend(loc="outside right upper", frameon=False)
        figure.savefig(folder / f"{name}.png", dpi=130)
