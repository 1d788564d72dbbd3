"""Recognises and opens DICOM files, reads their attributes, and decodes their frames."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from io import BytesIO
from pathlib import Path
from typing import Any

import numpy as np

from medloom.core.errors import UserError
from medloom.io import names
from medloom.io.files import UnusableFile, damaged
from medloom.io.formats.dicom.packed_frames import has_packed_frames, packed_frames
from medloom.io.volume import Array

_PIXEL_KEYWORDS = ("PixelData", "FloatPixelData", "DoubleFloatPixelData")
_FUNCTIONAL_GROUPS = ("PerFrameFunctionalGroupsSequence", "SharedFunctionalGroupsSequence")
_STARTS_WITHOUT_PREAMBLE = (
    *(b"\x08\0" + element for element in (b"\0\0", b"\5\0", b"\x08\0", b"\x16\0")),
    *(b"\2\0" + element for element in (b"\0\0UL", b"\1\0OB", b"\2\0UI", b"\x10\0UI")),
    b"DICM\2\0",
)


def is_dicom(path: Path) -> bool:
    """Decides by the extension if it is that of a known format, and else by the first bytes."""
    if names.has_suffix(path, names.SCANS):
        return names.has_suffix(path, names.DICOM)
    if not path.is_file():
        return False
    try:
        with path.open("rb") as file:
            start = file.read(132)
        return start[128:] == b"DICM" if path.suffix[1:].isalpha() else _has_dicom_signature(start)
    except OSError:
        return True  # it may be a slice, and its reader will say why it cannot be opened


def _has_dicom_signature(start: bytes) -> bool:
    # Old exports have no preamble, and begin with one of the first tags of the group 0002 or 0008.
    return start[128:] == b"DICM" or start.startswith(_STARTS_WITHOUT_PREAMBLE)


@cache
def _ignore_invalid_values() -> None:
    # Exports break the rules for UIDs and names routinely. A scoped filter is not thread-safe.
    warnings.filterwarnings("ignore", module=r"(py|high)dicom\.")


@contextmanager
def opened(path: Path, pixels: bool = True) -> Iterator[Any]:
    """Yields the dataset. pydicom parses values lazily, so errors in the block are caught too."""
    import pydicom

    _ignore_invalid_values()
    try:
        with path.open("rb") as file:
            if not _has_dicom_signature(start := file.read(132)):
                raise damaged(path, "it has no DICOM signature" if start else "it is empty")
            file.seek(0)
            has_only_prefix = start[:4] == b"DICM" != start[128:]
            stream = BytesIO(file.read()[4:]) if has_only_prefix else file
            dataset = pydicom.dcmread(stream, stop_before_pixels=not pixels, force=True)
            # pydicom does not distinguish a truncated header from a short one.
            dataset.stopped_at_pixels = bool(stream.read(1))
        if not dataset.file_meta.get("TransferSyntaxUID"):
            implicit, uid = dataset.original_encoding[0], pydicom.uid
            syntax = uid.ImplicitVRLittleEndian if implicit else uid.ExplicitVRLittleEndian
            dataset.file_meta.TransferSyntaxUID = syntax
        yield dataset
    except (UserError, MemoryError, ImportError):
        raise
    except Exception as error:  # damaged bytes raise many different exception types
        raise damaged(path, error) from None


def text(dataset: Any, keyword: str) -> str:
    value = dataset[tag].value if (tag := _tag(keyword)) in dataset.keys() else None  # noqa: SIM118
    return "" if value is None else str(value).strip()


def number(dataset: Any, keyword: str, default: float) -> float:
    return float(text(dataset, keyword) or default)


def raw_text(dataset: Any, keyword: str) -> str:
    """Reads an attribute that is stored as ASCII, many times faster than pydicom converts it."""
    value = getattr(dataset.get_item(_tag(keyword)), "value", None) or b""
    return (value.decode("latin-1") if isinstance(value, bytes) else str(value)).strip(" \0")


def decimals(dataset: Any, keyword: str) -> list[float]:
    """Reads an attribute of several decimal strings, without pydicom's object for each."""
    element = dataset.get_item(_tag(keyword))
    if element is None or not element.value:
        return []
    if element.is_raw and element.VR in (None, "DS"):
        values = element.value.strip(b" \0")
        return [*map(float, values.split(b"\\"))] if values else []
    return [*map(float, np.ravel(dataset[keyword].value))]


@cache
def _tag(keyword: str) -> Any:
    from pydicom.tag import Tag

    return Tag(keyword)


def private_text(dataset: Any, group: int, creator: str, element: int) -> str:
    """Returns the first value of a manufacturer's own attribute, or nothing if it is absent."""
    try:
        value = dataset.private_block(group, creator)[element].value
    except KeyError:
        return ""
    if isinstance(value, bytes):
        value = value.decode("latin-1").split("\\")
    return "" if value is None else "".join(map(str, np.ravel(value)[:1])).strip(" \0")


def frame_count(dataset: Any) -> int:
    return int(number(dataset, "NumberOfFrames", 1)) or 1


def functional_group(dataset: Any, frame: int, sequence: str) -> Any:
    """Returns a frame's functional group, or else the shared one, or else the dataset itself."""
    if dataset.keys().isdisjoint(map(_tag, _FUNCTIONAL_GROUPS)):
        return dataset
    per_frame = dataset.get("PerFrameFunctionalGroupsSequence") or ()
    shared = dataset.get("SharedFunctionalGroupsSequence") or ()
    for groups in (*per_frame[frame : frame + 1], *shared):
        if items := groups.get(sequence):
            return items[0]
    return dataset


def stored_frames(
    dataset: Any, frames: Sequence[int], path: Path, keep_unused_bits: bool = False
) -> Iterator[Array]:
    """Yields each frame's stored values, (H, W) or (H, W, 3) in RGB, in any transfer syntax."""
    from pydicom import pixels, uid

    syntax, count = dataset.file_meta.TransferSyntaxUID, frame_count(dataset)
    if not any(keyword in dataset for keyword in _PIXEL_KEYWORDS):
        raise damaged(path, "it ends before its pixels do")
    if has_packed_frames(dataset):
        yield from packed_frames(dataset, frames, count)
    elif syntax in uid.JPEGTransferSyntaxes[1:]:
        yield from (_jpeg_frame(dataset, frame, count) for frame in frames)
    elif dataset.BitsAllocated == 1 and not syntax.is_encapsulated:
        # The frames' bits have no padding between them, which pydicom's iterator ignores.
        size, packed = dataset.Rows * dataset.Columns, np.frombuffer(dataset.PixelData, np.uint8)
        for first, skipped in (divmod(frame * size, 8) for frame in frames):
            bits = np.unpackbits(packed[first : first + size // 8 + 2], bitorder="little")
            yield bits[skipped : skipped + size].reshape(dataset.Rows, dataset.Columns)
    else:
        try:
            decoder = pixels.get_decoder(syntax)
        except NotImplementedError:
            problem = f"is compressed as {syntax.name}, which is unsupported"
            raise UnusableFile(path, f"{problem}. Export it uncompressed.") from None
        # By default pydicom prefers GDCM, which crashes the process on some damaged files.
        safe_plugins = ("pyjpegls", "pylibjpeg", "pillow", "pydicom")
        plugin = next((name for name in safe_plugins if name in decoder.available_plugins), "")
        options: Any = {"correct_unused_bits": False} if keep_unused_bits else {}
        yield from pixels.iter_pixels(dataset, indices=frames, decoding_plugin=plugin, **options)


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
