"""The command `info`."""

import platform
from importlib.metadata import PackageNotFoundError, version

import torch

import gramkernels
from gramtorch.cli import terminal


def report() -> None:
    terminal.say(f"Python {platform.python_version()} on {platform.system()} {platform.machine()}")
    for name in "gramkernels", "torch", "triton", "transformers", "peft":
        try:
            terminal.say(f"{name} {version(name)}")
        except PackageNotFoundError:
            terminal.say(f"{name} is not installed")
    terminal.say(f"cpu (C++): {_status('cpu', 'cpu')}")
    terminal.say(f"triton (GPU): {_status('triton', 'cuda')}")
    terminal.say("reference (plain torch): live")


def _status(backend: str, device: str) -> str:
    live, detail = gramkernels.backend_status(backend)
    return f"live, {detail}{_probe(device)}" if live else f"not live. {detail}"


def _probe(device: str) -> str:
    f = torch.randn(24, 3000, generator=torch.Generator().manual_seed(0), device="cpu").double()
    error = (gramkernels.gram(f.to(device, torch.float32)).cpu() - f @ f.T).norm() / (
        f @ f.T
    ).norm()
    return f". A small Gram is {error:.0e} from float64."
