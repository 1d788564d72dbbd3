"""The files under a folder."""

import os
from pathlib import Path

from medloom.io.mask_folder import holds_predictions
from medloom.io.names import is_litter


def files_under(folder: Path) -> list[Path]:
    """Through links too, in a fixed order."""
    files: list[Path] = []
    visited = set()
    for parent, folders, names in os.walk(folder, followlinks=True):
        if (real := Path(parent).resolve()) in visited:
            folders.clear()
            continue
        visited.add(real)
        # Predictions that were written among the data are neither scans nor true masks.
        folders[:] = sorted(
            name for name in folders if not (is_litter(name) or holds_predictions(real / name))
        )
        files += (Path(parent, name) for name in names if not is_litter(name))
    return sorted(files, key=lambda path: path.parts)
