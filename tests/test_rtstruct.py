"""Reading and writing RTSTRUCT. Matplotlib's point-in-polygon test is the independent answer."""

import nibabel as nib
import numpy as np
import pydicom
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from matplotlib.path import Path as Polygon
from scipy import ndimage

import medloom
from medloom.io.formats.dicom.structure_set import StructureSetWriter
from medloom.io.formats.polygons import fill, fill_with_boundary, outlines

from support.commands import run
from support.dicom import (
    LPS,
    assert_valid,
    change,
    item,
    save_dicom,
    write_enhanced,
    write_segmentation,
    write_series,
)
from support.geometry import affines, found_in, only_case
from support.phantoms import phantom, save
from support.pictures import write_table

SCAN, MASK, AFFINE = phantom(99)
SEEDS = st.integers(0, 2**32).map(np.random.default_rng)


def times_inside(polygons, shape):
    """Counts the polygons around each pixel's centre."""
    centres = np.indices(shape).reshape(2, -1).T
    counts = sum(Polygon(polygon).contains_points(centres) for polygon in polygons)
    return (counts + np.zeros(len(centres), int)).reshape(shape)


def rasterised(path, shape, affine):
    """Returns the label map of a structure set, in which no contour may lie inside another."""
    numbers = np.zeros(shape, int)
    for structure in pydicom.dcmread(path).ROIContourSequence:
        for contour in structure.get("ContourSequence", []):
            points = np.reshape(contour.ContourData, (contour.NumberOfContourPoints, 3))
            indices = nib.affines.apply_affine(np.linalg.inv(LPS @ affine), points)
            np.testing.assert_allclose(indices[:, 2], index := round(indices[0, 2]), atol=1e-3)
            inside = times_inside([indices[:, :2]], shape[:2])
            numbers[..., index] += inside * structure.ReferencedROINumber
    return numbers


def box(x, y, z):
    """Returns a contour in voxel indices around the voxels x[0]..x[1] and y[0]..y[1]."""
    (left, right), (top, bottom) = np.add([x, y], [-0.4, 0.4])
    return [(left, top, z), (right, top, z), (right, bottom, z), (left, bottom, z)]


def write_contours(path, structures, series=None, affine=AFFINE):
    dataset = item(
        SOPClassUID=pydicom.uid.RTStructureSetStorage,
        SOPInstanceUID=pydicom.uid.generate_uid(),
        Modality="RTSTRUCT",
    )
    dataset.file_meta = pydicom.dataset.FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = pydicom.uid.ExplicitVRLittleEndian
    frame = item(FrameOfReferenceUID="1.2.3.5")
    if series:
        reference = item(SeriesInstanceUID=pydicom.dcmread(series[0]).SeriesInstanceUID)
        frame.RTReferencedStudySequence = [item(RTReferencedSeriesSequence=[reference])]
    dataset.ReferencedFrameOfReferenceSequence = [frame]
    dataset.StructureSetROISequence, dataset.ROIContourSequence = [], []
    for number, (name, contours) in enumerate(structures.items(), start=5):
        points = (nib.affines.apply_affine(LPS @ affine, contour) for contour in contours)
        items = [
            item(ContourGeometricType="CLOSED_PLANAR", ContourData=[*contour.round(3).ravel()])
            for contour in points
        ]
        dataset.StructureSetROISequence.append(item(ROINumber=number, ROIName=name))
        dataset.ROIContourSequence.insert(
            0, item(ReferencedROINumber=number, ContourSequence=items)
        )
    return save_dicom(path, dataset)


@given(SEEDS)
def test_filling_matches_a_point_in_polygon_test(rng):
    polygons = [rng.uniform(-4, 16, (rng.integers(3, 9), 2)) for _ in range(3)]
    np.testing.assert_array_equal(fill(polygons, (13, 9)), times_inside(polygons, (13, 9)) % 2)


@given(SEEDS)
@settings(max_examples=60)
def test_outlines_give_the_mask_back_however_a_reader_fills_them(rng):
    mask = rng.random((14, 11)) < rng.uniform(0.3, 0.95)
    polygons = outlines(mask)
    assert len(polygons) == ndimage.label(mask)[1]
    np.testing.assert_array_equal(times_inside(polygons, mask.shape), mask)
    np.testing.assert_array_equal(fill(polygons, mask.shape), mask)
    np.testing.assert_array_equal(fill_with_boundary(polygons, mask.shape), mask)


