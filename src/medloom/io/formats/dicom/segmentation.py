"""Writes a mask as a DICOM SEG that refers to its source images."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from medloom.core.version import __version__
from medloom.io.files import UnusableFile, replacing
from medloom.io.formats.dicom.files import frame_count, opened, text
from medloom.io.formats.dicom.series import Series
from medloom.io.volume import Array

MAX_LABEL_LENGTH = 64
_MAY_BE_EMPTY = (
    *("PatientID", "PatientName", "PatientBirthDate", "PatientSex", "AccessionNumber"),
    *("StudyID", "StudyDate", "StudyTime", "SliceThickness"),
)
"""highdicom requires these attributes to be present, but anonymisers remove them."""


class SegmentationWriter:
    def __init__(self, series: Series) -> None:
        self._series = series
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
            return dataset

    def write(self, path: Path, voxels: Array, labels: Sequence[str]) -> None:
        """Writes (columns, rows, slices) classes 1, 2, ... or one label's probabilities."""
        import highdicom as hd

        is_fractional = voxels.dtype.kind == "f"
        frames = voxels.T.clip(0, 1) if is_fractional else voxels.T.astype(np.uint16)
        # For an empty mask, highdicom would keep every slice of every label.
        kept = range(len(frames) if frames.any() else 1)
        files = dict.fromkeys(self._series.files[index] for index in kept)
        try:
            segmentation = hd.seg.Segmentation(
                source_images=[self._sources[file] for file in files],
                segmentation_type="FRACTIONAL" if is_fractional else "BINARY",
                segment_descriptions=[
                    _segment(n, label) for n, label in enumerate(labels, start=1)
                ],
                series_instance_uid=hd.UID(),
                series_number=900,
                sop_instance_uid=hd.UID(),
                instance_number=1,
                manufacturer="medloom",
                manufacturer_model_name="medloom",
                software_versions=__version__,
                device_serial_number="0",
                content_label="MEDLOOM",
                series_description="medloom: for research, not clinical use",
                specific_character_set="ISO_IR 192",
                **self._pixel_arguments(frames, kept),
            )
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise UnusableFile(
                self._series.path,
                f"has a header that is unsuitable for a DICOM SEG ({error}). Use --format nifti.",
            ) from None
        with replacing(path) as partial:
            segmentation.save_as(partial)

    def _pixel_arguments(self, frames: Array, kept: range) -> dict[str, Any]:
        """Returns the pixels and geometry. highdicom copies the planes of single-frame sources."""
        import highdicom as hd

        series, first = self._series, self._sources[self._series.files[0]]
        if series.affine is None:
            return {"pixel_array": frames}
        affine = np.reshape(series.affine, (4, 4))[:3] * [[-1], [-1], [1]]
        across, down, _ = spacing = np.linalg.norm(affine[:, :3], axis=0)
        thickness = float(f"{abs(np.linalg.det(affine[:, :3])) / across / down:.8g}")
        measures = hd.PixelMeasuresSequence(
            first.get("PixelSpacing") or [down, across], thickness, thickness
        )
        if frame_count(first) == 1:
            return {"pixel_array": frames[: len(kept)], "pixel_measures": measures}
        order = sorted(kept, key=series.frames.__getitem__)
        cosines = (affine[:, :3] / spacing).T[:2].ravel().tolist()
        return {
            "pixel_array": frames[order],
            "pixel_measures": measures,
            "plane_orientation": hd.PlaneOrientationSequence("PATIENT", cosines),
            "plane_positions": [
                hd.PlanePositionSequence("PATIENT", (affine @ [0, 0, n, 1]).tolist()) for n in order
            ],
        }


def _segment(number: int, label: str) -> Any:
    import highdicom as hd
    from pydicom.sr.codedict import codes

    return hd.seg.SegmentDescription(
        segment_number=number,
        segment_label=" ".join(label.replace("\\", "/").split())[:MAX_LABEL_LENGTH],
        segmented_property_category=codes.SCT.Tissue,
        segmented_property_type=codes.SCT.Tissue,
        algorithm_type="AUTOMATIC",
        algorithm_identification=hd.AlgorithmIdentificationSequence(
            "medloom", codes.DCM.ArtificialIntelligence, __version__
        ),
    )
