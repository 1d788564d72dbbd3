"""Preprocessing for 2D encoders: the whole image, resized to a fixed square."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from medloom.core.errors import counted
from medloom.core.results import sides
from medloom.core.settings import Tree, check, resolved
from medloom.core.tensors import to_device_of
from medloom.data.cases import Case, Problem
from medloom.data.in_memory import image_in_memory
from medloom.data.preprocessing.base import Cached, Cases, Input, Preprocessor
from medloom.data.preprocessing.images import cache_images, fit_images, resize_image, to_unit_range
from medloom.data.reading import LoadedImage, is_nearly_black, load_image
from medloom.data.settings import ImageSettings, ViewSettings
from medloom.io.model_folder import COLOUR, GREY, ModelInfo
from medloom.io.volume import Array

MAX_PIXELS_PER_BATCH = 16 * 224**2


def normalise_images(images: Tensor, settings: ImageSettings) -> Tensor:
    """Standardises (B, C, H, W) images whose values run from 0 to 1."""
    mean, std = (
        to_device_of(resolved(values), images).view(-1, 1, 1)
        for values in (settings.mean, settings.std)
    )
    return (images - mean).div_(std).contiguous(memory_format=torch.channels_last)


class Resize(Preprocessor[LoadedImage]):
    name, spatial_dims, settings_keys = "resize", 2, ("images",)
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
        keys = {"mean", "std"}
        if self.info.method:  # ImageNet's size was not chosen for medical images
            keys.add("size")
        if resolved(self.settings.white) > 255:  # a model of 8-bit images has none to hand on
            keys.add("white")
        if not self.info.is_base:  # only an adapted model depends on how images were resized
            keys |= {"fit", "resampling"}
        return {"images": {key: self.parameters[key] for key in keys & self.parameters.keys()}}

    def load(self, case: Case) -> LoadedImage:
        return load_image(case.images[0])

    def from_memory(
        self, image: Any, modality: str | None, affine: ArrayLike | None
    ) -> tuple[Case, LoadedImage]:
        return image_in_memory(image, self.info.modalities[0])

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
        count = max(1, MAX_PIXELS_PER_BATCH // self.settings.size**2)
        count = min(count, self.batch_size)
        for start in range(0, len(arrays), count):
            yield from (
                encode(self.as_batch(arrays[start : start + count], like)).to(like.dtype).cpu()
            )

    def summary(self) -> dict[str, str]:
        settings = self.settings
        mean, std = (
            ", ".join(f"{value:.3f}" for value in resolved(values))
            for values in (settings.mean, settings.std)
        )
        white = f"; white is {settings.white}" if settings.white != 255 else ""
        size = f"{sides(self.input_shape)}, {counted(self.channels, 'channel')}"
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
