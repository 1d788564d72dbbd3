"""Reading and writing DICOM SEG. dcmqi, which is built on DCMTK, reads the written files back."""

import json
import struct
import subprocess
import sysconfig
import zlib
from itertools import groupby
from pathlib import Path

import nibabel as nib
import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from hypothesis import given, settings
from pydicom import uid

import medloom
from medloom.io.formats.dicom.segmentation import SegmentationWriter

from support.commands import run
from support.dicom import (
    assert_valid,
    change,
    image,
    save_dicom,
    write_enhanced,
    write_segmentation,
    write_series,
)
from support.geometry import affines, found_in, only_case
from support.phantoms import TINY, phantom, save, voxels_of
from support.pictures import outline, write_table

SCAN, MASK, AFFINE = phantom(99)
BOXES = {"left box": MASK == 1, "right box": MASK == 2}


def read_with_dcmqi(path, like):
    """Returns the segment numbers on the grid of the nibabel image `like`, and their names."""
    out = path.with_suffix("")
    out.mkdir(exist_ok=True)
    program = Path(sysconfig.get_path("scripts")) / "segimage2itkimage"
    args = ["--inputDICOM", path, "--outputDirectory", out, "--outputType", "nii"]
    subprocess.run([program, *args], check=True, capture_output=True)
    numbers = np.zeros(like.shape, int)
    for part in map(nib.load, out.glob("*.nii.gz")):
        foreground = np.argwhere(values := np.asarray(part.dataobj))
        indices = nib.affines.apply_affine(np.linalg.inv(like.affine) @ part.affine, foreground)
        np.testing.assert_allclose(indices, np.rint(indices).clip(0), atol=0.02)
        numbers[*np.rint(indices).astype(int).T] = values[*foreground.T]
    segments = json.loads((out / "meta.json").read_text())["segmentAttributes"]
    return numbers, [segment["SegmentLabel"] for layer in segments for segment in layer]


@pytest.mark.parametrize("enhanced", [False, True])
@given(affine=affines())
@settings(max_examples=6)
def test_a_written_seg_is_aligned_with_its_series(tmp_path_factory, enhanced, affine):
    folder = tmp_path_factory.mktemp("seg")
    if enhanced:
        write_enhanced(folder / "a.dcm", [MASK], affine)
    else:
        write_series(folder / "a", MASK, affine)
    [case], stored = found_in(folder).cases, only_case(folder).scans[0].volume
    SegmentationWriter(case.series[0]).write(
        folder / "b.dcm", stored.voxels[0].astype(int), [*BOXES]
    )

    loaded = only_case(folder)
    np.testing.assert_array_equal(loaded.mask, loaded.image.voxels[0])
    numbers, names = read_with_dcmqi(folder / "b.dcm", nib.Nifti1Image(MASK, affine))
    np.testing.assert_array_equal(numbers, MASK)
    assert names == [*BOXES]


def test_a_predicted_seg_references_each_slice_and_scores_like_the_nifti(
    segmenter, tmp_path, capsys
):
    files = write_series(
        tmp_path / "data" / "a",
        SCAN,
        AFFINE,
        PatientName="Müller^Jörg",
        SpecificCharacterSet="ISO_IR 100",
    )
    save(tmp_path / "data" / "a_seg.nii", MASK, AFFINE)
    (tmp_path / "data" / "labels.json").write_text('{"1": "left box", "2": "right box"}')
    args = ("predict", segmenter, tmp_path / "data", "--separate", "--probabilities", "--out")
    for name in ("nifti", "dicom-seg"):
        outcome = run(capsys, *args, tmp_path / name, "--format", name)
        assert outcome.status == 0 and "warning" not in outcome.err

    written, sources = pydicom.dcmread(tmp_path / "dicom-seg/a.dcm"), [*map(pydicom.dcmread, files)]
    for keyword in ("PatientName", "PatientID", "StudyInstanceUID", "FrameOfReferenceUID"):
        assert written.get(keyword) == sources[0].get(keyword)
    assert written.ReferencedSeriesSequence[0].SeriesInstanceUID == sources[0].SeriesInstanceUID
    positions = {dataset.SOPInstanceUID: dataset.ImagePositionPatient for dataset in sources}
    for frame in written.PerFrameFunctionalGroupsSequence:
        source = frame.DerivationImageSequence[0].SourceImageSequence[0].ReferencedSOPInstanceUID
        assert frame.PlanePositionSequence[0].ImagePositionPatient == positions[source]
    assert (
        pydicom.dcmread(tmp_path / "dicom-seg/a/left box.probability.dcm").SegmentationType
        == "FRACTIONAL"
    )
    first, second = (
        medloom.evaluate(predictions=tmp_path / name, data=tmp_path / "data").metrics
        for name in ("nifti", "dicom-seg")
    )
    assert first == second and first["dice"] > 0.8


