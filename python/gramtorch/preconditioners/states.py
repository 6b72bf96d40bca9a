"""The preconditioner of one parameter, from an optimizer's settings and state for it."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from gramkernels import Root
from gramkernels.memory import to_float64
from gramtorch.passes.gradients import Block
from gramtorch.preconditioners.adam import diagonal

State = Mapping[str, Any]


def has_stepped(state: State) -> bool:
    return bool(state) and bool(float(state.get("step", 1)))


def root_of(name: str, param: Tensor, group: State, state: State) -> Root:
    """Return P, where the optimizer's next step is about -lr · P g. The kind shows in the keys."""
    state = {**state, **state.get("__bnb_optimizer_quant_state__", {})}
    dtype, shape = torch.promote_types(param.dtype, torch.float32), Block(name, param, None).shape

    def fitting(tensor: Tensor) -> Tensor:
        if tensor.shape != param.shape:
            raise ValueError(
                f"precond: expected state of shape {tuple(param.shape)} for {name}, "
                f"got {tuple(tensor.shape)}"
            )
        return tensor.to(dtype).reshape(shape)

    if "ns_coefficients" in group:
        return _muon(fitting(state["momentum_buffer"]), group)
    if "decay_rate" in group or "beta2_decay" in group:
        return Root(diag=fitting(_adafactor(param, group, state)))
    betas = group.get("betas", group.get("adamw_betas"))
    if betas is not None and "step" in state and (moment := _adam_moment(group, state)) is not None:
        corrected = fitting(moment) / (1 - float(betas[1]) ** float(state["step"]))
        return diagonal(corrected, group.get("eps", group.get("adamw_eps")))
    if "square_avg" in state and "alpha" in group:  # RMSprop
        moment = fitting(state["square_avg"])
        if group["centered"]:
            moment = (moment - fitting(state["grad_avg"]) ** 2).clamp(min=0)
        return diagonal(moment, group["eps"])
    raise ValueError(
        "precond: expected the state of Adam, RMSprop, Adafactor, Muon or Riemannion, "
        f"got {sorted(state)}"
    )


def _adam_moment(group: State, state: State) -> Tensor | None:
    """Return Adam's mean squared gradient, from torch's, bitsandbytes' or torchao's state."""
    if "state2" in state and "unorm_vec" not in state:
        codes = state["state2"]
        if codes.dtype != torch.uint8:
            return codes
        # Each code stands for a share of the largest value in its block.
        size = 256 if len(state["absmax2"]) == math.ceil(codes.numel() / 256) else 2048
        scales = state["absmax2"].repeat_interleave(size)[: codes.numel()].view(codes.shape)
        return state["qmap2"][codes.to(scales.device).long()] * scales
    moment: Any = state.get("max_exp_avg_sq" if group.get("amsgrad") else "exp_avg_sq")
    return moment.dequantize() if type(moment).__module__.startswith("torchao.") else moment


def _adafactor(param: Tensor, group: State, state: State) -> Tensor:
    """Return the diagonal of transformers' or torch's Adafactor, without its clipping."""
    dtype, is_torch = torch.promote_types(param.dtype, torch.float32), "beta2_decay" in group
    tiny = (group["eps"][0] or torch.finfo(param.dtype).eps) if is_torch else 0.0
    if "row_var" in state or "exp_avg_sq_row" in state:
        rows = state["row_var"] if is_torch else state["exp_avg_sq_row"][..., None]
        cols = state["col_var"] if is_torch else state["exp_avg_sq_col"][..., None, :]
        rows, cols = to_float64(rows), to_float64(cols)
        moment = rows * cols / rows.mean(-2, keepdim=True).clamp(min=tiny)
    else:
        moment = to_float64(state["variance" if is_torch else "exp_avg_sq"])
    scale = 1.0
    if is_torch or group["scale_parameter"]:  # Its rate is relative to the parameter's size.
        scale = max(group["eps"][1], float(param.detach().to(dtype).square().mean().sqrt()))
    return scale * moment.clamp(min=tiny**2).rsqrt()


def _muon(momentum: Tensor, group: State) -> Root:
    """Return the matrix on the shorter side that takes the momentum to Muon's step.

    Newton-Schulz iterations multiply each singular value by a gain. The rate's dependence on the
    shape is part of P, since it differs between parameters.
    """
    (rows, cols), (a, b, c) = momentum.shape, group["ns_coefficients"]
    short = to_float64(momentum.T if rows > cols else momentum)
    squares, vectors = torch.linalg.eigh(short @ short.T)
    norm = short.norm().clamp(min=group["eps"])
    gains = torch.ones_like(squares) / norm
    for _ in range(group["ns_steps"]):
        now = squares.clamp(min=0) * gains**2
        gains = gains * (a + b * now + c * now**2)
    rate = math.sqrt(max(1, rows / cols))
    if group["adjust_lr_fn"] == "match_rms_adamw":
        rate = 0.2 * math.sqrt(max(rows, cols))
    factor = (vectors * (rate * gains).clamp(min=0).sqrt()).to(momentum.dtype)
    return Root(right=factor) if rows > cols else Root(left=factor)
