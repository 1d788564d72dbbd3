"""Thumbnails of a scan with its mask overlaid, fast enough to draw dozens for a page."""

import io

import numpy as np

from medloom.io.volume import Array, Volume
from medloom.report.figures import COLOURS

SIDE = 200
FILL_OPACITY = 0.3
CT_WINDOW_HU = (-400, 500)


def thumbnail(image: Volume, classes: Array | None, is_ct: bool) -> bytes:
    """Returns a PNG of an RAS scan's three planes, through its labels or else its centre."""
    from PIL import Image

    grid = image.grid
    axes, voxels = (
        (2,) if grid.is_single_slice else (2, 1, 0),
        image.voxels[: 3 if grid.is_single_slice else 1],
    )
    foreground = None if classes is None else classes > 0
    indices = [
        int(foreground.sum(tuple({0, 1, 2} - {axis})).argmax())
        if foreground is not None and foreground.any()
        else grid.shape[axis] // 2
        for axis in axes
    ]
    planes = [voxels.take(index, axis + 1) for axis, index in zip(axes, indices, strict=True)]
    low, high = np.percentile(np.concatenate([plane.ravel() for plane in planes]), (0.5, 99.5))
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
            _draw_overlay(
                view, np.asarray(labels.resize((width, height), Image.Resampling.NEAREST))
            )
        sheet.paste(
            Image.fromarray(view), (column * SIDE + (SIDE - width) // 2, (SIDE - height) // 2)
        )
    sheet.save(buffer := io.BytesIO(), "PNG")
    return buffer.getvalue()


def _draw_overlay(view: Array, classes: Array) -> None:
    """Outlines each class, and fills it lightly so that the scan shows through."""
    palette = np.array([[*bytes.fromhex(colour[1:])] for colour in COLOURS])
    padded = np.pad(classes, 1)
    neighbours = (padded[:-2, 1:-1], padded[2:, 1:-1], padded[1:-1, :-2], padded[1:-1, 2:])
    is_edge = np.any([neighbour != classes for neighbour in neighbours], axis=0)
    opacity = (np.where(is_edge, 1, FILL_OPACITY) * (classes > 0))[..., None]
    view[:] = view * (1 - opacity) + palette[(classes - 1) % len(COLOURS)] * opacity
