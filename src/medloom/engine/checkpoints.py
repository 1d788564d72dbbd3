"""Checkpoints hold all that a run needs to resume. Each is one file, written atomically."""

from pathlib import Path
from typing import Any

import torch

from medloom.core.console import warn
from medloom.core.errors import UserError
from medloom.io.files import UnusableFile, pretty_path, replacing
from medloom.io.model_folder import check_format
from medloom.io.torch_files import UnsafeFile, read_torch_file

FORMAT_VERSION = 1
MAX_CHECKPOINTS = 2
REQUIRED_KEYS = {"step", "network", "optimizer", "scaler"}


def _oldest_first(folder: Path) -> list[Path]:
    return sorted(folder.glob("step-*.pt"))


def save_checkpoint(folder: Path, step: int, state: dict[str, Any]) -> None:
    path = folder / f"step-{step:09d}.pt"
    # Writing through a Python file object makes a full disk raise a clear OSError.
    with replacing(path) as partial, partial.open("wb") as file:
        torch.save({"format_version": FORMAT_VERSION, "step": step, **state}, file)
    kept = [other for other in _oldest_first(folder) if other <= path][-MAX_CHECKPOINTS:]
    for other in _oldest_first(folder):
        if other not in kept:
            other.unlink()


def load_checkpoint(folder: Path) -> dict[str, Any] | None:
    """Returns the newest readable checkpoint, or None if the run has saved none."""
    paths = _oldest_first(folder)
    for path in reversed(paths):
        if state := _read(path):
            return state
        warn(f"{pretty_path(path)} is damaged; trying the checkpoint before it.")
    if paths:
        raise UserError(
            f"no checkpoint in {pretty_path(folder)} can be read. "
            "Restore one, or delete that folder to train again from the first step."
        )
    return None


def _read(path: Path) -> dict[str, Any] | None:
    """Returns None for a damaged checkpoint. An unsafe one raises an error, and is not skipped."""
    try:
        state = read_torch_file(path)
    except UnsafeFile:
        raise UnsafeFile(
            path, "would run code if it were loaded, so medloom did not write it. Remove it."
        ) from None
    except UnusableFile:
        return None
    if not isinstance(state, dict) or "format_version" not in state:
        return None
    check_format(path, state["format_version"], FORMAT_VERSION)
    return state if state.keys() >= REQUIRED_KEYS else None
