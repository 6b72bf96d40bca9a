"""Times a GPU shortcut against plain torch once, and keeps the verdict on disk.

The two round differently, so a verdict that changed from run to run would change results too.
"""

import functools
import hashlib
import json
import math
import os
import tempfile
from collections.abc import Callable, Hashable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch

from gramkernels.backends.trials import Rivals, passes, plain_modes

#: Returns two calls that do the same work: the shortcut's, and plain torch's.
Race = Callable[[], tuple[Callable[[], object], Callable[[], object]]]

#: A race's tensors have about so many entries, which keeps a large GPU busy and fits a small one.
ENTRIES = 1 << 22
# Plain torch takes more memory and more launches, so a shortcut stays until it takes this long.
_CLEAR_LOSS = 1.25
# The device spins for about 10 ms while the host queues the work, so the host's time is left out.
_QUEUEING_CYCLES = 20_000_000

decided: dict[Hashable, bool] = {}


class Verdict(NamedTuple):
    """The times of a shortcut and of plain torch on one device, in milliseconds."""

    what: str
    case: str  # the types and sizes
    ours: float
    plain: float

    @property
    def kept(self) -> bool:
        """Whether the shortcut is used. It is dropped if it takes over 1.25 times as long."""
        return self.ours <= _CLEAR_LOSS * self.plain


def is_timed(device: torch.device) -> bool:
    return device.type == "cuda"


def wins(what: str, key: tuple[Any, ...], race: Race) -> bool:
    """Whether a shortcut is worth using. `key` is the device, then the types and sizes."""
    if not is_timed(device := key[0]):
        return True
    if (kept := decided.get((what, key))) is None:
        case = ", ".join(map(str, key[1:])).replace("torch.", "")
        name = hashlib.sha256(f"{what} {case}".encode()).hexdigest()[:16]
        file = verdict_folder(device) / f"{name}.json"
        verdict = _read(file) or _keep(file, Verdict(what, case, *_run(device, race)))
        kept = decided[what, key] = verdict.kept
    return kept


def layer_serves(
    what: str, key: tuple[Any, ...], rivals: Callable[[int], Rivals], width: int
) -> bool:
    """Whether an elementwise layer passes its trial and its race. `rivals` takes a row count."""
    return passes(what, key, lambda: rivals(5).compared()) and wins(
        what, key, lambda: rivals(max(ENTRIES // width, 1)).raced()
    )


def speed_verdicts(device: torch.device | str = "cuda") -> list[Verdict]:
    """Return the verdicts that are kept for this kind of GPU, in the folder `verdict_folder`."""
    return sorted(filter(None, map(_read, verdict_folder(device).glob("*.json"))))


def verdict_folder(device: torch.device | str = "cuda") -> Path:
    """Return the folder of a GPU's verdicts under these versions of torch, Triton and the kernels.

    It lies in torch's cache, which `TORCH_HOME` moves. Delete it to time the shortcuts again.
    """
    return Path(torch.hub.get_dir()).parent / "gramkernels" / _setup(torch.device(device))


@functools.cache
def _setup(device: torch.device) -> str:
    import triton

    sources = sorted(Path(__file__).with_name("gpu").glob("*.py"))
    kernels = hashlib.sha256(b"".join(map(Path.read_bytes, sources))).hexdigest()[:8]
    chip = "".join(c if c.isalnum() else "-" for c in torch.cuda.get_device_name(device))
    return f"{chip}_torch-{torch.__version__}_triton-{triton.__version__}_{kernels}"


def _read(file: Path) -> Verdict | None:
    try:
        what, case, ours, plain = json.loads(file.read_text("utf-8"))
        return Verdict(str(what), str(case), float(ours), float(plain))
    except (OSError, ValueError, TypeError):
        return None


def _keep(file: Path, verdict: Verdict) -> Verdict:
    """Write a verdict, unless another rank has just done so. Return the one that then holds."""
    with suppress(OSError):  # On a disk that cannot be written, it lasts as long as the process.
        file.parent.mkdir(parents=True, exist_ok=True)
        if file.exists() and not _read(file):
            file.unlink()
        with tempfile.NamedTemporaryFile("w", encoding="utf-8", dir=file.parent) as draft:
            json.dump(verdict, draft)
            draft.flush()
            os.link(draft.name, file)
    return _read(file) or verdict


def _run(device: torch.device, race: Race) -> list[float]:
    with plain_modes(device):
        return [milliseconds(device, call) for call in race()]


def milliseconds(device: torch.device, call: Callable[[], object]) -> float:
    """Return the device's least time for a call, of three that follow a first one."""
    call()
    best = math.inf
    with torch.cuda.device(device):
        for _ in range(3):
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            torch.cuda._sleep(_QUEUEING_CYCLES)
            start.record()
            call()
            end.record()
            end.synchronize()
            best = min(best, start.elapsed_time(end))
    return best
