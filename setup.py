"""Builds csrc into one extension on Python's limited API. It uses a C++17 compiler, not torch."""

import sys
from glob import glob

from setuptools import Extension, setup

# The extension shares torch's OpenMP pool. Apple's compiler has no runtime to link, so there the
# symbols are found in the one that torch has loaded.
APPLE = sys.platform == "darwin"
OPENMP = ["-Xpreprocessor", "-fopenmp"] if APPLE else ["-fopenmp"]

setup(
    ext_modules=[
        Extension(
            "gramkernels._C",
            sources=sorted(glob("csrc/*.cpp")),
            depends=sorted(glob("csrc/*.h")),
            define_macros=[("Py_LIMITED_API", "0x030F0000")],
            py_limited_api=True,
            optional=True,  # With no compiler the install goes on, and the ops take plain torch.
            extra_compile_args=[
                "-std=c++17",
                "-O3",
                "-g0",
                "-ffp-contract=fast",
                "-fno-math-errno",
                "-fno-wrapv",
                "-fvisibility=hidden",
                "-w",  # GCC 12 reports its own AVX-512 intrinsics as uninitialised
                *OPENMP,
            ],
            extra_link_args=["-undefined", "dynamic_lookup"] if APPLE else OPENMP,
        )
    ],
    options={"bdist_wheel": {"py_limited_api": "cp315"}},
)
