"""Tells a TIFF stack from a 2D image. It is asked often, and of every TIFF file in a data set."""

import struct
from functools import lru_cache
from pathlib import Path
from typing import Any

_MIN_BYTES_OF_ONE_PAGE_STACK = 2**31
"""ImageJ describes only the first page of a stack that is too large for TIFF's offsets."""


def is_stack(path: Path) -> bool:
    """A file that cannot be read is no stack, and the reader of 2D images will say why."""
    try:
        state = path.stat()
    except (OSError, ValueError):
        return False
    return _is_stack(str(path), state.st_size, state.st_ctime_ns)


@lru_cache(maxsize=2**18)
def _is_stack(path: str, size: int, changed_ns: int) -> bool:
    try:
        if size < _MIN_BYTES_OF_ONE_PAGE_STACK and _has_one_page(Path(path)):
            return False
        import tifffile

        with tifffile.TiffFile(path) as tiff:
            return frame_count(tiff) > 1 or lacks_pages(tiff)
    except (OSError, ValueError, LookupError, RuntimeError, TypeError, struct.error):
        return False


def _has_one_page(path: Path) -> bool:
    """Reads the link from the first page to the next, which is far faster than parsing its tags."""
    with path.open("rb") as file:
        start = file.read(8)
        if not (order := {b"II*\0": "<", b"MM\0*": ">"}.get(start[:4])):
            return False
        file.seek(*struct.unpack(f"{order}I", start[4:]))
        [tags] = struct.unpack(f"{order}H", file.read(2))
        return file.read(12 * tags + 4)[-4:] == bytes(4)


def lacks_pages(tiff: Any) -> bool:
    """Returns whether the last page links to another. tifffile only logs that it cannot read it."""
    tiff.filehandle.seek(tiff.pages.next_page_offset)
    return any(tiff.filehandle.read(tiff.tiff.offsetsize))


def frame_count(tiff: Any) -> int:
    """Counts the images of a `TiffFile`, except for thumbnails."""
    first = tiff.pages.first
    pages = sum(page.shape == first.shape for page in tiff.pages) * first.imagedepth
    return max(pages, (tiff.imagej_metadata or {}).get("images", 1))
