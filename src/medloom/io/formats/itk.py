"""NRRD and MetaImage, through SimpleITK, with the checks that it leaves out."""

import re
import threading
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from medloom.io import names
from medloom.io.files import UnusableFile, damaged
from medloom.io.formats.nifti import Scan, from_array
from medloom.io.volume import LPS, Array, check_voxels

_HEADER_BYTES = 2**20
_DATA_FILE = re.compile(rb"^(?:ElementDataFile *=|data ?file:) *([^\r\n]*?) *\r?\n", re.MULTILINE)
_MM_PER_UNIT = {b"m": 1000, b"cm": 10, b"um": 0.001, b"micron": 0.001, b"microns": 0.001}
_ONE_READER = threading.Lock()
"""Both of ITK's readers keep state in global variables."""


def is_itk(path: Path) -> bool:
    return names.has_suffix(path, (*names.NRRD, *names.METAIMAGE))


def read_itk(path: Path, channels: int = 1) -> Scan:
    voxels, affine, fields = read_voxels(path)
    is_placed = "NRRD_space" in fields or not names.has_suffix(path, names.NRRD)
    doubts = () if is_placed else ("names no `space`, so its orientation is unknown.",)
    return from_array(voxels, affine, path, channels, doubts)


def read_fields(path: Path) -> dict[str, str]:
    """The header's own keys and values."""
    with _ONE_READER:
        return _fields(_open(path))


def read_voxels(path: Path) -> tuple[Array, Array, dict[str, str]]:
    """(X, Y, Z, C) voxels, their affine, and the header's fields."""
    with _ONE_READER:
        reader = _open(path)
        size = reader.GetSize()
        check_voxels(
            path, (*size, *[count for count in [reader.GetNumberOfComponents()] if count > 1])
        )
        _check_data(path)
        try:
            image = reader.Execute()
        except RuntimeError:
            raise damaged(path, "its voxels are not all there") from None
    voxels, affine = voxels_of(image, path)
    affine[:3] *= _mm_per_unit(path)
    return voxels, affine, _fields(reader)


def is_image(value: object) -> bool:
    """Whether it is one of SimpleITK's, which this does not import."""
    return hasattr(value, "GetPixelID")


def voxels_of(image: Any, path: Path) -> tuple[Array, Array]:
    """(X, Y, Z, C), and their affine; `path` names the image in messages."""
    import SimpleITK

    stored, size = SimpleITK.GetArrayFromImage(image), image.GetSize()
    if stored.dtype.kind == "c":
        raise UnusableFile(path, "holds complex voxels. Save one real value a voxel.")
    by_axis = np.moveaxis(stored.reshape(*size[::-1], -1), -1, 0).T
    axes, affine = min(len(size), 3), np.eye(4)
    directions = np.reshape(image.GetDirection(), (len(size), -1)) * image.GetSpacing()
    affine[:axes, :axes], affine[:axes, 3] = directions[:axes, :axes], image.GetOrigin()[:axes]
    return by_axis.reshape(*(*size, 1, 1)[:3], -1), LPS @ affine


def image_like(voxels: Array, like: Any) -> Any:
    """(X, Y, Z) voxels, in the place of the first three axes of another image."""
    import SimpleITK

    place = like[:, :, :, 0] if like.GetDimension() == 4 else like
    image = SimpleITK.GetImageFromArray(voxels.reshape(place.GetSize()).T, isVector=False)
    image.CopyInformation(place)
    return image


def _mm_per_unit(path: Path) -> float:
    """ITK overlooks a NRRD's `space units`."""
    with path.open("rb") as file:
        header = re.split(rb"\r?\n\r?\n", file.read(_HEADER_BYTES), maxsplit=1)[0]
    unit = re.search(rb'^space units: *"(\w+)"', header, re.MULTILINE)
    return _MM_PER_UNIT.get(unit[1].lower(), 1) if unit else 1


def data_files(path: Path) -> list[Path]:
    """Those that a detached header's voxels are in; for a list or a pattern, all beside it."""
    data, offset, _ = _data_place(path)
    if data != path:
        return [own for own in (data, Path(f"{data}.gz")) if own.exists()]
    return (
        []
        if offset or not names.has_suffix(path, (".mhd", ".nhdr"))
        else sorted(path.parent.iterdir())
    )


def _data_place(path: Path) -> tuple[Path, int, bytes]:
    """The file, the offset of a MetaImage's voxels in it, and the header."""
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
    return (
        (path, line.end(), header) if name.upper() == "LOCAL" else (path.parent / name, 0, header)
    )


def _check_data(path: Path) -> None:
    data, offset, header = _data_place(path)
    if not any(Path(f"{data}{suffix}").is_file() for suffix in ("", ".gz")):
        raise UnusableFile(
            path, f"has its voxels in {data.name}, which does not exist. Put it beside the header."
        )
    if re.search(rb"^CompressedData *= *[Tt1]", header, re.MULTILINE):
        # Where the checksum fails, ITK gives wrong voxels and no error.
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

    _data_place(path)  # which names a missing or locked file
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
