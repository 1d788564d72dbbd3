"""Reading DICOM as hospitals export it."""

import shutil
from pathlib import Path

import imagecodecs
import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from pydicom import uid
from pydicom.data import get_testdata_file
from pydicom.encaps import encapsulate

import medloom
from medloom.data.reading import load_image
from medloom.io.formats.images import read_2d_image

from support.dicom import change, geometry, image, save_dicom, write_enhanced, write_series
from support.geometry import assert_read_as, found_in, only_case
from support.phantoms import phantom, save, voxels_of
from support.pictures import save_picture, write_table

VOXELS = np.random.default_rng(0).integers(-900, 900, (9, 7, 5)).astype(np.int16)
AFFINE = np.array([[-1, 0, 0, 5], [0, -1.5, 0, 7], [0, 0, 3, -20], [0, 0, 0, 1]])


def messages(source, severity):
    problems = medloom.inspect(source).problems
    return " ".join(problem["message"] for problem in problems if problem["severity"] == severity)


def test_slope_and_intercept_are_applied_per_slice(tmp_path):
    for index, file in enumerate(write_series(tmp_path, VOXELS, AFFINE, Modality="PT")):
        change(file, RescaleSlope=0.5 + index, RescaleIntercept=-index)
    assert_read_as(tmp_path, VOXELS * (0.5 + np.arange(5)) - np.arange(5), AFFINE)
    assert found_in(tmp_path).cases[0].modalities == ("pet",)


def test_gantry_tilt_is_kept_as_a_shear(tmp_path):
    tilted = AFFINE + np.diag([1.0, 0, 0], k=1)[[1, 0, 2, 3]][:, [0, 2, 1, 3]]
    write_series(tmp_path, VOXELS, tilted)
    assert_read_as(tmp_path, VOXELS, tilted)
    assert "tilt of 18°" in messages(tmp_path, "warning")


@pytest.mark.parametrize("missing", [1, 2, 3])
def test_any_missing_slice_is_an_error(tmp_path, missing):
    write_series(tmp_path, VOXELS, AFFINE)[missing].unlink()
    assert "gap of 6 mm" in messages(tmp_path, "error")


@pytest.mark.parametrize("kept_bytes", [0, 100, 200, 500, -60])
def test_a_truncated_last_slice_invalidates_only_its_series(tmp_path, kept_bytes):
    write_series(tmp_path / "sound", VOXELS + 1, AFFINE)
    last = write_series(tmp_path / "cut", VOXELS, AFFINE)[-1]
    last.write_bytes(last.read_bytes()[:kept_bytes])
    result = medloom.inspect(tmp_path)
    assert [Path(item["path"]).parent.name for item in result.items] == ["sound"]
    assert [problem["path"] for problem in result.problems if problem["severity"] == "error"] == [
        str(last)
    ]


def test_a_series_split_over_folders_is_merged_and_a_copy_is_a_duplicate(tmp_path):
    for index, file in enumerate(write_series(tmp_path, VOXELS, AFFINE)):
        (folder := tmp_path / "a" / f"part{index % 2}").mkdir(parents=True, exist_ok=True)
        file.rename(folder / file.name)
    assert_read_as(tmp_path, VOXELS, AFFINE)

    shutil.rmtree(tmp_path / "a")
    write_series(tmp_path / "a", VOXELS, AFFINE)
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    assert "duplicate" in messages(tmp_path, "warning")


@pytest.mark.parametrize("series_uid", ["", "1.2.3.4"])
def test_anonymised_series_stay_separate(tmp_path, series_uid):
    for number, name in enumerate("ab"):
        values = {"SeriesInstanceUID": series_uid, "StudyInstanceUID": "", "PatientID": "ANON"}
        write_series(tmp_path / name, VOXELS + number, AFFINE, **values)
    assert [(case.name, case.patient) for case in found_in(tmp_path).cases] == [
        *zip("ab", "ab", strict=True)
    ]


def test_echoes_become_volumes_and_repeats_that_nothing_orders_are_an_error(tmp_path):
    for echo in (1, 2):
        values = {"SeriesInstanceUID": "1.2", "SeriesNumber": 7, "EchoNumbers": echo}
        write_series(tmp_path / "t2", VOXELS * echo, AFFINE, f"E{echo}-", **values)
    assert [item["intensity"][1] for item in medloom.inspect(tmp_path).items] == [
        VOXELS.max() * echo for echo in (1, 2)
    ]
    assert [case.name for case in found_in(tmp_path).cases] == ["t2-7", "t2-7-2"]

    for file in (tmp_path / "t2").iterdir():
        change(file, EchoNumbers=None)
    assert "2 different images at one position" in messages(tmp_path, "error")


