"""The preconditioner that a live optimizer, or a saved one, would apply in its next step."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from gramkernels import Root
from gramtorch.compat.peft import LoraPair
from gramtorch.optim.riemannion import Riemannion, pairs_of
from gramtorch.passes.gradients import Block
from gramtorch.preconditioners.frozen import Preconditioner
from gramtorch.preconditioners.riemannion import tangent_roots
from gramtorch.preconditioners.states import State, has_stepped, root_of

_KNOWN = (
    torch.optim.SGD
    | torch.optim.Adam
    | torch.optim.RMSprop
    | torch.optim.Adafactor
    | torch.optim.Muon
    | Riemannion
)
_LIBRARIES = "bitsandbytes.", "torchao.", "transformers.optimization"


def from_optimizers(params: Mapping[str, Tensor], optimizers: Sequence[Any]) -> Preconditioner:
    """Return the preconditioner of live optimizers that share the trainable parameters."""
    entries, pairs = dict[Tensor, tuple[State, State]](), list[LoraPair]()
    optimizers = [getattr(own, "optimizer", own) for own in optimizers]  # accelerate wraps them.
    for optimizer in optimizers:
        if not (isinstance(optimizer, _KNOWN) or type(optimizer).__module__.startswith(_LIBRARIES)):
            raise ValueError(
                "precond: expected an SGD, Adam, AdamW, RMSprop, Adafactor, Muon or Riemannion "
                f"optimizer, got {type(optimizer).__name__}. Name a preconditioner to estimate "
                "instead, such as 'adam' or 'muon'."
            )
        for group in optimizer.param_groups:
            entries |= {param: (group, optimizer.state.get(param, {})) for param in group["params"]}
            pairs += pairs_of(group) if isinstance(optimizer, Riemannion) else ()
    if missing := [name for name, param in params.items() if param not in entries]:
        raise ValueError(
            f"precond: expected an optimizer of all that is trainable, got one without {missing[0]}"
        )
    kind = " and ".join(type(optimizer).__name__ for optimizer in optimizers)
    return from_states(kind, params, {name: entries[p] for name, p in params.items()}, pairs)


def from_states(
    kind: str,
    params: Mapping[str, Tensor],
    entries: Mapping[str, tuple[State, State]],
    pairs: Iterable[LoraPair],
) -> Preconditioner:
    """Return the preconditioner from each parameter's group and state. Riemannion has `pairs`."""
    plain = {name for name, (group, _) in entries.items() if {"dampening", "nesterov"} <= {*group}}
    rates = relative_rates({name: group for name, (group, _) in entries.items()})
    if len(plain) == len(params) and {*rates.values()} == {1}:  # SGD
        return Preconditioner(kind, {})
    tangents, roots, unstepped = tangent_roots(pairs), {}, set()
    if not (
        tangents
        or len(plain) == len(params)
        or any(has_stepped(state) for _, state in entries.values())
    ):
        raise ValueError("precond: expected an optimizer with state, got one that has not stepped")
    for name, param in params.items():
        if name in plain or param in tangents:
            roots[name] = tangents.get(param, Root())
        elif has_stepped(entries[name][1]):
            roots[name] = root_of(name, param, *entries[name])
        else:
            unstepped.add(name)
            roots[name] = Root(diag=param.new_zeros(Block(name, param, None).shape).float())
        if rates[name] != 1:
            ones = param.new_ones(Block(name, param, None).shape, dtype=torch.float32)
            diagonal = ones if (own := roots[name].diag) is None else own
            roots[name] = roots[name]._replace(diag=rates[name] * diagonal)
    return Preconditioner(kind, roots, frozenset(unstepped))


def relative_rates(groups: Mapping[str, State]) -> dict[str, float]:
    """Return each parameter's learning rate over that of the first one that has a rate.

    A schedule may have taken all rates to zero, so those before the schedule count.
    """
    rates = {name: float(own.get("initial_lr", own.get("lr")) or 0) for name, own in groups.items()}
    first = next(filter(None, rates.values()), None)
    return {name: rate / first if first else 1.0 for name, rate in rates.items()}
