"""Reads NRRD and MetaImage files through SimpleITK, and adds the checks that it omits."""

import bz2
import math
import re
import tempfile
import threading
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from medloom.core.memory import is_out_of_memory
from medloom.io import names
from medloom.io.files import UnusableFile, damaged
from medloom.io.formats.nifti import Scan, from_array
from medloom.io.volume import LPS, Array, check_voxels, claim_voxels

_HEADER_BYTES = 2**20
_DATA_FILE = re.compile(rb"^(?:ElementDataFile *=|data ?file:) *([^\r\n]*?) *\r?\n", re.MULTILINE)
_BZIP2 = re.compile(rb"^encoding: *bz(?:ip)?2 *\r?$", re.MULTILINE | re.IGNORECASE)
_MM_PER_UNIT = {b"m": 1000, b"cm": 10, b"um": 0.001, b"micron": 0.001, b"microns": 0.001}
_READ_LOCK = threading.Lock()
"""Both of ITK's readers keep state in global variables."""


def is_itk(path: Path) -> bool:
    return names.has_suffix(path, (*names.NRRD, *names.METAIMAGE))


def read_itk(path: Path, channels: int = 1) -> Scan:
    voxels, affine, fields = read_voxels(path)
    has_orientation = "NRRD_space" in fields or not names.has_suffix(path, names.NRRD)
    warnings = () if has_orientation else ("has no `space` field, so its orientation is unknown.",)
    return from_array(voxels, affine, path, channels, warnings)


def read_fields(path: Path) -> dict[str, str]:
    """Returns the header's keys and values."""
    with _READ_LOCK:
        return _fields(_open(path))


def read_voxels(path: Path) -> tuple[Array, Array, dict[str, str]]:
    """Returns the (X, Y, Z, C) voxels, their affine, and the header's fields."""
    with _READ_LOCK:
        reader = _open(path)
        size, components = reader.GetSize(), reader.GetNumberOfComponents()
        check_voxels(path, (*size, components) if components > 1 else size)
        _check_data(path)
    # A thread that waits for memory must not hold the lock, which the others need to finish.
    claim_voxels((*size, components))
    with _without_bzip2(path, math.prod(size) * components) as readable, _READ_LOCK:
        try:
            reader.SetFileName(str(readable))
            image = reader.Execute()
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise
            raise damaged(path, "its voxels are not all there") from None
    voxels, affine = voxels_of(image, path)
    affine[:3] *= _mm_per_unit(path)
    return voxels, affine, _fields(reader)


def is_image(value: object) -> bool:
    """Returns whether the value is a SimpleITK image, without importing SimpleITK."""
    return hasattr(value, "GetPixelID")


def voxels_of(image: Any, path: Path) -> tuple[Array, Array]:
    """Returns the (X, Y, Z, C) voxels and their affine. `path` names the image in messages."""
    import SimpleITK

    stored, size = SimpleITK.GetArrayFromImage(image), image.GetSize()
    if stored.dtype.kind == "c":
        raise UnusableFile(path, "holds complex voxels. Save one real value per voxel.")
    by_axis = np.moveaxis(stored.reshape(*size[::-1], -1), -1, 0).T
    axes, affine = min(len(size), 3), np.eye(4)
    directions = np.reshape(image.GetDirection(), (len(size), -1)) * image.GetSpacing()
    affine[:axes, :axes], affine[:axes, 3] = directions[:axes, :axes], image.GetOrigin()[:axes]
    return by_axis.reshape(*(*size, 1, 1)[:3], -1), LPS @ affine


def image_like(voxels: Array, like: Any) -> Any:
    """Returns (X, Y, Z) voxels as an image with the geometry of the first three axes of `like`."""
    import SimpleITK

    reference = like[:, :, :, 0] if like.GetDimension() == 4 else like
    image = SimpleITK.GetImageFromArray(voxels.reshape(reference.GetSize()).T, isVector=False)
    image.CopyInformation(reference)
    return image


def _nrrd_header(path: Path) -> bytes:
    """Returns the start of the file, up to and with its first empty line."""
    with path.open("rb") as file:
        return b"".join(re.split(rb"(\r?\n\r?\n)", file.read(_HEADER_BYTES), maxsplit=1)[:2])


