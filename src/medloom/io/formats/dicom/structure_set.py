"""Writes a mask as a radiotherapy structure set (RTSTRUCT, PS3.3 A.19) on its source's slices."""

from collections.abc import Iterator, Sequence
from datetime import datetime
from typing import Any

import numpy as np

from medloom.io.formats.dicom.derived import DerivedWriter, long_string, new_instance
from medloom.io.formats.dicom.files import frame_count
from medloom.io.formats.dicom.headers import frame_plane
from medloom.io.formats.polygons import outlines
from medloom.io.volume import Array

_STUDY_CLASS = "1.2.840.10008.3.1.2.3.1"
"""Detached Study Management is retired, but is how structure sets still refer to a study."""


class StructureSetWriter(DerivedWriter):
    kind = "an RTSTRUCT"

    def _dataset(self, voxels: Array, labels: Sequence[str]) -> Any:
        from scipy.ndimage import find_objects

        if self._series.uneven_indices:  # contours can lie only on the slices that were acquired
            voxels = voxels[..., np.rint(self._series.uneven_indices).astype(int)]
        dataset, numbered = self._header(), [*enumerate(labels, start=1)]
        dataset.StructureSetROISequence = [
            _item(
                ROINumber=number,
                ReferencedFrameOfReferenceUID=dataset.FrameOfReferenceUID,
                ROIName=long_string(label),
                ROIGenerationAlgorithm="AUTOMATIC",
            )
            for number, label in numbered
        ]
        dataset.RTROIObservationsSequence = [
            _item(
                ObservationNumber=number,
                ReferencedROINumber=number,
                RTROIInterpretedType=None,
                ROIInterpreter=None,
            )
            for number, _ in numbered
        ]
        dataset.ROIContourSequence = []
        for (number, label), box in zip(numbered, find_objects(voxels, len(labels)), strict=True):
            item = _item(ReferencedROINumber=number, ROIDisplayColor=self._rgb(label))
            if box:
                item.ContourSequence = [*self._contours(voxels[box] == number, box)]
            dataset.ROIContourSequence.append(item)
        return dataset

    def _header(self) -> Any:
        import highdicom as hd
        from pydicom import uid

        source, now = self._sources[self._series.files[0]], datetime.now()
        dataset = hd.SOPClass(
            study_instance_uid=source.StudyInstanceUID,
            sop_class_uid=uid.RTStructureSetStorage,
            modality="RTSTRUCT",
            # With explicit VR, the coordinates of one contour may take only 64 KiB.
            transfer_syntax_uid=uid.ImplicitVRLittleEndian,
            **new_instance(),
        )
        dataset.copy_patient_and_study_information(source)
        images = [*map(self._image, range(len(self._series.files)))]
        series = _item(SeriesInstanceUID=source.SeriesInstanceUID, ContourImageSequence=images)
        study = _item(
            ReferencedSOPClassUID=_STUDY_CLASS,
            ReferencedSOPInstanceUID=source.StudyInstanceUID,
            RTReferencedSeriesSequence=[series],
        )
        frame = {"FrameOfReferenceUID": source.FrameOfReferenceUID}
        attributes = _item(
            **frame,
            PositionReferenceIndicator=source.get("PositionReferenceIndicator"),
            OperatorsName=None,
            StructureSetLabel="medloom",
            StructureSetDate=f"{now:%Y%m%d}",
            StructureSetTime=f"{now:%H%M%S}",
            ApprovalStatus="UNAPPROVED",
            ReferencedFrameOfReferenceSequence=[_item(**frame, RTReferencedStudySequence=[study])],
        )
        dataset.update(attributes)
        return dataset

    def _image(self, index: int) -> Any:
        source = self._sources[self._series.files[index]]
        reference = _item(
            ReferencedSOPClassUID=source.SOPClassUID, ReferencedSOPInstanceUID=source.SOPInstanceUID
        )
        if frame_count(source) > 1:
            reference.ReferencedFrameNumber = self._series.frames[index] + 1
        return reference

    def _contours(self, mask: Array, box: Sequence[slice]) -> Iterator[Any]:
        """`mask` is a structure's part of the (columns, rows, slices) volume, within `box`."""
        series = self._series
        for index, pixels in enumerate(np.moveaxis(mask, 2, 0), start=box[2].start):
            # Planning systems compare a contour with its slice's own plane, not an average one.
            plane = frame_plane(self._sources[series.files[index]], series.frames[index])
            assert plane
            for polygon in outlines(pixels):
                indices = polygon + np.array([box[0].start, box[1].start])
                points = indices @ np.reshape(plane.steps, (2, 3)) + plane.position
                yield _contour(points, self._image(index))


def _contour(points: Array, image: Any) -> Any:
    from pydicom.dataelem import RawDataElement
    from pydicom.tag import Tag

    contour = _item(
        ContourImageSequence=[image],
        ContourGeometricType="CLOSED_PLANAR",
        NumberOfContourPoints=len(points),
    )
    # pydicom would make an object of each of millions of numbers, unless it is given their text.
    value = "\\".join(map("{:.5f}".format, points.ravel().tolist())).encode()
    value += b" " * (len(value) % 2)
    tag = Tag("ContourData")
    contour[tag] = RawDataElement(tag, "DS", len(value), value, 0, True, True)
    contour.set_original_encoding(True, True, "iso8859")
    return contour


def _item(**attributes: Any) -> Any:
    from pydicom import Dataset

    item = Dataset()
    item.update(attributes)
    return item
