import ast
import importlib
import os
import subprocess
import sys
from pathlib import Path

import gramtorch

ROOT = Path(__file__).parents[1]


def test_gramtorch_uses_only_public_names_of_gramkernels():
    used = set()
    for file in ROOT.glob("python/**/*.py"):
        for node in ast.walk(ast.parse(file.read_text("utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("gramkernels"):
                used.update((node.module, alias.name) for alias in node.names)
            elif isinstance(node, ast.Attribute) and ast.unparse(node.value) == "gramkernels":
                used.add(("gramkernels", node.attr))
    assert len(used) > 20
    assert [own for own in used if own[1] not in importlib.import_module(own[0]).__all__] == []


def test_every_name_loads_and_has_a_docstring():
    assert [name for name in gramtorch.__all__ if not getattr(gramtorch, name).__doc__] == []


def test_importing_changes_nothing_global():
    script = """
import logging, os, warnings
import torch, transformers.trainer_callback

def state():
    cuda = torch.backends.cuda
    flags = cuda.matmul.fp32_precision, cuda.cudnn_sdp_enabled(), torch.get_num_threads()
    seed = torch.get_rng_state().tolist()
    return dict(os.environ), flags, seed, warnings.filters[:], logging.root.handlers[:]

before = state()
from gramtorch import *
assert state() == before
"""
    clean = {name: value for name, value in os.environ.items() if "CACHE_CAPACITY" not in name}
    assert subprocess.run([sys.executable, "-c", script], env=clean).returncode == 0
