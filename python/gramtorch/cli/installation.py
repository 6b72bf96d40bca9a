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
    if gramkernels.backend_status("triton")[0]:
        _verdicts()


def _verdicts() -> None:
    verdicts, folder = gramkernels.speed_verdicts(), gramkernels.verdict_folder()
    if not verdicts:
        terminal.say(
            "No shortcut has been timed on this GPU yet. A job times each at its first use."
        )
        return
    terminal.say(f"Shortcuts that were timed on this GPU. To time them again, delete {folder}")
    for own in verdicts:
        terminal.say(
            f"  {'kept' if own.kept else 'dropped'}: {own.what} ({own.case}), "
            f"{own.ours:.3g} ms against plain torch's {own.plain:.3g} ms"
        )


def _status(backend: str, device: str) -> str:
    live, detail = gramkernels.backend_status(backend)
    return f"live, {detail}{_probe(device)}" if live else f"not live. {detail}"


def _probe(device: str) -> str:
    f = torch.randn(24, 3000, generator=torch.Generator().manual_seed(0), device="cpu").double()
    error = (gramkernels.gram(f.to(device, torch.float32)).cpu() - f @ f.T).norm() / (
        f @ f.T
    ).norm()
    return f". A small Gram is {error:.0e} from float64."
