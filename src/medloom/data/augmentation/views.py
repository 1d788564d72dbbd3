"""Batched augmentation of 2D images, with separate random numbers for each image."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from medloom.core.settings import resolved
from medloom.core.tensors import to_device, to_device_of
from medloom.data.reading import GREY_WEIGHTS
from medloom.data.settings import ViewSettings
from medloom.io.volume import Array

CROP_ATTEMPTS = 10
DRAWS_PER_VIEW = 2 * CROP_ATTEMPTS + 17
"""The number of uniform random values that one view uses."""


@dataclass(frozen=True)
class ViewParameters:
    """The augmentation parameters of a batch. Each field has one row for each of B images."""

    placement: Array
    """(B, 2, 3) affines from a view's (x, y, 1) to its image's (x, y), both from −1 to 1."""
    jitter: Array
    """(B, 4) factors for brightness, contrast and saturation, and the hue shift in turns."""
    jitter_order: Array
    """(B, 4) column indices of `jitter` in the order they are applied; −1 skips a step."""
    grey: Array
    blur_sigma: Array
    """A sigma of 0 means no blur."""
    solarise: Array


def draw_view_parameters(
    draws: Array, aspects: Array, settings: ViewSettings, view: int
) -> ViewParameters:
    """`draws` holds (B, DRAWS) values from 0 to 1, and `aspects` each image's width / height."""
    crop, geometry, amounts, order, rest = np.split(
        draws, np.cumsum([2 * CROP_ATTEMPTS, 4, 4, 4]), 1
    )
    jitter, grey, blur, sigma, solarise = rest.T
    strengths = np.array(
        [settings.brightness, settings.contrast, settings.saturation, settings.hue]
    )
    order = order.argsort(1)
    applied = (jitter < settings.jitter)[:, None] & (strengths[order] > 0)
    return ViewParameters(
        placement=_placement(_crop_sides(crop, aspects, settings), geometry, settings),
        jitter=(2 * amounts - 1) * strengths + [1, 1, 1, 0],
        jitter_order=np.where(applied, order, -1),
        grey=grey < settings.grey,
        blur_sigma=(blur < settings.blur[view]) * np.interp(sigma, (0, 1), settings.blur_sigma),
        solarise=solarise < settings.solarise[view],
    )


def _crop_sides(draws: Array, aspects: Array, settings: ViewSettings) -> Array:
    """Returns (B, 2) fractions of the width and height, from the first attempt that fits."""
    area = np.interp(draws[:, :CROP_ATTEMPTS], (0, 1), settings.area)
    stretch = settings.aspect ** (2 * draws[:, CROP_ATTEMPTS:] - 1) / aspects[:, None]
    sides = np.sqrt(np.stack([area * stretch, area / stretch], axis=-1))  # (B, tries, 2)
    fits = (sides <= 1).all(-1)
    first = sides[np.arange(len(sides)), fits.argmax(1)]
    # If no attempt fits, the area is kept and the aspect ratio is adjusted.
    squeezed = np.clip(first, area[:, :1], 1)
    return np.where(fits.any(1)[:, None], first, squeezed)


def _placement(sides: Array, draws: Array, settings: ViewSettings) -> Array:
    angle = np.radians((2 * draws[:, 2] - 1) * resolved(settings.rotation_degrees))
    flip = np.where(draws[:, 3] < settings.flip, -1, 1)
    cos, sin = np.cos(angle), np.sin(angle)
    rotation = np.array([[cos * flip, -sin], [sin * flip, cos]]).transpose(2, 0, 1)
    centre = (2 * draws[:, :2] - 1) * (1 - sides)
    return np.concatenate([sides[:, :, None] * rotation, centre[:, :, None]], axis=2)


