"""Sizes that are refused from a header alone, before their memory is asked for."""

import math
from collections.abc import Sequence
from pathlib import Path

from medloom.io.files import UnusableFile
from medloom.io.volume import MAX_PIXELS, MAX_VOXELS


def size_text(sides: Sequence[int]) -> str:
    return " × ".join(f"{side:,}" for side in sides)


def check_voxels(path: Path, sides: Sequence[int]) -> None:
    if not 0 < math.prod(sides) <= MAX_VOXELS:
        fault = "is too large" if all(sides) else "is empty"
        raise UnusableFile(
            path,
            f"{fault}: it claims {size_text(sides)} voxels, and a scan may have 1 to "
            f"{MAX_VOXELS:,}. Crop it, or export it again.",
        )


def check_pixels(path: Path, width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise UnusableFile(
            path,
            f"is too large: it claims {size_text((width, height))} pixels, over {MAX_PIXELS:,}. "
            "Save a smaller copy, or tiles.",
        )
