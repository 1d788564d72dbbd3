"""Where a crop lies in a prepared scan, and cutting it out."""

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
from medloom.data.preprocessing.fingerprint import THICK_SLICES
from medloom.data.settings import AugmentSettings
from medloom.io.volume import RAS, Array


@dataclass(frozen=True)
class PatchLocation:
    """Where a crop lies in its scan."""

    size: Shape
    start: NDArray[np.int64]
    """The scan's voxel under the crop's first one, before the warp. It may lie outside."""
    warp: NDArray[np.float64] | None = None
    """A 3 × 3 map about the crop's centre, from its voxels to the scan's."""
    flips: tuple[int, ...] = ()

    @classmethod
    def around(cls, voxel: Array, shape: Shape, size: Shape) -> "PatchLocation":
        """Centred as far as it fits. A short axis is padded at its high end."""
        slack = np.maximum(np.subtract(shape, size), 0)
        return cls(size, np.clip(voxel - np.array(size) // 2, 0, slack))

    @cached_property
    def margin(self) -> Array:
        """The voxels that the warp needs beyond the crop, on each side. Both make up its box."""
        if self.warp is None:
            return np.zeros(3, int)
        half = np.subtract(self.size, 1) / 2
        return np.ceil(abs(self.warp) @ half - half).astype(int) + 1

    def steps(self) -> Tensor:
        """A row for each axis of the crop: one voxel's step in the mirrored box; 0 without a warp.

        As grid_sample has it, the box spans −1 to 1, and its last axis comes first.
        """
        if self.warp is None:
            return torch.zeros(3, 3, dtype=torch.float64)
        signs = np.where(np.isin(range(3), self.flips), -1, 1)
        reach = np.subtract(self.size, 1) / 2 + self.margin
        return torch.from_numpy((self.warp * signs * (signs / reach)[:, None])[::-1].T.copy())


def draw_location(
    shape: Shape,
    size: Shape,
    spacing_mm: Spacing,
    around: Array | None,
    settings: AugmentSettings,
    rng: np.random.Generator,
    orientation: str = RAS,
) -> PatchLocation:
    """A random crop, centred on the voxel `around` as far as it still fits inside the scan."""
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
    if spacing.max() >= THICK_SLICES * spacing.min():
        across = np.arange(3) == spacing.argmax()
        degrees, zoom = degrees * across, np.where(across, 1, zoom)
    # Rotate in millimetres, or unequal spacings would shear the anatomy.
    rotation = Rotation.from_euler("xyz", degrees, degrees=True).as_matrix()
    return rotation * zoom * spacing / spacing[:, None]


def crop_image(image: Array, placement: PatchLocation) -> Tensor:
    """The crop of a (C, X, Y, Z) image, with zeros where it leaves the scan."""
    box = read_box(image, placement)
    if placement.warp is None:
        return box
    return warped(box, warp_grid(placement.steps(), placement.size, box), "bilinear")


def crop_mask(mask: Array, placement: PatchLocation, outside: int = IGNORED) -> Tensor:
    """The crop of an (X, Y, Z) map of classes, `outside` where it leaves the scan."""
    box = read_box(mask[None], placement, outside)
    if placement.warp is not None:
        box = warped(box, warp_grid(placement.steps(), placement.size, box), "nearest")
    return box[0].long()


def read_box(
    voxels: Array, placement: PatchLocation, outside: int = 0, dtype: DTypeLike = np.float32
) -> Tensor:
    """The crop with its margin, mirrored. No more of a memory-mapped scan is read."""
    start, size = placement.start - placement.margin, placement.size + 2 * placement.margin
    box = np.full((len(voxels), *size), outside, dtype)
    low, high = np.clip([start, start + size], 0, voxels.shape[1:])
    mirrored = np.flip(box, tuple(axis + 1 for axis in placement.flips))
    mirrored[:, *map(slice, low - start, high - start)] = voxels[:, *map(slice, low, high)]
    return torch.from_numpy(box)


def warp_grid(steps: Tensor, size: Shape, like: Tensor) -> Tensor:
    """(X, Y, Z, 3): where each voxel of the crop lies in its box."""
    x, y, z = (
        to_device_of((torch.arange(side)[:, None] - (side - 1) / 2) * step, like)
        for side, step in zip(size, steps, strict=True)
    )
    return x[:, None, None] + y[:, None] + z


def warped(box: Tensor, grid: Tensor, mode: str) -> Tensor:
    # On a CPU, grid_sample gives each sample one thread, so slabs pose as samples.
    slabs = math.gcd(len(grid), torch.get_num_threads()) if box.is_cpu else 1
    parts = F.grid_sample(
        box.expand(slabs, *box.shape), grid.unflatten(0, (slabs, -1)), mode, align_corners=True
    )
    return rearrange(parts, "slab c x y z -> c (slab x) y z")


PATCH_HOST_KEYS = ("box", "steps", "changes")
"""The entries of a sample that stay on the host."""
PATCH_RAGGED_KEYS = ("voxels", "classes", "noise")
"""Those whose size differs by sample."""


def patch_sample(
    image: Array, placement: PatchLocation, settings: AugmentSettings, rng: np.random.Generator
) -> dict[str, Tensor]:
    """Of a (C, X, Y, Z) image. A caller may add `classes`: its mask's `read_box`."""
    box, changes, noise = read_box(image, placement), [], []
    for _ in image:
        bends, scales, shifts, is_noisy = rng.random(4) < settings.intensity
        exponent = (1 + settings.gamma) ** rng.uniform(-1, 1) if bends and settings.gamma else 1
        factor = 1 + rng.uniform(-1, 1) * settings.scale if scales else 1
        offset = rng.uniform(-1, 1) * settings.shift if shifts else 0
        deviation = rng.uniform(0, settings.noise) if is_noisy and settings.noise else 0
        changes.append([exponent, factor, offset, deviation])
        if deviation:
            noise.append(rng.standard_normal(placement.size, np.float32))
    return {
        "voxels": box,
        "box": torch.tensor(box.shape[1:]),
        "steps": placement.steps(),
        "changes": torch.tensor(changes, dtype=torch.float64),
        "noise": torch.from_numpy(np.array(noise, np.float32)),
    }


def augment_patches(batch: dict[str, Tensor], size: Shape) -> dict[str, Tensor]:
    """The batch with an `image` of (B, C, X, Y, Z) and, if it has classes, a `mask`."""
    channels, counts = batch["changes"].shape[1], batch["box"].prod(1).tolist()
    boxes = batch["voxels"].split([channels * count for count in counts])
    classes = batch["classes"].split(counts) if "classes" in batch else None
    images, masks = [], []
    for place, (sides, steps) in enumerate(zip(batch["box"].tolist(), batch["steps"], strict=True)):
        box = boxes[place].view(channels, *sides)
        grid = warp_grid(steps, size, box) if steps.any() else None
        images.append(box if grid is None else warped(box, grid, "bilinear"))
        if classes:
            box = classes[place].view(1, *sides)
            masks.append(box if grid is None else warped(box, grid, "nearest"))

    image, noise = torch.stack(images), iter(batch["noise"].view(-1, *size))
    changes = batch["changes"].flatten(0, 1).tolist()
    for values, (exponent, factor, offset, deviation) in zip(
        image.flatten(0, 1), changes, strict=True
    ):
        if exponent != 1:
            values.copy_(_bent(values, exponent))
        if (factor, offset) != (1, 0):
            values.mul_(factor).add_(offset)
        if deviation:
            values.add_(next(noise), alpha=deviation)
    others = {
        key: own for key, own in batch.items() if key not in PATCH_HOST_KEYS + PATCH_RAGGED_KEYS
    }
    return others | {"image": image} | ({"mask": torch.cat(masks).long()} if masks else {})


def _bent(values: Tensor, exponent: float) -> Tensor:
    """The contrast changes, while the mean and the deviation stay."""
    low, high = values.aminmax()
    bent = (values - low).div_(high - low).pow_(exponent)
    bent = bent.sub_(bent.mean()).mul_(values.std() / bent.std()).add_(values.mean())
    return bent.where(high > low, values)
