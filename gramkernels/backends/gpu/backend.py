"""The Triton back end: the members of `interface.Kernels` and `interface.LayerKernels`."""

from gramkernels.backends.gpu.attention import attend, attend_backward
from gramkernels.backends.gpu.cross_entropy import cross_entropy
from gramkernels.backends.gpu.eigh import eigh
from gramkernels.backends.gpu.grouped import grouped
from gramkernels.backends.gpu.launch import INTERPRETED, has_tensor_cores
from gramkernels.backends.gpu.pointwise import gate, rms_norm, rotate
from gramkernels.backends.gpu.products import Sums, matmul, panel_dtype, sweep
from gramkernels.backends.gpu.split import split
from gramkernels.backends.gpu.stacks import stack_grams, stack_update

PANEL_BYTES = 32 << 20
PANEL_COLUMNS = 256
PAIR_TOKENS = 4096

sums = Sums
