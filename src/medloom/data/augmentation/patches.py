"""Patch sampling for preprocessed volumes, with spatial augmentation."""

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

from medloom.core.settings import Shape, Spacing, resolved
from medloom.core.tensors import to_device_of
from medloom.data.augmentation import intensities
from medloom.data.augmentation.fields import CONTROL_POINTS, CONTROL_SHAPE, smooth_field
from medloom.data.labels import IGNORED
from medloom.data.preprocessing.fingerprint import ANISOTROPY_THRESHOLD
from medloom.data.settings import AugmentSettings
from medloom.io.volume import RAS, Array, slice_axis_of

MAX_DISPLACEMENT = 0.35
"""Elastic deformation moves a control point by up to this fraction of the distance to the next."""


@dataclass(frozen=True)
class PatchLocation:
    """The position of a patch in its scan, and its spatial augmentation."""

    size: Shape
    start: NDArray[np.int64]
    """The scan coordinates of the patch's first voxel before the warp, possibly out of bounds."""
    warp: NDArray[np.float64] | None = None
    """A 3 × 3 matrix that maps patch voxels to scan voxels, about the patch's centre."""
    flips: tuple[int, ...] = ()
    displacement: NDArray[np.float64] | None = None
    """Elastic deformation after the warp: each control point's shift in voxels of the box."""
    slice_axis: int | None = None
    """The axis across the scan's slices, if they are thick."""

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
        shift = 0 if self.displacement is None else abs(self.displacement).max((0, 1, 2))
        return np.ceil(abs(self.warp) @ half - half + shift).astype(int) + 1

    @property
    def _half_box(self) -> Array:
        return np.subtract(self.size, 1) / 2 + self.margin

    def steps(self) -> Tensor:
        """Returns the step of one voxel along each patch axis in the flipped box, as rows.

        All are 0 without a warp. As in grid_sample, the box spans −1 to 1, and its last axis comes
        first.
        """
        if self.warp is None:
            return torch.zeros(3, 3, dtype=torch.float64)
        signs = np.where(np.isin(range(3), self.flips), -1, 1)
        steps = self.warp * signs * (signs / self._half_box)[:, None]
        return torch.from_numpy(steps[::-1].T.copy())

    def bends(self) -> Tensor:
        """Returns the displacement in the coordinates of `steps`, or zeros if there is none."""
        if self.displacement is None:
            return torch.zeros(*CONTROL_SHAPE, 3, dtype=torch.float64)
        return torch.from_numpy((self.displacement / self._half_box)[..., ::-1].copy())


