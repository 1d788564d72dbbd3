"""Preprocessing of volumes: resampling, normalisation, planning, caching and patch sampling."""

import os
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from monai.data import MetaTensor
from monai.transforms import Compose, CropForeground, Orientation, ScaleIntensityRange, Spacing

from medloom.data.augmentation.patches import crop_mask, draw_location
from medloom.data.cache import cache_subfolders
from medloom.data.checks import check_cases
from medloom.data.discover import discover
from medloom.data.preprocessing.fingerprint import fit_preprocessing
from medloom.data.preprocessing.volumes import cache_volumes, preprocess_volume
from medloom.data.settings import AugmentSettings, DataSettings, PreprocessingSettings
from medloom.io.volume import Volume
from medloom.methods.planning.planner import plan_network
from medloom.training.request import Request

from support.phantoms import phantom, save, write_data_set


def checked(folder):
    return check_cases(discover(DataSettings(sources=(str(folder),))).cases).cases


def preprocessed(folder, **settings):
    cases = checked(folder)
    return cache_volumes(cases, fit_preprocessing(PreprocessingSettings(**settings), cases))


def test_the_published_preprocessing_matches_monai():
    voxels = np.full((1, 21, 30, 12), -1000, np.float32)
    voxels[:, 4:15, 6:27, 2:9] = np.random.default_rng(0).uniform(-300, 400, (11, 21, 7))
    affine = np.array([[0, -0.8, 0, 20], [1.1, 0, 0, -7], [0, 0, 2.5, 3], [0, 0, 0, 1]])
    expected = Compose(
        [
            Orientation("RAS", labels=None),
            Spacing((1.5, 1.5, 1.5)),
            ScaleIntensityRange(-175, 250, 0, 1, clip=True),
            CropForeground(),
        ]
    )(MetaTensor(voxels, affine=torch.tensor(affine)))

    settings = Request.read("hyspark", {}).config().preparation
    actual = preprocess_volume(Volume(voxels, affine).reoriented(), ["ct"], settings, Path())

    np.testing.assert_allclose(actual.voxels, expected.numpy(), atol=1e-4)
    np.testing.assert_allclose(actual.affine, expected.affine, atol=1e-6)


def test_each_modality_is_normalised_separately(tmp_path):
    image, _, affine = phantom(0)
    save(tmp_path / "mr.nii", image * 1000, affine)
    save(tmp_path / "ct.nii", np.where(image > 200, image - 300, -1000), affine * [2, 2, 2, 1])

    ct, mr = preprocessed(tmp_path)

    assert (ct.spacing_mm, mr.spacing_mm) == ((2, 3, 5), (1, 1.5, 2.5))
    np.testing.assert_allclose(mr.image()[0], (image - image.mean()) / image.std(), atol=1e-5)
    body = ct.image()[0][image > 200]
    assert (body.mean(), body.std()) == pytest.approx((0, 1), abs=0.02)


def test_a_large_scan_is_downsampled_along_its_fine_axes(tmp_path):
    save(tmp_path / "a.nii", np.ones((100, 100, 10), np.float32), np.diag([0.5, 0.5, 5, 1]))
    [case] = preprocessed(tmp_path, max_voxels=25_000)
    assert case.spacing_mm == pytest.approx((1, 1, 5), rel=0.01)


def test_the_cache_is_rebuilt_after_new_settings_corruption_or_a_changed_file(tmp_path):
    image, _, affine = phantom(0)
    path = save(tmp_path / "a.nii", image, affine)
    [first] = preprocessed(tmp_path)
    values, built_at = np.array(first.image()), (first.folder / "image.npy").stat().st_mtime_ns
    assert (preprocessed(tmp_path)[0].folder / "image.npy").stat().st_mtime_ns == built_at

    assert preprocessed(tmp_path, spacing_mm=(2, 2, 2))[0].shape != first.shape

    os.truncate(first.folder / "image.npy", 1000)
    np.testing.assert_array_equal(preprocessed(tmp_path)[0].image(), values)

    for entry in [*first.folder.iterdir(), *cache_subfolders()[0].iterdir()]:
        content = bytearray(entry.read_bytes())
        content[len(content) // 2] ^= 1
        entry.write_bytes(content)
    [rebuilt] = preprocessed(tmp_path)
    assert rebuilt.checked.stats == first.checked.stats
    np.testing.assert_array_equal(rebuilt.image(), values)

    before = path.stat()
    save(path, 1000 - image, affine)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))  # the same size and mtime
    np.testing.assert_allclose(preprocessed(tmp_path)[0].image(), -values, atol=1e-4)


def test_thick_slices_are_pooled_late_as_in_nnunet():
    config = Request.read(
        "segment", {"unet.widths": [32, 64, 128, 256, 320, 320], "crop_voxels": 320 * 256 * 20}
    ).config()
    plan = plan_network(config, [320, 256, 20], (0.625, 0.625, 3.6))
    assert plan["crop"] == (320, 256, 20)
    assert list(plan["unet"]["strides"]) == [(2, 2, 1), (2, 2, 1), (2, 2, 2), (2, 2, 2), (2, 2, 1)]
    assert plan["unet"]["kernels"] == [[3, 3, 1]] * 2 + [[3, 3, 3]] * 4


@given(
    st.tuples(*[st.integers(1, 600)] * 3),
    st.tuples(*[st.floats(0.3, 8)] * 3),
    st.sampled_from(["unet", "hybrid"]),
)
def test_the_planned_patch_size_fits_the_network_for_any_scan(shape, spacing, network):
    sizes = {"unet.widths": [8, 24, 48, 96, 128], "crop_voxels": 50_000}
    config = Request.read("segment-small", {"network": network} | sizes).config()
    planned = config.changed(plan_network(config, list(shape), spacing))
    assert not np.mod(planned.crop, planned.patch_size_multiple).any()
    assert np.prod(planned.patch_size_multiple) < np.prod(planned.crop) <= config.crop_voxels
    assert planned.changed(plan_network(planned, list(shape), spacing)) == planned


def test_rotation_and_elastic_deformation_never_swap_left_and_right():
    augment = AugmentSettings(warp=1, rotation_degrees=30, elastic=0.5)
    _, mask, _ = phantom(0)
    for seed in range(50):
        location = draw_location(
            mask.shape, (32, 24, 12), (1, 1.5, 2.5), None, augment, np.random.default_rng(seed)
        )
        patch = crop_mask(mask, location).numpy()
        assert np.nonzero(patch == 1)[0].mean() < np.nonzero(patch == 2)[0].mean()


def test_foreground_sampling_finds_a_single_voxel_label(tmp_path):
    write_data_set(tmp_path, train=1, val=0)
    _, mask, affine = phantom(0)
    mask[mask == 2], mask[-1, -1, -1] = 0, 2
    save(tmp_path / "labelsTr" / "case0.nii.gz", mask, affine)
    [case], rng = preprocessed(tmp_path), np.random.default_rng(0)

    def draw_patch():
        centre = case.draw_centre(labelled=True, rng=rng)
        return crop_mask(
            case.mask(),
            draw_location(case.shape, (4, 4, 4), case.spacing_mm, centre, AugmentSettings(), rng),
        )

    largest = [int(draw_patch().max()) for _ in range(100)]
    assert set(largest) == {1, 2} and 35 < largest.count(2) < 65
