"""Muon's preconditioner: (C + εI)^(-1/2) on a matrix's shorter side, with C the mean of g gᵀ."""

from functools import partial

import torch
from torch import Tensor

from gramkernels import Root
from gramkernels.memory import to_float64
from gramtorch.models import structure
from gramtorch.passes.gradients import Block, Factors, formed
from gramtorch.preconditioners.adam import diagonal, squares
from gramtorch.preconditioners.sample import Sample, Statistic


def muon(sample: Sample) -> dict[str, Root]:
    schema = sample.engine.schema
    statistics: dict[Block, Statistic] = dict.fromkeys(schema, squares)
    for block in map(schema.blocks.__getitem__, structure.muon_weights(sample.engine.model)):
        statistics[block] = partial(_second_moment, block)
    return {
        block.name: diagonal(mean)
        if statistics[block] is squares
        else _root(block, mean, schema.dtype)
        for block, mean in sample.means(statistics).items()
    }


def _second_moment(block: Block, held: Tensor | Factors) -> Tensor:
    # In float32, the rounding of C would be as large as ε.
    gradients = formed(held)
    rows = to_float64(gradients.mT if block.flipped else gradients)
    return (rows @ rows.mT).sum(0)


def _root(block: Block, moment: Tensor, dtype: torch.dtype) -> Root:
    values, vectors = torch.linalg.eigh(moment)
    shifted = values.clamp(min=0) + 1e-6 * moment.diagonal().mean()
    factor = (vectors * torch.where(shifted > 0, shifted**-0.25, 0)).to(dtype)
    return Root(right=factor) if block.flipped else Root(left=factor)
