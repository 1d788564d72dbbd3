"""Recognises and opens DICOM files, and reads their attributes."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

from medloom.core.errors import UserError
from medloom.io import names
from medloom.io.files import damaged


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
    # Old exports have no preamble, and begin with one of the first tags of the group 0008.
    lacks_preamble = start[:2] == b"\x08\0" and start[2:4] in (
        b"\0\0",
        b"\5\0",
        b"\x08\0",
        b"\x16\0",
    )
    return start[128:] == b"DICM" or lacks_preamble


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
            dataset = pydicom.dcmread(file, stop_before_pixels=not pixels, force=True)
            # pydicom does not distinguish a truncated header from a short one.
            dataset.stopped_at_pixels = bool(file.read(1))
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
    value = dataset.get(keyword)
    return "" if value is None else str(value).strip()


def number(dataset: Any, keyword: str, default: float) -> float:
    return float(text(dataset, keyword) or default)


def frame_count(dataset: Any) -> int:
    return int(number(dataset, "NumberOfFrames", 1)) or 1


def functional_group(dataset: Any, frame: int, sequence: str) -> Any:
    """Returns a frame's functional group, or else the shared one, or else the dataset itself."""
    per_frame = dataset.get("PerFrameFunctionalGroupsSequence") or ()
    for groups in (
        *per_frame[frame : frame + 1],
        *(dataset.get("SharedFunctionalGroupsSequence") or ()),
    ):
        if items := groups.get(sequence):
            return items[0]
    return dataset
