"""Preprocessing for 2D encoders: the whole image is resized to a square, cached and normalised."""

import json
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from medloom.core.errors import counted
from medloom.core.results import format_size
from medloom.core.settings import Tree, check, resolved
from medloom.core.tensors import to_device_of
from medloom.data.cache import checksum_matches, entry_path, fill_cache, writing_with_checksum
from medloom.data.cases import Case, Problem
from medloom.data.checks import CheckedCase
from medloom.data.in_memory import image_in_memory
from medloom.data.preprocessing.base import Cached, Cases, Input, Preprocessor
from medloom.data.reading import (
    LoadedImage,
    blaming_memory_on,
    in_channels,
    is_nearly_black,
    load_image,
)
from medloom.data.settings import ImageSettings, ViewSettings
from medloom.data.stats import CaseStats
from medloom.io.model_folder import COLOUR, GREY, ModelInfo
from medloom.io.volume import Array

MIN_STD = 0.01
MAX_PIXELS_PER_BATCH = 16 * 224**2
MAX_ZOOM = 2
"""A view samples its image bilinearly, which would alias a larger reduction than this."""


def fit_images(settings: ImageSettings, images: Sequence[CaseStats]) -> ImageSettings:
    """Resolves every `auto` in the settings from the training images."""
    pixels = [stats.pixels for stats in images if stats.pixels]
    channels, white = settings.channels, settings.white
    if channels == "auto":
        lengths = (len(values) for values in (settings.mean, settings.std) if values != "auto")
        channels = max([*lengths, *(len(image.means) for image in pixels)])
    if white == "auto":
        white = max(image.full_scale or 255 for image in pixels)
    dimming = np.array([[min(1, (image.full_scale or white) / white)] for image in pixels])
    means = np.array([in_channels(image.means, channels) for image in pixels]) * dimming
    stds = np.array([in_channels(image.stds, channels) for image in pixels]) * dimming
    mean, std = means.mean(0), np.sqrt((stds**2).mean(0) + means.var(0)).clip(min=MIN_STD)
    numbers = {
        name: in_channels(fitted.round(4) if preset == "auto" else preset, channels).tolist()
        for name, preset, fitted in (("mean", settings.mean, mean), ("std", settings.std, std))
    }
    return settings.changed({"channels": channels, "white": white, **numbers})


