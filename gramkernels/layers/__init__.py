"""Fused layers for a transformer's forward and backward pass.

Each function runs a kernel where the tensor's back end has one, and plain torch elsewhere.
"""

from gramkernels.backends.split import Weight, splits
from gramkernels.backends.trials import allows_tf32
from gramkernels.backends.trials import passes as passes_trial
from gramkernels.layers.attention import Packing, causal_attention, has_attention_kernel
from gramkernels.layers.cross_entropy import (
    ROW_PARTS,
    LogitTransform,
    linear_cross_entropy,
    linear_margin,
    margin,
)
from gramkernels.layers.gates import ACTIVATIONS, gated
from gramkernels.layers.matmul import Affine, affines, compute_dtype, linear
from gramkernels.layers.norms import rms_norm
from gramkernels.layers.rotary import rotate

__all__ = [
    "ACTIVATIONS",
    "ROW_PARTS",
    "Affine",
    "LogitTransform",
    "Packing",
    "Weight",
    "affines",
    "allows_tf32",
    "causal_attention",
    "compute_dtype",
    "gated",
    "has_attention_kernel",
    "linear",
    "linear_cross_entropy",
    "linear_margin",
    "margin",
    "passes_trial",
    "rms_norm",
    "rotate",
    "splits",
]
