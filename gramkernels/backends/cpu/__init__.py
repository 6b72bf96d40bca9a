"""The C++ back end: hands validated tensors to csrc as addresses and strides."""

import importlib
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gramkernels.backends.interface import Stack, Sweep
from gramkernels.memory import empty

_C: Any = importlib.import_module("gramkernels._C")

PANEL_BYTES = 16 << 20
PANEL_COLUMNS = 48
PAIR_TOKENS = 960

#: The instruction sets that this processor can run, fastest first.
ISAS: tuple[str, ...] = _C.isas()

# The one in use follows torch's own choice, so ATEN_CPU_CAPABILITY lowers both.
_torch_isa = torch.backends.cpu.get_cpu_capability().lower()
isa = next((name for name in ISAS if name.startswith(_torch_isa)), "baseline")

# A Gram entry takes one addition for about every 768 features. Up to this width float32 can make
# them, within 1e-5 even if all round the same way.
_FLOAT32_WIDTH = 100_000

_TYPES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2, torch.float64: 3}


def _call(kernel: Any, *args: object) -> None:
    kernel(isa, torch.get_num_threads(), *args)


def _matrix(tensor: Tensor | None) -> object:
    """The last two dimensions of a tensor, which the caller must keep alive."""
    if tensor is None:
        return None
    return tensor.data_ptr(), _TYPES[tensor.dtype], tensor.shape[-2:], tensor.stride()[-2:]


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def _ranges(bounds: Tensor) -> tuple[int, int]:
    return bounds.data_ptr(), bounds.shape[0] - 1


def panel_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float32


def sweep(cu_seqlens: Tensor, sweeps: Sequence[Sweep]) -> None:
    _sweep(cu_seqlens, sweeps, rounded=all(own.wide.dtype == torch.bfloat16 for own in sweeps))


def grouped(cu_seqlens: Tensor, sweeps: Sequence[Sweep]) -> None:
    """The layers' types may differ. Only those that are all bfloat16 take that type's products."""
    groups = defaultdict(list)
    for own in sweeps:
        groups[own.thin is not None and own.wide.dtype == own.thin.dtype == torch.bfloat16].append(
            own
        )
    for rounded, group in groups.items():
        _sweep(cu_seqlens, group, rounded=rounded)


def _sweep(cu_seqlens: Tensor, sweeps: Sequence[Sweep], *, rounded: bool) -> None:
    described = [
        (
            _matrix(wide),
            _matrix(thin),
            _matrix(root),
            _matrix(out),
            0 if out is None else out.stride(0),
            _matrix(weight),
            _matrix(projected),
        )
        for wide, thin, root, out, weight, projected in sweeps
    ]
    _call(_C.sweep, described, _ranges(cu_seqlens), rounded)


def matmul(f: Tensor, g: Tensor) -> Tensor:
    out = empty(f, (f.shape[0], g.shape[0])).zero_()
    rounded = f.dtype == g.dtype == torch.bfloat16
    _call(_C.dot, _matrix(f), _matrix(g), 0, _matrix(out), False, rounded)
    return out


class Sums:
    fuses = False

    def __init__(
        self, like: Tensor, rows: int, cols: int | None, width: int, tokens: int | None = None
    ) -> None:
        self._lower, self._rounded = cols is None, like.dtype == torch.bfloat16
        dtype = torch.float32 if width <= _FLOAT32_WIDTH else torch.float64
        self._sums = empty(like, (rows, rows if cols is None else cols), dtype).zero_()

    def add(self, f: Tensor, g: Tensor, diag: Tensor | None = None) -> None:
        operands = _matrix(f), _matrix(g), _address(diag)
        _call(_C.dot, *operands, _matrix(self._sums), self._lower, self._rounded)

    def result(self) -> Tensor:
        out = (
            self._sums if self._sums.dtype == torch.float32 else empty(self._sums, self._sums.shape)
        )
        _call(_C.finish, _matrix(self._sums), _matrix(out), self._lower)
        return out


sums = Sums


def ridge_solve(
    gram: Tensor, members: Tensor | None, bounds: Tensor, lambda0: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    """x (L, all members) in float64, and a mask of the subsets for which it was left unset.

    `gram` is float32 with contiguous rows. With no `members` it is a stack of blocks, (K * S, S).
    """
    total = gram.shape[0] if members is None else members.shape[0]
    x = lambda0.new_empty(lambda0.shape[0], total)
    unsafe = bounds.new_empty(bounds.shape[0] - 1, dtype=torch.bool)
    systems = _matrix(gram), _address(members), _ranges(bounds), _matrix(x)
    _call(_C.ridge_solve, systems, lambda0.data_ptr(), eps, unsafe.data_ptr())
    return x, unsafe


def ridge_scores(gram: Tensor, members: Tensor, bounds: Tensor, x: Tensor) -> Tensor:
    """gram[:, subset] @ x for each subset and ridge: (K, L, N)."""
    out = empty(gram, (bounds.shape[0] - 1, x.shape[0], gram.shape[0]))
    systems = _matrix(gram), members.data_ptr(), _ranges(bounds), _matrix(x)
    _call(_C.ridge_scores, systems, out.data_ptr())
    return out


def attend(bounds: Tensor, scale: float, *tensors: Tensor, known: Tensor | None = None) -> None:
    """q, k, v and the output; or q, k, v, dq, the output's gradient, dk and dv. All contiguous."""
    matrices = (_matrix(tensor.view(len(tensor), -1)) for tensor in tensors)
    _call(_C.attend, _ranges(bounds), _address(known), tensors[0].shape[2], scale, *matrices)


def _stacks(stacks: Sequence[Stack]) -> list[object]:
    return [(_matrix(f), momentum.data_ptr(), grad.data_ptr()) for f, momentum, grad in stacks]


def stack_grams(stacks: Sequence[Stack]) -> Tensor:
    size = 2 * stacks[0].factor.shape[1]
    out = empty(stacks[0].factor, (len(stacks), size, size), torch.float64)
    _call(_C.stack_grams, _stacks(stacks), out.data_ptr())
    return out


def stack_update(stacks: Sequence[Stack], mixes: Tensor) -> None:
    _call(_C.stack_update, _stacks(stacks), mixes.data_ptr())


def mixes(grams: Tensor, rows: Tensor, settings: Tensor) -> Tensor:
    """`riemannion.algebra.mixes` in one kernel, from contiguous arguments, in float32."""
    out = empty(grams, grams.shape)
    pointers = rows.data_ptr(), settings.data_ptr(), out.data_ptr()
    _call(_C.mixes, _matrix(grams.view(-1, grams.shape[-1])), *pointers)
    return out


def eigh(matrices: Tensor) -> tuple[Tensor, Tensor]:
    stacked = matrices.contiguous().flatten(0, 1)
    values, rows = stacked.new_empty(matrices.shape[:2]), stacked.new_empty(matrices.shape)
    _call(_C.eigh, _matrix(stacked), values.data_ptr(), rows.data_ptr())
    return values, rows.mT
