"""The stored values of a file's frames, whatever its transfer syntax."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from medloom.io.files import UnusableFile, damaged
from medloom.io.formats.dicom.files import frame_count
from medloom.io.volume import Array

_PIXELS = ("PixelData", "FloatPixelData", "DoubleFloatPixelData")


def stored_frames(dataset: Any, frames: Sequence[int], path: Path) -> Iterator[Array]:
    """Each is (H, W), or (H, W, 3) in RGB."""
    from pydicom import pixels, uid

    syntax, count = dataset.file_meta.TransferSyntaxUID, frame_count(dataset)
    if not any(keyword in dataset for keyword in _PIXELS):
        raise damaged(path, "it ends before its pixels do")
    if syntax in uid.JPEGTransferSyntaxes[1:]:
        yield from (_jpeg_frame(dataset, frame, count) for frame in frames)
    elif dataset.BitsAllocated == 1 and not syntax.is_encapsulated:
        # One frame's bits follow another's with no padding, which pydicom's iterator overlooks.
        size, packed = dataset.Rows * dataset.Columns, np.frombuffer(dataset.PixelData, np.uint8)
        for first, skipped in (divmod(frame * size, 8) for frame in frames):
            bits = np.unpackbits(packed[first : first + size // 8 + 2], bitorder="little")
            yield bits[skipped : skipped + size].reshape(dataset.Rows, dataset.Columns)
    else:
        try:
            decoder = pixels.get_decoder(syntax)
        except NotImplementedError:
            fault = f"is compressed as {syntax.name}, which is not read. Export it uncompressed."
            raise UnusableFile(path, fault) from None
        # Left to itself pydicom prefers GDCM, which ends the process on some damaged files.
        safe = (
            own
            for own in ("pyjpegls", "pylibjpeg", "pillow", "pydicom")
            if own in decoder.available_plugins
        )
        yield from pixels.iter_pixels(dataset, indices=frames, decoding_plugin=next(safe, ""))


def _jpeg_frame(dataset: Any, frame: int, count: int) -> Array:
    """Lossless and 12-bit JPEG. pydicom's plug-ins for those are GDCM, or under the GPL."""
    from imagecodecs import jpeg8_decode
    from pydicom import encaps, pixels

    stream = encaps.get_frame(dataset.PixelData, frame, number_of_frames=count)
    if b"\xff\xd9" not in stream[-16:]:  # the library would fill the rest in
        raise EOFError("its JPEG stream ends early")
    shape = (dataset.Rows, dataset.Columns, *[3] * (dataset.SamplesPerPixel == 3))
    space = "RGB" if len(shape) == 3 else None  # which converts nothing
    values = jpeg8_decode(stream, colorspace=space, outcolorspace=space).reshape(shape)
    if dataset.PhotometricInterpretation.startswith("YBR"):
        return pixels.convert_color_space(values, "YBR_FULL", "RGB")
    unused = max(0, 8 * values.itemsize - dataset.BitsStored)
    kind = "i" if dataset.PixelRepresentation else "u"
    return (values << unused).view(f"{kind}{values.itemsize}") >> unused
