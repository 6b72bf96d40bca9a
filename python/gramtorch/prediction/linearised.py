"""Loss changes from the gradients at the start alone: g_iᵀ Δ, with Δ the move that they imply."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

import gramkernels
from gramkernels.memory import to_float64
from gramtorch import predictors
from gramtorch.data.documents import Document
from gramtorch.job import sinks, streaming, tiling
from gramtorch.options import JobSettings
from gramtorch.passes.budget import Needs
from gramtorch.passes.gradients import Factors, Gradients
from gramtorch.preconditioners.frozen import Preconditioner
from gramtorch.prediction.training import FineTuner
from gramtorch.sources.features import Features

_TRIAL_RATE = 1e-3


class Linear(NamedTuple):
    members: list[int]
    gradient: Tensor  # of the subset's mean loss
    move: Tensor
    changes: Tensor  # (N,)


def linearise(
    tuner: FineTuner, subsets: list[list[int]], losses: Tensor, spare: int
) -> Iterator[Linear]:
    """Yield each subset's linear prediction.

    Between two of them the caller may change the weights, and may hold `spare` more vectors of
    their size.
    """
    engine, start = tuner.engine, tuner.start
    # Each subset has a gradient and a move, and each of those a copy in the features' order.
    budget = engine.budget.reserving((spare + 6) * start.nbytes, "copies of the weights")
    count = max(min(budget.room // (8 * start.nbytes), len(subsets)), 1)
    budget = budget.minus(4 * (count - 1) * start.nbytes)
    if tuner.recipe.optimizer == "sgd":
        budget = budget.providing(
            Needs("the largest subset's Gram", 48 * max(map(len, subsets)) ** 2)
        )
    everything = sum(map(engine.schema.nbytes, tuner.docs))
    held = engine.within(budget).gather(tuner.docs) if everything <= budget.room else None
    tuner.restrict(budget.minus(everything) if held else budget)
    engine = tuner.engine

    def batches(docs: Sequence[Document]) -> Iterable[Gradients]:
        tuner.move_to(start)
        return [held] if held else engine.stream(docs)

    for first in range(0, len(subsets), count):
        group = subsets[first : first + count]
        used = [tuner.docs[i] for i in sorted({i for members in group for i in members})]
        weights = [start.new_full((len(own),), 1 / len(own)) for own in group]
        if tuner.recipe.optimizer == "sgd":
            tuner.move_to(start)
            weights += _flow_weights(tuner, group, used, held, losses)
        mix = start.new_zeros(len(weights), len(tuner.docs))
        for row, own, shares in zip(mix, group * 2, weights, strict=False):
            row.index_add_(0, torch.tensor(own, device=row.device), shares)
        sums = start.new_zeros(len(mix), len(start))
        for batch in batches(used):
            _add_mixtures(sums, mix[:, [tuner.places[doc] for doc in batch.docs]], batch)

        gradients, moves = sums[: len(group)], sums[len(group) :]
        if not len(moves):
            moves = torch.empty_like(gradients)
            for own, gradient, move in zip(group, gradients, moves, strict=True):
                move.copy_(_saturated_move(tuner, gradient, _size(losses[own])))
        changes = start.new_empty(len(group), len(tuner.docs))
        for batch in batches(tuner.docs):
            changes[:, [tuner.places[doc] for doc in batch.docs]] = slopes(moves, batch)
        yield from map(Linear, group, gradients, moves, changes)


def _size(losses: Tensor) -> Tensor:
    return losses.abs().mean().clamp(min=1e-12)


def _flow_weights(
    tuner: FineTuner,
    group: list[list[int]],
    used: list[Document],
    held: Gradients | None,
    losses: Tensor,
) -> Iterator[Tensor]:
    """Yield how much of each member's gradient SGD adds to the weights, as in `predictors.flow`."""
    engine = tuner.engine
    features = Features(engine, Preconditioner("identity", {}), JobSettings())

    def gram_of(docs: list[Document]) -> tuple[Tensor, dict[int, int]]:
        places = {doc.index: i for i, doc in enumerate(docs)}
        if held and sum(map(engine.schema.nbytes, docs)) <= engine.budget.room:
            rows = [i for i, doc in enumerate(held.docs) if tuner.places[doc] in places]
            tiles = streaming.in_memory(features, held.select(rows), None)
        else:
            tiles = streaming.streamed(features, [docs], None)
        renumbered = (
            tile._replace(rows=[places[i] for i in tile.rows], cols=[places[i] for i in tile.cols])
            for tile in tiles
        )
        shape = sinks.Shape(len(docs), len(docs), [""], tuner.start)
        return sinks.table(shape, renumbered)[""], places

    shared = gram_of(used) if len(used) <= tiling.BAND_DOCS else None
    for members in group:
        gram, places = shared or gram_of([tuner.docs[i] for i in set(members)])
        rows = [places[i] for i in members]
        time = tuner.recipe.lr * tuner.recipe.steps / len(members)
        decay = to_float64(gram[rows][:, rows]) * time / float(_size(losses[members]))
        ones = decay.new_ones(len(rows))
        yield -time * predictors.filtered(decay, ones, predictors.flow_filter).to(gram.dtype).to(
            gram.device
        )


