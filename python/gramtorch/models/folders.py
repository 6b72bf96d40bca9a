"""Finds the weights in the folders that Trainer writes."""

from pathlib import Path

from gramtorch.models.adapters import CONFIG_FILE


def checkpoints_in(folder: Path) -> list[Path]:
    """Return a run's checkpoints in the order of their steps."""
    return sorted(folder.glob("checkpoint-*/"), key=lambda own: (len(own.name), own.name))


def last_checkpoint(folder: Path) -> Path:
    """Return a run's last checkpoint that has weights, or the folder itself if there is none."""
    whole = [own for own in checkpoints_in(folder) if has_model(own) or named_adapters(own)]
    return whole[-1] if whole else folder


def weights_folder(folder: Path) -> Path:
    """Return the folder of the model that a checkpoint or a run's folder stands for."""
    if has_model(folder):
        return folder
    if len(named := named_adapters(folder)) > 1:
        raise ValueError(
            f"{folder}: expected one adapter, got {[own.name for own in named]}. Name its folder."
        )
    last = last_checkpoint(folder)
    return named[0] if named else folder if last == folder else weights_folder(last)


def has_model(folder: Path) -> bool:
    return (folder / CONFIG_FILE).is_file() or (folder / "config.json").is_file()


def named_adapters(folder: Path) -> list[Path]:
    """PEFT saves an adapter that is not "default" in a folder of its name. "ref" is DPO's."""
    found = (file.parent for file in sorted(folder.glob(f"*/{CONFIG_FILE}")))
    return [own for own in found if own.name != "ref" and not own.name.startswith("checkpoint-")]
