"""Sorting the slices of awkward DICOM series into volumes."""

import shutil
from itertools import product
from pathlib import Path

import nibabel as nib
import numpy as np
import pydicom
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydicom.data import get_testdata_file
from pydicom.fileset import FileSet
from scipy.interpolate import interp1d

import medloom
from medloom.core.errors import UserError
from medloom.data.reading import load_case, load_image
from medloom.io.formats.dicom.headers import Header, Plane
from medloom.io.formats.dicom.series import sort_images
from medloom.io.formats.dicom.spacing import slice_grid
from medloom.io.formats.dicom.stacks import group_stacks

from support.dicom import change, geometry, image, save_dicom, write_enhanced, write_series
from support.geometry import assert_read_as, found_in, only_case
from support.phantoms import MORE_INPUTS, phantom, voxels_of

VOXELS = np.random.default_rng(0).integers(-900, 900, (5, 4, 3)).astype(np.int16)
AFFINE = np.array([[-1, 0, 0, 5], [0, -1.5, 0, 7], [0, 0, 3, -20], [0, 0, 0, 1]])


def headers(depths, thickness=3.0, numbers=None, acquisitions=None, uids=None):
    """Describes axial slices. Their files are needed only if they are unevenly spaced."""
    count = len(depths)
    return [
        Header(
            Path(f"/scan/{index}"),
            "image",
            (uids[index] if uids else "1.2", "1"),
            size=(4, 4),
            planes=(Plane((0, 0, depth), (1, 0, 0, 0, 1, 0)),),
            instance=numbers[index] if numbers else None,
            acquisition=(str(acquisitions[index]) if acquisitions else "", ""),
            thickness_mm=np.broadcast_to(thickness, count)[index],
        )
        for index, depth in enumerate(depths)
    ]


def write_slices(folder, depths, thickness=3, voxels=None, **values):
    """Each of `values` is a list with one entry for each slice."""
    for index, depth in enumerate(depths):
        tags = geometry(np.eye(4), depth) | {key: row[index] for key, row in values.items()}
        tags["SliceThickness"] = float(np.broadcast_to(thickness, len(depths))[index])
        plane = VOXELS[..., 0] + index if voxels is None else voxels[..., index]
        save_dicom(folder / f"{index}.dcm", image(plane.T.astype(np.int16), **tags))
    return folder


def volumes_in(source):
    return [load_case(case).scans[0].volume.voxels[0] for case in found_in(source).cases]


def errors_in(source):
    return " ".join(str(p) for p in found_in(source).problems if p.severity == "error")


def assert_same_volumes(actual, expected):
    assert sorted(v.tolist() for v in actual) == sorted(v.tolist() for v in expected)


@pytest.mark.parametrize("start", [128, 132])
def test_a_file_that_begins_with_its_prefix_or_meta_information_is_read(tmp_path, start):
    for file in write_series(tmp_path, VOXELS, AFFINE):
        file.write_bytes(file.read_bytes()[start:])
    assert_read_as(tmp_path, VOXELS, AFFINE)


def test_three_attributes_and_the_instance_numbers_sort_one_series(tmp_path):
    expected = []
    for number, (echo, part, repeat) in enumerate(product((1, 2), "MP", (0, 1))):
        expected.append(volume := VOXELS + number)
        volume[..., 0] = 0  # a blank slice is no duplicate
        values = {"EchoNumbers": echo, "ImageType": ["ORIGINAL", "PRIMARY", part]}
        files = write_series(tmp_path, volume, AFFINE, f"{-number}_", SeriesInstanceUID="1.2")
        for index, file in enumerate(files):
            change(file, InstanceNumber=2 * index + repeat, **values)
    assert_same_volumes(volumes_in(tmp_path), expected)

    files[1].unlink()
    assert "2 different images at one position" in errors_in(tmp_path)


