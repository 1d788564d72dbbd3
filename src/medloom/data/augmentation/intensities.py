"""Intensity augmentation of patches. The ranges of blur and low resolution are nnU-Net's."""

import math
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from medloom.core.settings import Shape, resolved
from medloom.data.augmentation.fields import CONTROL_SHAPE, smooth_field
from medloom.data.settings import AugmentSettings

BLUR_SIGMAS = (0.5, 1.0)
RESOLUTIONS = (0.5, 1.0)
MAX_LOG_BIAS = 0.5

HOST_KEYS = ("changes", "artefacts", "bias")
RAGGED_KEYS = ("noise",)


def draw_changes(
    channels: int,
    size: Shape,
    settings: AugmentSettings,
    rng: np.random.Generator,
    slice_axis: int | None = None,
) -> dict[str, Tensor]:
    """Draws each channel's augmentation. Nothing is blurred across the thick `slice_axis`."""
    changes, noise = [], []
    max_gamma, scale, shift = map(resolved, (settings.gamma, settings.scale, settings.shift))
    for _ in range(channels):
        use_gamma, use_scale, use_shift, use_noise = rng.random(4) < resolved(settings.intensity)
        gamma = (1 + max_gamma) ** rng.uniform(-1, 1) if use_gamma and max_gamma else 1
        factor = 1 + rng.uniform(-1, 1) * scale if use_scale else 1
        offset = rng.uniform(-1, 1) * shift if use_shift else 0
        noise_std = rng.uniform(0, settings.noise) if use_noise and settings.noise else 0
        changes.append([gamma, factor, offset, noise_std])
        if noise_std:
            noise.append(rng.standard_normal(size, np.float32))
    return {
        "changes": torch.tensor(changes, dtype=torch.float64),
        "noise": torch.from_numpy(np.array(noise, np.float32)),
    } | _draw_artefacts(channels, settings, rng, slice_axis)


def _draw_artefacts(
    channels: int, settings: AugmentSettings, rng: np.random.Generator, slice_axis: int | None
) -> dict[str, Tensor]:
    requested = settings.bias_field, settings.blur, settings.low_resolution
    probabilities = np.array([*map(resolved, requested)])
    if not probabilities.any():  # skipping the draw leaves the later random numbers as they are
        return {}
    use_bias, use_blur, use_low = rng.random((3, channels, 1)) < probabilities[:, None, None]
    in_plane = np.arange(3) != slice_axis
    sigmas = rng.uniform(*BLUR_SIGMAS, (channels, 1)) * (use_blur & in_plane)
    resolutions = np.where(use_low & in_plane, rng.uniform(*RESOLUTIONS, (channels, 1)), 1)
    bias = rng.uniform(-1, 1, (channels, math.prod(CONTROL_SHAPE))) * MAX_LOG_BIAS * use_bias
    return {
        "artefacts": torch.from_numpy(np.stack([sigmas, resolutions], axis=1)),
        "bias": torch.from_numpy(bias).view(channels, *CONTROL_SHAPE, 1),
    }


def apply_changes(images: Tensor, drawn: dict[str, Tensor]) -> None:
    """Augments (B, C, X, Y, Z) images in place, given the batch of their `draw_changes`."""
    channels, noise = images.flatten(0, 1), iter(drawn["noise"].view(-1, *images.shape[2:]))
    if "artefacts" in drawn:
        artefacts, biases = drawn["artefacts"].flatten(0, 1).tolist(), drawn["bias"].flatten(0, 1)
        for values, (sigmas, resolutions), bias in zip(channels, artefacts, biases, strict=True):
            if bias.any():
                values.copy_(with_bias_field(values, bias))
            if any(sigmas):
                values.copy_(blurred(values, sigmas))
            if min(resolutions) < 1:
                values.copy_(at_low_resolution(values, resolutions))
    changes = drawn["changes"].flatten(0, 1).tolist()
    for values, (gamma, factor, offset, noise_std) in zip(channels, changes, strict=True):
        if gamma != 1:
            values.copy_(_adjust_gamma(values, gamma))
        if (factor, offset) != (1, 0):
            values.mul_(factor).add_(offset)
        if noise_std:
            values.add_(next(noise), alpha=noise_std)


def with_bias_field(values: Tensor, log_bias: Tensor) -> Tensor:
    """A bias field multiplies the signal, whose zero is the minimum of a normalised scan."""
    (x, y, z), zero = values.shape, values.min()
    return (values - zero) * smooth_field(log_bias, (x, y, z), values)[..., 0].exp() + zero


def blurred(values: Tensor, sigmas: Sequence[float]) -> Tensor:
    for axis, sigma in enumerate(sigmas):
        if not sigma:
            continue
        radius, side = round(3 * sigma), values.shape[axis]
        taps = np.exp(-((np.arange(-radius, radius + 1) / sigma) ** 2) / 2)
        indices = torch.arange(-radius, side + radius, device=values.device).clamp(0, side - 1)
        values = filtered(values.index_select(axis, indices), axis, (taps / taps.sum()).tolist())
    return values


def filtered(padded: Tensor, axis: int, taps: Sequence[float]) -> Tensor:
    """Correlates along one axis, which uses up the padding."""
    side = padded.shape[axis] - len(taps) + 1
    total = torch.zeros_like(padded.narrow(axis, 0, side))
    for start, tap in enumerate(taps):
        total.add_(padded.narrow(axis, start, side), alpha=tap)
    return total


def at_low_resolution(values: Tensor, resolutions: Sequence[float]) -> Tensor:
    size = np.maximum(np.rint(np.multiply(values.shape, resolutions)), 1).astype(int).tolist()
    small = F.interpolate(values[None, None], size, mode="nearest-exact")
    return F.interpolate(small, values.shape, mode="trilinear")[0, 0]


def _adjust_gamma(values: Tensor, gamma: float) -> Tensor:
    """Applies gamma correction, and restores the mean and the standard deviation."""
    low, high = values.aminmax()
    adjusted = (values - low).div_(high - low).pow_(gamma)
    adjusted = (
        adjusted.sub_(adjusted.mean()).mul_(values.std() / adjusted.std()).add_(values.mean())
    )
    return adjusted.where(high > low, values)
