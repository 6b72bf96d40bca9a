"""Riemannion as a torch optimizer."""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from gramkernels import Layer, NonFiniteError, normal_form, riemannion_step
from gramtorch.compat import peft
from gramtorch.compat.peft import LoraPair
from gramtorch.optim.working import is_sharded, master_of, put_back, state_dtype, whole

FORMAT_VERSION = 1
Group = dict[str, Any]


class Riemannion(torch.optim.Optimizer):
    """Muon on the manifold of rank-r matrices for LoRA pairs, and AdamW for other parameters.

    The step depends on the product scale · b @ a alone. Building the optimizer puts each pair in
    a form with orthonormal rows in a, and leaves that product as it is.

    Args:
        model: a PEFT model or its parameters, or a list of modules, pairs (a, b) or (a, b, scale),
            and other tensors. Parameter groups are dicts with those under "params".
        lr: the learning rate, of AdamW too.
        momentum: β.
        weight_decay: shrinks the product's singular values, and the other parameters.
        adjust_lr: scale each pair's rate by 0.2 · √(m n / r), for an m by n layer.
        adamw_betas: the betas of AdamW, which takes the parameters outside pairs.
        adamw_eps: AdamW's epsilon.
    """

    def __init__(
        self,
        model: nn.Module | Iterable[Any],
        lr: float,
        momentum: float = 0.9,
        weight_decay: float = 0.0,
        adjust_lr: bool = True,
        *,
        adamw_betas: tuple[float, float] = (0.9, 0.999),
        adamw_eps: float = 1e-8,
    ) -> None:
        items: list[Any] = [model] if isinstance(model, nn.Module) else list(model)
        groups = items if items and isinstance(items[0], dict) else [{"params": items}]
        groups = _with_pairs([group | {"params": _listed(group["params"])} for group in groups])
        defaults = {"lr": lr, "momentum": momentum, "weight_decay": weight_decay}
        defaults |= {
            "adjust_lr": adjust_lr,
            "adamw_eps": adamw_eps,
            "format_version": FORMAT_VERSION,
        }
        super().__init__(groups, {**defaults, "adamw_betas": adamw_betas})
        if not any(group["scales"] for group in self.param_groups):
            raise ValueError(
                "model: expected trainable LoRA pairs, got none. Pass a PEFT model or its "
                "parameters, or pairs (a, b)."
            )

    def add_param_group(self, param_group: Group) -> None:
        """Add a group, which lists a and b of each pair first, and has a scale per pair."""
        pairs, others = _sort_out(param_group["params"])
        params = [*(factor for pair in pairs for factor in pair[:2]), *others]
        group = {**self.defaults, **param_group, "params": params}
        _check_settings(group)
        super().add_param_group(group | {"scales": [pair.scale for pair in pairs]})
        with torch.no_grad():
            for a, b, _ in pairs:
                for factor, new in zip((a, b), normal_form(whole(a), whole(b)) or (), strict=False):
                    put_back(factor, new.to(state_dtype(factor)))

    @torch.compiler.disable  # Its kernels take tensors by their addresses.
    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """A non-finite gradient raises ValueError, with no weight or state changed."""
        with torch.enable_grad():
            loss = closure() if closure else None
        others = [
            (group, [p for p in others_of(group) if p.grad is not None])
            for group in self.param_groups
        ]
        _check_finite([param for _, params in others for param in params])
        self._step_pairs()
        for group, params in others:
            self._step_others(group, params)
        return loss

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        saved = state_dict["param_groups"]
        if (versions := {group.get("format_version") for group in saved}) != {FORMAT_VERSION}:
            raise ValueError(
                f"state_dict: expected format version {FORMAT_VERSION}, got {versions}"
            )
        numbers = [number for group in saved for number in group["params"]]
        params = [param for group in self.param_groups for param in group["params"]]
        states = {}
        for number, param in zip(numbers, params, strict=False):
            if state := state_dict["state"].get(number):
                states[param] = {key: _loaded(key, value, param) for key, value in state.items()}
        # torch's loader would round the state of a 16-bit parameter to 16 bits.
        super().load_state_dict({**state_dict, "state": {}})
        self.state.update(states)

    def _step_pairs(self) -> None:
        layers, pending = [], list[_Factor]()
        for group in self.param_groups:
            for pair in pairs_of(group):
                if pair.a.grad is None and pair.b.grad is None:
                    continue
                a, b = (_Factor(param, self.state.get(param, {})) for param in pair[:2])
                (rank, cols), rows = a.value.shape, b.value.shape[0]
                lr = float(group["lr"]) * (
                    0.2 * math.sqrt(rows * cols / rank) if group["adjust_lr"] else 1
                )
                tensors = a.value, b.value, a.grad, b.grad, a.momentum, b.momentum
                layers.append(
                    Layer(*tensors, lr, pair.scale, group["momentum"], group["weight_decay"])
                )
                pending += a, b
        try:
            riemannion_step(layers)
        except NonFiniteError as error:
            shapes = " and ".join(str(tuple(f.param.shape)) for f in pending[2 * error.index :][:2])
            raise _rejection(f"pair {error.index}, of shapes {shapes}") from None
        for factor in pending:
            self.state[factor.param] = factor.commit()

    def _step_others(self, group: Group, params: list[Any]) -> None:
        states = [self.state[param] for param in params]
        masters = [master_of(param, state) for param, state in zip(params, states, strict=True)]
        for master, state in zip(masters, states, strict=True):
            if "step" not in state:
                zeros = {key: torch.zeros_like(master) for key in ("exp_avg", "exp_avg_sq")}
                state.update(zeros, step=torch.zeros((), device="cpu"))
        grads = [p.grad.to_dense() if p.grad.is_sparse else p.grad for p in params]
        adamw(
            masters,
            [grad.to(master.dtype) for grad, master in zip(grads, masters, strict=True)],
            [state["exp_avg"] for state in states],
            [state["exp_avg_sq"] for state in states],
            [],
            [state["step"] for state in states],
            amsgrad=False,
            beta1=group["adamw_betas"][0],
            beta2=group["adamw_betas"][1],
            lr=float(group["lr"]),
            weight_decay=group["weight_decay"],
            eps=group["adamw_eps"],
            maximize=False,
        )
        for param, master in zip(params, masters, strict=True):
            if master is not param:
                param.copy_(master)


