"""The preconditioner that a live optimizer, or a saved one, would apply in its next step."""

import pickle
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from gramkernels import Root
from gramtorch.models import structure
from gramtorch.optim.riemannion import Riemannion, pairs_of
from gramtorch.passes.gradients import Block
from gramtorch.preconditioners.adam import diagonal
from gramtorch.preconditioners.frozen import Preconditioner
from gramtorch.preconditioners.riemannion import tangent_roots

State = Mapping[str, Any]


def from_optimizer(params: Mapping[str, Tensor], optimizer: Any) -> Preconditioner:
    optimizer = getattr(optimizer, "optimizer", optimizer)  # inside accelerate's wrapper
    kind = type(optimizer).__name__
    if not isinstance(
        optimizer, torch.optim.SGD | torch.optim.Adam | torch.optim.RMSprop | Riemannion
    ):
        raise ValueError(
            f"precond: expected an SGD, Adam, AdamW, RMSprop or Riemannion optimizer, got {kind}. "
            "Name a preconditioner to estimate instead, such as 'adam' or 'muon'."
        )
    groups = {param: group for group in optimizer.param_groups for param in group["params"]}
    for name, param in params.items():
        if param not in groups:
            raise ValueError(
                f"precond: expected an optimizer of all that is trainable, got one without {name}"
            )
    if isinstance(optimizer, torch.optim.SGD):
        return Preconditioner(kind, {})
    if isinstance(optimizer, Riemannion):
        return _from_riemannion(params, optimizer, groups)
    states = {name: (groups[p], optimizer.state.get(p, {})) for name, p in params.items()}
    return _from_states(kind, params, states)


def _from_riemannion(
    params: Mapping[str, Tensor], optimizer: Riemannion, groups: Mapping[Tensor, State]
) -> Preconditioner:
    tangents = tangent_roots(pair for group in optimizer.param_groups for pair in pairs_of(group))
    roots = {}
    for name, param in params.items():
        adamw = {"betas": groups[param]["adamw_betas"], "eps": groups[param]["adamw_eps"]}
        roots[name] = tangents.get(param) or _root(
            name, param, adamw, optimizer.state.get(param, {})
        )
    return Preconditioner("Riemannion", roots)


def from_checkpoint(model: nn.Module, path: Path) -> Preconditioner:
    """From a Trainer checkpoint's `optimizer.pt`, of which only tensors and plain data are read."""
    path = path / "optimizer.pt" if path.is_dir() else path
    try:
        saved = torch.load(path, map_location="cpu", weights_only=True)
        groups, states = saved["param_groups"], saved["state"]
    except (
        OSError,
        EOFError,
        LookupError,
        TypeError,
        RuntimeError,
        pickle.UnpicklingError,
    ) as error:
        raise ValueError(
            f"precond: expected an optimizer's state of tensors and plain data in {path}, "
            f"got {type(error).__name__} on reading it"
        ) from error
    params = structure.trainable(model)
    names = _names(model, groups)
    found = {
        _bare(name): (group, states.get(number, {}))
        for group, own in zip(groups, names, strict=True)
        for name, number in zip(own, group["params"], strict=True)
    }
    if missing := [name for name in params if _bare(name) not in found]:
        raise ValueError(f"precond: expected state for {missing[0]} in {path}, got none")
    return _from_states("checkpoint", params, {name: found[_bare(name)] for name in params})


def _bare(name: str) -> str:
    """A parameter's name without what DDP, FSDP, checkpointing and torch.compile add to it."""
    return re.sub(
        r"^module\.|_(orig_mod|fsdp_wrapped_module|checkpoint_wrapped_module)\.", "", name
    )


def _names(model: nn.Module, groups: list[State]) -> list[list[str]]:
    """The parameters of each group. A checkpoint that only numbers them has Trainer's order."""
    if all("param_names" in group for group in groups):
        return [group["param_names"] for group in groups]
    if all(isinstance(key, str) for group in groups for key in group["params"]):
        return [group["params"] for group in groups]
    from transformers import Trainer

    decayed, names = set(Trainer.get_decay_parameter_names(None, model)), structure.trainable(model)
    ours = [[name for name in names if (name in decayed) == decays] for decays in (True, False)]
    expected, sizes = [len(own) for own in ours], [len(group["params"]) for group in groups]
    if sizes != expected:
        raise ValueError(
            f"precond: expected Trainer's two groups of {expected} parameters for this model, got "
            f"groups of {sizes}. Load the state into its own optimizer, and pass that."
        )
    return ours


def _from_states(
    kind: str, params: Mapping[str, Tensor], states: Mapping[str, tuple[State, State]]
) -> Preconditioner:
    if not any(state for _, state in states.values()):
        raise ValueError("precond: expected an optimizer with state, got one that has not stepped")
    return Preconditioner(kind, {name: _root(name, p, *states[name]) for name, p in params.items()})


def _root(name: str, param: Tensor, group: State, state: State) -> Root:
    if not state or not float(state.get("step", 1)):
        raise ValueError(
            f"precond: expected state for {name}, but the optimizer has not stepped it"
        )
    dtype = torch.promote_types(param.dtype, torch.float32)
    if "exp_avg_sq" in state and "betas" in group and "step" in state:
        moment = state["max_exp_avg_sq" if group.get("amsgrad") else "exp_avg_sq"].to(dtype)
        moment = moment / (1 - float(group["betas"][1]) ** float(state["step"]))
    elif "square_avg" in state and "alpha" in group:
        moment = state["square_avg"].to(dtype)
        if group["centered"]:
            moment = (moment - state["grad_avg"].to(dtype) ** 2).clamp(min=0)
    else:
        raise ValueError(f"precond: expected Adam's or RMSprop's state, got {sorted(state)}")
    if moment.shape != param.shape:
        raise ValueError(
            f"precond: expected state of shape {tuple(param.shape)} for {name}, "
            f"got {tuple(moment.shape)}"
        )
    return diagonal(moment.reshape(Block(name, param, None).shape), group["eps"])