@pytest.mark.parametrize(
    ("group", "creator", "element"),
    [(0x0019, "SIEMENS MR HEADER", 0x0C), (0x0043, "GEMS_PARM_01", 0x39)],
)
def test_a_private_b_value_sorts_slices_that_have_no_numbers(tmp_path, group, creator, element):
    for b in (0, 800):
        for file in write_series(tmp_path, VOXELS + b, AFFINE, f"{b}_", SeriesInstanceUID="1.2"):
            dataset = pydicom.dcmread(file)
            dataset.private_block(group, creator, create=True).add_new(element, "IS", b)
            dataset.save_as(file)
    np.testing.assert_array_equal(volumes_in(tmp_path), [VOXELS, VOXELS + 800])
    assert "b-value is 800" in found_in(tmp_path).cases[1].series[0].warnings[0]


@pytest.mark.parametrize(
    ("thickness", "tags", "slices"),
    [
        (4, {"acquisitions": [1, 2] * 4}, [4, 4]),  # two phases, half a slice apart
        (4, {"numbers": [1, 5, 2, 6, 3, 7, 4, 8]}, [4, 4]),
        (2, {"acquisitions": [1, 2] * 4}, [8]),  # two packages
        (2, {"numbers": [1, 5, 2, 6, 3, 7, 4, 8]}, [8]),
        (4, {"acquisitions": [1] * 4 + [2] * 4}, [8]),  # overlapping slices, in two slabs
        (4, {"acquisitions": range(8), "numbers": range(8, 0, -1)}, [8]),
    ],
)
def test_interleaved_acquisitions_are_one_volume_only_if_each_has_gaps(thickness, tags, slices):
    result = sort_images(headers(range(0, 16, 2), thickness, **tags))
    assert [len(series.files) for series in result.series] == slices


def test_two_packages_that_lack_a_slice_are_not_taken_for_two_volumes(tmp_path):
    write_slices(tmp_path, [0, 3, 6, 9, 12, 18], AcquisitionNumber=[1, 2, 1, 2, 1, 1])
    assert "gap of 6 mm" in errors_in(tmp_path)


def test_slices_with_a_uid_each_are_a_volume_only_if_they_are_regular():
    def shapes(depths):
        result = sort_images(headers(depths, uids=[f"1.{n}" for n in range(len(depths))]))
        return [len(series.files) for series in result.series]

    assert shapes([0, 3, 6, 9]) == [4]
    assert shapes([0, 3, 11, 30]) == [1] * 4


@settings(max_examples=60, derandomize=True, deadline=None)
@given(
    zones=st.lists(
        st.tuples(st.sampled_from([0.625, 1, 2.5, 5]), st.integers(3, 5)),
        min_size=2,
        max_size=3,
        unique_by=lambda zone: zone[0],
    ),
    data=st.data(),
)
def test_any_change_of_spacing_is_accepted_and_any_missing_slice_is_an_error(zones, data):
    thickness = np.concatenate([[mm] * count for mm, count in zones])
    depths, numbers = np.cumsum(thickness) - thickness / 2, range(1, len(thickness) + 1)
    [stack] = group_stacks(headers(depths, thickness, numbers))

    grid = slice_grid(stack)

    assert grid.step[2] == pytest.approx(thickness.min(), rel=0.1)
    assert depths[0] + grid.step[2] * np.array(grid.indices) == pytest.approx(depths, abs=1e-3)
    del stack[data.draw(st.integers(1, len(stack) - 2))]
    with pytest.raises(UserError, match="a slice is missing"):
        slice_grid(stack)


def test_unevenly_spaced_slices_are_interpolated_linearly(tmp_path):
    depths, thickness = [0, 1, 2, 4.25, 7.75, 11.25], [1, 1, 1, 3.5, 3.5, 3.5]
    voxels = np.random.default_rng(0).integers(-900, 900, (3, 2, 6))
    loaded = only_case(write_slices(tmp_path, depths, thickness, voxels))
    np.testing.assert_allclose(loaded.image.affine, np.diag([1, 1, 11.25 / 11, 1]), atol=1e-5)
    expected = interp1d(depths, voxels)(np.linspace(0, 11.25, 12))
    np.testing.assert_allclose(loaded.image.voxels[0], expected, atol=0.2)