def test_two_volumes_in_one_file_get_a_mask_each(segmenter, tmp_path):
    scan, _, affine = phantom(0)
    write_enhanced(tmp_path / "in" / "a.dcm", [scan, scan[::-1]], affine)
    first, second = map(
        voxels_of, medloom.predict(segmenter, tmp_path / "in", tmp_path / "out").masks.values()
    )
    assert np.nonzero(first == 1)[0].mean() < 10 < np.nonzero(second == 1)[0].mean()


def test_scouts_screenshots_and_reports_are_skipped_but_x_rays_are_kept(tmp_path):
    write_series(tmp_path, VOXELS, AFFINE)
    write_series(tmp_path, VOXELS[..., :3], AFFINE, "SCOUT", SeriesDescription="3-plane Localizer")
    save_dicom(tmp_path / "DOSE1", image(VOXELS[..., 0], SeriesInstanceUID="1.9", Modality="CT"))
    save_dicom(
        tmp_path / "XRAY1", image(VOXELS[..., 1] + 900, SeriesInstanceUID="1.8", Modality="DX")
    )
    shutil.copy(get_testdata_file("test-SR.dcm", download=False), tmp_path)
    shutil.copy(get_testdata_file("DICOMDIR", download=False), tmp_path)
    result = medloom.inspect(tmp_path)
    assert [item["shape"] for item in result.items] == [(9, 7, 5), (7, 9)]
    assert [problem["severity"] for problem in result.problems] == ["warning"] * 2


def test_a_patient_id_in_two_splits_gives_a_warning(tmp_path):
    for number, name in enumerate(["train/a", "train/b", "test/c"]):
        write_series(tmp_path / name, VOXELS + number, AFFINE, PatientID=f"P{number % 2}")
    assert "its patient P0 is also in" in messages(tmp_path, "warning")


def test_a_series_can_be_specified_by_its_folder_or_any_slice(segmenter, tmp_path):
    scan, mask, affine = phantom(0)
    files = write_series(tmp_path / "scans" / "a", scan, affine)
    save(tmp_path / "a.nii", mask, affine)
    for cell in ("scans/a", "a", files[3].relative_to(tmp_path)):
        table = write_table(
            tmp_path / "scans" / "t.csv",
            "image,mask",
            f"{'../' * ('/' in str(cell))}{cell},../a.nii",
        )
        np.testing.assert_array_equal(only_case(table).mask, mask)
    assert [*medloom.predict(segmenter, files, tmp_path / "out").masks] == ["a"]
    for path in (files[2], files[2].parent):
        prediction = medloom.load(segmenter).predict(path)
        np.testing.assert_array_equal(prediction.dataobj, voxels_of(tmp_path / "out" / "a.nii.gz"))


@pytest.mark.parametrize(
    "name",
    ["RLE", "bigendian", "implicit", "jp2klossless", "jpeg_ls_lossless", "padded"],
)
def test_each_transfer_syntax_gives_the_uncompressed_pixels(name):
    actual, expected = (
        read_2d_image(Path(get_testdata_file(file_name, download=False))).pixels
        for file_name in (f"MR_small_{name}.dcm", "MR_small.dcm")
    )
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize(
    "name",
    [
        "JPGExtended",
        "SC_rgb_jpeg_gdcm",
        "SC_rgb_jpeg_dcmtk",
        "SC_ybr_full_422_uncompressed",
        "JPEG2000",
    ],
)
def test_compressed_and_colour_images_match_itk(name):
    path = Path(get_testdata_file(f"{name}.dcm", download=False))
    expected = np.atleast_3d(sitk.GetArrayFromImage(sitk.ReadImage(path))[0]).astype(int)
    assert np.abs(read_2d_image(path).pixels - expected).mean() < 1


