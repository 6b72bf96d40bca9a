"""Every private name of transformers, PEFT, TRL and accelerate, and the optional libraries.

A lookup that fails gives "unavailable", and never another result.
"""

import importlib
import sys
from typing import Any


class MissingExtraError(ImportError):
    """A library of the extra `data` is needed, and is not installed."""


def loaded_class(module: str, name: str) -> Any:
    """Return a library's class without importing it.

    If the library is not imported, no model can hold that class. The result is then an empty tuple,
    which `isinstance` never matches.
    """
    return getattr(sys.modules.get(module), name, ())


def looked_up(module: str, name: str) -> Any:
    """Return a name of a library's module, or None if this release has none."""
    try:
        return getattr(importlib.import_module(module), name, None)
    except ImportError:
        return None


def extra(module: str, purpose: str) -> Any:
    """Import a module of the extra `data`, which `purpose` needs."""
    library = module.partition(".")[0]
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] != library or sys.modules.get(library):
            raise
        raise MissingExtraError(
            f"{purpose} needs {library}, which is not installed. "
            'Run: pip install "gramkernels[data]"'
        ) from None
