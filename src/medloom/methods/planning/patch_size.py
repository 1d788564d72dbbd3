"""Chooses and checks a patch size, whose sides must be multiples of the network's strides."""

from collections.abc import Sequence

import numpy as np

from medloom.core.errors import UserError
from medloom.core.settings import Shape


def fit_patch_size(shape: Sequence[float], max_voxels: int, multiple: Shape) -> Shape:
    """Returns the patch size nearest to `shape` within `max_voxels`.

    The side that covers the largest fraction of the scan shrinks first.
    """
    steps = np.array(multiple)
    patch = np.maximum(np.ceil(np.divide(shape, steps)), 1).astype(int) * steps
    while patch.prod() > max_voxels and (patch > steps).any():
        axis = np.where(patch > steps, patch / shape, 0).argmax()
        patch[axis] -= steps[axis]
    x, y, z = patch.tolist()
    return x, y, z


def plan_patch_size(shape: Sequence[float], max_voxels: int, multiple: Shape) -> Shape:
    """Returns the fitted patch size for a network with instance normalisation."""
    return _normalisable(fit_patch_size(shape, max_voxels, multiple), multiple)


def with_single_slices(multiple: Shape, shape: Sequence[float]) -> Shape:
    """Returns the multiples for a network that does not downsample across a single slice."""
    return _with_side(multiple, list(shape).index(1), 1) if 1 in shape else multiple


def check_patch_size(key: str, size: Shape, multiple: Shape, minimum: Shape | None = None) -> None:
    """Without a `minimum`, any size with more than one voxel at the coarsest level will do."""
    is_too_small = any(np.less(size, minimum)) if minimum else size == multiple
    if is_too_small or any(np.mod(size, multiple)):
        raise UserError(
            f"{key} is {list(size)}, but this network needs multiples of {list(multiple)}, "
            f"and at least {list(minimum or _normalisable(multiple, multiple))}."
        )


def _normalisable(size: Shape, multiple: Shape) -> Shape:
    """Enlarges a patch that has one voxel at the coarsest level, too few for instance norm."""
    axis = int(np.argmax(np.greater(size, 1)))
    return _with_side(size, axis, 2 * size[axis]) if size == multiple else size


def _with_side(size: Shape, axis: int, side: int) -> Shape:
    x, y, z = (side if n == axis else old for n, old in enumerate(size))
    return x, y, z
