"""The command `info`."""

import platform
from importlib.metadata import PackageNotFoundError, version

import torch

import gramkernels
from gramkernels.backends.selection import missing
from gramtorch.cli import terminal


def report() -> None:
    terminal.say(f"Python {platform.python_version()} on {platform.system()} {platform.machine()}")
    for name in "gramkernels", "torch", "triton", "transformers", "peft":
        try:
            terminal.say(f"{name} {version(name)}")
        except PackageNotFoundError:
            terminal.say(f"{name} is not installed")
    terminal.say(f"cpu (C++): {_cpu()}")
    terminal.say(f"triton (GPU): {_triton()}")
    terminal.say("reference (plain torch): live")


def _cpu() -> str:
    if problem := missing("cpu"):
        return f"not live. {problem}"
    from gramkernels.backends import cpu

    return f"live, with {cpu.isa} on {torch.get_num_threads()} threads{_probe('cpu')}"


def _triton() -> str:
    if problem := missing("triton"):
        return f"not live. {problem}"
    if not torch.cuda.is_available():
        return "not live. torch sees no GPU."
    return f"live, on {torch.cuda.get_device_name()}{_probe('cuda')}"


def _probe(device: str) -> str:
    f = torch.randn(24, 3000, generator=torch.Generator().manual_seed(0), device="cpu").double()
    error = (gramkernels.gram(f.to(device, torch.float32)).cpu() - f @ f.T).norm() / (
        f @ f.T
    ).norm()
    return f". A small Gram is {error:.0e} from float64."
