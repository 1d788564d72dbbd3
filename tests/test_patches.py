"""Compares batched patch augmentation with SciPy and NumPy, applied one patch at a time."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.ndimage import gaussian_filter, map_coordinates, zoom

from medloom.data.augmentation.patches import (
    PATCH_RAGGED_KEYS,
    PatchLocation,
    augment_patches,
    crop_image,
    crop_mask,
    draw_location,
    patch_sample,
    read_box,
)
from medloom.data.settings import AugmentSettings
from medloom.data.turns import quarter_turns
from medloom.engine.batches import collate_samples

from support.phantoms import phantom

SIZE = (12, 20, 6)


def scipy_patch(volume, location, order, fill_value):
    half = (np.array(SIZE)[:, None] - 1) / 2
    warp = np.eye(3) if location.warp is None else location.warp
    coordinates = warp @ (np.indices(SIZE).reshape(3, -1) - half) + half + location.start[:, None]
    patch = map_coordinates(volume, coordinates, order=order, mode="grid-constant", cval=fill_value)
    return np.flip(patch.reshape(SIZE), location.flips)


@given(st.integers(0, 10**6), st.integers(1, 4))
def test_warped_and_flipped_patches_match_scipy(seed, threads):
    rng, (image, mask, _) = np.random.default_rng(seed), phantom(0)
    settings = AugmentSettings(warp=0.7, rotation_degrees=30, zoom=0.5, flip=(0.5, 0.5, 0.5))
    channels = np.stack([image, -2 * image])
    locations = [
        draw_location(image.shape, SIZE, (1, 1.5, 2.5), None, settings, rng) for _ in range(3)
    ]
    samples = [
        patch_sample(channels, location, settings, rng)
        | {"classes": read_box(mask[None], location, -1)}
        for location in locations
    ]
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
        batch = augment_patches(collate_samples(samples, PATCH_RAGGED_KEYS), SIZE)

    for location, patch, classes in zip(locations, batch["image"], batch["mask"], strict=True):
        expected = scipy_patch(image, location, 1, 0)
        for actual in (patch, crop_image(channels, location)):
            np.testing.assert_allclose(actual, [expected, -2 * expected], atol=0.04)
        for actual in (classes, crop_mask(mask, location)):
            assert np.mean(actual.numpy() != scipy_patch(mask.astype(int), location, 0, -1)) < 0.003


@given(st.integers(0, 10**6))
def test_intensity_augmentation_is_per_channel_and_a_constant_channel_stays_finite(seed):
    rng = np.random.default_rng(seed)
    settings = AugmentSettings(intensity=0.6, gamma=0.5, noise=0.3)
    image = np.stack([rng.normal(size=SIZE), rng.random(SIZE), np.ones(SIZE)])
    samples = [
        patch_sample(image, PatchLocation(SIZE, np.zeros(3, int)), settings, rng) for _ in "ab"
    ]
    patches = augment_patches(collate_samples(samples, PATCH_RAGGED_KEYS), SIZE)["image"]

    for sample, patch in zip(samples, patches, strict=True):
        noise = iter(sample["noise"].numpy())
        for values, actual, changes in zip(image, patch, sample["changes"].tolist(), strict=True):
            exponent, factor, offset, deviation = changes
            if values.std():
                gamma_corrected = (values - values.min()) ** exponent
                values = (
                    gamma_corrected - gamma_corrected.mean()
                ) / gamma_corrected.std() * values.std() + values.mean()
            expected = values * factor + offset + (deviation and deviation * next(noise))
            np.testing.assert_allclose(actual, expected, atol=1e-4)


def augmented(image, location, settings, rng):
    sample = patch_sample(image, location, settings, rng)
    return sample, augment_patches(collate_samples([sample], PATCH_RAGGED_KEYS), location.size)[
        "image"
    ][0]


@given(st.integers(0, 10**6), st.sampled_from([(1, 1.5, 2), (1, 1, 6)]))
def test_elastic_deformation_is_smooth_and_reads_only_inside_its_box(seed, spacing):
    rng, settings = np.random.default_rng(seed), AugmentSettings(elastic=1)
    coordinates = np.indices((60, 60, 60)).astype(np.float32)
    location = draw_location((60,) * 3, SIZE, spacing, np.full(3, 30), settings, rng)

    read = augmented(coordinates, location, settings, rng)[1].numpy()

    shifts = read - np.indices(SIZE) - location.start.reshape(3, 1, 1, 1)
    assert 0.1 < abs(shifts).max() <= 0.35 * max(SIZE) / 4
    assert all((np.diff(read[axis], axis=axis) > 0.2).all() for axis in range(3))  # no folds
    assert (abs(shifts[2]).max() < 1e-3) == (spacing[2] == 6)
    np.testing.assert_allclose(crop_image(coordinates, location), read, atol=1e-4)


@pytest.mark.parametrize("slice_axis", range(3))
def test_quarter_turns_are_the_eight_rotations_that_keep_slices_in_their_plane(slice_axis):
    size, spacing = np.roll([4, 6, 6], slice_axis), np.roll([5, 1, 1], slice_axis)
    image, plane = np.random.default_rng(0).random((1, *size)), np.roll(range(3), -slice_axis)
    expected = {
        np.rot90(turned_over, turns, plane[1:]).round(2).tobytes()
        for turned_over in (image[0], np.rot90(image[0], 2, plane[:2]))
        for turns in range(4)
    }
    plain = size, (*size,), spacing, None, AugmentSettings(), np.random.default_rng(0)
    locations = (draw_location(*plain, turn=turn) for turn in quarter_turns(slice_axis))
    assert {
        crop_image(image, at)[0].double().numpy().round(2).tobytes() for at in locations
    } == expected


@given(st.integers(0, 10**6))
def test_blur_and_low_resolution_match_scipy_and_spare_the_slice_axis(seed):
    rng = np.random.default_rng(seed)
    image, location = (
        rng.normal(size=(1, *SIZE)),
        PatchLocation(SIZE, np.zeros(3, int), slice_axis=2),
    )

    sample, patch = augmented(image, location, AugmentSettings(blur=1), rng)
    sigma = sample["artefacts"][0, 0, 0].item()
    expected = gaussian_filter(image[0], (sigma, sigma, 0), mode="nearest", truncate=3)
    np.testing.assert_allclose(patch[0], expected, atol=1e-4)

    sample, patch = augmented(image, location, AugmentSettings(low_resolution=1), rng)
    sides = [round(side * sample["artefacts"][0, 1, 0].item()) for side in SIZE[:2]] + [SIZE[2]]
    kept = [
        ((np.arange(new) + 0.5) * old / new + 1e-9).astype(int)
        for old, new in zip(SIZE, sides, strict=True)
    ]
    expected = zoom(
        image[0][np.ix_(*kept)], np.divide(SIZE, sides), order=1, mode="nearest", grid_mode=True
    )
    np.testing.assert_allclose(patch[0], expected, atol=1e-4)


def test_a_bias_field_scales_the_signal_smoothly_and_leaves_air_alone():
    image, rng = np.ones((1, *SIZE)), np.random.default_rng(0)
    image[0, 0, 0, 0] = -1
    location = PatchLocation(SIZE, np.zeros(3, int))
    [patch] = augmented(image, location, AugmentSettings(bias_field=1), rng)[1].numpy()
    gain = np.log((patch[1:] + 1) / 2)
    assert patch[0, 0, 0] == -1 and 0.1 < abs(gain).max() <= 0.5
    assert abs(np.diff(gain, axis=1)).mean() < gain.std() / 3
