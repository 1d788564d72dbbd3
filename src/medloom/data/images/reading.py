"""One image's pixels, checked, and what its values mean."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from medloom.io.files import UnusableFile
from medloom.io.pictures import read_picture
from medloom.io.volume import Array

BIT_DEPTHS = (8, 10, 12, 14, 16, 24, 32)
GREY_WEIGHTS = (0.2989, 0.587, 0.114)
LOWEST_HU, HIGHEST_HU = -1024, 3071


@dataclass(frozen=True)
class LoadedImage:
    pixels: Array
    """(H, W, 1 or 3), finite. Colour whose channels are all alike is grey."""
    doubts: tuple[str, ...]
    spacing_mm: tuple[float, float] | None = None
    hounsfield: tuple[float, float] | None = None
    """The lowest and highest value of a slice of CT, whose pixels count from air."""

    @property
    def is_deep(self) -> bool:
        return self.pixels.dtype != np.uint8

    @property
    def own_white(self) -> int | None:
        """Of a deep image of counts: the top of the least bit depth that holds its values."""
        if not self.is_deep or self.pixels.dtype.kind == "f" or self.pixels.min() < 0:
            return None
        highest = int(self.pixels.max())
        return next((2**bits - 1 for bits in BIT_DEPTHS if highest < 2**bits), None)

    def value_range(self, white: int) -> tuple[float, float]:
        """Black and white. `white` is a model's, and never clips an image that is deeper."""
        if not self.is_deep:
            return 0, 255
        if self.own_white:
            return 0, max(white, self.own_white)
        low, high = float(self.pixels.min()), float(self.pixels.max())
        return (0, 1) if low >= 0 and high <= 1 else (low, high if high > low else low + 1)


def is_nearly_black(own_white: int | None, white: int) -> bool:
    return own_white is not None and 8 * own_white < white


def load_image(path: Path) -> LoadedImage:
    picture = read_picture(path)
    if not picture.is_ct:
        return replace(checked_image(picture.pixels, path), spacing_mm=picture.spacing_mm)
    # One scale for all slices of CT, whatever their intercept: 12 bits, from air up.
    counts = (np.rint(picture.pixels).clip(LOWEST_HU, HIGHEST_HU) - LOWEST_HU).astype(np.uint16)
    hounsfield = float(picture.pixels.min()), float(picture.pixels.max())
    return LoadedImage(counts, (), picture.spacing_mm, hounsfield)


def in_channels(values: Sequence[float] | Array, channels: int) -> Array:
    """Along the last axis, colour as grey or grey as colour."""
    array = np.asarray(values)
    if array.shape[-1] > channels:
        return (array @ np.array(GREY_WEIGHTS, np.float32))[..., None]
    return np.broadcast_to(array, (*array.shape[:-1], channels))


def checked_image(pixels: Array, path: Path) -> LoadedImage:
    doubts = []
    if pixels.dtype.kind == "f" and not (finite := np.isfinite(pixels)).all():
        if not finite.any():
            raise UnusableFile(path, "holds only NaN or infinity. Export it again.")
        pixels = np.where(finite, pixels, pixels[finite].min())
        doubts.append("has pixels of NaN or infinity, read as the image's lowest value.")
    if all(np.array_equal(pixels[..., 0], other) for other in np.moveaxis(pixels, 2, 0)[1:]):
        pixels = pixels[..., :1]
    image = LoadedImage(pixels, tuple(doubts))
    if image.is_deep and not image.own_white and image.value_range(0) != (0, 1):
        doubt = "has values of no known range; its lowest is read as black, its highest as white."
        return LoadedImage(pixels, (*doubts, doubt))
    return image
