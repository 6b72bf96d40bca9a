"""The linear datamodeling score: rank correlation of predicted with observed loss changes."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from gramkernels import Subsets
from gramkernels.checks import check_finite, check_float
from gramtorch.scores.subsets import outside

_RANKED_AT_ONCE = 1 << 17
_FEWEST_FOR_INTERVAL = 4


class LDS(NamedTuple):
    """A linear datamodeling score, or a difference of two, with its bootstrap interval."""

    score: float
    low: float
    high: float

    def __float__(self) -> float:
        return self.score

    def __str__(self) -> str:
        return f"{self.score:.3f} [{self.low:.3f}, {self.high:.3f}]"


def lds(
    predicted: Tensor,
    observed: Tensor,
    subsets: Subsets,
    *,
    protocol: str = "within",
    baseline: Tensor | None = None,
    confidence: float = 0.95,
    resamples: int = 1000,
    seed: int = 0,
) -> LDS:
    """Return the linear datamodeling score (LDS) of a prediction.

    It is Spearman's correlation between predicted and observed loss changes, over the documents
    outside each run's subset.

    Args:
        predicted: (K, N) loss changes, on any scale. Negate ridge scores first.
        observed: (K, N), from `retrain`.
        subsets: the K runs' subsets.
        protocol: "within" takes each document's mean over the first half of the runs out of both
            sides, correlates across documents within each later run, and averages.
            "trak" correlates across runs for each document, and averages.
        baseline: another prediction. The result is then the gain over it, on paired resamples.
        confidence: the level of the bootstrap interval over the scored runs. With fewer than four
            of those, the interval is the whole range.
        resamples: the number of bootstrap samples.
        seed: the seed that draws them.
    """
    if protocol not in _PROTOCOLS:
        raise ValueError(f"protocol: expected 'within' or 'trak', got {protocol!r}")
    if not (0 < confidence < 1 and resamples > 0):
        raise ValueError(
            f"expected a confidence between 0 and 1 and some resamples, got {confidence} and "
            f"{resamples}"
        )
    truth = _table("observed", observed, ("K", "N"))
    mask = outside(subsets, truth.shape[1])
    if len(mask) != len(truth):
        raise ValueError(f"subsets: expected {len(truth)}, one a run, got {len(mask)}")
    score, least = _PROTOCOLS[protocol]
    if len(truth) < least:
        raise ValueError(f"observed: expected at least {least} runs, got {len(truth)}")

    scored = len(truth) - (len(truth) // 2 if protocol == "within" else 0)
    draws = torch.randint(
        scored, (resamples + 1, scored), generator=torch.Generator().manual_seed(seed), device="cpu"
    )
    draws[0] = torch.arange(scored, device="cpu")
    scores = score(_table("predicted", predicted, truth.shape), truth, mask, draws)
    if baseline is not None:
        scores = scores - score(_table("baseline", baseline, truth.shape), truth, mask, draws)
    if scores[0].isnan():
        raise ValueError(
            "observed: expected loss changes that differ outside the subsets, got none to rank"
        )
    ends = scores[1:].nanquantile(scores.new_tensor([1 - confidence, 1 + confidence]) / 2)
    if scored < _FEWEST_FOR_INTERVAL:  # So few resamples differ that they would claim too much.
        widest = 1.0 if baseline is None else 2.0
        return LDS(float(scores[0]), -widest, widest)
    return LDS(float(scores[0]), *ends.tolist())


def _table(name: str, values: Tensor, shape: tuple[int | str, ...]) -> Tensor:
    values = torch.as_tensor(values, dtype=torch.float64, device="cpu").detach()
    check_float(name, values, shape)
    check_finite(name, values)
    return values


def _within(predicted: Tensor, observed: Tensor, mask: Tensor, draws: Tensor) -> Tensor:
    half = len(mask) // 2
    # A run that trained on a document says nothing about that document's usual change.
    counts = mask[:half].sum(0)
    first, second = (
        side[half:] - (side * mask)[:half].sum(0) / counts.clamp(min=1)
        for side in (predicted, observed)
    )
    weights = (mask[half:] & (counts > 0)).double()[..., None]
    return _spearman(first, second, weights)[draws, 0].nanmean(1)


def _trak(predicted: Tensor, observed: Tensor, mask: Tensor, draws: Tensor) -> Tensor:
    """Score by TRAK's protocol. A resample is a count per run, so one sort serves them all."""
    drawn = observed.new_zeros(draws.T.shape).scatter_add_(
        0, draws.T, observed.new_ones(draws.T.shape)
    )
    parts = (
        t.T.split(max(_RANKED_AT_ONCE // drawn.numel(), 1)) for t in (predicted, observed, mask)
    )
    total, counted = observed.new_zeros(2, len(draws))
    for first, second, own in zip(*parts, strict=True):
        scores = _spearman(first, second, own[..., None] * drawn)
        total += scores.nansum(0)
        counted += scores.isfinite().sum(0)
    return total / counted


def _spearman(predicted: Tensor, observed: Tensor, weights: Tensor) -> Tensor:
    """Correlate (rows, n) values, each counted `weights` (rows, n, samples) times.

    A constant prediction scores 0, and a constant truth NaN.
    """
    first, second = _centred_ranks(predicted, weights), _centred_ranks(observed, weights)
    products, *squares = (
        (a * b).mul_(weights).sum(1) for a, b in ((first, second), (first, first), (second, second))
    )
    return products / (squares[0].clamp(min=0.25) * squares[1]).sqrt()


def _centred_ranks(values: Tensor, weights: Tensor) -> Tensor:
    """Return twice each rank, less the mean of those. Ties share their mean rank."""
    values = values.contiguous()
    ordered, order = values.sort()
    below = functional.pad(_take(weights, order).cumsum_(1), (0, 0, 1, 0))
    low, high = (
        _take(below, torch.searchsorted(ordered, values, side=s)) for s in ("left", "right")
    )
    return low.add_(high).sub_(below[:, -1:])


def _take(table: Tensor, places: Tensor) -> Tensor:
    return table.gather(1, places[..., None].expand(-1, -1, table.shape[2]))


_PROTOCOLS = {"within": (_within, 2), "trak": (_trak, 3)}
