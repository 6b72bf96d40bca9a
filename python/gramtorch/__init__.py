"""Gram matrices of a model's per-document gradients, and what they predict."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from gramkernels import SlowPathWarning
    from gramtorch import adapters, anchoring, predictors
    from gramtorch.analysis.explaining import explain
    from gramtorch.analysis.reports import Report, heat_map
    from gramtorch.analysis.selection import select
    from gramtorch.analysis.tokens import token_scores
    from gramtorch.analysis.tracing import Trace, trace
    from gramtorch.compat.peft import lora_pairs
    from gramtorch.data.texts import encode
    from gramtorch.effective_ridge.controller import EffectiveRidge
    from gramtorch.hooks.callback import GramCallback
    from gramtorch.hooks.capture import capture
    from gramtorch.job.api import fit_preconditioner, gram, plan, ridge_scores, top_k, write_gram
    from gramtorch.job.diagonal import SelfInfluence, self_influence
    from gramtorch.job.indexing import build_index
    from gramtorch.job.planner import Plan
    from gramtorch.job.sinks import TopK
    from gramtorch.optim.riemannion import Riemannion
    from gramtorch.optim.start import locally_optimal_init
    from gramtorch.preconditioners.frozen import Preconditioner
    from gramtorch.prediction.forecast import Prediction, UnreliableWarning, predict
    from gramtorch.prediction.retraining import NotLearnedWarning, retrain
    from gramtorch.prediction.runs import Runs
    from gramtorch.preparation.model import prepared
    from gramtorch.recorded.runs import Run, load_checkpoint
    from gramtorch.scores.lds import LDS, lds
    from gramtorch.scores.ridge import RidgePath
    from gramtorch.sources.index import Index

# Names load on first use, so that `gramkernels --help` does not wait for torch.
_HOMES = {
    "EffectiveRidge": "effective_ridge.controller",
    "GramCallback": "hooks.callback",
    "Index": "sources.index",
    "LDS": "scores.lds",
    "NotLearnedWarning": "prediction.retraining",
    "Plan": "job.planner",
    "Preconditioner": "preconditioners.frozen",
    "Prediction": "prediction.forecast",
    "Report": "analysis.reports",
    "RidgePath": "scores.ridge",
    "Riemannion": "optim.riemannion",
    "Run": "recorded.runs",
    "Runs": "prediction.runs",
    "SelfInfluence": "job.diagonal",
    "SlowPathWarning": "preparation.selfcheck",
    "TopK": "job.sinks",
    "Trace": "analysis.tracing",
    "UnreliableWarning": "prediction.forecast",
    "build_index": "job.indexing",
    "capture": "hooks.capture",
    "encode": "data.texts",
    "explain": "analysis.explaining",
    "fit_preconditioner": "job.api",
    "gram": "job.api",
    "heat_map": "analysis.reports",
    "lds": "scores.lds",
    "load_checkpoint": "recorded.runs",
    "locally_optimal_init": "optim.start",
    "lora_pairs": "compat.peft",
    "plan": "job.api",
    "prepared": "preparation.model",
    "predict": "prediction.forecast",
    "retrain": "prediction.retraining",
    "ridge_scores": "job.api",
    "select": "analysis.selection",
    "self_influence": "job.diagonal",
    "token_scores": "analysis.tokens",
    "top_k": "job.api",
    "trace": "analysis.tracing",
    "write_gram": "job.api",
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
