"""What happens to each image of a batch, from that image's own random numbers."""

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

CROP_TRIES = 10
DRAWS = 2 * CROP_TRIES + 17
"""Uniform random numbers that one view uses."""


@dataclass(frozen=True)
class ViewParameters:
    """Each field has a row for each of B images."""

    placement: Array
    """(B, 2, 3), from a view's (x, y, 1) to its image's (x, y); both run from −1 to 1."""
    jitter: Array
    """(B, 4): factors on brightness, contrast and saturation, and turns of the hue."""
    jitter_order: Array
    """(B, 4): those columns in the order of their use; −1 for a change that is not made."""
    grey: Array
    blur_sigma: Array
    """0 for no blur."""
    solarise: Array


def draw_view_parameters(
    draws: Array, aspects: Array, settings: ViewSettings, view: int
) -> ViewParameters:
    """`draws` is (B, DRAWS), from 0 to 1; `aspects` is each image's width over its height."""
    crop, geometry, amounts, order, rest = np.split(draws, np.cumsum([2 * CROP_TRIES, 4, 4, 4]), 1)
    jitter, grey, blur, sigma, solarise = rest.T
    strengths = np.array(
        [settings.brightness, settings.contrast, settings.saturation, settings.hue]
    )
    order = order.argsort(1)
    made = (jitter < settings.jitter)[:, None] & (strengths[order] > 0)
    return ViewParameters(
        placement=_placement(_crop_sides(crop, aspects, settings), geometry, settings),
        jitter=(2 * amounts - 1) * strengths + [1, 1, 1, 0],
        jitter_order=np.where(made, order, -1),
        grey=grey < settings.grey,
        blur_sigma=(blur < settings.blur[view]) * np.interp(sigma, (0, 1), settings.blur_sigma),
        solarise=solarise < settings.solarise[view],
    )


def _crop_sides(draws: Array, aspects: Array, settings: ViewSettings) -> Array:
    """(B, 2) shares of the width and the height: the first try that fits inside the image."""
    area = np.interp(draws[:, :CROP_TRIES], (0, 1), settings.area)
    stretch = settings.aspect ** (2 * draws[:, CROP_TRIES:] - 1) / aspects[:, None]
    sides = np.sqrt(np.stack([area * stretch, area / stretch], axis=-1))  # (B, tries, 2)
    fits = (sides <= 1).all(-1)
    first = sides[np.arange(len(sides)), fits.argmax(1)]
    # Where none fits, the area is kept and the ratio gives way.
    squeezed = np.clip(first, area[:, :1], 1)
    return np.where(fits.any(1)[:, None], first, squeezed)


def _placement(sides: Array, draws: Array, settings: ViewSettings) -> Array:
    angle = np.radians((2 * draws[:, 2] - 1) * resolved(settings.rotation_degrees))
    mirror = np.where(draws[:, 3] < settings.flip, -1, 1)
    cos, sin = np.cos(angle), np.sin(angle)
    turn = np.array([[cos * mirror, -sin], [sin * mirror, cos]]).transpose(2, 0, 1)
    centre = (2 * draws[:, :2] - 1) * (1 - sides)
    return np.concatenate([sides[:, :, None] * turn, centre[:, :, None]], axis=2)


def make_views(images: Tensor, variation: ViewParameters, size: int, blur_kernel: int) -> Tensor:
    """Each step works on only the images that drew it."""
    views = _cut(images, to_device_of(variation.placement, images), size)
    for chosen in variation.jitter_order.T:
        for column, change in enumerate((_brighten, _contrast, _saturate, _turn_hue)):
            _apply(views, chosen == column, change, variation.jitter[:, column])
    _apply(views, variation.grey, lambda x: _grey(x).expand_as(x))
    sigmas = variation.blur_sigma
    _apply(views, sigmas > 0, lambda x, sigma: _blur(x, sigma, blur_kernel), sigmas)
    _apply(views, variation.solarise, lambda x: torch.where(x < 0.5, x, 1 - x))
    return views


def _apply(views: Tensor, chosen: Array, change: Callable[..., Tensor], *amounts: Array) -> None:
    if chosen.any():
        rows = to_device(np.flatnonzero(chosen), views.device)
        own = (to_device_of(amount[chosen], views).view(-1, 1, 1, 1) for amount in amounts)
        views.index_copy_(0, rows, change(views.index_select(0, rows), *own))


def _cut(images: Tensor, placement: Tensor, size: int) -> Tensor:
    # Not `affine_grid`, whose matrix product is slower than this sum of two lines.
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


def _turn_hue(x: Tensor, turns: Tensor) -> Tensor:
    """A pixel keeps its highest and lowest value; the hue is counted in sixths of a turn."""
    if x.shape[1] == 1:
        return x
    red, green, blue = x.split(1, dim=1)
    highest = x.amax(1, keepdim=True)
    chroma = highest - x.amin(1, keepdim=True)
    if_not_red = torch.where(highest == green, blue - red + 2 * chroma, red - green + 4 * chroma)
    hue = torch.where(highest == red, green - blue, if_not_red) / chroma.clamp(min=1e-12)
    # A channel is full within a sixth of its own hue, and gone from two sixths on.
    away = hue + (6 * turns - to_device_of([0, 2, 4], x).view(3, 1, 1))
    away = away.sub_((away / 6).round_(), alpha=6).abs_()
    return highest - chroma * away.sub_(1).clamp_(0, 1)


def _blur(x: Tensor, sigma: Tensor, kernel: int) -> Tensor:
    reach = min(kernel // 2, x.shape[-1] - 1)
    offsets = torch.arange(-reach, reach + 1, dtype=x.dtype, device=x.device)
    weights = (-0.5 * (offsets / sigma) ** 2).softmax(-1).repeat_interleave(x.shape[1], dim=0)
    planes = F.pad(x, (reach,) * 4, mode="reflect").flatten(0, 1)[None]  # (1, B·C, H, W)
    for line in (weights, weights.mT):
        planes = F.conv2d(planes, line, groups=len(weights))
    return planes.view(x.shape)
