"""The NumPy files of SAT's converted data: scans already prepared, and masks cut to their box."""

import threading
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from medloom.io.files import UnusableFile
from medloom.io.formats.nifti import Scan, from_image
from medloom.io.volume import Array

SPACING_MM = (1.0, 1.0, 3.0)
_ONE_READER = threading.Lock()
"""NumPy reads a header with `ast`, which Python 3.11 cannot run in two threads at once."""


def is_converted(path: Path) -> bool:
    return path.suffix == ".npy"


def read_converted(path: Path) -> Scan:
    from nibabel import Nifti1Image

    voxels = _read(path)
    if voxels.ndim != 4 or len(voxels) != 1:
        raise UnusableFile(
            path, f"has the shape {voxels.shape}, not 1 × H × W × D. Convert it again."
        )
    return from_image(Nifti1Image(voxels[0].astype(np.float32), np.diag([*SPACING_MM, 1])), path)


def read_piece(
    path: Path, start: Sequence[int], within: Sequence[int]
) -> tuple[tuple[slice, ...], Array]:
    """Its box in a scan of the shape `within`, and its voxels."""
    piece = _read(path)
    if piece.ndim != 3 or (np.add(start, piece.shape) > within).any():
        raise UnusableFile(
            path, f"has the shape {piece.shape}, which does not fit its scan. Convert it again."
        )
    return tuple(map(slice, start, np.add(start, piece.shape))), piece > 0


def _read(path: Path) -> Array:
    try:
        with _ONE_READER:
            return np.lib.format.open_memmap(path, "r")
    except FileNotFoundError:
        raise UnusableFile(path, "does not exist. Restore it, or correct the path.") from None
    except (OSError, ValueError, EOFError):
        raise UnusableFile(path, "is damaged, or no array of numbers. Convert it again.") from None