def test_signed_12_bit_lossless_jpeg_is_exact_and_truncation_is_an_error(tmp_path):
    pixels = VOXELS[..., 0]
    stream = imagecodecs.ljpeg_encode((pixels & 0xFFF).astype(np.uint16), bitspersample=12)
    dataset = image(pixels, BitsStored=12, HighBit=11)
    dataset.file_meta.TransferSyntaxUID = uid.JPEGLossless
    for name, content in (("whole", stream), ("half", stream[: len(stream) // 2])):
        dataset.PixelData = encapsulate([content])
        save_dicom(tmp_path / name, dataset)
    np.testing.assert_array_equal(read_2d_image(tmp_path / "whole").pixels[..., 0], pixels)
    assert "half is truncated" in messages(tmp_path, "error")


def test_a_file_without_its_preamble_is_read(tmp_path):
    for file in write_series(tmp_path, VOXELS, AFFINE):
        dataset = pydicom.Dataset(pydicom.dcmread(file))
        dataset.save_as(file, implicit_vr=True, little_endian=True)
        assert b"DICM" not in file.read_bytes()
    assert_read_as(tmp_path, VOXELS, AFFINE)


def test_slices_of_ct_share_one_scale_whatever_their_intercept(tmp_path):
    first, second = (
        load_image(
            save_dicom(
                tmp_path / f"{shift}.dcm",
                image(
                    VOXELS[..., 0] + shift, Modality="CT", RescaleSlope=1, RescaleIntercept=-shift
                ),
            )
        )
        for shift in (0, 1000)
    )
    np.testing.assert_array_equal(first.pixels, second.pixels)
    assert not first.warnings


def test_a_cine_loop_and_an_oversized_header_are_errors(tmp_path):
    save_dicom(tmp_path / "film.dcm", image(VOXELS, Modality="US"))
    oversized = {"Rows": 60000, "Columns": 60000} | geometry(AFFINE, 0)
    save_dicom(tmp_path / "huge.dcm", image(VOXELS[..., 0], **oversized))
    errors = messages(tmp_path, "error")
    assert "9 frames with no positions" in errors and "60,000 × 60,000" in errors


def test_the_real_series_matches_its_documentation(real_data):
    loaded = only_case(real_data / "abdomen" / "dicom")
    volume = loaded.scans[0].volume
    assert volume.grid.shape == (512, 512, 20)
    assert volume.grid.spacing_mm == pytest.approx((0.9765625, 0.9765625, 2))
    assert volume.affine[:3, 3] == pytest.approx((249.51, 437.51, -804.5), abs=0.01)
    assert 30 < np.median(loaded.image.voxels[0][loaded.mask == 1]) < 150  # a liver, in HU


@pytest.mark.parametrize("content", [b"", bytes(900)])
def test_an_unreadable_slice_invalidates_every_series_it_may_belong_to(tmp_path, content):
    write_series(tmp_path, VOXELS + 1, AFFINE, "I1_")
    write_series(tmp_path, VOXELS, AFFINE, "I2_")[-1].write_bytes(content)
    assert not medloom.inspect(tmp_path).cases and "I2_" in messages(tmp_path, "error")


def test_a_copy_in_another_folder_and_transfer_syntax_is_read_once(tmp_path):
    files = write_series(tmp_path / "disc1", VOXELS, AFFINE)
    (tmp_path / "disc2").mkdir()
    for file in files[3:]:
        file.rename(tmp_path / "disc2" / file.name)
    copy = pydicom.dcmread(files[2])
    copy.compress(uid.RLELossless)
    copy.save_as(tmp_path / "disc2" / "copy")
    assert_read_as(tmp_path, VOXELS, AFFINE)


def test_a_long_survey_is_a_volume_and_two_key_slices_are_2d_images(tmp_path):
    write_series(tmp_path / "a", np.tile(VOXELS, 3), AFFINE, SeriesDescription="Skeletal survey")
    write_series(tmp_path / "b", VOXELS[..., :2], AFFINE * [1, 1, 20, 1])
    assert [[case.dimensions for case in found_in(tmp_path / name).cases] for name in "ab"] == [
        [3],
        [2, 2],
    ]


def test_slices_are_2d_images_for_per_slice_masks_and_for_a_2d_model(image_segmenter, tmp_path):
    for file in write_series(tmp_path / "images", VOXELS, AFFINE):
        save_picture(tmp_path / "masks" / f"{file.name}.png", np.uint8(VOXELS[..., 0].T > 0))
    assert medloom.inspect(tmp_path).labels == {"1": 5}
    masks = medloom.predict(image_segmenter, tmp_path / "images", tmp_path / "out").masks
    assert sorted(masks) == [f"IM{number}" for number in range(5)]


def test_patient_and_split_folders_override_anonymised_ids(tmp_path):
    for number, name in enumerate(["train/patient01", "train/patient02", "test"]):
        write_series(tmp_path / name, VOXELS + number, AFFINE, PatientID="Anonymous1")
    assert {(case.patient, case.split) for case in found_in(tmp_path).cases} == {
        ("patient01", "train"),
        ("patient02", "train"),
        ("Anonymous1", "test"),
    }


@pytest.mark.parametrize("dtype", [np.uint16, np.int16])
def test_a_rescaled_monochrome1_x_ray_is_inverted(tmp_path, dtype):
    plain = VOXELS[..., 0] + (900 if dtype is np.uint16 else 0)
    inverse = (4095 if dtype is np.uint16 else -1) - plain
    tags = {"BitsStored": 12, "HighBit": 11, "RescaleSlope": 2, "RescaleIntercept": 5}
    dataset = image(inverse.astype(dtype), PhotometricInterpretation="MONOCHROME1", **tags)
    actual = read_2d_image(save_dicom(tmp_path / "a.dcm", dataset)).pixels[..., 0]
    np.testing.assert_array_equal(actual, 2 * plain + 5)