def draw_location(
    shape: Shape,
    size: Shape,
    spacing_mm: Spacing,
    around: Array | None,
    settings: AugmentSettings,
    rng: np.random.Generator,
    orientation: str = RAS,
    turn: Array | None = None,
) -> PatchLocation:
    """Draws a random patch, centred on the voxel `around` as far as it fits inside the scan.

    `turn` is one of `data.turns.quarter_turns`, by which the patch is also rotated.
    """
    slack = np.subtract(shape, size)
    start = rng.integers(np.minimum(slack, 0), np.maximum(slack, 0), endpoint=True)
    if around is not None:
        start = np.where(slack > 0, np.clip(around - np.array(size) // 2, 0, slack), start)
    flips = tuple(np.flatnonzero(rng.random(3) < settings.flip_by_axis(orientation)).tolist())
    warp = _draw_warp(spacing_mm, settings, rng) if rng.random() < resolved(settings.warp) else None
    slice_axis, displacement = slice_axis_of(spacing_mm), None
    if turn is not None:
        turn = turn * spacing_mm / np.array(spacing_mm)[:, None]
        warp = turn if warp is None else turn @ warp
    if settings.elastic and rng.random() < resolved(settings.elastic):
        displacement = _draw_displacement(size, slice_axis, rng)
        warp = np.eye(3) if warp is None else warp
    return PatchLocation(size, start, warp, flips, displacement, slice_axis)


def _draw_displacement(size: Shape, slice_axis: int | None, rng: np.random.Generator) -> Array:
    limit = MAX_DISPLACEMENT * np.array(size) / (CONTROL_POINTS - 1)
    displacement = rng.uniform(-1, 1, (*CONTROL_SHAPE, 3)) * limit
    if slice_axis is None:
        return displacement
    displacement[..., slice_axis] = 0  # thick slices are all deformed alike, within their plane
    return displacement.take([0] * CONTROL_POINTS, slice_axis)


def rotates_in_plane(spacing_mm: Spacing) -> bool:
    """Returns whether a warp keeps the slices in their plane, since they are too thick to tilt."""
    return max(spacing_mm) >= ANISOTROPY_THRESHOLD * min(spacing_mm)


def _draw_warp(spacing_mm: Spacing, settings: AugmentSettings, rng: np.random.Generator) -> Array:
    spacing = np.array(spacing_mm)
    degrees = rng.uniform(-1, 1, 3) * resolved(settings.rotation_degrees)
    zoom = (1 + resolved(settings.zoom)) ** rng.uniform(-1, 1, 3)
    if rotates_in_plane(spacing_mm):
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
    return _warp(box, _grid_of(location, box), "bilinear")


def crop_mask(mask: Array, location: PatchLocation, outside: int = IGNORED) -> Tensor:
    """Extracts a patch from an (X, Y, Z) label map, padded with `outside` beyond the scan."""
    box = read_box(mask[None], location, outside)
    if location.warp is not None:
        box = _warp(box, _grid_of(location, box), "nearest")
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


def _grid_of(location: PatchLocation, like: Tensor) -> Tensor:
    return warp_grid(location.steps(), location.bends(), location.size, like)


def warp_grid(steps: Tensor, bends: Tensor, size: Shape, like: Tensor) -> Tensor:
    """Returns the (X, Y, Z, 3) coordinates of each patch voxel in its box."""
    x, y, z = (
        to_device_of((torch.arange(side)[:, None] - (side - 1) / 2) * step, like)
        for side, step in zip(size, steps, strict=True)
    )
    grid = x[:, None, None] + y[:, None] + z
    return grid.add_(smooth_field(bends, size, like)) if bends.any() else grid


def _warp(box: Tensor, grid: Tensor, mode: str) -> Tensor:
    # On a CPU, grid_sample uses one thread per sample, so slabs of the patch form a batch.
    slabs = math.gcd(len(grid), torch.get_num_threads()) if box.is_cpu else 1
    parts = F.grid_sample(
        box.expand(slabs, *box.shape), grid.unflatten(0, (slabs, -1)), mode, align_corners=True
    )
    return rearrange(parts, "slab c x y z -> c (slab x) y z")


PATCH_HOST_KEYS = ("box", "steps", "bends", *intensities.HOST_KEYS)
"""The entries of a sample that stay on the host."""
PATCH_RAGGED_KEYS = ("voxels", "classes", *intensities.RAGGED_KEYS)
"""The entries whose size differs between samples."""


def patch_sample(
    image: Array, location: PatchLocation, settings: AugmentSettings, rng: np.random.Generator
) -> dict[str, Tensor]:
    """Reads a patch's box from a (C, X, Y, Z) image, and draws its intensity augmentation.

    The caller may add the mask's `read_box` under the key `classes`.
    """
    box = read_box(image, location)
    return {
        "voxels": box,
        "box": torch.tensor(box.shape[1:]),
        "steps": location.steps(),
        "bends": location.bends(),
    } | intensities.draw_changes(len(image), location.size, settings, rng, location.slice_axis)


def augment_patches(batch: dict[str, Tensor], size: Shape) -> dict[str, Tensor]:
    """Augments a batch into a (B, C, X, Y, Z) `image` and, if it has `classes`, a `mask`."""
    channels, counts = batch["changes"].shape[1], batch["box"].prod(1).tolist()
    boxes = batch["voxels"].split([channels * count for count in counts])
    classes = batch["classes"].split(counts) if "classes" in batch else None
    images, masks = [], []
    for index, shape in enumerate(batch["box"].tolist()):
        box, steps = boxes[index].view(channels, *shape), batch["steps"][index]
        grid = warp_grid(steps, batch["bends"][index], size, box) if steps.any() else None
        images.append(box if grid is None else _warp(box, grid, "bilinear"))
        if classes:
            box = classes[index].view(1, *shape)
            masks.append(box if grid is None else _warp(box, grid, "nearest"))

    image = torch.stack(images)
    intensities.apply_changes(image, batch)
    others = {
        key: value for key, value in batch.items() if key not in PATCH_HOST_KEYS + PATCH_RAGGED_KEYS
    }
    return others | {"image": image} | ({"mask": torch.cat(masks).long()} if masks else {})
