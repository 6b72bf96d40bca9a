"""Stand-ins for a launch's tensors, on which a trial runs the very same compiled kernel.

Triton compiles a kernel anew for each type, and for whether each number is 1 or a multiple of 16.
"""

import itertools
from collections.abc import Hashable
from typing import Any

from torch import Tensor

from gramkernels.backends.gpu.launch import INTERPRETED
from gramkernels.backends.trials import samples


def _kind(number: int) -> int:
    return 1 if number == 1 else 3 if number % 16 else 16


def variant(*tensors: Tensor | None) -> Hashable:
    """Return all that the compiler sees of these tensors. No kernel is specialised on a length."""
    return tuple(
        t if t is None else (t.dtype, t.data_ptr() % 16 == 0, *map(_kind, t.shape[1:] + t.stride()))
        for t in tensors
    )


def near(size: int, like: int) -> int:
    """Return the first size from `size` on that is of the same kind as `like`, or 1 if that is."""
    return 1 if like == 1 else next(n for n in itertools.count(size) if _kind(n) == _kind(like))


def spanning(side: int) -> int:
    """Return a size of more than one tile. The interpreter is too slow for that."""
    return 2 if INTERPRETED else side + 1


def mimic(like: Tensor | None, *shape: int) -> Any:
    """Return a seeded normal tensor of `shape`, with strides and an address of the same kinds."""
    if like is None:
        return None
    strides, reach = list(like.stride()), 1
    for axis in sorted(range(like.ndim), key=lambda axis: (strides[axis] != 1, strides[axis])):
        strides[axis] = near(reach, strides[axis])
        reach = max(reach, strides[axis] * shape[axis])
    offset = int(like.data_ptr() % 16 != 0)
    (flat,) = samples(like.device, like.dtype, (offset + reach + sum(shape),))
    return flat.as_strided(shape, strides, offset)
