"""Builds csrc into one extension on Python's limited API. It uses a C++17 compiler, not torch."""

import sys
from glob import glob

from setuptools import Extension, setup

# On Linux the extension shares torch's OpenMP pool. Apple's compiler ships no OpenMP runtime.
LINUX = sys.platform == "linux"

setup(
    ext_modules=[
        Extension(
            "gramkernels._C",
            sources=sorted(glob("csrc/*.cpp")),
            depends=sorted(glob("csrc/*.h")),
            define_macros=[("Py_LIMITED_API", "0x030B0000")],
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
                "-fopenmp" if LINUX else "-fopenmp-simd",
            ],
            extra_link_args=["-fopenmp"] if LINUX else [],
        )
    ],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
