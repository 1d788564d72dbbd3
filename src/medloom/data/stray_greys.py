"""Removes the grey values that anti-aliasing, resizing or compression left in a 2D mask."""

from pathlib import Path

import numpy as np

from medloom.io.files import UnusableFile
from medloom.io.formats.images import NEARLY_BLACK
from medloom.io.volume import Array

MAX_GREY_LEVELS = 8
MIN_INTERIOR = 0.1
"""The fraction of a label's pixels that have only that label around them. A blur has hardly any."""
MAX_NOISE = 8
"""Compression leaves greys this close to a label's, also far from its edges."""
EDGE_WINDOW = 7
"""A pixel is on an edge if a window of this width around it holds two labels."""


def without_stray_greys(mask: Array) -> Array | None:
    """Gives each stray pixel the most similar label near it. Returns None if there is none.

    This concerns only 8-bit masks that were made to be looked at, such as white on black.
    """
    from scipy.ndimage import maximum_filter

    if mask.dtype != np.uint8 or (white := int(mask.max())) < 128:
        return None
    if not ((mask > 0) & (mask < white)).any():
        return None
    counts = np.bincount(mask[mask > 0], minlength=256)
    is_label = np.bincount(_interior(mask), minlength=256) > MIN_INTERIOR * counts
    if not is_label[1:].any():
        # Thin lines have no interior, but unlike small numbered objects, they brighten inwards.
        is_blurred = np.mean((maximum_filter(mask, 3) > mask)[mask > 0]) > 0.25
        is_label[white] = is_blurred or np.count_nonzero(counts) < MAX_GREY_LEVELS
    is_label[0], is_label[255] = True, white == 255 and is_label[1:].any()
    labels, is_stray = np.flatnonzero(is_label), (counts > 0) & ~is_label
    if not (is_stray.any() and 1 < len(labels) <= MAX_GREY_LEVELS and labels[1] >= NEARLY_BLACK):
        return None
    where = is_stray[mask]
    greys = mask[where]
    is_near = np.array([maximum_filter(mask == label, EDGE_WINDOW)[where] for label in labels])
    if is_stray.sum() <= MAX_GREY_LEVELS:  # so few may be thin structures, unless they are on edges
        on_edges = np.bincount(greys[is_near.sum(0) > 1], minlength=256) >= 0.9 * counts
        is_noise = abs(np.arange(256) - labels[:, None]).min(0) <= MAX_NOISE
        # Alone, a 1 or a 2 is more likely a label's number than noise around black.
        is_stray &= on_edges | (is_noise & (is_stray & is_noise)[NEARLY_BLACK:].any())
    if not is_stray.any():
        return None
    distances = abs(greys - labels[:, None]) + 256 * (~is_near & (is_near.sum(0) > 1))
    cleaned = mask.copy()
    cleaned[where] = np.where(is_stray[greys], labels[distances.argmin(0)], greys)
    return cleaned


def check_grey_levels(mask: Array, path: Path) -> None:
    """Refuses a mask that is too blurred to tell its labels from their edges."""
    if mask.max() < 255:
        return
    greys, counts = np.unique(mask[(mask > 0) & (mask != 255)], return_counts=True)
    if len(greys) >= MAX_GREY_LEVELS and counts.max() < np.count_nonzero(mask == 255):
        raise UnusableFile(
            path,
            f"is white with blurred edges ({len(greys) + 1} grey levels). "
            "Export it again, with nearest-neighbour resampling.",
        )


def _interior(mask: Array) -> Array:
    """Returns the values of the foreground pixels that equal their eight neighbours."""
    middle = mask[1:-1]
    is_flat = (middle == mask[:-2]) & (middle == mask[2:])
    centre = middle[:, 1:-1]
    is_flat = is_flat[:, :-2] & is_flat[:, 1:-1] & is_flat[:, 2:]
    return centre[is_flat & (centre > 0) & (centre == middle[:, :-2]) & (centre == middle[:, 2:])]