@contextmanager
def _without_bzip2(path: Path, count: int) -> Iterator[Path]:
    """Yields the file or, as ITK is built without bzip2, a raw copy of its `count` values."""
    if not _BZIP2.search(header := _nrrd_header(path)):
        yield path
        return
    data = _locate_data(path)[0]
    with tempfile.TemporaryDirectory() as folder:
        with (copy := Path(folder, "raw.nrrd")).open("wb") as raw:
            raw.write(_DATA_FILE.sub(b"", _BZIP2.sub(b"encoding: raw", header)).rstrip() + b"\n\n")
            max_bytes = 8 * count + 2 * _HEADER_BYTES
            for block in _bzip2_blocks(data, len(header) if data == path else 0):
                raw.write(block)
                if raw.tell() > max_bytes:
                    raise damaged(path, "it holds more voxels than its header claims")
        yield copy


def _bzip2_blocks(path: Path, offset: int) -> Iterator[bytes]:
    try:
        with path.open("rb") as file:
            file.seek(offset)
            with bz2.open(file) as stream:
                yield from iter(lambda: stream.read(2**20), b"")
    except (OSError, EOFError) as error:
        raise damaged(path, error) from None


def _mm_per_unit(path: Path) -> float:
    """Reads a NRRD's `space units`, which ITK ignores."""
    unit = re.search(rb'^space units: *"(\w+)"', _nrrd_header(path), re.MULTILINE)
    return _MM_PER_UNIT.get(unit[1].lower(), 1) if unit else 1


def data_files(path: Path) -> list[Path]:
    """Returns a detached header's data files. For a list or a pattern, returns its whole folder."""
    data, offset, _ = _locate_data(path)
    if data != path:
        return [file for file in (data, Path(f"{data}.gz")) if file.exists()]
    is_detached = not offset and names.has_suffix(path, (".mhd", ".nhdr"))
    return sorted(path.parent.iterdir()) if is_detached else []


def _locate_data(path: Path) -> tuple[Path, int, bytes]:
    """Returns the data file, the offset of a MetaImage's voxels in it, and the header."""
    try:
        with path.open("rb") as file:
            start = file.read(_HEADER_BYTES)
    except OSError as error:
        raise damaged(path, error) from None
    if not (line := _DATA_FILE.search(start)):
        return path, 0, b""
    name, header = line[1].decode(errors="surrogateescape"), start[: line.end()]
    # A list or a pattern names a file for each slice; those are left to ITK.
    if name.upper().startswith("LIST") or re.search(r"%\d*d", name):
        return path, 0, b""
    is_local = name.upper() == "LOCAL"
    return (path, line.end(), header) if is_local else (path.parent / name, 0, header)


def _check_data(path: Path) -> None:
    data, offset, header = _locate_data(path)
    if not any(Path(f"{data}{suffix}").is_file() for suffix in ("", ".gz")):
        raise UnusableFile(
            path, f"has its voxels in {data.name}, which does not exist. Put it beside the header."
        )
    if re.search(rb"^CompressedData *= *[Tt1]", header, re.MULTILINE):
        # If the checksum fails, ITK returns wrong voxels and raises no error.
        stream = zlib.decompressobj(32 + zlib.MAX_WBITS)
        try:
            with data.open("rb") as file:
                file.seek(offset)
                while not stream.eof and (block := file.read(2**16)):
                    stream.decompress(block)
        except (OSError, zlib.error) as error:
            raise damaged(path, error) from None
        if not stream.eof:
            raise damaged(path, "its voxels end early")


def _open(path: Path) -> Any:
    import SimpleITK

    _locate_data(path)  # raises a clear error for a missing or unreadable file
    reader = SimpleITK.ImageFileReader()
    reader.SetImageIO("NrrdImageIO" if names.has_suffix(path, names.NRRD) else "MetaImageIO")
    try:
        str(path).encode()
        reader.SetFileName(str(path))
        reader.ReadImageInformation()
    except UnicodeEncodeError:
        raise UnusableFile(path, "has a name that is not UTF-8. Rename it.") from None
    except RuntimeError:
        _check_data(path)
        raise damaged(path, "its header cannot be read") from None
    return reader


def _fields(reader: Any) -> dict[str, str]:
    return {key: reader.GetMetaData(key) for key in reader.GetMetaDataKeys()}
