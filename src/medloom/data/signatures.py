"""A small signature of an image or a volume, by which its near-duplicates are found."""

import hashlib

import numpy as np

from medloom.io.volume import Array

SIGNATURE_REVISION = 3
"""Raise it when signatures change, so that stored ones are not compared with new ones."""
SIDE = 32
MIN_SAMPLES = {2: 256, 3: 96}
"""A large image or volume is subsampled first, to at least this many samples along each axis."""
BODY_SIGMAS = (1.5, 1.5, 0.4)
"""How far a volume's slab extends from the body's centroid, in standard deviations of the body."""
BLACK_FRACTION = 0.02
MIN_CONTENT_FRACTION = 0.4
"""A line belongs to the margin if it has less content than this fraction of the fullest line's."""
MIN_SIDE, MIN_GREY_VALUES, MIN_TEXTURED_FRACTION = 16, 12, 0.3


def signature_of(values: Array) -> bytes:
    """Takes (H, W, C) pixels, or (C, X, Y, Z) voxels after reorientation.

    The signature is an 8-bit grey thumbnail of the image, or of a central slab of the volume's
    first channel. Flat shapes and tiny images would match by chance, so they get a hash instead,
    which only exact copies share. A blank scan gets an empty signature.
    """
    channels = values[:1] if values.ndim == 4 else np.moveaxis(values, 2, 0)
    if channels.shape[3:] == (1,):
        channels = channels[..., 0]
    shape = channels.shape[1:]
    steps = tuple(slice(0, size, max(1, size // MIN_SAMPLES[len(shape)])) for size in shape)
    grey = np.asarray(sum(channel[steps].astype(np.float64) for channel in channels))
    grey -= grey.min()
    if not grey.any():
        return b""
    if grey.ndim == 2:
        box = _content_box(grey)
    else:
        *box, slab = _central_box(grey)
        grey = grey @ _resampling(grey.shape[2], *slab, count=1)[0]
    thumbnail = _resampling(len(grey), *box[0]) @ grey @ _resampling(len(grey.T), *box[1]).T
    levels = np.rint((thumbnail - thumbnail.min()) * 255 / (np.ptp(thumbnail) or 1))
    if not _is_distinctive(grey, levels):
        return hashlib.sha256(np.ascontiguousarray(channels).data).digest()
    return levels.astype(np.uint8).tobytes()


def _is_distinctive(grey: Array, levels: Array) -> bool:
    sample = grey[:: max(1, len(grey) // SIDE), :: max(1, len(grey.T) // SIDE)]
    is_textured = np.abs(np.diff(np.diff(levels, axis=0), axis=1)) > 1  # more than rounding
    return bool(
        min(grey.shape) >= MIN_SIDE
        and len(np.unique(sample)) >= MIN_GREY_VALUES
        and is_textured.mean() >= MIN_TEXTURED_FRACTION
    )


def _content_box(pixels: Array) -> list[tuple[float, float]]:
    """Leaves out black margins, which would take up most of the thumbnail of a CT slice."""
    from scipy.ndimage import median_filter

    black = np.quantile(pixels[::4, ::4], 0.05)  # JPEG undershoots the true black level
    is_content, box = pixels > black + BLACK_FRACTION * pixels.max(), []
    for profile in (is_content.mean(1), is_content.mean(0)):
        size = len(profile)
        profile = median_filter(profile, size // 12 * 2 + 1)  # removes a line of text
        is_inside = profile >= MIN_CONTENT_FRACTION * profile.max()
        margins = np.array([is_inside.argmax(), is_inside[::-1].argmax()])
        # Black on one side only is a shadow, whose extent changes with the brightness.
        before, after = np.minimum(margins, 3 * margins[::-1])
        box.append((before, size - after) if size - before - after >= SIDE else (0, size))
    return box


def _central_box(voxels: Array) -> list[tuple[float, float]]:
    """Locates the middle of the body, which may fill only a small part of a volume."""
    is_body = voxels > voxels.mean()
    for axis in range(3):  # drops single planes, such as the edge that resampling fills with 0
        is_body &= np.roll(is_body, 1, axis) | np.roll(is_body, -1, axis)
    box = []
    for others, sigmas in zip(((1, 2), (0, 2), (0, 1)), BODY_SIGMAS, strict=True):
        profile = is_body.sum(others) + 1e-6
        centres = np.arange(len(profile)) + 0.5
        centroid = np.average(centres, weights=profile)
        reach = sigmas * np.sqrt(np.average((centres - centroid) ** 2, weights=profile) + 1 / 12)
        box.append((centroid - reach, centroid + reach))
    return box


def _resampling(size: int, start: float, stop: float, count: int = SIDE) -> Array:
    """Returns the (count, size) matrix that resamples a part of an axis with a triangle filter."""
    width = (stop - start) / count
    centres = (start + width * (np.arange(count) + 0.5) - 0.5).clip(0, size - 1)
    weights = np.maximum(0, 1 - np.abs(centres[:, None] - np.arange(size)) / max(1, width))
    return np.asarray(weights / weights.sum(1, keepdims=True))
