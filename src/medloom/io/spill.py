"""Probabilities arrive by plane and leave by class. In between, they wait on the disk."""

import tempfile
from pathlib import Path
from typing import Self

import numpy as np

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
