"""Gram matrices of a model's per-document gradients, and what they predict."""

import importlib
import os
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from gramtorch import adapters, anchoring, predictors
    from gramtorch.anatomy import lora_pairs
    from gramtorch.backward import capture
    from gramtorch.callback import GramCallback
    from gramtorch.controls.effective_ridge import EffectiveRidge
    from gramtorch.job import fit_preconditioner, gram, plan, ridge_scores, top_k, write_gram
    from gramtorch.optim.riemannion import Riemannion
    from gramtorch.optim.start import locally_optimal_init
    from gramtorch.passes.selfcheck import SlowPathWarning
    from gramtorch.preconditioners.frozen import Preconditioner
    from gramtorch.prediction.forecast import Prediction, predict
    from gramtorch.prediction.retraining import NotLearnedWarning, retrain
    from gramtorch.prediction.runs import Runs
    from gramtorch.prediction.scoring import LDS, lds
    from gramtorch.ridge import RidgePath
    from gramtorch.scale.planner import Plan
    from gramtorch.scale.sinks import TopK
    from gramtorch.tokens import token_scores

# oneDNN and torch keep 0.6 MB for each of the last 1,024 matmul shapes, and every batch has its own
# number of tokens. They read these limits once, on first use.
os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "64")
os.environ.setdefault("LRU_CACHE_CAPACITY", "64")

# Names load on first use, so that `gramkernels --help` does not wait for torch.
_HOMES = {
    "EffectiveRidge": "controls.effective_ridge",
    "GramCallback": "callback",
    "LDS": "prediction.scoring",
    "NotLearnedWarning": "prediction.retraining",
    "Plan": "scale.planner",
    "Preconditioner": "preconditioners.frozen",
    "Prediction": "prediction.forecast",
    "RidgePath": "ridge",
    "Riemannion": "optim.riemannion",
    "Runs": "prediction.runs",
    "SlowPathWarning": "passes.selfcheck",
    "TopK": "scale.sinks",
    "capture": "backward",
    "fit_preconditioner": "job",
    "gram": "job",
    "lds": "prediction.scoring",
    "locally_optimal_init": "optim.start",
    "lora_pairs": "anatomy",
    "plan": "job",
    "predict": "prediction.forecast",
    "retrain": "prediction.retraining",
    "ridge_scores": "job",
    "token_scores": "tokens",
    "top_k": "job",
    "write_gram": "job",
}
_MODULES = "adapters", "anchoring", "predictors"
__all__ = [*_HOMES, *_MODULES]


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return importlib.import_module(f"gramtorch.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'gramtorch' has no attribute {name!r}")
    return getattr(importlib.import_module(f"gramtorch.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
