"""The pixels of a series or of one image, in the scanner's units."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from medloom.io.dicom.files import frame_count, group_of, number, opened, text
from medloom.io.dicom.series import Series
from medloom.io.files import UnusableFile, damaged
from medloom.io.limits import check_pixels
from medloom.io.nifti import Scan, from_array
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


def _rescaled(stored: Array, dataset: Any, frame: int) -> Array:
    """By the frame's own slope and intercept: in PET they differ from slice to slice (C.11.1)."""
    from pydicom.pixels import apply_modality_lut

    if dataset.get("ModalityLUTSequence"):
        return apply_modality_lut(stored, dataset)
    own = group_of(dataset, frame, "PixelValueTransformationSequence")
    slope, intercept = number(own, "RescaleSlope", 1) or 1, number(own, "RescaleIntercept", 0)
    return stored if (slope, intercept) == (1, 0) else stored * slope + intercept


def read_series(series: Series) -> Scan:
    places = defaultdict(list)
    for place, file in enumerate(series.files):
        places[file].append(place)
    voxels = None  # (slices, rows, columns)
    for file, own in places.items():
        frames = [series.frames[place] for place in own]
        with opened(Path(file)) as dataset:
            decoded = stored_frames(dataset, frames, Path(file))
            for place, frame, stored in zip(own, frames, decoded, strict=True):
                if voxels is None:
                    voxels = np.empty((len(series.files), *stored.shape), np.float32)
                voxels[place] = _rescaled(stored, dataset, frame)
    assert voxels is not None and series.affine
    return from_array(voxels.T, np.reshape(series.affine, (4, 4)), series.path, 1, series.doubts)


def read_image(path: Path) -> tuple[Array, tuple[float, float] | None, bool]:
    """(H, W, C) with white as the highest and with no window, its spacing, and whether it is CT."""
    from pydicom.pixels import apply_color_lut

    with opened(path) as dataset:
        if (frames := frame_count(dataset)) > 1:
            raise UnusableFile(path, f"holds {frames} frames. Save each as a file of its own.")
        if "Rows" in dataset:
            check_pixels(path, dataset.Columns, dataset.Rows)
        [values] = stored_frames(dataset, [0], path)
        values = values.astype(values.dtype.newbyteorder("="), copy=False)
        shown_as = text(dataset, "PhotometricInterpretation")
        if shown_as == "PALETTE COLOR":
            values = apply_color_lut(values, dataset)[..., :3]
        elif values.ndim == 2:
            if shown_as == "MONOCHROME1":
                values = (-1 if dataset.PixelRepresentation else 2**dataset.BitsStored - 1) - values
            values = _rescaled(values, dataset, 0)
        if values.dtype.kind == "f" and np.array_equal(values, values.astype(np.int32)):
            values = values.astype(np.int32)
        measures = group_of(dataset, 0, "PixelMeasuresSequence")
        given = measures.get("PixelSpacing") or dataset.get("ImagerPixelSpacing")
        is_sound = hasattr(given, "__len__") and len(given) == 2 and np.isfinite([*given]).all()
        spacing = (float(given[1]), float(given[0])) if is_sound else None
        is_ct = text(dataset, "Modality") == "CT" and values.ndim == 2 and values.itemsize > 1
    return np.atleast_3d(values), spacing, is_ct
