"""Draws small views of a scan with its mask. Pillow draws them, which is fast enough for dozens."""

import io

import numpy as np
from PIL import Image

from medloom.io.volume import Array, Volume
from medloom.report.figures import COLOURS, display_range, fullest_slice

SIDE = 200
"""The side of one view, in pixels."""
FILL_OPACITY = 0.3
CT_WINDOW_HU = (-400, 500)


def as_png(image: Image.Image) -> bytes:
    image.save(buffer := io.BytesIO(), "PNG")
    return buffer.getvalue()


def thumbnail(image: Volume, classes: Array | None, is_ct: bool = False) -> Image.Image:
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
