"""Gram matrices of a model's per-document gradients, and what they predict."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from gramtorch.anatomy import lora_pairs
    from gramtorch.job import fit_preconditioner, gram
    from gramtorch.optim.riemannion import Riemannion
    from gramtorch.optim.start import locally_optimal_init
    from gramtorch.passes.selfcheck import SlowPathWarning
    from gramtorch.preconditioners.frozen import Preconditioner
    from gramtorch.ridge import RidgePath
    from gramtorch.tokens import token_scores

# Names load on first use, so that `gramkernels --help` does not wait for torch.
_HOMES = {
    "Preconditioner": "preconditioners.frozen",
    "RidgePath": "ridge",
    "Riemannion": "optim.riemannion",
    "SlowPathWarning": "passes.selfcheck",
    "fit_preconditioner": "job",
    "gram": "job",
    "locally_optimal_init": "optim.start",
    "lora_pairs": "anatomy",
    "token_scores": "tokens",
}
__all__ = [
    "Preconditioner",
    "RidgePath",
    "Riemannion",
    "SlowPathWarning",
    "fit_preconditioner",
    "gram",
    "locally_optimal_init",
    "lora_pairs",
    "token_scores",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'gramtorch' has no attribute {name!r}")
    return getattr(importlib.import_module(f"gramtorch.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
