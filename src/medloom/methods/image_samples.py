"""What the 2D methods share: samples of images, and their random views."""

from collections.abc import Sequence
from statistics import mode

import numpy as np
import torch
from torch import Tensor

from medloom.core.settings import Tree
from medloom.data.augmentation.views import DRAWS_PER_VIEW, draw_view_parameters, make_views
from medloom.data.preprocessing.images import CachedImage
from medloom.data.settings import ViewSettings
from medloom.engine.method import Batch
from medloom.io.model_folder import COLOUR, GREY
from medloom.methods.settings import ImageRunConfig

ROTATION_DEGREES: dict[tuple[str, ...], float] = {GREY: 10, COLOUR: 180}
"""An X-ray has an up, while skin and tissue have none."""
VIEW_HOST_KEYS = ("draws", "aspect")
"""The entries of a sample that stay on the host."""


def plan_views(config: ImageRunConfig, images: Sequence[CachedImage]) -> Tree:
    if config.views.rotation_degrees != "auto":
        return {}
    usual = mode(image.checked.stats.modalities for image in images)
    return {"views": {"rotation_degrees": ROTATION_DEGREES[usual]}}


def image_sample(image: CachedImage, views: int, rng: np.random.Generator) -> Batch:
    """Pixels and random numbers alone. `random_views` does the work, on the device."""
    return {
        "pixels": torch.from_numpy(image.source_of_views()),
        "aspect": torch.from_numpy(np.array(image.aspect)),
        "draws": torch.from_numpy(rng.random((views, DRAWS_PER_VIEW))),
    }


def random_views(batch: Batch, config: ImageRunConfig) -> list[Tensor]:
    """Each is (B, C, size, size), from 0 to 1."""
    pixels, settings = batch["pixels"], config.views
    images = pixels if pixels.is_floating_point() else pixels.to(batch["draws"].dtype).div_(255)
    draws, aspects = (batch[key].numpy() for key in VIEW_HOST_KEYS)
    variations = (
        draw_view_parameters(draws[:, view], aspects, settings, view)
        for view in range(draws.shape[1])
    )
    with torch.autocast(images.device.type, enabled=False):
        return [
            make_views(images, own, config.images.size, settings.blur_kernel) for own in variations
        ]


def describe_views(views: ViewSettings) -> dict[str, str]:
    if views == ViewSettings():
        return {"augmentation": "none"}
    flipped = ", and flipped" if views.flip else ""
    return {"augmentation": f"rotated by up to {views.rotation_degrees:g}°{flipped}"}
