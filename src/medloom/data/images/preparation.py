"""From an image to a network's input: a square of the model's channels, from 0 to 1."""

from collections.abc import Sequence

import numpy as np

from medloom.core.settings import resolved
from medloom.data.facts import Facts
from medloom.data.images.reading import LoadedImage, in_channels
from medloom.data.images.settings import ImageSettings
from medloom.io.volume import Array

LEAST_STD = 0.01


def fit_images(settings: ImageSettings, images: Sequence[Facts]) -> ImageSettings:
    """Settings with no `auto` left, from the training images."""
    pixels = [facts.pixels for facts in images if facts.pixels]
    channels, white = settings.channels, settings.white
    if channels == "auto":
        given = (len(values) for values in (settings.mean, settings.std) if values != "auto")
        channels = max([*given, *(len(own.means) for own in pixels)])
    if white == "auto":
        white = max(own.own_white or 255 for own in pixels)
    dimming = np.array([[min(1, (own.own_white or white) / white)] for own in pixels])
    means = np.array([in_channels(own.means, channels) for own in pixels]) * dimming
    stds = np.array([in_channels(own.stds, channels) for own in pixels]) * dimming
    found = {
        "mean": means.mean(0),
        "std": np.sqrt((stds**2).mean(0) + means.var(0)).clip(min=LEAST_STD),
    }
    fitted = {
        name: values.round(4) if (own := getattr(settings, name)) == "auto" else own
        for name, values in found.items()
    }
    numbers = {name: in_channels(values, channels).tolist() for name, values in fitted.items()}
    return settings.changed({"channels": channels, "white": white, **numbers})


def square(image: LoadedImage, side: int, settings: ImageSettings) -> Array:
    """(C, side, side): uint8 for an 8-bit image in the model's channels, else float32, 0 to 1."""
    from PIL import Image

    sides = image.pixels.shape[:2]
    height, width = (side * own // min(sides) if settings.fit == "crop" else side for own in sides)
    top, left = round((height - side) / 2), round((width - side) / 2)
    how = Image.Resampling[settings.resampling.upper()]

    def resized(values: Array) -> Array:
        whole = np.asarray(Image.fromarray(values).resize((width, height), how))
        return whole[top : top + side, left : left + side]

    pixels, channels = image.pixels, resolved(settings.channels)
    if not image.is_deep and pixels.shape[2] <= channels:
        small = np.atleast_3d(resized(pixels if pixels.shape[2] == 3 else pixels[..., 0]))
    else:
        black, white = image.value_range(resolved(settings.white))
        planes = [resized(plane.astype(np.float32)) for plane in np.moveaxis(pixels, 2, 0)]
        small = (np.stack(planes, axis=2) - np.float32(black)) / np.float32(white - black)
        if settings.resampling == "bicubic":  # which overshoots at edges
            small = small.clip(0, 1)
    return np.array(np.moveaxis(in_channels(small, channels), 2, 0), order="C")


def from_0_to_1(pixels: Array) -> Array:
    return pixels / np.float32(255) if pixels.dtype == np.uint8 else pixels
