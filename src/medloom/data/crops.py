"""Augmented crops: a worker reads and draws, and the batch's device does the work."""

import numpy as np
import torch
from torch import Tensor

from medloom.core.settings import Shape
from medloom.data.placement import Placement, read_box, warp_grid, warped
from medloom.data.settings import AugmentSettings
from medloom.io.volume import Array

CROP_DRAWS = ("box", "steps", "changes")
"""The entries of a sample that stay on the host."""
CROP_VOXELS = ("voxels", "classes", "noise")
"""Those whose size differs by sample."""


def crop_sample(
    image: Array, placement: Placement, settings: AugmentSettings, rng: np.random.Generator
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


def with_crops(batch: dict[str, Tensor], size: Shape) -> dict[str, Tensor]:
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
    others = {key: own for key, own in batch.items() if key not in CROP_DRAWS + CROP_VOXELS}
    return others | {"image": image} | ({"mask": torch.cat(masks).long()} if masks else {})


def _bent(values: Tensor, exponent: float) -> Tensor:
    """The contrast changes, while the mean and the deviation stay."""
    low, high = values.aminmax()
    bent = (values - low).div_(high - low).pow_(exponent)
    bent = bent.sub_(bent.mean()).mul_(values.std() / bent.std()).add_(values.mean())
    return bent.where(high > low, values)
