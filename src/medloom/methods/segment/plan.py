"""The crop and the U-Net's shape from the data, by nnU-Net's rules (Isensee et al., 2021)."""

import numpy as np

from medloom.core.errors import UserError
from medloom.core.settings import Shape, Spacing, Tree
from medloom.data.preprocessing.fingerprint import fit_patch_size
from medloom.io.volume import is_single_slice
from medloom.methods.segment.settings import SegmentConfig
from medloom.networks.settings import UNetSettings

SMALLEST_SIDE = 4


def plan_network(config: SegmentConfig, shape: list[float], spacing_mm: Spacing) -> Tree:
    """`shape` and `spacing_mm` are the median prepared scan's."""
    plan: Tree = {}
    given = None if config.crop == "auto" else config.crop
    if is_single_slice(spacing_mm) and (config.network != "unet" or (given and given[2] != 1)):
        raise UserError("2D images need network=unet, and a crop such as [256,256,1].")
    if config.network == "unet":
        rough = given or fit_patch_size(
            shape, config.crop_voxels, (2, 2, 1 if is_single_slice(spacing_mm) else 2)
        )
        plan["unet"] = _plan_unet(config.unet, rough, spacing_mm, exact=given is not None)
    step = config.changed(plan).crop_step
    # Instance norm needs more than one voxel at the coarsest level.
    smallest = (step[0] * 2, step[1], step[2])
    crop = given or fit_patch_size(shape, config.crop_voxels, step)
    if given and (any(np.mod(given, step)) or given == step):
        raise UserError(
            f"crop is {list(given)}, but this network needs multiples of {list(step)}, "
            f"and at least {list(smallest)}."
        )
    return plan | {"crop": smallest if crop == step else crop}


def _plan_unet(settings: UNetSettings, crop: Shape, spacing_mm: Spacing, exact: bool) -> Tree:
    strides = settings.strides
    if strides == "auto":
        strides = _strides(crop, spacing_mm, len(settings.widths) - 1, exact)
    spacings = np.cumprod([spacing_mm, *strides], axis=0)
    # Once an axis has caught up with the others, it keeps its full kernel.
    caught_up = np.logical_or.accumulate(spacings < 2 * spacings.min(1, keepdims=True))
    caught_up |= spacings <= np.median(spacings, axis=1, keepdims=True)
    kernels = np.where(caught_up, 3, 1).tolist() if settings.kernels == "auto" else settings.kernels
    return {"strides": strides, "kernels": kernels}


def _strides(crop: Shape, spacing_mm: Spacing, most: int, exact: bool) -> tuple[Shape, ...]:
    """With `exact`, the crop cannot be rounded later, so odd sides are not halved."""
    sides, spacing = np.array(crop), np.array(spacing_mm)
    strides: list[Shape] = []
    while len(strides) < most:
        long = (sides >= 2 * SMALLEST_SIDE) & ~(exact & (sides % 2 == 1))
        if not long.any():
            break
        stride = np.where(long & (spacing < 2 * spacing[long].min()), 2, 1)
        sides, spacing = -(-sides // stride), spacing * stride
        x, y, z = stride.tolist()
        strides.append((x, y, z))
    return tuple(strides) or ((1, 1, 1),)
