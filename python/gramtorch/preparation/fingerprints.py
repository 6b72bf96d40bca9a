"""Hashes of the code and settings that a result depends on, besides weights and documents.

Each hash's name says which library versions it holds for. Under other versions a store has no entry
of that name, and its probe documents alone decide whether it fits.
"""

import bisect
import dis
import functools
import sys
import types
from collections.abc import Callable, Iterator, Mapping
from importlib.metadata import version
from typing import Any

import torch
from torch import Tensor, nn

from gramtorch.compat.transformers import attention_of
from gramtorch.files.digests import digest
from gramtorch.models import structure

Facts = Iterator[tuple[str, Any]]

_PLAIN = (bool, int, float, str, bytes, type(None), torch.dtype)
_IDLE_STEPS = "NOP", "EXTENDED_ARG"
_DEPTH, _ITEMS = 8, 1000
# These say how a model was loaded or what it returns, and not what it computes.
_IDLE = {"training", "gradient_checkpointing", "name_or_path", "is_loaded_in_4bit", "dtype"}
_IDLE |= {"use_cache", "transformers_version", "architectures", "bos_token_id", "eos_token_id"}
_IDLE |= {"problem_type"}  # A classifier notes this in its first pass.
_LIBRARIES = ("torch", "transformers", "peft", "numpy", "gramtorch", "gramkernels")


def fingerprints(
    model: nn.Module, functions: Mapping[str, Any], run: Callable[[], object]
) -> dict[str, str]:
    """Return hashes of the model's configuration and of the user's loss functions.

    `run` computes a loss. What that changes, such as a count of calls, is state and is left out.
    """
    python = "Python {}.{}'s instructions".format(*sys.version_info)
    libraries = ", ".join([*(f"{name} {version(name)}" for name in _LIBRARIES[:3]), python])
    sources: dict[str, Callable[[], Facts]] = {
        f"the model's configuration (with {libraries})": lambda: _of_model(
            model, {id(model): model}
        )
    }
    for name, function in functions.items():
        if function is not None:
            sources[f"{name} (with {python})"] = functools.partial(_of_function, function, model)
    before = {name: dict(source()) for name, source in sources.items()}
    run()
    found = {}
    for name, source in sources.items():
        after = dict(source())
        changed = [key for key in after | before[name] if after.get(key) != before[name].get(key)]
        prefixes = tuple(f"{key}/" for key in changed)
        found[name] = digest(
            {}, {k: v for k, v in after.items() if not f"{k}/".startswith(prefixes)}
        )
    return found


def is_versioned(name: str) -> bool:
    """Return whether a key's entry is one of these hashes, which an older store may lack."""
    return " (with " in name


def _of_function(function: Any, model: nn.Module) -> Facts:
    return _describe("", function, _DEPTH, {id(model): model})


def _of_model(model: nn.Module, seen: dict[int, Any]) -> Facts:
    for name, module in model.named_modules():
        yield f"{name}/class", type(module).__name__
        for key, value in vars(module).items():
            if not key.startswith("_") and key not in _IDLE and _is_plain(value):
                yield f"{name}/{key}", repr(value)
        for key in module._non_persistent_buffers_set:
            if (buffer := module._buffers.get(key)) is not None and "original_inv_freq" not in key:
                own = module._buffers.get(
                    f"original_{key}", buffer
                )  # Dynamic RoPE rewrites its own.
                yield f"{name}/{key}", digest({"": own})
        if not _is_library(type(module)):
            yield from _describe(f"{name}/forward", type(module).forward, _DEPTH, seen)
    if (config := structure.text_config(model)) is not None:
        for key, value in config.to_dict().items():
            if not key.startswith(("_", "output_", "return_")) and key not in _IDLE:
                yield f"config/{key}", repr(value)
        if structure.setting(model, "attn_logit_softcapping"):
            yield "config/ignores the cap", attention_of(config) == "sdpa"


