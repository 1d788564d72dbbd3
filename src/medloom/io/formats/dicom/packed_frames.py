"""Decodes the compressed frames of segmentations that pydicom 3.0 does not: deflate, 1-bit RLE."""

import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from medloom.io.volume import Array

_DEFLATED_FRAMES = "1.2.840.10008.1.2.8.1"
_RLE = "1.2.840.10008.1.2.5"


def has_packed_frames(dataset: Any) -> bool:
    syntax = dataset.file_meta.TransferSyntaxUID
    return syntax == _DEFLATED_FRAMES or (syntax == _RLE and dataset.BitsAllocated == 1)


def packed_frames(dataset: Any, frames: Sequence[int], count: int) -> Iterator[Array]:
    from imagecodecs import packbits_decode
    from pydicom import encaps

    streams = [*encaps.generate_frames(dataset.PixelData, number_of_frames=count)]
    shape = (dataset.Rows, dataset.Columns, *[3] * (dataset.SamplesPerPixel == 3))
    size, item_size = int(np.prod(shape)), max(1, dataset.BitsAllocated // 8)
    for stream in map(streams.__getitem__, frames):
        if dataset.file_meta.TransferSyntaxUID == _RLE:
            # The header's second number is the offset of the only segment (PS3.5 G.5).
            content = packbits_decode(stream[int.from_bytes(stream[4:8], "little") :])
        else:
            content = zlib.decompressobj(-zlib.MAX_WBITS).decompress(stream, size * item_size)
        kind = "i" if dataset.PixelRepresentation else "u"
        values = np.frombuffer(content, f"<{kind}{item_size}")
        # RLE encoders differ in whether they pack eight pixels into a byte.
        if dataset.BitsAllocated == 1 and len(values) <= (size + 7) // 8 + 1 < size:
            values = np.unpackbits(values, bitorder="little")
        if len(values) < size:
            raise EOFError("a frame ends before its pixels do")
        yield values[:size].reshape(shape)
