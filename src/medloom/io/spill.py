"""Probabilities arrive by place and leave by label. In between, they may wait on the disk."""

import math
import tempfile
import weakref
from pathlib import Path
from typing import IO, Self

import numpy as np

from medloom.io.files import make_folder
from medloom.io.volume import Array


class SpilledProbabilities:
    def __init__(self, folder: Path, shape: tuple[int, int, int]) -> None:
        """`folder` is where the results go: the system's temporary folder may be in memory."""
        self._folder, self._shape = folder, shape

    def __enter__(self) -> Self:
        self._file = tempfile.TemporaryFile(dir=self._folder)
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def add(self, box: tuple[int, slice, slice], probabilities: Array) -> None:
        """`probabilities` is (y, z, classes), for a part of one plane."""
        plane = np.zeros(self._shape[1:], np.float32)
        for number in range(1, probabilities.shape[-1]):
            plane[box[1:]] = probabilities[..., number]
            self._file.seek(((number - 1) * self._shape[0] + int(box[0])) * plane.nbytes)
            self._file.write(plane.data)

    def read(self, number: int) -> Array:
        """Class `number`, from 1. It is 0 wherever nothing was added."""
        volume = np.zeros(self._shape, np.float32)
        self._file.seek((number - 1) * volume.nbytes)
        self._file.readinto(volume.data)
        return volume


class Sums:
    """A volume of float32 sums for each prompt. Beyond `MOST_BYTES`, they are kept on the disk."""

    MOST_BYTES = 2**30

    def __init__(self, count: int, shape: tuple[int, ...], folder: Path) -> None:
        self._shape, self._plane_bytes = shape, 4 * math.prod(shape[1:])
        self._file: IO[bytes] | None = None
        if count * shape[0] * self._plane_bytes <= self.MOST_BYTES:
            self._held = np.zeros((count, *shape), np.float32)
        else:
            make_folder(folder)
            self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
            weakref.finalize(self, self._file.close)

    def add(self, number: int, box: tuple[slice, ...], values: Array) -> None:
        planes = self.read(number, box[0])
        planes[:, *box[1:]] += values
        if self._file:
            self._file.seek((number * self._shape[0] + box[0].start) * self._plane_bytes)
            self._file.write(planes.data)

    def read(self, number: int, planes: slice = slice(None)) -> Array:
        if not self._file:
            return self._held[number, planes]
        start, stop, _ = planes.indices(self._shape[0])
        values = np.zeros((stop - start, *self._shape[1:]), np.float32)
        self._file.seek((number * self._shape[0] + start) * self._plane_bytes)
        self._file.readinto(values.data)  # type: ignore[attr-defined]
        return values
