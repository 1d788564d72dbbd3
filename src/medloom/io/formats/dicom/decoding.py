"""Decodes the stored values of a file's frames, for any transfer syntax."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from medloom.io.files import UnusableFile, damaged
from medloom.io.formats.dicom.files import frame_count
from medloom.io.volume import Array

_PIXEL_KEYWORDS = ("PixelData", "FloatPixelData", "DoubleFloatPixelData")


def stored_frames(dataset: Any, frames: Sequence[int], path: Path) -> Iterator[Array]:
    """Yields each frame as an (H, W) array, or as (H, W, 3) in RGB."""
    from pydicom import pixels, uid

    syntax, count = dataset.file_meta.TransferSyntaxUID, frame_count(dataset)
    if not any(keyword in dataset for keyword in _PIXEL_KEYWORDS):
        raise damaged(path, "it ends before its pixels do")
    if syntax in uid.JPEGTransferSyntaxes[1:]:
        yield from (_jpeg_frame(dataset, frame, count) for frame in frames)
    elif dataset.BitsAllocated == 1 and not syntax.is_encapsulated:
        # The frames' bits are packed with no padding between them, which pydicom's iterator
        # ignores.
        size, packed = dataset.Rows * dataset.Columns, np.frombuffer(dataset.PixelData, np.uint8)
        for first, skipped in (divmod(frame * size, 8) for frame in frames):
            bits = np.unpackbits(packed[first : first + size // 8 + 2], bitorder="little")
            yield bits[skipped : skipped + size].reshape(dataset.Rows, dataset.Columns)
    else:
        try:
            decoder = pixels.get_decoder(syntax)
        except NotImplementedError:
            problem = (
                f"is compressed as {syntax.name}, which is unsupported. Export it uncompressed."
            )
            raise UnusableFile(path, problem) from None
        # By default pydicom prefers GDCM, which crashes the process on some damaged files.
        safe_plugins = (
            plugin
            for plugin in ("pyjpegls", "pylibjpeg", "pillow", "pydicom")
            if plugin in decoder.available_plugins
        )
        yield from pixels.iter_pixels(
            dataset, indices=frames, decoding_plugin=next(safe_plugins, "")
        )


def _jpeg_frame(dataset: Any, frame: int, count: int) -> Array:
    """Decodes lossless and 12-bit JPEG, for which pydicom's plugins are GDCM or GPL-licensed."""
    from imagecodecs import jpeg8_decode
    from pydicom import encaps, pixels

    stream = encaps.get_frame(dataset.PixelData, frame, number_of_frames=count)
    if b"\xff\xd9" not in stream[-16:]:  # the library would fill the rest in
        raise EOFError("its JPEG stream ends early")
    shape = (dataset.Rows, dataset.Columns, *[3] * (dataset.SamplesPerPixel == 3))
    space = "RGB" if len(shape) == 3 else None  # the same on both sides, so no conversion
    values = jpeg8_decode(stream, colorspace=space, outcolorspace=space).reshape(shape)
    if dataset.PhotometricInterpretation.startswith("YBR"):
        return pixels.convert_color_space(values, "YBR_FULL", "RGB")
    unused_bits = max(0, 8 * values.itemsize - dataset.BitsStored)
    kind = "i" if dataset.PixelRepresentation else "u"
    return (values << unused_bits).view(f"{kind}{values.itemsize}") >> unused_bits
