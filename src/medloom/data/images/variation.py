"""What happens to each image of a batch, from that image's own random numbers."""

from dataclasses import dataclass

import numpy as np

from medloom.core.settings import resolved
from medloom.data.images.settings import ViewSettings
from medloom.io.volume import Array

CROP_TRIES = 10
DRAWS = 2 * CROP_TRIES + 17
"""Uniform random numbers that one view uses."""


@dataclass(frozen=True)
class Variation:
    """Each field has a row for each of B images."""

    placement: Array
    """(B, 2, 3), from a view's (x, y, 1) to its image's (x, y); both run from −1 to 1."""
    jitter: Array
    """(B, 4): factors on brightness, contrast and saturation, and turns of the hue."""
    jitter_order: Array
    """(B, 4): those columns in the order of their use; −1 for a change that is not made."""
    grey: Array
    blur_sigma: Array
    """0 for no blur."""
    solarise: Array


def choose_variation(draws: Array, aspects: Array, settings: ViewSettings, view: int) -> Variation:
    """`draws` is (B, DRAWS), from 0 to 1; `aspects` is each image's width over its height."""
    crop, geometry, amounts, order, rest = np.split(draws, np.cumsum([2 * CROP_TRIES, 4, 4, 4]), 1)
    jitter, grey, blur, sigma, solarise = rest.T
    strengths = np.array(
        [settings.brightness, settings.contrast, settings.saturation, settings.hue]
    )
    order = order.argsort(1)
    made = (jitter < settings.jitter)[:, None] & (strengths[order] > 0)
    return Variation(
        placement=_placement(_crop_sides(crop, aspects, settings), geometry, settings),
        jitter=(2 * amounts - 1) * strengths + [1, 1, 1, 0],
        jitter_order=np.where(made, order, -1),
        grey=grey < settings.grey,
        blur_sigma=(blur < settings.blur[view]) * np.interp(sigma, (0, 1), settings.blur_sigma),
        solarise=solarise < settings.solarise[view],
    )


def _crop_sides(draws: Array, aspects: Array, settings: ViewSettings) -> Array:
    """(B, 2) shares of the width and the height: the first try that fits inside the image."""
    area = np.interp(draws[:, :CROP_TRIES], (0, 1), settings.area)
    stretch = settings.aspect ** (2 * draws[:, CROP_TRIES:] - 1) / aspects[:, None]
    sides = np.sqrt(np.stack([area * stretch, area / stretch], axis=-1))  # (B, tries, 2)
    fits = (sides <= 1).all(-1)
    first = sides[np.arange(len(sides)), fits.argmax(1)]
    # Where none fits, the area is kept and the ratio gives way.
    squeezed = np.clip(first, area[:, :1], 1)
    return np.where(fits.any(1)[:, None], first, squeezed)


def _placement(sides: Array, draws: Array, settings: ViewSettings) -> Array:
    angle = np.radians((2 * draws[:, 2] - 1) * resolved(settings.rotation_degrees))
    mirror = np.where(draws[:, 3] < settings.flip, -1, 1)
    cos, sin = np.cos(angle), np.sin(angle)
    turn = np.array([[cos * mirror, -sin], [sin * mirror, cos]]).transpose(2, 0, 1)
    centre = (2 * draws[:, :2] - 1) * (1 - sides)
    return np.concatenate([sides[:, :, None] * turn, centre[:, :, None]], axis=2)
