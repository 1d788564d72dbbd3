"""Patch sampling for preprocessed volumes, with spatial and intensity augmentation."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
import torch.nn.functional as F
from einops import rearrange
from numpy.typing import DTypeLike, NDArray
from scipy.spatial.transform import Rotation
from torch import Tensor

from medloom.core.settings import Shape, Spacing
from medloom.core.tensors import to_device_of
from medloom.data.labels import IGNORED
from medloom.data.preprocessing.fingerprint import ANISOTROPY_THRESHOLD
from medloom.data.settings import AugmentSettings
from medloom.io.volume import RAS, Array


@dataclass(frozen=True)
class PatchLocation:
    """The position of a patch in its scan, and its spatial augmentation."""

    size: Shape
    start: NDArray[np.int64]
    """The scan coordinates of the patch's first voxel before the warp, possibly out of bounds."""
    warp: NDArray[np.float64] | None = None
    """A 3 × 3 matrix that maps patch voxels to scan voxels, about the patch's centre."""
    flips: tuple[int, ...] = ()

    @classmethod
    def around(cls, voxel: Array, shape: Shape, size: Shape) -> "PatchLocation":
        """Centres a patch on `voxel` as far as it fits. A short axis is padded at its end."""
        slack = np.maximum(np.subtract(shape, size), 0)
        return cls(size, np.clip(voxel - np.array(size) // 2, 0, slack))

    @cached_property
    def margin(self) -> Array:
        """The extra voxels that the warp needs on each side. The patch and margin form its box."""
        if self.warp is None:
            return np.zeros(3, int)
        half = np.subtract(self.size, 1) / 2
        return np.ceil(abs(self.warp) @ half - half).astype(int) + 1

    def steps(self) -> Tensor:
        """Returns the step of one voxel along each patch axis in the flipped box, as rows.

        All are 0 without a warp. As in grid_sample, the box spans −1 to 1, and its last axis comes
        first.
        """
        if self.warp is None:
            return torch.zeros(3, 3, dtype=torch.float64)
        signs = np.where(np.isin(range(3), self.flips), -1, 1)
        half_extent = np.subtract(self.size, 1) / 2 + self.margin
        return torch.from_numpy((self.warp * signs * (signs / half_extent)[:, None])[::-1].T.copy())


def draw_location(
    shape: Shape,
    size: Shape,
    spacing_mm: Spacing,
    around: Array | None,
    settings: AugmentSettings,
    rng: np.random.Generator,
    orientation: str = RAS,
) -> PatchLocation:
    """Draws a random patch, centred on the voxel `around` as far as it fits inside the scan."""
    slack = np.subtract(shape, size)
    start = rng.integers(np.minimum(slack, 0), np.maximum(slack, 0), endpoint=True)
    if around is not None:
        start = np.where(slack > 0, np.clip(around - np.array(size) // 2, 0, slack), start)
    flips = tuple(np.flatnonzero(rng.random(3) < settings.flip_by_axis(orientation)).tolist())
    warp = _draw_warp(spacing_mm, settings, rng) if rng.random() < settings.warp else None
    return PatchLocation(size, start, warp, flips)


def _draw_warp(spacing_mm: Spacing, settings: AugmentSettings, rng: np.random.Generator) -> Array:
    spacing = np.array(spacing_mm)
    degrees = rng.uniform(-1, 1, 3) * settings.rotation_degrees
    zoom = (1 + settings.zoom) ** rng.uniform(-1, 1, 3)
    if spacing.max() >= ANISOTROPY_THRESHOLD * spacing.min():
        slice_axis = np.arange(3) == spacing.argmax()
        degrees, zoom = degrees * slice_axis, np.where(slice_axis, 1, zoom)
    # Rotate in millimetres, or unequal spacings would shear the anatomy.
    rotation = Rotation.from_euler("xyz", degrees, degrees=True).as_matrix()
    return rotation * zoom * spacing / spacing[:, None]


def crop_image(image: Array, location: PatchLocation) -> Tensor:
    """Extracts a patch from a (C, X, Y, Z) image, with zero padding outside the scan."""
    box = read_box(image, location)
    if location.warp is None:
        return box
    return _warp(box, warp_grid(location.steps(), location.size, box), "bilinear")


def crop_mask(mask: Array, location: PatchLocation, outside: int = IGNORED) -> Tensor:
    """Extracts a patch from an (X, Y, Z) label map, padded with `outside` beyond the scan."""
    box = read_box(mask[None], location, outside)
    if location.warp is not None:
        box = _warp(box, warp_grid(location.steps(), location.size, box), "nearest")
    return box[0].long()


def read_box(
    voxels: Array, location: PatchLocation, outside: int = 0, dtype: DTypeLike = np.float32
) -> Tensor:
    """Reads the flipped patch with its margin. The rest of a memory-mapped scan is not read."""
    start, size = location.start - location.margin, location.size + 2 * location.margin
    box = np.full((len(voxels), *size), outside, dtype)
    low, high = np.clip([start, start + size], 0, voxels.shape[1:])
    flipped = np.flip(box, tuple(axis + 1 for axis in location.flips))
    flipped[:, *map(slice, low - start, high - start)] = voxels[:, *map(slice, low, high)]
    return torch.from_numpy(box)


def warp_grid(steps: Tensor, size: Shape, like: Tensor) -> Tensor:
    """Returns the (X, Y, Z, 3) coordinates of each patch voxel in its box."""
    x, y, z = (
        to_device_of((torch.arange(side)[:, None] - (side - 1) / 2) * step, like)
        for side, step in zip(size, steps, strict=True)
    )
    return x[:, None, None] + y[:, None] + z


def _warp(box: Tensor, grid: Tensor, mode: str) -> Tensor:
    # On a CPU, grid_sample uses one thread per sample, so slabs of the patch form a batch.
    slabs = math.gcd(len(grid), torch.get_num_threads()) if box.is_cpu else 1
    parts = F.grid_sample(
        box.expand(slabs, *box.shape), grid.unflatten(0, (slabs, -1)), mode, align_corners=True
    )
    return rearrange(parts, "slab c x y z -> c (slab x) y z")


PATCH_HOST_KEYS = ("box", "steps", "changes")
"""The entries of a sample that stay on the host."""
PATCH_RAGGED_KEYS = ("voxels", "classes", "noise")
"""The entries whose size differs between samples."""


def patch_sample(
    image: Array, location: PatchLocation, settings: AugmentSettings, rng: np.random.Generator
) -> dict[str, Tensor]:
    """Reads a patch's box from a (C, X, Y, Z) image, and draws its intensity augmentation.

    The caller may add the mask's `read_box` under the key `classes`.
    """
    box, changes, noise = read_box(image, location), [], []
    for _ in image:
        use_gamma, use_scale, use_shift, use_noise = rng.random(4) < settings.intensity
        gamma = (1 + settings.gamma) ** rng.uniform(-1, 1) if use_gamma and settings.gamma else 1
        factor = 1 + rng.uniform(-1, 1) * settings.scale if use_scale else 1
        offset = rng.uniform(-1, 1) * settings.shift if use_shift else 0
        noise_std = rng.uniform(0, settings.noise) if use_noise and settings.noise else 0
        changes.append([gamma, factor, offset, noise_std])
        if noise_std:
            noise.append(rng.standard_normal(location.size, np.float32))
    return {
        "voxels": box,
        "box": torch.tensor(box.shape[1:]),
        "steps": location.steps(),
        "changes": torch.tensor(changes, dtype=torch.float64),
        "noise": torch.from_numpy(np.array(noise, np.float32)),
    }


def augment_patches(batch: dict[str, Tensor], size: Shape) -> dict[str, Tensor]:
    """Augments a batch into a (B, C, X, Y, Z) `image` and, if it has `classes`, a `mask`."""
    channels, counts = batch["changes"].shape[1], batch["box"].prod(1).tolist()
    boxes = batch["voxels"].split([channels * count for count in counts])
    classes = batch["classes"].split(counts) if "classes" in batch else None
    images, masks = [], []
    for index, (shape, steps) in enumerate(zip(batch["box"].tolist(), batch["steps"], strict=True)):
        box = boxes[index].view(channels, *shape)
        grid = warp_grid(steps, size, box) if steps.any() else None
        images.append(box if grid is None else _warp(box, grid, "bilinear"))
        if classes:
            box = classes[index].view(1, *shape)
            masks.append(box if grid is None else _warp(box, grid, "nearest"))

    image, noise = torch.stack(images), iter(batch["noise"].view(-1, *size))
    changes = batch["changes"].flatten(0, 1).tolist()
    for values, (gamma, factor, offset, noise_std) in zip(
        image.flatten(0, 1), changes, strict=True
    ):
        if gamma != 1:
            values.copy_(_adjust_gamma(values, gamma))
        if (factor, offset) != (1, 0):
            values.mul_(factor).add_(offset)
        if noise_std:
            values.add_(next(noise), alpha=noise_std)
    others = {
        key: value for key, value in batch.items() if key not in PATCH_HOST_KEYS + PATCH_RAGGED_KEYS
    }
    return others | {"image": image} | ({"mask": torch.cat(masks).long()} if masks else {})


def _adjust_gamma(values: Tensor, gamma: float) -> Tensor:
    """Applies gamma correction, and restores the mean and the standard deviation."""
    low, high = values.aminmax()
    adjusted = (values - low).div_(high - low).pow_(gamma)
    adjusted = (
        adjusted.sub_(adjusted.mean()).mul_(values.std() / adjusted.std()).add_(values.mean())
    )
    return adjusted.where(high > low, values)