@pytest.mark.parametrize("enhanced", [False, True])
@given(affine=affines(), rng=SEEDS)
@settings(max_examples=2)
def test_a_written_structure_set_gives_its_mask_back(tmp_path_factory, enhanced, affine, rng):
    folder = tmp_path_factory.mktemp("rtstruct")
    mask = rng.choice(3, (9, 7, 3), p=[0.15, 0.75, 0.1])
    if enhanced:
        write_enhanced(folder / "a.dcm", [mask], affine)
    else:
        write_series(folder / "a", mask, affine)
    [case], stored = found_in(folder).cases, only_case(folder).scans[0].volume
    writer = StructureSetWriter(case.series[0])
    writer.write(folder / "b.dcm", stored.voxels[0].astype(int), ["a", "b", "empty"])

    np.testing.assert_array_equal(rasterised(folder / "b.dcm", mask.shape, affine), mask)
    loaded = only_case(folder)
    np.testing.assert_array_equal(loaded.mask, loaded.image.voxels[0])


def test_a_predicted_structure_set_holds_the_mask_and_scores_like_it(segmenter, tmp_path, capsys):
    data, name = tmp_path / "data", {"PatientName": "Müller", "SpecificCharacterSet": "ISO_IR 100"}
    files = write_series(data / "a", SCAN, AFFINE, **name)
    save(data / "a_seg.nii", MASK, AFFINE)
    (data / "labels.json").write_text('{"1": "left box", "2": "right box"}')
    for name in ("nifti", "rtstruct"):
        args = ("--out", tmp_path / name, "--format", name, "--separate")
        assert run(capsys, "predict", segmenter, data, *args).status == 0

    expected, path = nib.load(tmp_path / "nifti/a.nii.gz"), tmp_path / "rtstruct/a.dcm"
    np.testing.assert_array_equal(rasterised(path, MASK.shape, expected.affine), expected.dataobj)
    written = pydicom.dcmread(path)
    assert written.PatientName == "Müller"
    assert [roi.ROIName for roi in written.StructureSetROISequence] == ["left box", "right box"]
    right = pydicom.dcmread(tmp_path / "rtstruct/a/right box.dcm").ROIContourSequence[0]
    colours = [roi.ROIDisplayColor for roi in written.ROIContourSequence]
    assert colours[0] != colours[1] == right.ROIDisplayColor
    heights = {d.SOPInstanceUID: d.ImagePositionPatient[2] for d in map(pydicom.dcmread, files)}
    for contour in right.ContourSequence:
        source = contour.ContourImageSequence[0].ReferencedSOPInstanceUID
        assert {*contour.ContourData[2::3]} == {heights[source]}
    first, second = (
        medloom.evaluate(predictions=tmp_path / name, data=data).metrics
        for name in ("nifti", "rtstruct")
    )
    assert first == second and first["dice"] > 0.8
    with pytest.raises(medloom.UserError, match="cannot hold --probabilities"):
        medloom.predict(segmenter, data, tmp_path / "p", format="rtstruct", probabilities=True)


@pytest.mark.filterwarnings("ignore:The value length")
@pytest.mark.parametrize("enhanced", [False, True])
def test_a_written_structure_set_is_valid(tmp_path, enhanced):
    if enhanced:
        write_enhanced(tmp_path / "a.dcm", [SCAN], AFFINE)
    else:
        write_series(tmp_path / "a", SCAN, AFFINE, StudyID="too long for a study ID")
    writer = StructureSetWriter(found_in(tmp_path).cases[0].series[0])
    writer.write(tmp_path / "b.dcm", MASK, ["œdème" * 20, "right box", "empty"])
    assert_valid(tmp_path / "b.dcm")


def test_contours_mask_a_scan_of_any_format_and_axis_order_from_a_table(tmp_path):
    write_series(tmp_path / "series", SCAN, AFFINE)
    save(tmp_path / "a.nii", SCAN.transpose(2, 0, 1), AFFINE[:, [2, 0, 1, 3]])
    ring = [box((2, 30), (3, 9), 4), box((5, 6), (5, 7), 4), box((2, 3), (3, 3), 6)]
    traced = [[(1, 1, 2), (4, 4, 2), (1, 4, 2)]]
    write_contours(tmp_path / "rs.dcm", {"ring": ring, "traced": traced, "undrawn": []})
    expected = np.zeros(SCAN.shape)
    expected[2:, 3:10, 4], expected[5:7, 5:8, 4], expected[2:4, 3, 6] = 1, 0, 1
    expected[1:5, 1:5, 2] = 2 * np.triu(np.ones((4, 4)))
    for scan in ("series", "a.nii"):
        table = write_table(tmp_path / "t.csv", "image,mask", f"{scan},rs.dcm")
        np.testing.assert_array_equal(only_case(table).mask, expected)
    assert medloom.inspect(table).labels == {"ring": 1, "traced": 1}