def _is_library(thing: Any) -> bool:
    return (thing.__module__ or "").partition(".")[0] in _LIBRARIES


def _is_plain(value: Any) -> bool:
    return isinstance(value, _PLAIN) or (isinstance(value, tuple) and all(map(_is_plain, value)))


def _describe(path: str, value: Any, depth: int, seen: dict[int, Any]) -> Facts:
    """Yield the code and the values that an object reaches, outside the libraries that it calls."""
    if _is_plain(value):
        yield path, repr(value)
    elif isinstance(value, Tensor):
        yield (
            path,
            digest({"": value}) if not (value.requires_grad or value.is_sparse) else "tensor",
        )
    elif depth and id(value) not in seen:
        seen[id(value)] = value
        label, parts = _parts(value, seen)
        yield path, label
        for name, part in parts:
            yield from _describe(f"{path}/{name}", part, depth - 1, seen)


def _parts(value: Any, seen: dict[int, Any]) -> tuple[str, list[tuple[Any, Any]]]:
    """Return a label for an object, and the named objects inside it."""
    if isinstance(value, functools.partial):
        return "partial", [*enumerate((value.func, *value.args)), *value.keywords.items()]
    if isinstance(value, types.MethodType):
        return "method", [("function", value.__func__), ("self", value.__self__)]
    if isinstance(value, types.CodeType):
        # Neither a docstring nor a line's number is in the instructions.
        steps = [own for own in dis.get_instructions(value) if own.opname not in _IDLE_STEPS]
        places = [own.offset for own in steps]
        named = [(own.opname, _operand(own, places)) for own in steps]
        inner = [own for own in value.co_consts if isinstance(own, types.CodeType)]
        return digest({}, [value.co_argcount, named]), list(enumerate(inner))
    if isinstance(value, types.FunctionType):
        if _is_library(value) and not hasattr(value, "__wrapped__"):
            return value.__qualname__, []
        cells = [c.cell_contents for c in value.__closure__ or () if c != types.CellType()]
        used = [(n, value.__globals__[n]) for n in _names(value.__code__) if n in value.__globals__]
        own = value.__code__, value.__defaults__, value.__kwdefaults__, *cells
        return "function", [*enumerate(own), *used]
    if isinstance(value, Mapping | list | tuple):
        items = value.items() if isinstance(value, Mapping) else enumerate(value)
        named = [(repr(key), item) for key, item in items if _is_plain(key)]
        if len(named) <= _ITEMS:
            return f"{len(named)} items", named
        return digest({}, [repr(pair) for pair in named if _is_plain(pair)]), []
    kind = type(value)
    if isinstance(value, type | types.ModuleType | types.BuiltinFunctionType):
        return value.__name__, []
    if kind.__module__ == "numpy":
        return digest({}, value.tobytes().hex()) if hasattr(value, "tobytes") else kind.__name__, []
    if isinstance(value, nn.Module):  # Such as a reference model, or a criterion.
        state = {k: v for k, v in value.state_dict().items() if isinstance(v, Tensor)}
        return digest(state, dict(_of_model(value, seen))), []
    if kind.__module__.partition(".")[0] in sys.stdlib_module_names - {"types", "argparse"}:
        return kind.__name__, []
    fields = [(k, v) for k, v in getattr(value, "__dict__", {}).items() if not k.startswith("__")]
    methods = [(k, v) for k, v in vars(kind).items() if isinstance(v, types.FunctionType)]
    return kind.__name__, [] if _is_library(kind) else fields + methods


def _operand(step: dis.Instruction, places: list[int]) -> str:
    """Return what an instruction acts on. A jump's target is the number of an instruction."""
    if step.opcode in dis.hasjrel:
        return str(bisect.bisect_left(places, step.argval))
    if isinstance(step.argval, types.CodeType):
        return ""
    return repr(
        sorted(map(repr, step.argval)) if isinstance(step.argval, frozenset) else step.argval
    )


def _names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names(constant)