def test_an_empty_mask_and_any_label_can_be_written(tmp_path):
    write_series(tmp_path / "a", SCAN, AFFINE)
    labels = ["œdème\\" + "x" * 80, "=1+1"]
    SegmentationWriter(found_in(tmp_path).cases[0].series[0]).write(
        tmp_path / "b.dcm", 0 * MASK, labels
    )
    assert medloom.inspect(tmp_path).labels == {"=1+1": 0, "œdème/" + "x" * 56: 0}


def test_predict_writes_a_seg_for_an_x_ray(image_segmenter, tmp_path):
    pixels, _ = outline(99)
    scan = save_dicom(
        tmp_path / "a.dcm",
        image(
            pixels[..., 0],
            Modality="DX",
            SOPClassUID=pydicom.uid.DigitalXRayImageStorageForPresentation,
        ),
    )
    change(scan, FrameOfReferenceUID=None)
    medloom.predict(image_segmenter, scan, tmp_path / "out", format="dicom-seg")
    expected = medloom.load(image_segmenter).predict(scan)
    frames = pydicom.dcmread(tmp_path / "out" / "a.dcm").pixel_array.reshape(-1, *expected.shape)
    np.testing.assert_array_equal(frames.any(0), expected > 0)
    assert expected.any()


def test_a_nifti_scan_gets_no_seg_and_does_not_block_dicom_series(segmenter, tmp_path):
    write_series(tmp_path / "in" / "a", SCAN, AFFINE)
    save(tmp_path / "in" / "b.nii", SCAN, AFFINE)
    with pytest.raises(medloom.UserError, match=r"(?s)b\.nii is not DICOM.*Wrote 1 mask"):
        medloom.predict(segmenter, tmp_path / "in", tmp_path / "out", format="dicom-seg")
    with pytest.raises(medloom.UserError, match="Did you mean dicom-seg"):
        medloom.predict(segmenter, tmp_path / "in", tmp_path / "out", format="dicomseg")


@pytest.mark.parametrize("kind", ["BINARY", "FRACTIONAL", "LABELMAP"])
def test_a_seg_is_matched_to_its_series_among_others(tmp_path, kind):
    write_series(tmp_path / "export" / "a", SCAN + 1, AFFINE)
    files = write_series(tmp_path / "export" / "b", SCAN, AFFINE)
    masks = {name: box * 0.7 + 0.1 if kind == "FRACTIONAL" else box for name, box in BOXES.items()}
    seg_path = write_segmentation(tmp_path / "export" / "c" / "1", files, masks, kind)
    save(
        tmp_path / "b.nii",
        SCAN[::-1],
        AFFINE @ nib.orientations.inv_ornt_aff([[0, -1], [1, 1], [2, 1]], SCAN.shape),
    )

    assert [case.mask for case in found_in(tmp_path / "export").cases] == [None, seg_path]
    for scan in ("export/b", "b.nii"):
        table = write_table(tmp_path / "t.csv", "image,mask", f"{scan},export/c/1")
        np.testing.assert_array_equal(only_case(table).mask, MASK)
        assert medloom.inspect(table).labels == dict.fromkeys(BOXES, 1)


def test_a_misaligned_seg_or_two_segs_of_one_series_are_reported(tmp_path):
    files = write_series(tmp_path / "a", SCAN, AFFINE)
    for name in "bc":
        write_segmentation(tmp_path / f"{name}.dcm", files, BOXES)
    assert "both mark" in medloom.inspect(tmp_path).problems[0]["message"]
    assert found_in(tmp_path).cases[0].mask is None

    for shift, cause in ((0.5, "off its scan"), (100, "outside its scan")):
        save(tmp_path / "moved.nii", SCAN, AFFINE + shift * np.eye(4, k=3))
        table = write_table(tmp_path / "t.csv", "image,mask", "moved.nii,b.dcm")
        assert cause in medloom.inspect(table).problems[0]["message"]


@pytest.mark.slow
def test_the_real_series_gives_the_same_mask_as_dicom_nifti_and_seg(real_data, tmp_path):
    series = real_data / "abdomen" / "dicom" / "series"
    files = sorted(series.iterdir(), key=lambda path: pydicom.dcmread(path).ImagePositionPatient[2])
    sitk.WriteImage(sitk.DICOMOrient(sitk.ReadImage(files), "RAI"), tmp_path / "converted.nii")
    settings = TINY["segment-small"] | {"crop": [32, 32, 8], "preparation.spacing_mm": [6, 6, 4]}
    model = medloom.train(
        "segment-small", series.parent, tmp_path / "run", steps=60, set=settings
    ).run

    masks = medloom.predict(model, [series, tmp_path / "converted.nii"], tmp_path / "nifti").masks
    medloom.predict(model, series, tmp_path / "seg", format="dicom-seg")

    direct, converted = (nib.as_closest_canonical(nib.load(path)) for path in masks.values())
    np.testing.assert_allclose(direct.affine, converted.affine, atol=1e-3)
    np.testing.assert_array_equal(direct.dataobj, converted.dataobj)
    numbers, _ = read_with_dcmqi(tmp_path / "seg" / "series.dcm", nib.load(masks["converted"]))
    values = np.array([0, *medloom.load(model).labels])
    np.testing.assert_array_equal(values[numbers], voxels_of(masks["converted"]))
    assert np.count_nonzero(numbers) > 10_000