def pairs_of(group: Group) -> Iterator[LoraPair]:
    params = group["params"]
    return map(LoraPair, params[::2], params[1::2], group["scales"])


def others_of(group: Group) -> list[Tensor]:
    return group["params"][2 * len(group["scales"]) :]


class _Factor:
    """One factor during a step. Its state is a copy until the step has succeeded."""

    def __init__(self, param: Tensor, state: dict[str, Any]) -> None:
        self.param, self._state = param, dict(state)
        self._master = master_of(param, self._state)
        if "momentum" not in state:
            self._state["momentum"] = torch.zeros_like(self._master)
        self.value, self.momentum = whole(self._master), whole(self._state["momentum"])
        self.grad = torch.zeros_like(self.value) if param.grad is None else whole(param.grad)

    def commit(self) -> dict[str, Any]:
        if self.value is not self._master:
            put_back(self._master, self.value)
        if self.momentum is not self._state["momentum"]:
            put_back(self._state["momentum"], self.momentum)
        if self._master is not self.param:
            self.param.copy_(self._master)
        return self._state


def _listed(items: Any) -> list[Any]:
    return [items] if isinstance(items, nn.Module | Tensor) else list(items)


def _with_pairs(groups: list[Group]) -> list[Group]:
    """Find PEFT's pairs if there are only bare tensors, as in the groups that Trainer passes."""
    if not all(isinstance(item, Tensor) for group in groups for item in group["params"]):
        return groups
    tensors = [[param for param in group["params"] if param.requires_grad] for group in groups]
    return [
        g | {"params": [*peft.pairs_among(own), *own]}
        for g, own in zip(groups, tensors, strict=True)
    ]


def _sort_out(items: Any) -> tuple[list[LoraPair], list[Tensor]]:
    pairs: list[LoraPair] = []
    tensors: list[Tensor] = []
    for item in _listed(items):
        if isinstance(item, nn.Module):
            pairs += peft.lora_pairs(item)
            tensors += (param for param in item.parameters() if param.requires_grad)
        elif isinstance(item, Tensor):
            tensors.append(item)
        else:
            pairs.append(_bare_pair(item))
    pairs = list({(pair.a, pair.b): pair for pair in pairs}.values())
    paired = {factor for pair in pairs for factor in pair[:2]}
    if len(paired) != 2 * len(pairs):
        raise ValueError("model: expected each factor in one pair, got one shared between pairs")
    return pairs, [tensor for tensor in dict.fromkeys(tensors) if tensor not in paired]


def _bare_pair(item: Any) -> LoraPair:
    if not (
        isinstance(item, tuple | list)
        and len(item) in (2, 3)
        and all(isinstance(factor, Tensor) and factor.ndim > 1 for factor in item[:2])
    ):
        raise TypeError(f"model: expected modules, tensors or pairs (a, b), got {item!r:.60}")
    a, b, scale = item[0], item[1], item[2] if len(item) == 3 else 1.0
    if len(a) != math.prod(b.shape[1:]):
        raise ValueError(
            f"model: expected a pair a (r, n), b (m, r), got {tuple(a.shape)}, {tuple(b.shape)}"
        )
    return LoraPair(a, b, float(scale))


def _check_settings(group: Group) -> None:
    for name, limit in ("lr", math.inf), ("weight_decay", math.inf), ("momentum", 1):
        if not 0 <= group[name] < limit:
            raise ValueError(
                f"{name}: expected a number from 0 to below {limit}, got {group[name]}"
            )


def _check_finite(params: list[Any]) -> None:
    if not params:
        return
    grads = [param.grad.to_dense() if param.grad.is_sparse else param.grad for param in params]
    sums: list[Any] = [grad.sum(dtype=state_dtype(grad)) for grad in grads]
    sums = [(s.full_tensor() if is_sharded(s) else s).to(grads[0].device) for s in sums]
    for param, finite in zip(params, torch.stack(sums).isfinite().tolist(), strict=True):
        if not finite:
            raise _rejection(f"a parameter of shape {tuple(param.shape)}")


def _rejection(where: str) -> ValueError:
    return ValueError(
        f"expected finite gradients, got a non-finite one in {where}. Nothing changed."
    )


def _loaded(key: str, value: Tensor, param: Tensor) -> Tensor:
    if key == "step":
        return torch.as_tensor(value).to("cpu", copy=True)
    if value.shape != param.shape:
        raise ValueError(
            f"state_dict: expected {key} of shape {tuple(param.shape)}, got {tuple(value.shape)}"
        )
    return value.to(param.device, state_dtype(param), copy=True)
