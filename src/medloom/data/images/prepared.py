"""Reduced copies of images, decoded once, so that a step reads a few kilobytes of each."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from medloom.core.settings import resolved
from medloom.data.cache import entry_path, fill_cache
from medloom.data.images.preparation import from_0_to_1, square
from medloom.data.images.reading import load_image
from medloom.data.images.settings import ImageSettings, ViewSettings
from medloom.data.survey import CheckedCase
from medloom.io.seals import is_sealed, sealing
from medloom.io.volume import Array

MOST_ZOOM = 2
"""A view samples its image bilinearly, which would alias a larger reduction than this."""


@dataclass(frozen=True)
class PreparedImage:
    """The file holds two squares, without a header: the network's input, and a larger one."""

    checked: CheckedCase
    file: Path
    channels: int
    sides: tuple[int, int]
    dtype: str
    is_cropped: bool = False

    @property
    def aspect(self) -> float:
        width, height, _ = self.checked.facts.shape
        return 1.0 if self.is_cropped else width / height

    def whole(self) -> Array:
        """(C, size, size), exactly as `predict` prepares the image."""
        return self._read(self.sides[0], offset=0)

    def source_of_views(self) -> Array:
        side, larger = self.sides
        return self._read(larger, offset=self._bytes(side)) if larger else self.whole()

    def _bytes(self, side: int) -> int:
        return self.channels * side**2 * np.dtype(self.dtype).itemsize

    def _read(self, side: int, offset: int) -> Array:
        values = np.fromfile(self.file, self.dtype, self.channels * side**2, offset=offset)
        return values.reshape(self.channels, side, side)


def prepare_images(
    cases: Sequence[CheckedCase], settings: ImageSettings, views: ViewSettings | None
) -> list[PreparedImage]:
    """Only views that zoom in need a larger copy. All have one type, so that they stack."""
    channels = resolved(settings.channels)
    zoom = min(MOST_ZOOM, views.area[0] ** -0.5) if views else 1
    sides = settings.size, math.ceil(settings.size * zoom) if zoom > 1 else 0
    pixels = [case.facts.pixels for case in cases if case.facts.pixels]
    dtype = "f4" if any(own.is_deep or len(own.means) > channels for own in pixels) else "u1"
    key = json.dumps([channels, sides, dtype, settings.white, settings.fit, settings.resampling])
    layout = channels, sides, dtype, settings.fit == "crop"
    prepared = [
        PreparedImage(case, entry_path("images", case.facts.digest + key), *layout)
        for case in cases
    ]
    fill_cache(lambda own: _ensure(own, settings), [*{own.file: own for own in prepared}.values()])
    return prepared


def _ensure(image: PreparedImage, settings: ImageSettings) -> None:
    if is_sealed(image.file):
        return
    loaded = load_image(image.checked.case.images[0])
    squares = (square(loaded, side, settings) for side in image.sides if side)
    with sealing(image.file) as partial:
        partial.write_bytes(
            b"".join((own if image.dtype == "u1" else from_0_to_1(own)).data for own in squares)
        )
