"""Cutting a training crop out of a prepared scan, and varying it."""

import itertools
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from scipy.spatial.transform import Rotation
from torch import Tensor

from medloom.core.settings import Shape, Spacing
from medloom.data.fingerprint import THICK_SLICES
from medloom.data.labels import IGNORED
from medloom.data.settings import AugmentSettings
from medloom.io.volume import UPRIGHT, Array


@dataclass(frozen=True)
class Placement:
    """Where a crop lies in its scan."""

    size: Shape
    start: NDArray[np.int64]
    """The scan's voxel under the crop's first one, before the warp. It may lie outside."""
    warp: NDArray[np.float64] | None = None
    """A 3 × 3 map about the crop's centre, from its voxels to the scan's."""
    flips: tuple[int, ...] = ()

    @classmethod
    def around(cls, voxel: Array, shape: Shape, size: Shape) -> "Placement":
        """Centred as far as it fits. A short axis is padded at its high end."""
        slack = np.maximum(np.subtract(shape, size), 0)
        return cls(size, np.clip(voxel - np.array(size) // 2, 0, slack))


def draw_placement(
    shape: Shape,
    size: Shape,
    spacing_mm: Spacing,
    around: Array | None,
    settings: AugmentSettings,
    rng: np.random.Generator,
    orientation: str = UPRIGHT,
) -> Placement:
    """A random crop, centred on the voxel `around` as far as it still fits inside the scan."""
    slack = np.subtract(shape, size)
    start = rng.integers(np.minimum(slack, 0), np.maximum(slack, 0), endpoint=True)
    if around is not None:
        start = np.where(slack > 0, np.clip(around - np.array(size) // 2, 0, slack), start)
    flips = tuple(np.flatnonzero(rng.random(3) < settings.flip_by_axis(orientation)).tolist())
    warp = _draw_warp(spacing_mm, settings, rng) if rng.random() < settings.warp else None
    return Placement(size, start, warp, flips)


def _draw_warp(spacing_mm: Spacing, settings: AugmentSettings, rng: np.random.Generator) -> Array:
    spacing = np.array(spacing_mm)
    degrees = rng.uniform(-1, 1, 3) * settings.rotation_degrees
    zoom = (1 + settings.zoom) ** rng.uniform(-1, 1, 3)
    if spacing.max() >= THICK_SLICES * spacing.min():
        across = np.arange(3) == spacing.argmax()
        degrees, zoom = degrees * across, np.where(across, 1, zoom)
    # Rotate in millimetres, or unequal spacings would shear the anatomy.
    rotation = Rotation.from_euler("xyz", degrees, degrees=True).as_matrix()
    return rotation * zoom * spacing / spacing[:, None]


def cut_image(image: Array, placement: Placement) -> Tensor:
    """The crop of a (C, X, Y, Z) image, with zeros where it leaves the scan."""
    return _cut(image, placement, "bilinear")


def cut_mask(mask: Array, placement: Placement, outside: int = IGNORED) -> Tensor:
    """The crop of an (X, Y, Z) map of classes, `outside` where it leaves the scan."""
    return _cut(mask[None], placement, "nearest", outside)[0].long()


def _cut(voxels: Array, placement: Placement, mode: str, outside: int = 0) -> Tensor:
    size, warp = np.array(placement.size), placement.warp
    if warp is None:
        crop = _read_box(voxels, placement.start, size, outside)
    else:
        half = (size - 1) / 2
        corners = np.array(list(itertools.product((-1, 1), repeat=3))) * half @ warp.T
        margin = np.ceil(corners.max(0) - half).astype(int) + 1
        box = _read_box(voxels, placement.start - margin, size + 2 * margin, outside)
        # grid_sample wants the box as −1..1, and its last axis first.
        steps = torch.tensor((warp / (half + margin)[:, None])[::-1].T.copy(), dtype=torch.float32)
        x, y, z = ((torch.arange(n)[:, None] - (n - 1) / 2) * steps[i] for i, n in enumerate(size))
        grid = x[:, None, None] + y[:, None] + z
        crop = F.grid_sample(box[None], grid[None], mode=mode, align_corners=True)[0]
    return crop.flip([axis + 1 for axis in placement.flips])


def _read_box(voxels: Array, start: Array, size: Array, outside: int) -> Tensor:
    """Reads no more of a memory-mapped scan than the box."""
    box = np.full((len(voxels), *size), outside, np.float32)
    low, high = np.clip([start, start + size], 0, voxels.shape[1:])
    box[:, *map(slice, low - start, high - start)] = voxels[:, *map(slice, low, high)]
    return torch.from_numpy(box)


def vary_intensity(image: Tensor, settings: AugmentSettings, rng: np.random.Generator) -> Tensor:
    # NumPy, unlike torch, gives the same bits with any number of threads.
    channels = image.numpy().copy()
    for values in channels:
        bend, scale, shift, noise = rng.random(4) < settings.intensity
        low, span = values.min(), np.ptp(values)
        if bend and settings.gamma and span > 0:
            exponent = (1 + settings.gamma) ** rng.uniform(-1, 1)
            mean, std = values.mean(), values.std()
            bent = ((values - low) / span) ** exponent
            values[:] = (bent - bent.mean()) * (std / bent.std()) + mean
        if scale:
            values *= 1 + rng.uniform(-1, 1) * settings.scale
        if shift:
            values += rng.uniform(-1, 1) * settings.shift
        if noise and settings.noise:
            values += rng.uniform(0, settings.noise) * rng.standard_normal(values.shape, np.float32)
    return torch.from_numpy(channels)
