"""What the names of folders say: which hold scans or masks, and whose and which split they are."""

import re
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

from medloom.data.splits import split_name

IMAGE_FOLDERS = re.compile(r"(images?|imgs?|scans?|volumes?)(tr|ts|val?)?", re.IGNORECASE)
MASK_FOLDERS = re.compile(
    r"(labels?|masks?|segs?|segmentations?|annotations?|gt|ground[ _-]?truth)(tr|ts|val?)?",
    re.IGNORECASE,
)
PATIENT_NAMES = re.compile(r"\bsub-[a-zA-Z0-9]+|\b[Pp]atient[_-]?\d+(?![\d-])|\bp1\d{7}\b")
"""As in BIDS, CheXpert and MIMIC-CXR."""


@lru_cache(maxsize=1024)
def own_folders(parents: tuple[str, ...]) -> tuple[str, ...]:
    """Those that say more than a split, or that scans lie there."""
    return tuple(
        part for part in parents if not (split_name(part) or IMAGE_FOLDERS.fullmatch(part))
    )


def is_among_masks(path: Path, root: Path) -> bool:
    return any(map(MASK_FOLDERS.fullmatch, path.parts[len(root.parts) : -1]))


def split_of_folder(name: str) -> str | None:
    """`imagesTr` names none: as in nnU-Net, it holds the validation cases too."""
    held_out = {"ts": "test", "va": "val", "val": "val"}
    images = IMAGE_FOLDERS.fullmatch(name)
    return held_out.get((images[2] or "").lower()) if images else split_name(name)


def patient_by_path(parents: Sequence[str], name: str, is_2d_image: bool = False) -> str:
    """For a scan whose patient is not named: alike in a folder and in a table of that folder."""
    # Pictures are often numbered anew in each split's folder; a volume's name is mostly an id.
    held_out = [own for own in map(split_of_folder, parents) if own and own != "train"]
    path = "/".join([*held_out * is_2d_image, *own_folders(tuple(parents)), name])
    named = PATIENT_NAMES.search(path)
    return named[0] if named else path
