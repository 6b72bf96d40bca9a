"""Preconditioners: turns what a user names into a frozen `Preconditioner`."""

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor, nn

from gramkernels import Root
from gramtorch.data.documents import Document
from gramtorch.files.folder import Folder
from gramtorch.models import structure
from gramtorch.passes.budget import Needs
from gramtorch.passes.gradients import Gradients
from gramtorch.passes.scores import OWN_KINDS
from gramtorch.passes.whole import WholeWeights
from gramtorch.preconditioners.adam import adam
from gramtorch.preconditioners.checkpoints import from_checkpoint
from gramtorch.preconditioners.ekfac import ekfac, ekfac_needs
from gramtorch.preconditioners.frozen import Preconditioner
from gramtorch.preconditioners.muon import muon
from gramtorch.preconditioners.optimizers import from_optimizers
from gramtorch.preconditioners.riemannion import riemannion
from gramtorch.preconditioners.sample import Sample
from gramtorch.preconditioners.whitening import sampled, whiten, whitening_needs
from gramtorch.preparation.engine import Engine

PrecondSource = (
    str
    | os.PathLike[str]
    | Preconditioner
    | torch.optim.Optimizer
    | Sequence[torch.optim.Optimizer]
)

ESTIMATORS: dict[str, Callable[[Sample], dict[str, Root]]] = {
    "adam": adam,
    "muon": muon,
    "riemannion": riemannion,
    "ekfac": ekfac,
    "trace": whiten,
}


def resolve(
    model: nn.Module, precond: PrecondSource | None, params: dict[str, Tensor] | None = None
) -> Preconditioner | str:
    """Return the preconditioner, or the name of one that must be estimated from documents."""
    if isinstance(precond, str) and precond in ESTIMATORS:
        return precond
    model = structure.unwrap(model)
    if isinstance(precond, Preconditioner):
        found = precond
    elif isinstance(precond, torch.optim.Optimizer):
        found = from_optimizers(params or structure.trainable(model), [precond])
    elif isinstance(precond, list | tuple) and precond:
        found = from_optimizers(params or structure.trainable(model), precond)
    elif isinstance(precond, str) and precond == "identity":
        found = Preconditioner("identity", {})
    elif isinstance(precond, str | os.PathLike) and (path := Path(precond)).exists():
        is_checkpoint = path.is_dir() or path.suffix in (".pt", ".bin")
        found = from_checkpoint(model, path) if is_checkpoint else Preconditioner.load(path)
    else:
        raise ValueError(
            f"precond: expected one of {['identity', *ESTIMATORS]}, a Preconditioner or its file, "
            f"an optimizer, or a checkpoint folder, got {precond!r}"
        )
    whole = found.kind in OWN_KINDS and params is None
    found.check(
        WholeWeights(model, found.roots).params if whole else params or structure.trainable(model)
    )
    return found


def needs_of(engine: Engine, source: Preconditioner | str) -> Needs:
    """Return the memory that estimating a preconditioner takes, beyond a few vectors."""
    if engine.loss.whole:  # Its matrices are as large once they are fixed.
        return whitening_needs(engine)
    return ekfac_needs(engine) if source == "ekfac" else Needs()


def sample_of(engine: Engine, source: Preconditioner | str) -> list[Document]:
    """Return the documents that a preconditioner is still to be estimated from."""
    if not isinstance(source, str):
        return []
    return sampled(engine.docs, engine.schema) if source == "trace" else engine.docs


def fit(
    engine: Engine,
    kind: Preconditioner | str,
    held: list[Gradients] | None = None,
    folder: Folder | None = None,
    keep: Callable[[Gradients], None] = lambda gradients: None,
) -> Preconditioner:
    """Estimate the named kind from the engine's documents. A `Preconditioner` is returned as it is.

    The last three arguments are those of `Sample`.
    """
    if not isinstance(kind, str):
        return kind
    sample = Sample(replace(engine, docs=sample_of(engine, kind)), held, folder, keep)
    tensors = sample.fixed(
        "preconditioner", lambda: Preconditioner(kind, ESTIMATORS[kind](sample)).tensors()
    )
    return Preconditioner.of(kind, [block.name for block in engine.schema], tensors)
