"""Temporary files and folders. Those of a killed process are removed by the next job."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock
from safetensors import SafetensorError

DRAFT = ".gramkernels-draft-"
_LOCK = "owner.lock"


@contextmanager
def scratch(parent: Path, prefix: str = DRAFT) -> Iterator[Path]:
    """Yield a new folder, and remove it afterwards. Its lock shows that its process is alive."""
    with (
        tempfile.TemporaryDirectory(prefix=prefix, dir=parent) as folder,
        FileLock(Path(folder, "new.lock")),
    ):
        # The lock gets its name only once it is held, so that `remove_stale` never finds it free.
        Path(folder, "new.lock").rename(Path(folder, _LOCK))
        yield Path(folder)


def remove_stale(parent: Path, prefix: str = DRAFT) -> None:
    """Remove the scratch folders of processes that have died."""
    for lock in parent.glob(f"{prefix}*/{_LOCK}"):
        with suppress(OSError), FileLock(lock, timeout=0):
            shutil.rmtree(lock.parent)


@contextmanager
def drafted(
    path: str | os.PathLike[str], *, overwrite: bool = True, tidy: bool = True
) -> Iterator[Path]:
    """Yield a temporary name to write to, which becomes `path` if there is no error.

    Args:
        overwrite: without it, a file that has appeared meanwhile stays. The new one then gets
            another name, which the error gives.
        tidy: first remove the drafts that killed jobs left in this folder.
    """
    path = Path(path)
    if tidy:
        remove_stale(path.parent)
    with scratch(path.parent) as folder:
        draft = folder / "draft"
        try:
            yield draft
        except SafetensorError as error:
            raise OSError(f"{path} could not be written, and no file changed: {error}") from None
        if not overwrite:
            try:
                path.touch(exist_ok=False)
            except FileExistsError:
                kept = draft.replace(path.with_stem(f"{path.stem}-{folder.name[len(DRAFT) :]}"))
                raise FileExistsError(
                    f"{path} appeared meanwhile, and was left alone. The result is in {kept}."
                ) from None
        draft.replace(path)
