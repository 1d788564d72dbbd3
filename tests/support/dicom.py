"""Writes volumes as DICOM files, using only the standard's formulas and pydicom."""

import shutil
import subprocess

import numpy as np
import pydicom
import pytest
from pydicom import uid
from pydicom.dataset import Dataset, FileMetaDataset

LPS = np.diag([-1, -1, 1, 1])


def numbers(values):
    return [f"{value:.9g}" for value in values]


def item(**values):
    dataset = Dataset()
    dataset.update(values)
    return dataset


def image(pixels, **values):
    """Returns a DICOM data set of (rows, columns) or (frames, rows, columns) integers."""
    dataset = item(
        SOPClassUID=uid.MRImageStorage,
        SOPInstanceUID=uid.generate_uid(),
        Modality="MR",
        PatientID="P1",
        StudyInstanceUID="1.2.3",
        SeriesInstanceUID="1.2.3.4",
        FrameOfReferenceUID="1.2.3.5",
    )
    dataset.file_meta = FileMetaDataset()
    dataset.set_pixel_data(np.ascontiguousarray(pixels), "MONOCHROME2", 8 * pixels.itemsize)
    dataset.update(values)
    return dataset


def geometry(affine, index):
    across, down = (LPS @ affine)[:3, :2].T
    lengths = np.linalg.norm([across, down], axis=1)
    return {
        "ImagePositionPatient": numbers((LPS @ affine @ [0, 0, index, 1])[:3]),
        "ImageOrientationPatient": numbers([*across / lengths[0], *down / lengths[1]]),
        "PixelSpacing": numbers(lengths[::-1]),
    }


def save_dicom(path, dataset):
    path.parent.mkdir(parents=True, exist_ok=True)
    dataset.save_as(path, enforce_file_format=True)
    return path


def write_series(folder, voxels, affine, prefix="IM", **values):
    """Writes one file per slice, with shuffled names, and returns the paths in slice order."""
    values = {"SeriesInstanceUID": uid.generate_uid()} | values
    names = np.random.default_rng(0).permutation(voxels.shape[2])
    return [
        save_dicom(
            folder / f"{prefix}{name}",
            image(plane.astype(np.int16), **geometry(affine, index) | values),
        )
        for index, (name, plane) in enumerate(zip(names, voxels.T, strict=True))
    ]


def write_enhanced(path, volumes, affine):
    """Writes one file of shuffled frames, with an intercept per frame and an echo per volume."""
    frames = [
        (echo, index) for echo, volume in enumerate(volumes) for index in range(volume.shape[2])
    ]
    frames = [frames[n] for n in np.random.default_rng(0).permutation(len(frames))]
    pixels = np.stack([volumes[echo].T[index] + index for echo, index in frames])
    dataset = image(pixels.astype(np.int16), SOPClassUID=uid.EnhancedMRImageStorage)
    first = geometry(affine, 0)
    dataset.SharedFunctionalGroupsSequence = [
        item(
            PlaneOrientationSequence=[
                item(ImageOrientationPatient=first["ImageOrientationPatient"])
            ],
            PixelMeasuresSequence=[item(PixelSpacing=first["PixelSpacing"], SliceThickness=9)],
        )
    ]
    dataset.PerFrameFunctionalGroupsSequence = [
        item(
            PlanePositionSequence=[
                item(ImagePositionPatient=geometry(affine, index)["ImagePositionPatient"])
            ],
            PixelValueTransformationSequence=[item(RescaleSlope=1, RescaleIntercept=-index)],
            MREchoSequence=[item(EffectiveEchoTime=10.0 + echo)],
        )
        for echo, index in frames
    ]
    return save_dicom(path, dataset)


def change(path, **values):
    """Sets attributes in a file. A value of None removes the attribute."""
    dataset = pydicom.dcmread(path)
    for keyword, value in values.items():
        if value is None:
            dataset.pop(keyword, None)
        else:
            setattr(dataset, keyword, value)
    dataset.save_as(path)


def write_segmentation(path, files, masks, kind="BINARY"):
    """Writes a DICOM SEG with highdicom, from named (columns, rows, slices) masks."""
    import highdicom as hd
    from pydicom.sr.codedict import codes

    sources = [pydicom.dcmread(file) for file in files]
    for source in sources:
        source.update(dict.fromkeys(["PatientName", "PatientBirthDate", "PatientSex", "StudyID"]))
        source.update(
            dict.fromkeys(["AccessionNumber", "StudyDate", "StudyTime"]) | {"SliceThickness": 1}
        )
    segments = [
        hd.seg.SegmentDescription(number, name, codes.SCT.Tissue, codes.SCT.Tissue, "MANUAL")
        for number, name in enumerate(masks, start=1)
    ]
    stack = np.stack([mask.T for mask in masks.values()], axis=-1)
    path.parent.mkdir(parents=True, exist_ok=True)
    hd.seg.Segmentation(sources, stack, kind, segments, hd.UID(), 9, hd.UID(), 1, *"abcd").save_as(
        path
    )
    return path


def assert_valid(path):
    """Checks a file against its information object definition, with David Clunie's validator."""
    if not shutil.which("dciodvfy"):
        pytest.skip("dciodvfy is not installed; Debian has it in the package dicom3tools")
    report = subprocess.run(["dciodvfy", path], capture_output=True, errors="replace").stderr
    assert "Information Object Not found" not in report
    assert [line for line in report.splitlines() if "Error" in line] == []
