"""SAT's augmentation. It neither mirrors nor turns: prompts say left and right."""

import numpy as np
import torch
import torch.nn.functional as F
from scipy.ndimage import correlate1d
from scipy.special import ndtr

from medloom.io.volume import Array
from medloom.methods.sat.settings import VariationSettings


def varied(
    image: Array, mask: Array, settings: VariationSettings, rng: np.random.Generator
) -> tuple[Array, Array]:
    """Of an (X, Y, Z) crop and its mask."""
    if rng.random() < settings.zoom:
        factor = rng.uniform(0.7, 1.4)
        image, mask = zoomed(image, factor, "area"), zoomed(mask, factor, "nearest")
    if rng.random() < settings.noise:
        image = image + rng.uniform(0, 0.1) * rng.standard_normal(image.shape, np.float32)
    if rng.random() < settings.sharpen:
        wide = rng.uniform(0.5, 1, 3)
        image = sharpened(image, wide, rng.uniform(0.5, wide), rng.uniform(10, 30))
    if rng.random() < settings.scale:
        image = image * rng.uniform(0.75, 1.25)
    for chance in settings.gamma:
        if rng.random() < chance:
            low, span = image.min(), np.ptp(image)
            image = ((image - low) / (span + 1e-7)) ** rng.uniform(0.7, 1.5) * span + low
    return image, mask


def zoomed(volume: Array, factor: float, mode: str) -> Array:
    """Resized about its centre, then cut back or padded with its edge."""
    size = [max(1, int(side * factor)) for side in volume.shape]
    resized = F.interpolate(torch.from_numpy(volume).float()[None, None], size, mode=mode)[0, 0]
    places = []
    for side, new in zip(volume.shape, size, strict=True):
        start = new // 2 - side // 2 if new > side else -((side - new) // 2)
        places.append((start + np.arange(side)).clip(0, new - 1))
    return resized.numpy()[np.ix_(*places)].astype(volume.dtype)


def sharpened(image: Array, wide: Array, narrow: Array, strength: float) -> Array:
    blurred = _blurred(image, wide)
    return blurred + strength * (blurred - _blurred(blurred, narrow))


def _blurred(image: Array, sigmas: Array) -> Array:
    """Each tap is the Gaussian's mass over its voxel: at these widths, samples blur much less."""
    for axis, sigma in enumerate(sigmas):
        reach = round(4 * sigma)
        taps = np.diff(ndtr((np.arange(-reach, reach + 2) - 0.5) / sigma))
        image = correlate1d(image, taps, axis, mode="constant")
    return image
