"""How much memory a job may use: what the user allows, or a share of what is free."""

import re
from collections.abc import Iterator
from pathlib import Path

import psutil
import torch

#: The share of what is free that a job takes by default.
SHARE = 0.7
# A container's limit, what it uses, and the statistic of the file cache that it could drop.
_CGROUPS = (
    ("/sys/fs/cgroup", "memory.max", "memory.current", "inactive_file"),
    (
        "/sys/fs/cgroup/memory",
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        "total_inactive_file",
    ),
)


def parse_bytes(memory: int | str) -> int:
    """Return the bytes in a number, or in a string such as "4GiB" or "500 MB"."""
    match = re.fullmatch(r"\s*(\d+\.?\d*)\s*(?:([kmgt])(i?))?b?\s*", str(memory), re.IGNORECASE)
    if not match:
        raise ValueError(
            f"memory: expected a number of bytes or a size like '4GiB', got {memory!r}"
        )
    number, prefix, binary = match.groups()
    return int(float(number) * (1024 if binary else 1000) ** " kmgt".index((prefix or " ").lower()))


def total_bytes(memory: int | str | None, device: torch.device, local_size: int) -> int:
    return default_bytes(device, local_size) if memory is None else parse_bytes(memory)


def default_bytes(device: torch.device, local_size: int) -> int:
    """Return 70% of what is free. `local_size` processes share the host's memory."""
    if device.type != "cuda":
        return int(SHARE * min([psutil.virtual_memory().available, *_cgroup_room()])) // local_size
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return int(SHARE * (torch.cuda.mem_get_info(device)[0] + cached))


def _cgroup_room() -> Iterator[int]:
    """Yield what is left under each limit on this process, such as its container's."""
    listing = Path("/proc/self/cgroup")
    lines = listing.read_text().splitlines() if listing.exists() else []
    groups = [Path(line.split(":", 2)[2].lstrip("/")) for line in lines]
    for root, limit, usage, cache in _CGROUPS:
        for folder in {Path(root, part) for own in groups for part in (own, *own.parents)}:
            if (folder / limit).exists() and (
                most := (folder / limit).read_text().strip()
            ).isdigit():
                counts = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                yield int(most) - int((folder / usage).read_text()) + int(counts.get(cache, 0))
