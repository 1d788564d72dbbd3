"""A batch of augmented crops against SciPy and NumPy, one crop at a time."""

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


def by_scipy(volume, placement, order, outside):
    half = (np.array(SIZE)[:, None] - 1) / 2
    warp = np.eye(3) if placement.warp is None else placement.warp
    places = warp @ (np.indices(SIZE).reshape(3, -1) - half) + half + placement.start[:, None]
    crop = map_coordinates(volume, places, order=order, mode="grid-constant", cval=outside)
    return np.flip(crop.reshape(SIZE), placement.flips)


@given(st.integers(0, 10**6), st.integers(1, 4))
def test_warped_and_mirrored_crops_equal_scipy_s(seed, threads):
    rng, (image, mask, _) = np.random.default_rng(seed), phantom(0)
    settings = AugmentSettings(warp=0.7, rotation_degrees=30, zoom=0.5, flip=(0.5, 0.5, 0.5))
    channels = np.stack([image, -2 * image])
    placements = [
        draw_location(image.shape, SIZE, (1, 1.5, 2.5), None, settings, rng) for _ in range(3)
    ]
    samples = [
        patch_sample(channels, own, settings, rng) | {"classes": read_box(mask[None], own, -1)}
        for own in placements
    ]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch, "get_num_threads", lambda: threads)
        batch = augment_patches(collate_samples(samples, PATCH_RAGGED_KEYS), SIZE)

    for placement, crop, classes in zip(placements, batch["image"], batch["mask"], strict=True):
        expected = by_scipy(image, placement, 1, 0)
        for found in (crop, crop_image(channels, placement)):
            np.testing.assert_allclose(found, [expected, -2 * expected], atol=0.04)
        for found in (classes, crop_mask(mask, placement)):
            assert np.mean(found.numpy() != by_scipy(mask.astype(int), placement, 0, -1)) < 0.003


@given(st.integers(0, 10**6))
def test_each_channel_gets_its_own_intensities_and_a_blank_one_stays_finite(seed):
    rng = np.random.default_rng(seed)
    settings = AugmentSettings(intensity=0.6, gamma=0.5, noise=0.3)
    image = np.stack([rng.normal(size=SIZE), rng.random(SIZE), np.ones(SIZE)])
    samples = [
        patch_sample(image, PatchLocation(SIZE, np.zeros(3, int)), settings, rng) for _ in "ab"
    ]
    crops = augment_patches(collate_samples(samples, PATCH_RAGGED_KEYS), SIZE)["image"]

    for sample, crop in zip(samples, crops, strict=True):
        noise = iter(sample["noise"].numpy())
        for values, found, changes in zip(image, crop, sample["changes"].tolist(), strict=True):
            exponent, factor, offset, deviation = changes
            if values.std():
                bent = (values - values.min()) ** exponent
                values = (bent - bent.mean()) / bent.std() * values.std() + values.mean()
            expected = values * factor + offset + (deviation and deviation * next(noise))
            np.testing.assert_allclose(found, expected, atol=1e-4)
