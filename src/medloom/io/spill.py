"""Disk buffers for probabilities, which are computed by region but written out by label."""

import math
import shutil
import tempfile
import weakref
from pathlib import Path
from typing import IO, Self

import numpy as np

from medloom.core.errors import UserError
from medloom.io.files import make_folder
from medloom.io.volume import Array


class SpilledProbabilities:
    def __init__(self, folder: Path, shape: tuple[int, int, int]) -> None:
        """`folder` is the output folder, since the system's temporary folder may be in memory."""
        self._folder, self._shape = folder, shape

    def __enter__(self) -> Self:
        self._file = tempfile.TemporaryFile(dir=self._folder)
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def add(self, box: tuple[int, slice, slice], probabilities: Array) -> None:
        """Stores (y, z, classes) probabilities for a part of one plane."""
        plane = np.zeros(self._shape[1:], np.float32)
        for number in range(1, probabilities.shape[-1]):
            plane[box[1:]] = probabilities[..., number]
            self._file.seek(((number - 1) * self._shape[0] + int(box[0])) * plane.nbytes)
            self._file.write(plane.data)

    def read(self, number: int) -> Array:
        """Returns the volume of class `number`, counted from 1. It is 0 where nothing was added."""
        volume = np.zeros(self._shape, np.float32)
        self._file.seek((number - 1) * volume.nbytes)
        self._file.readinto(volume.data)
        return volume


class ProbabilityAccumulator:
    """A float32 accumulator volume for each prompt. Above a size limit, they are kept on disk."""

    MAX_BYTES = 2**30

    def __init__(self, count: int, shape: tuple[int, ...], folder: Path) -> None:
        self._shape, size = shape, 4 * count * math.prod(shape)
        self._file: IO[bytes] | None = None
        if size <= self.MAX_BYTES:
            self._in_memory = np.zeros((count, *shape), np.float32)
            return
        make_folder(folder)
        # Writing to a memory-mapped file on a full disk would kill the process without a message.
        if shutil.disk_usage(folder).free < size:
            raise UserError(
                f"{count:,} prompts on this scan need {size / 1e9:.1f} GB in {folder}, which has "
                "too little free space. Give fewer prompts, or set MEDLOOM_CACHE to a larger disk."
            )
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        self._file.truncate(size)
        weakref.finalize(self, self._file.close)

    def add(self, number: int, box: tuple[slice, ...], values: Array) -> None:
        self.read(number)[box] += values

    def read(self, number: int) -> Array:
        """Maps the file anew on each call, so that the pages it touches do not stay resident."""
        if not self._file:
            return self._in_memory[number]
        return np.memmap(
            self._file, np.float32, "r+", 4 * number * math.prod(self._shape), self._shape
        )
