"""Compares batched patch augmentation with SciPy and NumPy, applied one patch at a time."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.ndimage import map_coordinates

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
