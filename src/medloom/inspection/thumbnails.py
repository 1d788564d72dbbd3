"""Draws small views of scans with their masks, for the page of `inspect`."""

import io
from collections.abc import Sequence

import numpy as np
from PIL import Image

from medloom.data.checks import CheckedCase, labels_of, nesting_in
from medloom.data.labels import class_numbers, label_key
from medloom.data.masks import classes_of_overlaps
from medloom.data.reading import load_case
from medloom.io.volume import Array, Volume
from medloom.report.figures import COLOURS, display_range, fullest_slice

SIDE = 200
"""The side of a thumbnail in pixels. Pillow draws them, which is fast enough for dozens."""
FILL_OPACITY = 0.3
CT_WINDOW_HU = (-400, 500)


class Thumbnails:
    """Gives each label one colour throughout the cases."""

    def __init__(self, cases: Sequence[CheckedCase]) -> None:
        self._labels = labels_of(cases)
        self._nesting = nesting_in(cases, self._labels)

    def png(self, *entries: CheckedCase) -> bytes:
        """Draws one scan in all its planes, or several scans two abreast, in one plane each."""
        views = [*map(self._view, entries)]
        sheet = views[0]
        if len(views) > 1:
            sheet = Image.new("RGB", (2 * SIDE, (len(views) + 1) // 2 * SIDE))
            for index, view in enumerate(views):
                sheet.paste(view.crop((0, 0, SIDE, SIDE)), (index % 2 * SIDE, index // 2 * SIDE))
        sheet.save(buffer := io.BytesIO(), "PNG")
        return buffer.getvalue()

    def legend(self, *entries: CheckedCase) -> dict[str, str]:
        present = {label_key(e.labels[value]) for e in entries for value in e.stats.mask_values}
        names = enumerate(self._labels.values())
        return {name: COLOURS[n % len(COLOURS)] for n, name in names if label_key(name) in present}

    def _view(self, entry: CheckedCase) -> Image.Image:
        loaded, table = load_case(entry.case), class_numbers(entry.labels, self._labels)
        table = classes_of_overlaps(table, loaded.overlaps, self._labels, self._nesting)
        classes = None if loaded.mask is None else table[loaded.mask]
        return _planes(loaded.image, classes, loaded.modalities[0] == "ct")


def _planes(image: Volume, classes: Array | None, is_ct: bool) -> Image.Image:
    """Draws an RAS scan's three planes, through its labels or else its centre."""
    grid = image.grid
    axes = (2,) if grid.is_single_slice else (2, 1, 0)
    voxels = image.voxels[: 3 if grid.is_single_slice else 1]
    indices = [
        grid.shape[axis] // 2 if classes is None else fullest_slice(classes > 0, axis)
        for axis in axes
    ]
    planes = [voxels.take(index, axis + 1) for axis, index in zip(axes, indices, strict=True)]
    low, high = display_range(planes)
    if is_ct:
        low, high = CT_WINDOW_HU
    elif len(voxels) == 3:  # stretching from the minimum would change a photograph's colours
        low, high = 0, voxels.max()
    elif high <= low:
        low, high = voxels.min(), voxels.max()
    sheet = Image.new("RGB", (SIDE * len(axes), SIDE))
    for column, (axis, index, plane) in enumerate(zip(axes, indices, planes, strict=True)):
        extent = np.delete(np.multiply(grid.shape, grid.spacing_mm), axis)
        width, height = np.maximum(1, extent * (SIDE - 4) / extent.max()).astype(int).tolist()
        shades = (np.clip((plane.T[::-1] - low) / ((high - low) or 1), 0, 1) * 255).astype(np.uint8)
        shades = np.ascontiguousarray(np.broadcast_to(shades, (*shades.shape[:2], 3)))
        view = np.array(Image.fromarray(shades).resize((width, height), Image.Resampling.BILINEAR))
        if classes is not None:
            labels = Image.fromarray(classes.take(index, axis).T[::-1].astype(np.int32))
            labels = labels.resize((width, height), Image.Resampling.NEAREST)
            _draw_overlay(view, np.asarray(labels))
        corner = column * SIDE + (SIDE - width) // 2, (SIDE - height) // 2
        sheet.paste(Image.fromarray(view), corner)
    return sheet


def _draw_overlay(view: Array, classes: Array) -> None:
    """Outlines each class, and fills it lightly so that the scan shows through."""
    palette = np.array([[*bytes.fromhex(colour[1:])] for colour in COLOURS])
    padded = np.pad(classes, 1)
    neighbours = (padded[:-2, 1:-1], padded[2:, 1:-1], padded[1:-1, :-2], padded[1:-1, 2:])
    is_edge = np.any([neighbour != classes for neighbour in neighbours], axis=0)
    opacity = (np.where(is_edge, 1, FILL_OPACITY) * (classes > 0))[..., None]
    view[:] = view * (1 - opacity) + palette[(classes - 1) % len(COLOURS)] * opacity