def _saturated_move(tuner: FineTuner, gradient: Tensor, loss: Tensor) -> Tensor:
    """Return the move of an optimizer that repeats its first step.

    It slows down as the subset's predicted loss nears zero.
    """
    tuner.move_to(tuner.start)
    tuner.set_gradient(gradient)
    # A tiny step would be lost in the rounding of the weights, and the move is linear in the rate.
    for optimizer in tuner.optimizers():
        optimizer.param_groups[0]["lr"] = _TRIAL_RATE
        optimizer.step()
    time = tuner.recipe.lr * tuner.recipe.steps
    move = tuner.move(tuner.start, tuner.weights()) * (time / _TRIAL_RATE)
    return move * predictors.flow_filter(-(gradient * move).sum() / loss)


def _parts(vectors: Tensor, batch: Gradients) -> Iterator[tuple[Tensor, Tensor | Factors]]:
    """Yield each parameter's part of (K, weights) vectors as (K, rows, cols), and its gradients."""
    sizes = [block.param.numel() for block in batch.schema]
    for block, part in zip(batch.schema, vectors.split(sizes, 1), strict=True):
        yield part.unflatten(1, block.shape), batch.held(block)


def _add_mixtures(sums: Tensor, mix: Tensor, batch: Gradients) -> None:
    """Add mix @ gradients to `sums`."""
    with torch.autocast(mix.device.type, enabled=False):
        dense = mix @ batch.dense
        for block, (part, held) in zip(batch.schema, _parts(sums, batch), strict=True):
            if isinstance(held, Tensor):
                part += block.view(dense)
                continue
            for total, shares in zip(part, held.per_token(mix), strict=True):
                rows = shares.nonzero()[:, 0]
                left, right = held.left[rows] * shares[rows, None], held.right[rows].to(total)
                total.addmm_(left.T, right)


def slopes(moves: Tensor, batch: Gradients) -> Tensor:
    """Return moves @ gradients.T."""
    dense, found = batch.schema.allocate(len(moves)), moves.new_zeros(len(moves), len(batch.docs))
    for block, (part, held) in zip(batch.schema, _parts(moves, batch), strict=True):
        if isinstance(held, Tensor):
            block.view(dense).copy_(part)
        else:
            formed = (chunk.formed() for chunk in batch.chunks(block))  # type: ignore[union-attr]
            flat = part.flatten(1)
            found += torch.cat([gramkernels.gram(flat, g.flatten(1).to(flat)) for g in formed], 1)
    return found + gramkernels.gram(dense, batch.dense)
