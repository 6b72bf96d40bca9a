"""How much a folder can hold."""

import shutil
from pathlib import Path

import psutil


def free_disk(path: Path) -> int:
    """Return the free bytes under `path`, which need not exist yet."""
    return shutil.disk_usage(next(p for p in (path, *path.parents) if p.exists())).free


def is_memory(path: Path) -> bool:
    """Return whether files there take RAM, as they do in /tmp on many systems."""
    mounts = [m for m in psutil.disk_partitions(all=True) if path.is_relative_to(m.mountpoint)]
    deepest = max(reversed(mounts), key=lambda mount: len(mount.mountpoint), default=None)
    return deepest is not None and deepest.fstype in ("tmpfs", "ramfs")


def require(path: Path, nbytes: int) -> None:
    """Refuse to start on what the disk has no room for."""
    if nbytes > (free := free_disk(path)):
        raise OSError(f"expected {nbytes:,} bytes of free disk space in {path}, got {free:,}")
