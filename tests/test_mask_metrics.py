"""Per-case mask metrics, against MONAI, SciPy and hand calculations."""

import math
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage

from medloom.data.cases import Case, Source
from medloom.data.labels import IGNORED
from medloom.data.reading import LoadedCase
from medloom.data.voxel_sets import VoxelSet
from medloom.io.volume import IMAGE_THICKNESS_MM, Volume
from medloom.tasks.segmentation.lesions import lesion_counts
from medloom.tasks.segmentation.marching_cubes import cell_areas, corner_bits
from medloom.tasks.segmentation.metrics import CaseScores, match_label_map
from medloom.tasks.segmentation.overlay import overlay

from support.masks import mask_scores

quick = settings(max_examples=25, deadline=None, derandomize=True, database=None)
shapes = st.tuples(st.integers(2, 9), st.integers(2, 7), st.integers(1, 20))
LESION_KEYS = ("true_lesions", "detected_lesions", "false_positive_lesions")


def random_masks(seed, shape):
    """Returns two masks, from speckles to blobs, that are not empty and may touch the border."""
    rng = np.random.default_rng(seed)
    noise = rng.normal(size=shape) + rng.normal(size=(2, *shape))
    fields = [ndimage.gaussian_filter(field, rng.uniform(0, 1.2)) for field in noise]
    return [field >= np.quantile(field, rng.uniform(0.3, 0.97)) for field in fields]


def monai_scores(predicted, truth, spacing, tolerance):
    from monai.metrics import compute_dice, compute_hausdorff_distance, compute_surface_dice

    if spacing[2] == IMAGE_THICKNESS_MM:
        predicted, truth, spacing = predicted[..., 0], truth[..., 0], spacing[:2]
    pair = [torch.from_numpy(np.pad(mask, 1))[None, None] for mask in (predicted, truth)]
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        nsd = compute_surface_dice(*pair, [tolerance], True, spacing=spacing, use_subvoxels=True)
        hd95 = compute_hausdorff_distance(*pair, True, percentile=95, spacing=spacing)
    return {"dice": float(compute_dice(*pair)), "nsd": float(nsd), "hd95": float(hd95)}


def matched(truth, predicted, labels, nesting=None, overlaps=None):
    image = Volume(np.zeros((1, *truth.shape), np.float32), np.diag([1.0, 2, 5, 1]))
    scan = LoadedCase([], image, ("ct",), truth, [], overlaps or {})
    case = Case(Source(Path(), labels), (Path("case.nii"),), ("ct",), "case", "patient")
    return match_label_map(case, scan, predicted, labels, nesting or {})


def counts(predicted, truth):
    found = lesion_counts(VoxelSet.of(predicted), VoxelSet.of(truth))
    return tuple(found[key] for key in LESION_KEYS)


@quick
@given(st.integers(0, 999), shapes, st.sampled_from([0, 0.75, 1, 2.5, 30]), st.booleans())
def test_dice_and_surface_metrics_match_monai(seed, shape, tolerance, is_2d):
    spacing = (1.0, 1.0, IMAGE_THICKNESS_MM) if is_2d else (0.75, 1.0, 2.5)
    masks = random_masks(seed, (*shape[:2], 1) if is_2d else shape)
    expected = monai_scores(*masks, spacing, tolerance)
    assert mask_scores(*masks, spacing, tolerance) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("shift", [1, 6, 30])
def test_hd95_of_large_surfaces_matches_a_distance_transform(shift):
    spacing, masks = (0.75, 1.0, 2.5), np.zeros((2, 70, 30, 20), bool)
    masks[0, :40], masks[1, shift : shift + 40] = (
        ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=(40, 30, 20)), 3) > 0
        for seed in range(2)
    )
    edges = [mask & ~ndimage.binary_erosion(mask) for mask in masks]
    distances = (ndimage.distance_transform_edt(~a, spacing)[b] for a, b in (edges, edges[::-1]))
    expected = max(np.percentile(directed, 95) for directed in distances)
    assert mask_scores(*masks, spacing, 1)["hd95"] == pytest.approx(expected, rel=1e-6)


@quick
@given(st.integers(0, 999), shapes)
def test_lesion_counts_match_a_plain_comparison_of_all_pairs(seed, shape):
    predicted, truth = random_masks(seed, shape)
    # SciPy numbers the components of the transposed masks in our order, which decides ties.
    (found, m), (true, n) = (ndimage.label(a.T, np.ones((3, 3, 3))) for a in (predicted, truth))
    iou = np.zeros((n, m))
    for i, j in np.ndindex(n, m):
        a, b = true == i + 1, found == j + 1
        iou[i, j] = (a & b).sum() / (a | b).sum()
    detected = 0
    while iou.max() >= 0.1:
        i, j = np.unravel_index(iou.argmax(), iou.shape)
        iou[i], iou[:, j], detected = 0, 0, detected + 1
    assert counts(predicted, truth) == (n, detected, m - detected)


