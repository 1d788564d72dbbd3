"""Plans a U-Net's strides and kernels from the data, by nnU-Net's rules (Isensee et al., 2021)."""

import numpy as np

from medloom.core.settings import Shape, Spacing, Tree, resolved
from medloom.methods.planning.patch_size import fit_patch_size
from medloom.methods.settings import VolumeRunConfig
from medloom.networks.settings import UNetSettings

MIN_FEATURE_MAP_SIDE = 4


def plan_unet(
    settings: UNetSettings, config: VolumeRunConfig, shape: list[float], spacing_mm: Spacing
) -> Tree:
    """`shape` and `spacing_mm` are the medians of the preprocessed scans."""
    strides, fixed = settings.strides, None if config.crop == "auto" else config.crop
    if strides == "auto":
        x, y, z = (1 if side == 1 else 2 for side in shape)
        patch_size = fixed or fit_patch_size(shape, config.crop_voxels, (x, y, z))
        levels = len(resolved(settings.widths))
        strides = _strides(patch_size, spacing_mm, levels - 1, fixed is not None)
    spacings = np.cumprod([spacing_mm, *strides], axis=0)
    # Once an axis's spacing has caught up with the others', it keeps its full kernel.
    caught_up = np.logical_or.accumulate(spacings < 2 * spacings.min(1, keepdims=True))
    caught_up |= spacings <= np.median(spacings, axis=1, keepdims=True)
    caught_up &= np.array(fixed or shape) > 1
    kernels = np.where(caught_up, 3, 1).tolist() if settings.kernels == "auto" else settings.kernels
    return {"strides": strides, "kernels": kernels}


def _strides(
    patch_size: Shape, spacing_mm: Spacing, max_strides: int, exact: bool
) -> tuple[Shape, ...]:
    """With `exact`, the patch size cannot be rounded later, so odd sides are not halved."""
    sides, spacing = np.array(patch_size), np.array(spacing_mm)
    strides: list[Shape] = []
    while len(strides) < max_strides:
        halvable = (sides >= 2 * MIN_FEATURE_MAP_SIDE) & ~(exact & (sides % 2 == 1))
        if not halvable.any():
            break
        stride = np.where(halvable & (spacing < 2 * spacing[halvable].min()), 2, 1)
        sides, spacing = -(-sides // stride), spacing * stride
        x, y, z = stride.tolist()
        strides.append((x, y, z))
    return tuple(strides) or ((1, 1, 1),)
