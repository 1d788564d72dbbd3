"""Channels on different grids, and channels of one modality with their own statistics."""

import json
from pathlib import Path

import numpy as np
import pytest
import SimpleITK as sitk
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

import medloom
from medloom.data.channel_grids import resampled
from medloom.data.checks import check_cases
from medloom.data.preprocessing.fingerprint import fit_preprocessing
from medloom.data.preprocessing.volumes import preprocess_volume
from medloom.data.reading import load_case
from medloom.data.settings import PreprocessingSettings
from medloom.io.volume import Grid, Volume

from support.dicom import write_series
from support.geometry import affines, found_in, only_case
from support.phantoms import save
from support.pictures import write_table

CT = np.random.default_rng(0).integers(-1000, 400, (12, 10, 8)).astype(np.int16)
CT_AFFINE = np.array([[1, 0, 0, 4], [0, 1.5, 0, -3], [0, 0, 2, 7], [0, 0, 0, 1]])
PET_AFFINE = np.array([[0, -3, 0, 19], [4, 0, 0, -6], [0, 0, 5, 5], [0, 0, 0, 1]])


def ramp(affine, shape):
    """A linear function of position, which linear interpolation reproduces exactly."""
    x, y, z = np.tensordot(affine[:3], [*np.indices(shape), np.ones(shape)], 1)
    return 100 + x + 2 * y + 3 * z


def itk_image(voxels, affine):
    image, spacing = sitk.GetImageFromArray(voxels.T), np.linalg.norm(affine[:3, :3], axis=0)
    image.SetSpacing(spacing.tolist())
    image.SetDirection((affine[:3, :3] / spacing).ravel().tolist())
    image.SetOrigin(affine[:3, 3].tolist())
    return image


@settings(max_examples=20, derandomize=True, deadline=None)
@given(affine=affines(), seed=st.integers(0, 999), degrees=st.sampled_from([0, 25]))
def test_resampling_matches_itk(affine, seed, degrees):
    rng, target = np.random.default_rng(seed), affine.copy()
    voxels = rng.normal(size=(7, 6, 5)).astype(np.float32)
    turn = Rotation.from_euler("xz", [degrees, -degrees], degrees=True).as_matrix()
    target[:3, :3] = turn @ affine[:3, :3] * rng.uniform(0.5, 1.5, 3)
    target[:, 3] = affine @ [*rng.uniform(-2, 2, 3), 1]

    [actual] = resampled(Volume(voxels[None], affine), Grid((9, 8, 6), target))

    reference, lowest = itk_image(actual, target), float(voxels.min())
    expected = sitk.Resample(itk_image(voxels, affine), reference, defaultPixelValue=lowest)
    np.testing.assert_allclose(actual, sitk.GetArrayFromImage(expected).T, atol=1e-4)


def write_pair(folder, is_dicom, pet_affine=PET_AFFINE, **pet_tags):
    pet = ramp(pet_affine, (6, 7, 5))
    if is_dicom:
        write_series(folder / "ct", CT, CT_AFFINE, Modality="CT")
        write_series(folder / "pet", pet, pet_affine, Modality="PT", Units="GML", **pet_tags)
    else:
        save(folder / "ct.nii", CT, CT_AFFINE)
        save(folder / "pet.nii", np.float32(pet), pet_affine)
    return write_table(
        folder / "t.csv", "image_ct,image_pet", "./ct,./pet" if is_dicom else "ct.nii,pet.nii"
    )


@pytest.mark.parametrize("is_dicom", [False, True])
def test_pet_is_resampled_to_its_ct_with_a_note(tmp_path, is_dicom):
    loaded = only_case(write_pair(tmp_path, is_dicom))
    np.testing.assert_allclose(loaded.image.voxels, [CT, ramp(CT_AFFINE, CT.shape)], atol=1e-3)
    assert ["resampled" in problem.message for problem in loaded.warnings] == [True]


def test_a_data_set_gets_one_note_of_resampling(tmp_path):
    tables = [write_pair(tmp_path / name, False) for name in "abc"]
    [note] = (p["message"] for p in medloom.inspect(tables).problems if "resampled" in p["message"])
    assert "3 in total" in note


@pytest.mark.parametrize(
    ("is_dicom", "changes", "cause"),
    [
        (False, {"pet_affine": PET_AFFINE + np.diag([200], k=3)}, "does not overlap"),
        (False, {"pet_affine": np.eye(4)}, "on the scan's grid"),
        (True, {"FrameOfReferenceUID": "1.9"}, "another frame of reference"),
    ],
)
def test_channels_that_are_not_known_to_lie_together_are_an_error(
    tmp_path, is_dicom, changes, cause
):
    result = medloom.inspect(write_pair(tmp_path, is_dicom, **changes))
    assert not result.cases and cause in result.problems[0]["message"]


@pytest.fixture(scope="module")
def pet_ct(tmp_path_factory):
    """A data set like autoPET, whose `dataset.json` calls both channels CT."""
    folder, mask = tmp_path_factory.mktemp("pet-ct"), np.zeros(CT.shape, np.uint8)
    mask[2:10, 2:8, 1:7] = 1
    suv = np.random.default_rng(0).uniform(2, 12, CT.shape).astype(np.float32) * (0.1 + 0.9 * mask)
    save(folder / "imagesTr" / "a_0000.nii.gz", CT, CT_AFFINE)
    save(folder / "imagesTr" / "a_0001.nii.gz", np.float32(suv), CT_AFFINE)
    save(folder / "labelsTr" / "a.nii.gz", mask, CT_AFFINE)
    description = {
        "channel_names": {"0": "CT", "1": "CT"},
        "labels": {"background": 0, "lesion": 1},
    }
    (folder / "dataset.json").write_text(json.dumps(description | {"file_ending": ".nii.gz"}))
    return folder


def test_two_ct_channels_are_each_normalised_by_their_own_statistics(pet_ct):
    checked = check_cases(found_in(pet_ct).cases)
    fitted = fit_preprocessing(PreprocessingSettings(trim=False), checked.cases)
    loaded = load_case(checked.cases[0].case)

    volume = preprocess_volume(loaded.image, loaded.modalities, fitted, Path())

    foreground = volume.voxels[:, loaded.mask > 0]
    np.testing.assert_allclose([foreground.mean(1), foreground.std(1)], [[0, 0], [1, 1]], atol=0.02)
    assert not checked.problems
    assert fit_preprocessing(PreprocessingSettings(**fitted.tree()), checked.cases) == fitted


def test_an_earlier_run_keeps_one_window_for_both_channels(pet_ct):
    window = {"low": -100, "high": 300, "mean": 0, "std": 100}
    cases, given = check_cases(found_in(pet_ct).cases).cases, {"ct": {"intensity": window}}
    earlier, today = (
        fit_preprocessing(PreprocessingSettings(modalities=given, window_per_channel=own), cases)
        for own in (False, True)
    )
    assert [channel.intensity.high for channel in earlier.of_channels(["ct", "ct"])] == [300, 300]
    assert today.modalities["ct_2"].intensity.high == pytest.approx(12, abs=0.3)
