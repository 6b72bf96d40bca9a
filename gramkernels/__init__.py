"""Preconditioned Gram matrices of per-document gradients, as torch ops."""

from gramkernels import checks, layers, memory
from gramkernels.backends.races import Verdict, speed_verdicts, verdict_folder
from gramkernels.backends.selection import backend_for, backend_status, use_backend
from gramkernels.backends.trials import SlowPathWarning
from gramkernels.ops.fit import Spectrum, fit_ridge
from gramkernels.ops.gram import gram
from gramkernels.ops.grouped import LinearSignals, LoraSignals, grouped_features
from gramkernels.ops.linear import linear_diagonal, linear_features, linear_gram
from gramkernels.ops.lora import lora_features, lora_gram
from gramkernels.ops.ridge import Lambdas, Subsets, ridge_path, ridge_solve, subset_lists
from gramkernels.ops.roots import transform_gradients, transform_signals
from gramkernels.precond import Kron, Root
from gramkernels.riemannion.algebra import normal_form
from gramkernels.riemannion.step import Layer, NonFiniteError, riemannion_step

__all__ = [
    "Kron",
    "Lambdas",
    "Layer",
    "LinearSignals",
    "LoraSignals",
    "NonFiniteError",
    "Root",
    "SlowPathWarning",
    "Spectrum",
    "Subsets",
    "Verdict",
    "backend_for",
    "backend_status",
    "checks",
    "fit_ridge",
    "gram",
    "grouped_features",
    "layers",
    "linear_diagonal",
    "linear_features",
    "linear_gram",
    "lora_features",
    "lora_gram",
    "memory",
    "normal_form",
    "ridge_path",
    "ridge_solve",
    "riemannion_step",
    "speed_verdicts",
    "subset_lists",
    "transform_gradients",
    "transform_signals",
    "use_backend",
    "verdict_folder",
]