def make_views(images: Tensor, parameters: ViewParameters, size: int, blur_kernel: int) -> Tensor:
    """Augments a batch. Each transform runs only on the images that it was drawn for."""
    views = _crop_and_resize(images, to_device_of(parameters.placement, images), size)
    for columns in parameters.jitter_order.T:
        for column, transform in enumerate((_brighten, _contrast, _saturate, _shift_hue)):
            _apply(views, columns == column, transform, parameters.jitter[:, column])
    _apply(views, parameters.grey, lambda x: _grey(x).expand_as(x))
    sigmas = parameters.blur_sigma
    _apply(views, sigmas > 0, lambda x, sigma: _blur(x, sigma, blur_kernel), sigmas)
    _apply(views, parameters.solarise, lambda x: torch.where(x < 0.5, x, 1 - x))
    return views


def _apply(
    views: Tensor, selected: Array, transform: Callable[..., Tensor], *amounts: Array
) -> None:
    if selected.any():
        rows = to_device(np.flatnonzero(selected), views.device)
        arguments = (to_device_of(amount[selected], views).view(-1, 1, 1, 1) for amount in amounts)
        views.index_copy_(0, rows, transform(views.index_select(0, rows), *arguments))


def _crop_and_resize(images: Tensor, placement: Tensor, size: int) -> Tensor:
    # This broadcast sum is faster than the matrix product in `affine_grid`.
    centres = (torch.arange(size, dtype=images.dtype, device=images.device) + 0.5) * 2 / size - 1
    along_x, along_y, origin = placement[:, :, :, None, None].unbind(2)  # each (B, 2, 1, 1)
    grid = along_x * centres + (along_y * centres[:, None] + origin)
    return F.grid_sample(
        images, grid.movedim(1, -1), padding_mode="reflection", align_corners=False
    )


def _grey(x: Tensor) -> Tensor:
    if x.shape[1] == 1:
        return x
    (red, green, blue), weights = x.split(1, dim=1), GREY_WEIGHTS
    return (red * weights[0]).add_(green, alpha=weights[1]).add_(blue, alpha=weights[2])


def _brighten(x: Tensor, factor: Tensor) -> Tensor:
    return x.mul_(factor).clamp_(0, 1)


def _contrast(x: Tensor, factor: Tensor) -> Tensor:
    mean = _grey(x.mean((2, 3), keepdim=True))
    return x.mul_(factor).add_(mean * (1 - factor)).clamp_(0, 1)


def _saturate(x: Tensor, factor: Tensor) -> Tensor:
    grey = _grey(x) * (1 - factor)
    return x.mul_(factor).add_(grey).clamp_(0, 1)


def _shift_hue(x: Tensor, turns: Tensor) -> Tensor:
    """Shifts the hue, keeping each pixel's maximum and minimum. `hue` is in sixths of a turn."""
    if x.shape[1] == 1:
        return x
    red, green, blue = x.split(1, dim=1)
    highest = x.amax(1, keepdim=True)
    chroma = highest - x.amin(1, keepdim=True)
    if_not_red = torch.where(highest == green, blue - red + 2 * chroma, red - green + 4 * chroma)
    hue = torch.where(highest == red, green - blue, if_not_red) / chroma.clamp(min=1e-12)
    # A channel is at its maximum within one sixth of its hue, and at its minimum beyond two.
    distance = hue + (6 * turns - to_device_of([0, 2, 4], x).view(3, 1, 1))
    distance = distance.sub_((distance / 6).round_(), alpha=6).abs_()
    return highest - chroma * distance.sub_(1).clamp_(0, 1)


def _blur(x: Tensor, sigma: Tensor, kernel: int) -> Tensor:
    radius = min(kernel // 2, x.shape[-1] - 1)
    offsets = torch.arange(-radius, radius + 1, dtype=x.dtype, device=x.device)
    weights = (-0.5 * (offsets / sigma) ** 2).softmax(-1).repeat_interleave(x.shape[1], dim=0)
    planes = F.pad(x, (radius,) * 4, mode="reflect").flatten(0, 1)[None]  # (1, B·C, H, W)
    for kernel_1d in (weights, weights.mT):
        planes = F.conv2d(planes, kernel_1d, groups=len(weights))
    return planes.view(x.shape)
