"""From an image to a network's input: a square of the model's channels, from 0 to 1."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from medloom.core.settings import resolved
from medloom.data.cache import checksum_matches, entry_path, fill_cache, writing_with_checksum
from medloom.data.checks import CheckedCase
from medloom.data.preprocessing.base import Input
from medloom.data.reading import LoadedImage, in_channels, load_image
from medloom.data.settings import ImageSettings, ViewSettings
from medloom.data.stats import CaseStats
from medloom.io.volume import Array

LEAST_STD = 0.01


def fit_images(settings: ImageSettings, images: Sequence[CaseStats]) -> ImageSettings:
    """Settings with no `auto` left, from the training images."""
    pixels = [facts.pixels for facts in images if facts.pixels]
    channels, white = settings.channels, settings.white
    if channels == "auto":
        given = (len(values) for values in (settings.mean, settings.std) if values != "auto")
        channels = max([*given, *(len(own.means) for own in pixels)])
    if white == "auto":
        white = max(own.full_scale or 255 for own in pixels)
    dimming = np.array([[min(1, (own.full_scale or white) / white)] for own in pixels])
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


def resize_image(image: LoadedImage, side: int, settings: ImageSettings) -> Array:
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


def to_unit_range(pixels: Array) -> Array:
    return pixels / np.float32(255) if pixels.dtype == np.uint8 else pixels


MOST_ZOOM = 2
"""A view samples its image bilinearly, which would alias a larger reduction than this."""


@dataclass(frozen=True)
class CachedImage:
    """The file holds two squares, without a header: the network's input, and a larger one."""

    checked: CheckedCase
    file: Path
    channels: int
    sides: tuple[int, int]
    dtype: str
    is_cropped: bool = False

    @property
    def aspect(self) -> float:
        width, height, _ = self.checked.stats.shape
        return 1.0 if self.is_cropped else width / height

    def preprocessed(self) -> Array:
        """(C, size, size), exactly as `predict` prepares the image."""
        return self._read(self.sides[0], offset=0)

    def as_input(self) -> Input:
        return Input(self.checked.case, self.preprocessed(), [])

    def source_of_views(self) -> Array:
        side, larger = self.sides
        return self._read(larger, offset=self._bytes(side)) if larger else self.preprocessed()

    def _bytes(self, side: int) -> int:
        return self.channels * side**2 * np.dtype(self.dtype).itemsize

    def _read(self, side: int, offset: int) -> Array:
        values = np.fromfile(self.file, self.dtype, self.channels * side**2, offset=offset)
        return values.reshape(self.channels, side, side)


def cache_images(
    cases: Sequence[CheckedCase], settings: ImageSettings, views: ViewSettings | None
) -> list[CachedImage]:
    """Only views that zoom in need a larger copy. All have one type, so that they stack."""
    channels = resolved(settings.channels)
    zoom = min(MOST_ZOOM, views.area[0] ** -0.5) if views else 1
    sides = settings.size, math.ceil(settings.size * zoom) if zoom > 1 else 0
    pixels = [case.stats.pixels for case in cases if case.stats.pixels]
    dtype = "f4" if any(own.is_deep or len(own.means) > channels for own in pixels) else "u1"
    key = json.dumps([channels, sides, dtype, settings.white, settings.fit, settings.resampling])
    layout = channels, sides, dtype, settings.fit == "crop"
    prepared = [
        CachedImage(case, entry_path("images", case.stats.digest + key), *layout) for case in cases
    ]
    fill_cache(lambda own: _ensure(own, settings), [*{own.file: own for own in prepared}.values()])
    return prepared


def _ensure(image: CachedImage, settings: ImageSettings) -> None:
    if checksum_matches(image.file):
        return
    loaded = load_image(image.checked.case.images[0])
    squares = (resize_image(loaded, side, settings) for side in image.sides if side)
    with writing_with_checksum(image.file) as partial:
        partial.write_bytes(
            b"".join((own if image.dtype == "u1" else to_unit_range(own)).data for own in squares)
        )