@pytest.mark.parametrize(("step", "slices"), [(0.4, [2, 3]), (2.2, [1, 2, 3, 4, 5, 6, 7])])
def test_contours_of_another_slice_spacing_leave_no_gaps_and_do_not_cancel(tmp_path, step, slices):
    files = write_series(tmp_path / "a", SCAN, AFFINE)
    contours = [box((2, 5), (3, 4), 2 + step * n) for n in range(3)]
    write_contours(tmp_path / "rs.dcm", {"a": contours}, files)
    loaded, expected = only_case(tmp_path), np.zeros(SCAN.shape)
    expected[2:6, 3:5, slices] = 1
    np.testing.assert_array_equal(loaded.mask, expected)
    assert "between the slices" in loaded.warnings[0].message


def test_masks_of_unevenly_spaced_slices_fill_the_resampled_ones(tmp_path):
    files = write_series(tmp_path / "a", SCAN[..., :7], np.eye(4))
    heights = [0, 1, 2, 3, 6, 9, 12]
    for number, (file, z) in enumerate(zip(files, heights, strict=True)):
        change(file, ImagePositionPatient=[0, 0, z], InstanceNumber=number + 1)
    contours = {"a": [box((2, 5), (3, 4), z) for z in (3, 6)]}
    write_contours(tmp_path / "b.dcm", contours, files, np.eye(4))
    expected = np.zeros((*SCAN.shape[:2], 13), np.uint8)
    expected[2:6, 3:5, 3:8] = 1
    np.testing.assert_array_equal(only_case(tmp_path).mask, expected)

    [series] = found_in(tmp_path).cases[0].series
    stored = only_case(tmp_path).in_original_orientation(expected)
    StructureSetWriter(series).write(tmp_path / "b.dcm", stored, ["a"])
    np.testing.assert_array_equal(only_case(tmp_path).mask, expected)
    write_segmentation(tmp_path / "b.dcm", files, {"a": expected[..., heights]})
    np.testing.assert_array_equal(only_case(tmp_path).mask, expected)


def test_contours_that_name_no_series_mask_the_one_in_their_frame_of_reference(tmp_path):
    write_series(tmp_path / "a", SCAN, AFFINE, FrameOfReferenceUID="1.2.9")
    write_series(tmp_path / "b", SCAN + 1, AFFINE)
    path = write_contours(tmp_path / "rs.dcm", {"a": [box((2, 5), (3, 4), 1)]})
    assert [case.mask for case in found_in(tmp_path).cases] == [None, path]


@pytest.mark.parametrize(
    ("contours", "severity", "cause"),
    [
        ([[(1, 1, 1), (9, 1, 4), (9, 9, 7), (1, 9, 4)]], "error", "not parallel"),
        ([box((2, 5), (3, 4), 40)], "error", "all its contours outside"),
        ([box((2, 5), (3, 4), z) for z in (1, 40)], "warning", "contours of GTV outside"),
        ([], "warning", "no closed contour"),
    ],
)
def test_contours_that_do_not_fit_the_scan_are_reported(tmp_path, contours, severity, cause):
    files = write_series(tmp_path / "a", SCAN, AFFINE)
    write_contours(tmp_path / "rs.dcm", {"GTV": contours}, files)
    [problem] = medloom.inspect(tmp_path).problems
    assert problem["severity"] == severity and cause in problem["message"]


def test_another_tools_structure_sets_are_found_by_series_and_an_omission_is_a_miss(tmp_path):
    structures = {"a": [box((2, 5), (3, 4), 1)], "b": [box((8, 9), (3, 4), 2)]}
    for number, found in enumerate([structures, {"a": structures["a"]}]):
        files = write_series(tmp_path / "data" / f"s{number}", SCAN + number, AFFINE)
        write_contours(files[0].with_name("rs.dcm"), structures, files)
        write_contours(tmp_path / "tool" / f"RS.{7 - number}.dcm", found, files)
    labels = medloom.evaluate(predictions=tmp_path / "tool", data=tmp_path / "data").labels
    assert {name: scores["dice"] for name, scores in labels.items()} == {"a": 1, "b": 0.5}


@pytest.mark.slow
def test_real_contours_match_their_published_masks(real_data):
    folder = real_data / "radiotherapy"
    result = medloom.evaluate(predictions=folder / "reference", data=folder / "dicom")
    assert [scores["dice"] > 0.98 for scores in result.labels.values()] == [True, True]
