"""Preconditioned Gram matrices of per-document gradients, as torch ops."""

from gramkernels.backends.selection import backend_for, use_backend
from gramkernels.backends.trials import SlowPathWarning
from gramkernels.ops.fit import fit_ridge
from gramkernels.ops.gram import gram
from gramkernels.ops.grouped import LinearSignals, LoraSignals, grouped_features
from gramkernels.ops.linear import linear_features, linear_gram
from gramkernels.ops.lora import lora_features, lora_gram
from gramkernels.ops.ridge import ridge_path, ridge_solve
from gramkernels.precond import Kron, Root
from gramkernels.riemannion.step import Layer, riemannion_step

__all__ = [
    "Kron",
    "Layer",
    "LinearSignals",
    "LoraSignals",
    "Root",
    "SlowPathWarning",
    "backend_for",
    "fit_ridge",
    "gram",
    "grouped_features",
    "linear_features",
    "linear_gram",
    "lora_features",
    "lora_gram",
    "ridge_path",
    "ridge_solve",
    "riemannion_step",
    "use_backend",
]