def test_losing_every_other_slice_is_not_a_change_of_spacing(tmp_path):
    write_slices(tmp_path, [0, 3, 6, 9, 15, 21, 27])
    assert "gap of 6 mm" in errors_in(tmp_path)


def test_the_mask_of_an_unevenly_spaced_series_lies_on_the_scan(segmenter, tmp_path):
    scan, truth, affine = phantom(0)
    files = write_series(tmp_path / "a", scan, affine, SliceThickness=2.5)
    for index in (5, 7):
        files[index].unlink()
        change(files[index + 1], SliceThickness=5)
    for file in files[9:]:
        file.unlink()

    mask = nib.load(medloom.predict(segmenter, tmp_path / "a", tmp_path / "out").masks["a"])

    np.testing.assert_allclose(mask.affine, affine, atol=1e-4)
    found, wanted = mask.get_fdata() == 1, truth[..., :9] == 1
    assert 2 * (found & wanted).sum() / (found.sum() + wanted.sum()) > 0.7
    with pytest.raises(UserError, match=r"unevenly spaced.*--format"):
        medloom.predict(segmenter, tmp_path / "a", tmp_path / "seg", format="dicom-seg")


@pytest.mark.parametrize("name", ["dicom-mosaic", "dicom-grid"])
def test_a_mosaic_is_refused_when_it_is_named_as_a_file(name):
    path = MORE_INPUTS / name / "b" / "IM1.dcm"
    assert "mosaic" in errors_in(path)
    with pytest.raises(UserError, match="mosaic"):
        load_image(path)


def test_a_series_description_does_not_make_a_mosaic(tmp_path):
    write_series(tmp_path, VOXELS, AFFINE, SeriesDescription="HRCT mosaic attenuation")
    assert_read_as(tmp_path, VOXELS, AFFINE)


def test_a_named_file_gives_each_of_its_volumes_even_by_dimension_indices_alone(tmp_path):
    expected = [VOXELS, VOXELS[::-1], VOXELS + 5]
    path = write_enhanced(tmp_path / "a.dcm", expected, AFFINE)
    np.testing.assert_array_equal(volumes_in(path), expected)

    dataset = pydicom.dcmread(path)
    for groups in dataset.PerFrameFunctionalGroupsSequence:
        content = pydicom.Dataset()
        content.DimensionIndexValues = [1, int(groups.MREchoSequence[0].EffectiveEchoTime)]
        groups.FrameContentSequence = [content]
        del groups.MREchoSequence
    dataset.save_as(path)
    np.testing.assert_array_equal(volumes_in(path), expected)


def test_each_volume_of_a_named_file_gets_its_own_mask(segmenter, tmp_path):
    scan, _, affine = phantom(0)
    path = write_enhanced(tmp_path / "a.dcm", [scan, scan[::-1]], affine)
    masks = medloom.predict(segmenter, path, tmp_path / "out").masks
    first, second = (np.nonzero(voxels_of(mask) == 1)[0].mean() for mask in masks.values())
    assert first < 10 < second


def test_a_dicomdir_gives_the_scans_that_it_lists(tmp_path):
    disc = Path(get_testdata_file("DICOMDIR", download=False))
    listed = {Path(entry.path).relative_to(disc.parent) for entry in FileSet(disc)}
    for file in {*listed, Path("DICOMDIR")}:  # in lower case, as Linux shows a disc
        (copy := tmp_path / str(file).lower()).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(disc.parent / file, copy)
    expected = [case.scan_key for case in found_in(tmp_path).cases]
    write_series(tmp_path / "unlisted", VOXELS, AFFINE)

    assert [case.scan_key for case in found_in(tmp_path / "dicomdir").cases] == expected != []

    (tmp_path / str(min(listed)).lower()).unlink()
    assert "1 file that cannot be found" in str(found_in(tmp_path / "dicomdir").problems)
