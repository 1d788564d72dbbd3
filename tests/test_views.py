"""The batched augmentation against torchvision, which takes one image at a time."""

import numpy as np
import pytest
import torch
import torchvision.transforms.v2.functional as TF
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage, stats
from torchvision.transforms import RandomResizedCrop

from medloom.data.augmentation.views import DRAWS_PER_VIEW, draw_view_parameters, make_views
from medloom.data.settings import ViewSettings

STRONG = {"jitter": 0.8, "brightness": 0.8, "contrast": 0.8, "saturation": 0.8, "hue": 0.5}
COLOURS = STRONG | {"grey": 0.3, "blur": (0.5, 0), "solarise": (0.3, 0), "flip": 0.5, "aspect": 1}


def parameters_for(count, seed=0, aspect=1.0, view=0, **settings):
    draws = np.random.default_rng(seed).random((count, DRAWS_PER_VIEW))
    return draw_view_parameters(draws, np.full(count, aspect), ViewSettings(**settings), view)


@given(st.integers(0, 10**6), st.sampled_from([1, 3]), st.sampled_from([3, 7]))
def test_batched_augmentation_matches_torchvision_on_each_image(seed, channels, kernel):
    images = torch.from_numpy(np.random.default_rng(seed).random((6, channels, 12, 12)))
    parameters = parameters_for(6, seed, **COLOURS)

    views = make_views(images, parameters, 12, kernel)

    adjustments = (TF.adjust_brightness, TF.adjust_contrast, TF.adjust_saturation, TF.adjust_hue)
    for n, image in enumerate(images):
        image = TF.horizontal_flip(image) if parameters.placement[n, 0, 0] < 0 else image
        for column in parameters.jitter_order[n][parameters.jitter_order[n] >= 0]:
            image = adjustments[column](image, float(parameters.jitter[n, column]))
        if parameters.grey[n]:
            image = TF.rgb_to_grayscale(image, channels)
        if sigma := float(parameters.blur_sigma[n]):
            image = TF.gaussian_blur(image, [kernel] * 2, [sigma] * 2)
        if parameters.solarise[n]:
            image = TF.solarize(image, 0.5)
        torch.testing.assert_close(views[n], image, rtol=0, atol=1e-5)


def test_a_rotated_crop_matches_scipy():
    image = np.random.default_rng(0).random((20, 20))
    parameters = parameters_for(8, area=(0.2, 1), rotation_degrees=180, flip=0.5)
    views = make_views(torch.from_numpy(image).expand(8, 1, 20, 20), parameters, 9, 3)
    y, x = (np.indices((9, 9)) + 0.5) / 4.5 - 1
    for view, placement in zip(views, parameters.placement, strict=True):
        coordinates = (np.tensordot(placement, [x, y, x**0], 1) + 1) * 10 - 0.5
        expected = ndimage.map_coordinates(image, coordinates[::-1], order=1, mode="reflect")
        np.testing.assert_allclose(view[0], expected, atol=1e-9)


def test_the_crop_distribution_matches_torchvision():
    torch.manual_seed(0)
    like = torch.empty(1, 3000, 4000)
    boxes = [RandomResizedCrop.get_params(like, [0.08, 1], [3 / 4, 4 / 3]) for _ in range(1500)]
    top, left, height, width = (np.array(boxes) / [3000, 4000, 3000, 4000]).T
    (wide, _, x), (_, high, y) = parameters_for(
        1500, aspect=4 / 3, area=(0.08, 1)
    ).placement.T.swapaxes(0, 1)
    drawn = (wide, high, wide / high, (x + 1 - wide) / 2, (y + 1 - high) / 2)
    for actual, expected in zip(drawn, (width, height, width / height, left, top), strict=True):
        assert stats.ks_2samp(actual, expected).pvalue > 0.001


@given(st.floats(0.05, 20), st.floats(0.01, 1))
def test_a_crop_stays_inside_an_image_of_any_shape(aspect, min_area):
    placement = parameters_for(50, aspect=aspect, area=(min_area, 1)).placement
    assert (abs(placement).sum(2) <= 1 + 1e-9).all()
    assert (np.linalg.det(placement[:, :, :2]) >= min_area - 1e-9).all()


def test_augmentations_are_independent_and_follow_the_probabilities_of_each_view():
    first, second = (parameters_for(4000, view=view, **COLOURS) for view in (0, 1))
    applied = [first.jitter_order[:, 0] >= 0, first.grey, first.blur_sigma > 0, first.solarise]
    assert np.mean(applied, axis=1) == pytest.approx([0.8, 0.3, 0.5, 0.3], abs=0.025)
    assert abs(np.corrcoef(applied) - np.eye(4)).max() < 0.06
    assert len({tuple(order) for order in first.jitter_order}) == 24 + 1
    assert not second.blur_sigma.any() and not second.solarise.any()