def test_one_blob_detects_one_lesion_at_most_and_needs_an_iou_of_a_tenth():
    truth, predicted = np.zeros((2, 30, 3, 2), bool)
    truth[[0, 1, 4, 5], 0, 0] = True
    for length, expected in {0: (2, 0, 0), 6: (2, 1, 0), 20: (2, 1, 0), 21: (2, 0, 1)}.items():
        predicted[:length, 0, 0] = True
        assert counts(predicted, truth) == expected


def test_tens_of_thousands_of_speckles_are_counted():
    truth, predicted = np.zeros((2, 80, 60, 40), bool)
    truth[::2, ::2, :20:2] = predicted[::2, ::2, 10::2] = True
    assert counts(predicted, truth) == (12_000, 6_000, 12_000)


def test_boxes_of_a_mask_add_up_to_the_mask():
    mask = random_masks(0, (13, 9, 6))[0]
    mask[:, :2] = mask[..., 5:] = False
    boxes = [np.s_[x : x + 4, 2:9, 0:5] for x in range(0, 13, 4)]
    parts = [VoxelSet.of_box(mask.shape, box, mask[box]) for box in boxes]
    painted, whole = np.zeros(mask.shape, np.uint8, "F"), VoxelSet.union(mask.shape, parts)
    whole.paint(painted, 1)
    assert np.array_equal(painted, mask)
    assert np.array_equal(whole.starts, VoxelSet.of_box(mask.shape, (), mask).starts)


def test_nested_overlapping_and_ignored_voxels_are_scored_like_plain_masks():
    rng, labels = np.random.default_rng(0), {1: "tumour", 2: "core", 3: "absent"}
    truth = rng.choice(np.array([IGNORED, 0, 1, 4], np.int16), (9, 7, 5))  # 4 is 1 and 2
    predicted = rng.choice(np.array([0, 1, 2], np.uint8), truth.shape)
    arguments = truth, predicted, labels, {1: (2,)}, {4: (1, 2)}
    scores = CaseScores.of(matched(*arguments), 2.0).by_label
    plain = {"tumour": (predicted > 0, truth > 0), "core": (predicted == 2, truth == 4)}
    for label, (found, true) in plain.items():
        found &= truth != IGNORED
        expected = monai_scores(found, true, (1.0, 2.0, 5.0), 2.0)
        expected |= {"true_ml": true.sum() / 100, "found_ml": found.sum() / 100}
        expected |= {"iou": (found & true).sum() / (found | true).sum()}
        expected |= zip(LESION_KEYS, counts(found, true), strict=True)
        assert [*scores[label]] == [*expected]
        assert scores[label] == pytest.approx(expected, rel=1e-5)
    assert math.isnan(scores["absent"]["iou"])
    assert [scores["absent"][key] for key in LESION_KEYS] == [0, 0, 0]
    in_validation = CaseScores.of(matched(*arguments), None).by_label["core"]
    assert in_validation == {key: scores["core"][key] for key in ("dice", "true_ml", "found_ml")}


@pytest.mark.usefixtures("rendered")
def test_a_label_keeps_its_colour_and_the_legend_lists_what_is_visible():
    mask = np.zeros((12, 10, 8), np.int16)
    mask[1:4, 1:5, 1:5], mask[4:6, 1:5, 1:5], mask[10, 8, 6] = 1, 2, 3
    labels = ["aorta", "liver", "spleen", "cyst"]
    first = overlay("", matched(mask, mask, {1: "liver", 2: "spleen", 3: "cyst"}), labels)
    other = np.array([0, 5, 1, 2], np.int16)[mask]
    second = overlay("", matched(other, other, {1: "spleen", 2: "cyst", 5: "liver"}), labels)
    assert [*first.legend] == ["liver", "spleen"]
    assert first == second


@pytest.mark.parametrize("spacing", [(0.7, 1.9), (0.7, 1.9, 3.1)])
def test_every_cell_of_marching_cubes_has_monai_s_area(spacing):
    from monai.metrics.utils import get_code_to_measure_table

    areas, bits = get_code_to_measure_table(spacing)
    np.testing.assert_allclose(cell_areas(spacing), areas, rtol=1e-6)
    np.testing.assert_array_equal(corner_bits(len(spacing)), bits[0, 0])
