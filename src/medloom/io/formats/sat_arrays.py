"""Reads SAT's converted NumPy data: preprocessed scans, and masks cropped to a bounding box."""

import threading
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from medloom.io.files import UnusableFile
from medloom.io.formats.nifti import Scan, from_image
from medloom.io.volume import Array, claim_voxels

SPACING_MM = (1.0, 1.0, 3.0)
_READ_LOCK = threading.Lock()
"""NumPy parses a header with `ast`, which is not thread-safe in Python 3.11."""


def is_converted(path: Path) -> bool:
    return path.suffix == ".npy"


def read_converted(path: Path) -> Scan:
    from nibabel import Nifti1Image

    voxels = _read(path)
    if voxels.ndim != 4 or len(voxels) != 1:
        raise UnusableFile(
            path, f"has the shape {voxels.shape}, not 1 × H × W × D. Convert it again."
        )
    claim_voxels(voxels.shape, stored_bytes=0)
    return from_image(Nifti1Image(voxels[0].astype(np.float32), np.diag([*SPACING_MM, 1])), path)


def read_cropped_mask(
    path: Path, start: Sequence[int], scan_shape: Sequence[int]
) -> tuple[tuple[slice, ...], Array]:
    """Returns a cropped mask's bounding box in a scan of the given shape, and its voxels."""
    mask = _read(path)
    if mask.ndim != 3 or (np.add(start, mask.shape) > scan_shape).any():
        raise UnusableFile(
            path, f"has the shape {mask.shape}, which does not fit its scan. Convert it again."
        )
    return tuple(map(slice, start, np.add(start, mask.shape))), mask > 0


def _read(path: Path) -> Array:
    try:
        with _READ_LOCK:
            return np.lib.format.open_memmap(path, "r")
    except FileNotFoundError:
        raise UnusableFile(path, "does not exist. Restore it, or correct the path.") from None
    except (OSError, ValueError, EOFError):
        raise UnusableFile(path, "is damaged, or not a numeric array. Convert it again.") from None
