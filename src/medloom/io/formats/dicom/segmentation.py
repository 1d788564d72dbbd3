"""Writes a mask as a DICOM SEG that refers to its source images."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from medloom.core.version import __version__
from medloom.io.formats.dicom.derived import DerivedWriter, long_string, new_instance
from medloom.io.formats.dicom.files import frame_count
from medloom.io.volume import Array


class SegmentationWriter(DerivedWriter):
    kind = "a DICOM SEG"

    def _dataset(self, voxels: Array, labels: Sequence[str]) -> Any:
        import highdicom as hd

        is_fractional = voxels.dtype.kind == "f"
        frames = voxels.T.clip(0, 1) if is_fractional else voxels.T.astype(np.uint16)
        # For an empty mask, highdicom would keep every slice of every label.
        kept = range(len(frames) if frames.any() else 1)
        files = dict.fromkeys(self._series.files[index] for index in kept)
        sources = [self._sources[file] for file in files]
        segmentation = hd.seg.Segmentation(
            source_images=sources,
            segmentation_type="FRACTIONAL" if is_fractional else "BINARY",
            segment_descriptions=[
                _segment(n, label, self._rgb(label)) for n, label in enumerate(labels, start=1)
            ],
            content_label="MEDLOOM",
            **new_instance(),
            **self._pixel_arguments(frames, kept),
        )
        shared = segmentation.SharedFunctionalGroupsSequence[0]
        if "PlaneOrientationSequence" in shared:
            # highdicom copies the source's thickness, which only there may be empty.
            measures = shared.PixelMeasuresSequence[0]
            measures.SliceThickness = measures.get("SliceThickness") or self._thickness_mm()
        else:
            # An image without a plane in the patient needs this, even if it is empty (C.7.6.1).
            segmentation.PatientOrientation = sources[0].get("PatientOrientation")
        return segmentation

    def _thickness_mm(self) -> float:
        """Returns the distance between the slices' planes, or a nominal 1 for a single slice."""
        axes = np.reshape(self._series.affine or np.eye(4), (4, 4))[:3, :3]
        return float(f"{abs(np.linalg.det(axes)) / np.linalg.norm(axes[:, :2], axis=0).prod():.8g}")

    def _pixel_arguments(self, frames: Array, kept: range) -> dict[str, Any]:
        """Returns the pixels and geometry. highdicom copies the planes of single-frame sources."""
        import highdicom as hd

        series, first = self._series, self._sources[self._series.files[0]]
        if series.affine is None:
            return {"pixel_array": frames}
        affine = np.reshape(series.affine, (4, 4))[:3] * [[-1], [-1], [1]]
        across, down, _ = spacing = np.linalg.norm(affine[:, :3], axis=0)
        thickness = self._thickness_mm()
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


def _segment(number: int, label: str, rgb: Sequence[int]) -> Any:
    import highdicom as hd
    from pydicom.sr.codedict import codes

    return hd.seg.SegmentDescription(
        segment_number=number,
        segment_label=long_string(label),
        segmented_property_category=codes.SCT.Tissue,
        segmented_property_type=codes.SCT.Tissue,
        algorithm_type="AUTOMATIC",
        algorithm_identification=hd.AlgorithmIdentificationSequence(
            "medloom", codes.DCM.ArtificialIntelligence, __version__
        ),
        display_color=hd.color.CIELabColor.from_rgb(*rgb),
    )
