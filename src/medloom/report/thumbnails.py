"""Small views of a scan under its mask, quick enough to draw by the dozen."""

import io

import numpy as np

from medloom.io.volume import Array, Volume
from medloom.report.figures import COLOURS

SIDE = 200
TINT = 0.3
SHOWN_HU = (-400, 500)


def thumbnail(image: Volume, classes: Array | None, is_ct: bool) -> bytes:
    """A PNG of an upright scan: axial, coronal and sagittal through its labels, or its middle."""
    from PIL import Image

    grid = image.grid
    axes, voxels = (
        (2,) if grid.is_single_slice else (2, 1, 0),
        image.voxels[: 3 if grid.is_single_slice else 1],
    )
    marked = None if classes is None else classes > 0
    through = [
        int(marked.sum(tuple({0, 1, 2} - {axis})).argmax())
        if marked is not None and marked.any()
        else grid.shape[axis] // 2
        for axis in axes
    ]
    planes = [voxels.take(place, axis + 1) for axis, place in zip(axes, through, strict=True)]
    low, high = np.percentile(np.concatenate([own.ravel() for own in planes]), (0.5, 99.5))
    if is_ct:
        low, high = SHOWN_HU
    elif len(voxels) == 3:  # stretched from its darkest, a photograph would change colour
        low, high = 0, voxels.max()
    elif high <= low:
        low, high = voxels.min(), voxels.max()
    sheet = Image.new("RGB", (SIDE * len(axes), SIDE))
    for column, (axis, place, plane) in enumerate(zip(axes, through, planes, strict=True)):
        extent = np.delete(np.multiply(grid.shape, grid.spacing_mm), axis)
        width, height = np.maximum(1, extent * (SIDE - 4) / extent.max()).astype(int).tolist()
        shades = (np.clip((plane.T[::-1] - low) / ((high - low) or 1), 0, 1) * 255).astype(np.uint8)
        shades = np.ascontiguousarray(np.broadcast_to(shades, (*shades.shape[:2], 3)))
        view = np.array(Image.fromarray(shades).resize((width, height), Image.Resampling.BILINEAR))
        if classes is not None:
            labels = Image.fromarray(classes.take(place, axis).T[::-1].astype(np.int32))
            _tint(view, np.asarray(labels.resize((width, height), Image.Resampling.NEAREST)))
        sheet.paste(
            Image.fromarray(view), (column * SIDE + (SIDE - width) // 2, (SIDE - height) // 2)
        )
    sheet.save(buffer := io.BytesIO(), "PNG")
    return buffer.getvalue()


def _tint(view: Array, classes: Array) -> None:
    """Each class is outlined, and lightly filled so that the scan shows through."""
    palette = np.array([[*bytes.fromhex(own[1:])] for own in COLOURS])
    padded = np.pad(classes, 1)
    around = (padded[:-2, 1:-1], padded[2:, 1:-1], padded[1:-1, :-2], padded[1:-1, 2:])
    is_edge = np.any([own != classes for own in around], axis=0)
    share = (np.where(is_edge, 1, TINT) * (classes > 0))[..., None]
    view[:] = view * (1 - share) + palette[(classes - 1) % len(COLOURS)] * share