def resize_image(image: LoadedImage, side: int, settings: ImageSettings) -> Array:
    """Returns (C, side, side) pixels: uint8 if that needs no conversion, else float32 in 0 to 1."""
    from PIL import Image

    sides = image.pixels.shape[:2]
    height, width = (side * n // min(sides) if settings.fit == "crop" else side for n in sides)
    top, left = round((height - side) / 2), round((width - side) / 2)
    resampling = Image.Resampling[settings.resampling.upper()]

    def resized(values: Array) -> Array:
        full = np.asarray(Image.fromarray(values).resize((width, height), resampling))
        return full[top : top + side, left : left + side]

    pixels, channels = image.pixels, resolved(settings.channels)
    if not image.is_deep and pixels.shape[2] <= channels:
        small = np.atleast_3d(resized(pixels if pixels.shape[2] == 3 else pixels[..., 0]))
    else:
        black, white = image.value_range(resolved(settings.white))
        planes = [resized(plane.astype(np.float32)) for plane in np.moveaxis(pixels, 2, 0)]
        small = (np.stack(planes, axis=2) - np.float32(black)) / np.float32(white - black)
        if settings.resampling in ("bicubic", "lanczos"):  # which overshoot at edges
            small = small.clip(0, 1)
    return np.array(np.moveaxis(in_channels(small, channels), 2, 0), order="C")


def to_unit_range(pixels: Array) -> Array:
    return pixels / np.float32(255) if pixels.dtype == np.uint8 else pixels


@dataclass(frozen=True)
class CachedImage:
    """The file has no header. It holds the network's input, and a larger copy for augmentation."""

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
        """Returns (C, size, size) pixels, exactly as `predict` preprocesses the image."""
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
    """Only augmentations that zoom in need a larger copy. All get one dtype, so that they stack."""
    channels = resolved(settings.channels)
    zoom = min(MAX_ZOOM, views.area[0] ** -0.5) if views else 1
    sides = settings.size, math.ceil(settings.size * zoom) if zoom > 1 else 0
    pixels = [case.stats.pixels for case in cases if case.stats.pixels]
    dtype = "f4" if any(image.is_deep or len(image.means) > channels for image in pixels) else "u1"
    key = json.dumps([channels, sides, dtype, settings.white, settings.fit, settings.resampling])
    layout = channels, sides, dtype, settings.fit == "crop"
    cached = [
        CachedImage(case, entry_path("images", case.stats.input_digest + key), *layout)
        for case in cases
    ]
    fill_cache(
        partial(_ensure_image, settings), [*{image.file: image for image in cached}.values()]
    )
    return cached


def _ensure_image(settings: ImageSettings, image: CachedImage) -> None:
    if checksum_matches(image.file):
        return
    with blaming_memory_on(case := image.checked.case):
        loaded = load_image(case.images[0], case.dicom_intensities)
        squares = (resize_image(loaded, side, settings) for side in image.sides if side)
        arrays = squares if image.dtype == "u1" else map(to_unit_range, squares)
        with writing_with_checksum(image.file) as temporary:
            temporary.write_bytes(b"".join(array.data for array in arrays))


def normalise_images(images: Tensor, settings: ImageSettings) -> Tensor:
    """Standardises (B, C, H, W) images whose values run from 0 to 1."""
    mean, std = (
        to_device_of(resolved(values), images).view(-1, 1, 1)
        for values in (settings.mean, settings.std)
    )
    return (images - mean).div_(std).contiguous(memory_format=torch.channels_last)


def inherited_image_settings(info: ModelInfo) -> Tree:
    """Returns the defaults that a run takes over from a model with a 2D encoder."""
    images, keys = info.settings["images"], {"mean", "std", "resampling"}
    if info.method:  # ImageNet's size was not chosen for medical images
        keys.add("size")
    if images.get("white") not in (255, "auto"):  # 8-bit images have no white level to pass on
        keys.add("white")
    if not info.is_base:  # only an adapted model depends on how images were cropped
        keys.add("fit")
    return {"images": {key: images[key] for key in keys & images.keys()}}


class Resize(Preprocessor[LoadedImage]):
    name, spatial_dims, settings_keys = "resize", 2, ("images",)
    training_keys = ("views",)
    batch_size, converts_channels = 32, True
    left_right_axis = 1

    def __init__(self, info: ModelInfo) -> None:
        super().__init__(info)
        self.parameters = info.settings["images"]
        self.settings = check(ImageSettings, self.parameters)
        self.input_shape = (self.settings.size,) * 2

    @classmethod
    def fit(cls, config: Tree, train: Cases) -> Tree:
        settings = check(ImageSettings, config["images"])
        return {"images": fit_images(settings, [case.stats for case in train]).tree()}

    @classmethod
    def cache(cls, config: Tree, cases: Cases, augmented: bool) -> Sequence[Cached]:
        views = check(ViewSettings, config["views"]) if augmented else None
        return cache_images(cases, check(ImageSettings, config["images"]), views)

    @classmethod
    def model_fields(cls, config: Tree, train: Cases) -> Tree:
        return {"modalities": (GREY if config["images"]["channels"] == 1 else COLOUR,)}

    def inherited_settings(self) -> Tree:
        return inherited_image_settings(self.info)

    def load(self, case: Case) -> LoadedImage:
        return load_image(case.images[0], self.info.dicom_intensities)

    def from_memory(
        self, image: Any, modality: str | None, affine: ArrayLike | None
    ) -> tuple[Case, LoadedImage]:
        return image_in_memory(image, self.info)

    def __call__(self, case: Case, loaded: LoadedImage) -> Input:
        problems = [Problem(case.images[0], "warning", text) for text in self._warnings(loaded)]
        return Input(case, resize_image(loaded, self.settings.size, self.settings), problems)

    def _warnings(self, image: LoadedImage) -> Iterator[str]:
        yield from image.warnings
        white, full_scale = resolved(self.settings.white), image.full_scale or 0
        if white < full_scale != 2**16 - 1:  # an image that uses all 16 bits is not ambiguous
            yield (
                "has a higher bit depth than the model's training images, and is read with "
                f"{full_scale} as white."
            )
        if is_nearly_black(image.full_scale, white):
            yield (
                f"has no value above {full_scale}, and is nearly black to this model, whose white "
                f"is {white}. Scale it to that, or give it in 8 bits."
            )
        if image.pixels.shape[2] > self.channels:
            yield "has colour, but the model takes it as grey."

    def as_batch(self, arrays: Iterable[Array], like: Tensor) -> Tensor:
        return normalise_images(super().as_batch(map(to_unit_range, arrays), like), self.settings)

    def pool(
        self, encode: Callable[[Tensor], Tensor], arrays: Sequence[Array], like: Tensor
    ) -> Iterator[Tensor]:
        count = min(max(1, MAX_PIXELS_PER_BATCH // self.settings.size**2), self.batch_size)
        for start in range(0, len(arrays), count):
            chunk = arrays[start : start + count]
            yield from encode(self.as_batch(chunk, like)).to(like.dtype).cpu()

    def summary(self) -> dict[str, str]:
        settings = self.settings
        mean, std = (
            ", ".join(f"{value:.3f}" for value in resolved(values))
            for values in (settings.mean, settings.std)
        )
        white = f"; white is {settings.white}" if settings.white != 255 else ""
        size = f"{format_size(self.input_shape)}, {counted(self.channels, 'channel')}"
        return {"images": f"{size}; mean {mean}; std {std}{white}"}

    def describe(self, input_shape: Sequence[int]) -> Tree:
        resize = {
            "squash": "Resize the whole image to `size` × `size`",
            "crop": "Resize the shorter side to `size`, and crop the central square",
        }[self.settings.fit]
        steps = [
            f"{resize}, with Pillow's `resampling` filter.",
            "Convert it to `channels`. Divide 8-bit values by 255. Divide deeper ones by `white` "
            "or, if a value is above that, by the first of 1023, 4095, 16383 and 65535 that holds "
            "them all.",
            "Subtract `mean` and divide by `std`, by channel. The axes are (batch, channel, y, x).",
        ]
        return {"steps": steps, **self.settings.tree()}
