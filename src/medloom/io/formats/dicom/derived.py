"""What DICOM SEG and RTSTRUCT outputs share: their source images, and what identifies them."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from medloom.core.version import __version__
from medloom.io.files import UnusableFile, replacing
from medloom.io.formats.dicom.files import opened, text
from medloom.io.formats.dicom.series import Series
from medloom.io.volume import Array

MAX_LABEL_BYTES = 64
"""The standard allows as many characters, but validators and older systems count bytes."""
_MAY_BE_EMPTY = (
    *("PatientID", "PatientName", "PatientBirthDate", "PatientSex", "AccessionNumber"),
    *("StudyID", "StudyDate", "StudyTime", "SliceThickness"),
)
"""highdicom requires these attributes to be present, but anonymisers remove them."""
_OPTIONAL_STUDY_VALUES = (
    *("StudyID", "AccessionNumber", "StudyDate", "StudyTime", "StudyDescription"),
    *("PatientBirthDate", "PatientAge"),
)
"""Anonymisers also fill these with invalid values, which would make a copy of them invalid."""


class DerivedWriter(ABC):
    """Writes the masks of one series as DICOM objects in its study."""

    kind: str

    def __init__(self, series: Series, colours: Mapping[str, str] | None = None) -> None:
        """`colours` gives each label's colour as `#rrggbb`."""
        self._series, self._colours = series, colours or {}
        self.made_up: set[str] = set()
        """The UIDs that the source lacks. Only geometry then links the segmentation to it."""
        self._sources = {file: self._source(Path(file)) for file in dict.fromkeys(series.files)}

    def _source(self, path: Path) -> Any:
        from pydicom.uid import SecondaryCaptureImageStorage, generate_uid

        series = self._series
        with opened(path, pixels=False) as dataset:
            meta = dataset.file_meta
            dataset.SOPClassUID = (
                dataset.get("SOPClassUID")
                or meta.get("MediaStorageSOPClassUID")
                or SecondaryCaptureImageStorage
            )
            dataset.SOPInstanceUID = text(dataset, "SOPInstanceUID") or text(
                meta, "MediaStorageSOPInstanceUID"
            )
            required = ["StudyInstanceUID", "SeriesInstanceUID", "SOPInstanceUID"]
            for keyword in required + ["FrameOfReferenceUID"] * bool(series.affine):
                if not text(dataset, keyword):
                    origin = path if keyword == "SOPInstanceUID" else series.path
                    setattr(dataset, keyword, generate_uid(entropy_srcs=[keyword, ascii(origin)]))
                    self.made_up.add(keyword)
            for keyword in _MAY_BE_EMPTY:
                dataset.setdefault(keyword, None)
            if text(dataset, "PatientSex") not in ("M", "F", "O"):
                dataset.PatientSex = None
            dataset.decode()
            for keyword in _OPTIONAL_STUDY_VALUES:
                if keyword in dataset and not _is_valid(dataset[keyword]):
                    dataset[keyword].clear()
            return dataset

    def write(self, path: Path, voxels: Array, labels: Sequence[str]) -> None:
        """Writes (columns, rows, slices) classes 1, 2, ... or one label's probabilities."""
        try:
            dataset = self._dataset(voxels, labels)
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise UnusableFile(
                self._series.path,
                f"has a header that is unsuitable for {self.kind} ({error}). Use --format nifti.",
            ) from None
        with replacing(path) as partial:
            dataset.save_as(partial, enforce_file_format=True)

    @abstractmethod
    def _dataset(self, voxels: Array, labels: Sequence[str]) -> Any: ...

    def _rgb(self, label: str) -> list[int]:
        return [*bytes.fromhex(self._colours.get(label, "#ff0000")[1:])]


def _is_valid(element: Any) -> bool:
    from pydicom import config, valuerep

    try:
        valuerep.validate_value(element.VR, element.value, config.RAISE)
    except ValueError:
        return False
    return True


def new_instance() -> dict[str, Any]:
    """Returns highdicom's arguments for the only instance of a new series."""
    from pydicom.uid import generate_uid

    return {
        "series_instance_uid": generate_uid(None),
        "series_number": 900,
        "sop_instance_uid": generate_uid(None),
        "instance_number": 1,
        "manufacturer": "medloom",
        "manufacturer_model_name": "medloom",
        "software_versions": __version__,
        "device_serial_number": "0",
        "series_description": "medloom: for research, not clinical use",
        "specific_character_set": "ISO_IR 192",
    }


def long_string(label: str) -> str:
    """Fits a label to the value representation LO: one short line without a backslash."""
    line = " ".join(label.replace("\\", "/").split())
    return line.encode()[:MAX_LABEL_BYTES].decode(errors="ignore")
