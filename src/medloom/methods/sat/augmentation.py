"""SAT's augmentation. It neither flips nor rotates, because prompts say left and right."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from scipy.special import ndtr
from torch import Tensor

from medloom.core.settings import Shape
from medloom.core.tensors import to_device
from medloom.data.augmentation.intensities import filtered
from medloom.engine.method import Batch
from medloom.methods.sat.settings import SatAugmentSettings

AUGMENTATION_HOST_KEYS = ("zoom", "is_noisy", "sigmas", "sharpening", "scale", "exponents")
"""The entries of a sample that stay on the host."""


def draw_augmentation(size: Shape, settings: SatAugmentSettings, rng: np.random.Generator) -> Batch:
    # The zoom is float32, as it is for the image, so that the mask is resized identically.
    zoom = np.float32(rng.uniform(0.7, 1.4)) if rng.random() < settings.zoom else 1
    noise = np.zeros(0, np.float32)
    if is_noisy := rng.random() < settings.noise:
        noise = rng.uniform(0, 0.1) * rng.standard_normal(size, np.float32)
    sigmas, sharpening = np.zeros((2, 3)), 0.0
    if rng.random() < settings.sharpen:
        wide = rng.uniform(0.5, 1, 3)
        sigmas, sharpening = np.array([wide, rng.uniform(0.5, wide)]), rng.uniform(10, 30)
    scale = rng.uniform(0.75, 1.25) if rng.random() < settings.scale else 1
    exponents = [rng.uniform(0.7, 1.5) if rng.random() < p else 1 for p in settings.gamma]
    draws = zoom, is_noisy, sigmas, sharpening, scale, exponents
    return {"grain": torch.from_numpy(noise)} | {
        key: torch.tensor(value, dtype=torch.float64)
        for key, value in zip(AUGMENTATION_HOST_KEYS, draws, strict=True)
    }


def augment_intensities(batch: Batch) -> Tensor:
    """Returns the batch's augmented (B, 1, X, Y, Z) images, computed on their device."""
    images, noises = [], iter(batch["grain"].view(-1, *batch["image"].shape[2:]))
    draws = (batch[key].tolist() for key in AUGMENTATION_HOST_KEYS)
    for image, zoom, is_noisy, sigmas, sharpening, scale, exponents in zip(
        batch["image"][:, 0], *draws, strict=True
    ):
        image = zoomed(image, zoom, "area")
        if is_noisy:
            image = image + next(noises)
        if sharpening:
            image = sharpened(image, sigmas[0], sigmas[1], sharpening)
        if scale != 1:
            image = image * scale
        for exponent in exponents:
            if exponent != 1:
                low, high = image.aminmax()
                image = ((image - low) / (high - low + 1e-7)) ** exponent * (high - low) + low
        images.append(image)
    return torch.stack(images)[:, None]


def zoomed(volume: Tensor, factor: float, mode: str) -> Tensor:
    """Resizes about the centre, and then crops or edge-pads back to the original shape."""
    if factor == 1:
        return volume
    size = [max(1, int(side * factor)) for side in volume.shape]
    # MPS has no 3D adaptive pooling, which the mode `area` uses.
    source = volume.cpu() if volume.is_mps else volume
    resized = F.interpolate(source[None, None], size, mode=mode)[0, 0].to(volume.device)
    for axis, (side, new) in enumerate(zip(volume.shape, size, strict=True)):
        start = new // 2 - side // 2 if new > side else -((side - new) // 2)
        indices = (start + np.arange(side)).clip(0, new - 1)
        resized = resized.index_select(axis, to_device(indices, volume.device))
    return resized


def sharpened(
    image: Tensor, wide: Sequence[float], narrow: Sequence[float], strength: float
) -> Tensor:
    blurred = _blurred(image, wide)
    return blurred + strength * (blurred - _blurred(blurred, narrow))


def _blurred(image: Tensor, sigmas: Sequence[float]) -> Tensor:
    """Integrates the Gaussian over each voxel: at these sigmas, point samples blur much less."""
    for axis, sigma in enumerate(sigmas):
        if image.shape[axis] == 1:  # the zero padding would darken a single slice
            continue
        radius = round(4 * sigma)
        taps = np.diff(ndtr((np.arange(-radius, radius + 2) - 0.5) / sigma)).tolist()
        image = filtered(F.pad(image, [0, 0] * (2 - axis) + [radius, radius]), axis, taps)
    return image