def test_a_seg_of_a_missing_series_is_not_matched_to_another_series(tmp_path):
    write_series(tmp_path / "p" / "venous", SCAN, AFFINE)
    write_segmentation(
        tmp_path / "p" / "seg.dcm", write_series(tmp_path / "arterial", SCAN, AFFINE), BOXES
    )
    assert found_in(tmp_path / "p").cases[0].mask is None


def test_a_slightly_displaced_thick_slice_keeps_its_segmentation(tmp_path):
    files = write_series(tmp_path / "a", SCAN, np.diag([0.4, 0.4, 5, 1]))
    change(files[3], ImagePositionPatient=[0, 0, 15.15])
    write_segmentation(tmp_path / "b.dcm", files, BOXES)
    np.testing.assert_array_equal(only_case(tmp_path).mask, MASK)


@pytest.mark.parametrize("source", ["series", "enhanced", "x-ray", "slice"])
def test_every_kind_of_written_seg_is_valid_and_has_colours(tmp_path, source):
    if source == "series":
        write_series(tmp_path / "a", SCAN, AFFINE)
    elif source == "enhanced":
        write_enhanced(tmp_path / "a.dcm", [SCAN], AFFINE)
    elif source == "slice":
        write_series(tmp_path / "a", SCAN[..., :1], AFFINE)
    else:
        x_ray = {"Modality": "DX", "SOPClassUID": uid.DigitalXRayImageStorageForPresentation}
        change(save_dicom(tmp_path / "a.dcm", image(MASK.T[4], **x_ray)), FrameOfReferenceUID=None)
    [series] = found_in(tmp_path).cases[0].series
    writer = SegmentationWriter(series, {"white": "#ffffff", "black": "#000000"})
    mask = MASK if series.affine else MASK[..., 4:5]
    writer.write(tmp_path / "binary.dcm", mask, ["white", "black"])
    writer.write(tmp_path / "fractional.dcm", mask / 2, ["œdème" * 20])

    segments = pydicom.dcmread(tmp_path / "binary.dcm").SegmentSequence
    lightness = [segment.RecommendedDisplayCIELabValue[0] / 0xFFFF for segment in segments]
    assert lightness == pytest.approx([1, 0], abs=0.01)
    assert_valid(tmp_path / "binary.dcm")
    assert_valid(tmp_path / "fractional.dcm")


def run_lengths(content):
    """Encodes a frame in RLE (PS3.5 G), with a run for each repeated byte."""
    runs = [(value, len([*run])) for value, run in groupby(content)]
    counts = [(value, min(128, n - start)) for value, n in runs for start in range(0, n, 128)]
    segment = b"".join(bytes([(1 - count) % 256, value]) for value, count in counts)
    return struct.pack("<16I", 1, 64, *[0] * 14) + segment


def packed(frame):
    return np.packbits(frame, bitorder="little").tobytes()


@pytest.mark.parametrize(
    ("syntax", "encode"),
    [
        (uid.RLELossless, lambda frame: run_lengths(packed(frame))),
        (uid.RLELossless, lambda frame: run_lengths(frame.tobytes())),
        ("1.2.840.10008.1.2.8.1", lambda frame: zlib.compress(packed(frame), wbits=-15)),
        (uid.DeflatedExplicitVRLittleEndian, None),
    ],
)
def test_a_compressed_binary_seg_is_read(tmp_path, syntax, encode):
    mask = MASK[:23, :17]  # a frame is not a whole number of bytes
    files = write_series(tmp_path / "a", SCAN[:23, :17], AFFINE)
    path = write_segmentation(tmp_path / "b.dcm", files, {"a": mask == 1, "b": mask == 2})
    dataset = pydicom.dcmread(path)
    if encode:
        bits = np.unpackbits(np.frombuffer(dataset.PixelData, np.uint8), bitorder="little")
        frames = bits[: dataset.NumberOfFrames * 23 * 17].reshape(-1, 23 * 17)
        dataset.PixelData = pydicom.encaps.encapsulate([*map(encode, frames)])
        dataset["PixelData"].is_undefined_length = True
    dataset.file_meta.TransferSyntaxUID = syntax
    pydicom.dcmwrite(path, dataset, implicit_vr=False, little_endian=True, force_encoding=True)
    np.testing.assert_array_equal(only_case(tmp_path).mask, mask)
