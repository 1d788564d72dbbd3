"""Passes over a large volume in pieces, which stay in the CPU's cache and need no full copy."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from medloom.io.volume import Array

CHUNK_VOXELS = 2**16
SLAB_PLANES, BLOCK_PLANES = 16, 8


def in_memory_order(*arrays: Array, writable: bool = False) -> Any:
    """Iterates over flat chunks of an array, or over tuples of those of several arrays.

    With `writable`, the last array may be written to, within a `with` block.
    """
    modes: Any = [["readonly"]] * (len(arrays) - writable) + [["writeonly"]] * writable
    flags: Any = ["external_loop", "buffered", "zerosize_ok"]
    return np.nditer(arrays, flags, modes, buffersize=CHUNK_VOXELS)


def in_c_order(array: Array) -> Iterator[Array]:
    """Yields contiguous slabs of an array of three or more axes, whose bytes are in C order."""
    if np.ndim(array) > 3:
        for channel in array:
            yield from in_c_order(channel)
        return
    for first in range(0, len(array), SLAB_PLANES):
        stored = array[first : first + SLAB_PLANES]
        strides = np.abs(stored.strides)
        if strides[0] >= strides[2]:
            yield np.ascontiguousarray(stored)
            continue
        # NIfTI is in Fortran order. Transposing it in one call is five times slower.
        slab = np.empty(stored.shape, stored.dtype)
        for z in range(0, np.size(slab, 2), BLOCK_PLANES):
            slab[..., z : z + BLOCK_PLANES] = stored[..., z : z + BLOCK_PLANES]
        yield slab
