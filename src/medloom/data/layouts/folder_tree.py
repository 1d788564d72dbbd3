"""Walks a folder tree, and infers images, masks, splits and patients from its folder names."""

import os
import re
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

from medloom.data.splits import split_name
from medloom.io.mask_folder import holds_predictions
from medloom.io.names import is_hidden_or_temporary

IMAGE_FOLDERS = re.compile(r"(images?|imgs?|scans?|volumes?)(tr|ts|val?)?", re.IGNORECASE)
MASK_FOLDERS = re.compile(
    r"(labels?|masks?|segs?|segmentations?|annotations?|gt|ground[ _-]?truth)(tr|ts|val?)?",
    re.IGNORECASE,
)
PATIENT_NAMES = re.compile(r"\bsub-[a-zA-Z0-9]+|\b[Pp]atient[_-]?\d+(?![\d-])|\bp1\d{7}\b")
"""Patient ids as they appear in BIDS, CheXpert and MIMIC-CXR."""


def files_under(folder: Path) -> list[Path]:
    """Lists the files recursively, following symbolic links, in a fixed order."""
    files: list[Path] = []
    visited = set()
    for parent, folders, names in os.walk(folder, followlinks=True):
        if (real := Path(parent).resolve()) in visited:
            folders.clear()
            continue
        visited.add(real)
        # Predictions that were saved among the data are neither scans nor ground truth.
        folders[:] = sorted(
            name
            for name in folders
            if not (is_hidden_or_temporary(name) or holds_predictions(real / name))
        )
        files += (Path(parent, name) for name in names if not is_hidden_or_temporary(name))
    return sorted(files, key=lambda path: path.parts)


@lru_cache(maxsize=1024)
def informative_folders(parents: tuple[str, ...]) -> tuple[str, ...]:
    """Drops the folders that only name a split or are generic, such as `images`."""
    return tuple(
        part for part in parents if not (split_name(part) or IMAGE_FOLDERS.fullmatch(part))
    )


def is_among_masks(path: Path, root: Path) -> bool:
    return any(map(MASK_FOLDERS.fullmatch, path.parts[len(root.parts) : -1]))


def split_of_folder(name: str) -> str | None:
    """Returns the split that a folder names. `imagesTr` names none, as it holds validation too."""
    held_out = {"ts": "test", "va": "val", "val": "val"}
    images = IMAGE_FOLDERS.fullmatch(name)
    return held_out.get((images[2] or "").lower()) if images else split_name(name)


def patient_by_path(parents: Sequence[str], name: str, is_2d_image: bool = False) -> str:
    """Derives a patient id from a path, the same for a folder and for a table of that folder."""
    # 2D images are often numbered afresh in each split, while a volume's name is usually an id.
    held_out = [split for split in map(split_of_folder, parents) if split and split != "train"]
    path = "/".join([*held_out * is_2d_image, *informative_folders(tuple(parents)), name])
    match = PATIENT_NAMES.search(path)
    return match[0] if match else path
