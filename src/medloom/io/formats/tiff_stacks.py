"""Reads a multi-page TIFF as a volume, with the spacing of its metadata or of a JSON file."""

import math
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np

from medloom.io import names
from medloom.io.files import UnusableFile, damaged, read_json
from medloom.io.formats.nifti import Scan, from_array
from medloom.io.formats.tiff_pages import frame_count, lacks_pages
from medloom.io.volume import LPS, check_voxels, claim_voxels

_MM_PER_UNIT = {"nm": 1e-6, "mm": 1, "cm": 10, "m": 1000, "inch": 25.4} | dict.fromkeys(
    ("um", "\N{MICRO SIGN}m", "\N{GREEK SMALL LETTER MU}m", r"\u00b5m", "micron", "microns"), 1e-3
)


def spacing_files(path: Path) -> list[Path]:
    """Returns the JSON files that may give a stack's spacing. nnU-Net's has no channel suffix."""
    stems = (name := names.stem(path), re.sub(r"_\d{4}$", "", name), "spacing")
    return [*filter(Path.is_file, (path.with_name(f"{stem}.json") for stem in stems))]


def read_stack(path: Path, channels: int = 1, mask_spacing_mm: Sequence[float] = ()) -> Scan:
    """A mask needs no spacing of its own, and takes `mask_spacing_mm` from its scan."""
    import tifffile

    try:
        with tifffile.TiffFile(path) as tiff:
            if lacks_pages(tiff):
                raise damaged(path, "its last pages are missing")
            stack, frames = tiff.series[0], frame_count(tiff)
            if "S" in stack.axes or {"T", "Z"} <= {*stack.axes}:
                content = "in colour" if "S" in stack.axes else "of several time points"
                reason = f"holds {frames} frames {content}. Save each volume as a greyscale stack."
                raise UnusableFile(path, reason)
            spacing = mask_spacing_mm or _given_spacing(path) or _stored_spacing(tiff)
            if not spacing:
                raise UnusableFile(
                    path,
                    f"holds {frames} frames, but no spacing. If it is a volume, put a spacing.json "
                    'beside it, with the millimetres between slices, rows and columns: {"spacing": '
                    "[2.5, 0.8, 0.8]}. Otherwise save each frame as a separate file.",
                )
            shape = (frames, *stack.shape[-2:])
            check_voxels(path, shape)
            claim_voxels(shape, stack.dtype.itemsize)
            if stack.ndim == 2:  # a stack that was written page by page has a series for each
                values = np.stack([page.asarray() for page in tiff.series if page.ndim == 2])
            else:
                values = stack.asarray()
            if values.size < math.prod(shape):
                raise damaged(path, "some of its slices are missing")
            if values.ndim == 4 and "C" in stack.axes:
                values = np.moveaxis(values, stack.axes.index("C"), 0)
    except (OSError, ValueError, LookupError, RuntimeError, TypeError, ArithmeticError) as error:
        raise damaged(path, error) from None
    warning = "is a TIFF stack, so its orientation is unknown."
    # The first voxel is at the origin and the axes are LPS, as viewers built on ITK assume.
    scan = from_array(values.T, LPS @ np.diag([*spacing, 1]), path, channels, [warning])
    return replace(scan, has_position=False)


def _given_spacing(path: Path) -> list[float] | None:
    """Returns the spacing of columns, rows and slices, which the file lists in reverse."""
    for file in spacing_files(path):
        if (spacing := read_json(file).get("spacing")) is None:
            continue
        if not (isinstance(spacing, list) and len(spacing) == 3 and all(map(_is_length, spacing))):
            reason = 'must give three positive numbers, as in {"spacing": [2.5, 0.8, 0.8]}.'
            raise UnusableFile(file, reason)
        return spacing[::-1]
    return None


def _stored_spacing(tiff: Any) -> list[float] | None:
    """Returns the spacing of columns, rows and slices, if OME or ImageJ gives it with a unit."""
    if "Z" not in tiff.series[0].axes:
        return None
    if tiff.is_ome:
        element = ElementTree.fromstring(tiff.ome_metadata).find(".//{*}Pixels")
        pixels = {} if element is None else element.attrib
        sizes = [float(pixels.get(f"PhysicalSize{axis}", 0)) for axis in "XYZ"]
        units = [pixels.get(f"PhysicalSize{axis}Unit", "um") for axis in "XYZ"]
    else:
        imagej, tags = tiff.imagej_metadata or {}, tiff.pages.first.tags
        resolutions = (tags.valueof(f"{axis}Resolution", (1, 0)) for axis in "XY")
        sizes = [length / (count or math.inf) for count, length in resolutions]
        sizes.append(abs(float(imagej.get("spacing", 0))))
        units = [imagej.get(f"{axis}unit", imagej.get("unit", "")) for axis in ("", "y", "z")]
    factors = (_MM_PER_UNIT.get(str(unit).lower(), 0) for unit in units)
    spacing = [size * factor for size, factor in zip(sizes, factors, strict=True)]
    return spacing if all(map(_is_length, spacing)) else None


def _is_length(value: object) -> bool:
    return isinstance(value, int | float) and 0 < value < math.inf
