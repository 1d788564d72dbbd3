"""Keeping the largest component: where it is chosen, and what it removes."""

import json
from dataclasses import replace
from types import SimpleNamespace

import nibabel as nib
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

import medloom
from medloom.data.components import Parts, PartsSummary
from medloom.data.voxel_sets import VoxelSet
from medloom.io.model_folder import ModelFolder
from medloom.io.volume import Grid
from medloom.tasks.segmentation.metrics import CaseScores
from medloom.tasks.segmentation.postprocessing import (
    has_single_piece_foreground,
    keep_largest,
    keep_largest_foreground,
    not_harmed,
    single_piece_labels,
    with_better_foreground,
)

from support.phantoms import TINY, phantom, save, voxels_of
from support.runs import training_of


def filtered(classes, chosen, labels, nesting=(), zoom=1):
    grid = Grid(classes.shape, np.eye(4))
    scan = SimpleNamespace(
        original_grid=grid, volume=Grid(classes.shape, np.diag([zoom] * 3 + [1])).blank()
    )
    keep_largest(result := classes.astype(np.int16), scan, chosen, labels, dict(nesting))
    return result


@given(st.integers(0, 10**6))
def test_components_and_their_removal_match_scipy(seed):
    rng, mask = np.random.default_rng(seed), np.zeros((30, 19, 11), bool)
    for corner in rng.integers(0, mask.shape, (6, 3)):
        mask[*map(slice, corner, corner + rng.integers(1, 5, 3))] = True
    mask[2:9, 3:9, 1:7] = True
    numbers, _ = ndimage.label(mask, np.ones((3, 3, 3)))
    sizes = np.bincount(numbers.ravel())[1:]
    assert sorted(Parts.of(VoxelSet.of(mask)).sizes) == sorted(sizes)

    kept = numbers == sizes.argmax() + 1
    for _ in sizes:  # a part is kept if its box comes within two voxels of the kept parts' box
        near = np.zeros_like(mask)
        near[ndimage.find_objects(kept.astype(int))[0]] = True
        near = ndimage.binary_dilation(near, np.ones((3, 3, 3)), iterations=3)
        kept = np.isin(
            numbers,
            [n for n, box in enumerate(ndimage.find_objects(numbers), 1) if near[box].any()],
        )
    np.testing.assert_array_equal(filtered(mask, [7], {7: "organ"}), kept)


def test_the_gap_is_that_of_the_preprocessed_grid_and_nested_labels_stay_consistent():
    line = np.array([1, 2, 2, 1, 1, 1, 2, 1, 0, 0, 0, 1, 2, 0, 3, 0, 0, 0, 0, 3]).reshape(1, -1, 1)
    labels, nesting = {1: "organ", 2: "core", 3: "lesion"}, {1: (2,)}
    expected = [1, 2, 2, 1, 1, 1, 1, 1, 0, 0, 0, 0, 0, 0, 3, 0, 0, 0, 0, 3]
    assert filtered(line, [1, 2], labels, nesting).ravel().tolist() == expected
    np.testing.assert_array_equal(filtered(line, [1, 2], labels, nesting, zoom=3), line)


@pytest.mark.parametrize(
    ("name", "cases", "second", "is_chosen"),
    [
        ("spleen", 6, None, True),
        ("spleen", 6, np.s_[20, 12, 6], True),  # a slip of the brush
        ("spleen", 6, np.s_[19:21, 12:14, 6], False),  # one small second part, in one case
        ("spleen", 4, None, False),
        ("Liver_Tumor", 6, None, False),
    ],
)
def test_a_label_is_a_candidate_only_if_it_is_always_in_one_piece(
    tmp_path, name, cases, second, is_chosen
):
    for n in range(cases):
        image, mask, affine = phantom(n)
        mask[mask == 2] = 0
        if second and n == 2:
            mask[second] = 1
        save(tmp_path / "train/images" / f"{n}.nii", image, affine)
        save(tmp_path / "train/labels" / f"{n}.nii", mask, affine)
    (tmp_path / "labels.json").write_text(json.dumps({"1": name}))
    data = training_of("segment-small", tmp_path).data
    assert single_piece_labels(data.train, data.labels) == [1] * is_chosen


@pytest.mark.parametrize(
    ("names", "expected"),
    [(["cord", "eye", "jaw"], [1]), (["foreground"], []), (["1", "2", "3"], [])],
)
def test_a_rare_broken_mask_is_forgiven_only_among_named_organs(names, expected):
    cases = [
        SimpleNamespace(
            parts=lambda apart=apart: {names[0]: PartsSummary(120, apart, apart, 142, 2)}
        )
        for apart in [22] + [0] * 59
    ]
    assert single_piece_labels(cases, dict(enumerate(names, start=1))) == expected


def test_validation_vetoes_a_candidate_whose_dice_falls():
    def scores(a, b, postprocessed=None):
        return CaseScores({"a": {"dice": a}, "b": {"dice": b}}, 100, (), postprocessed)

    cases = [scores(0.8, 0.8, scores(0.9, 0.5)), scores(0.7, np.nan, scores(0.7, np.nan))]
    assert not_harmed(cases, {1: "a", 2: "b"}) == {1: "a"}
    assert cases[0].postprocessed_for(["a"]) == scores(0.9, 0.8)


def test_a_false_structure_that_is_larger_than_the_true_one_goes_with_the_foreground():
    line = np.array([1, 1, 1, 0, 0, 0, 0, 1, 1, 2, 2, 0, 2], np.int16).reshape(1, -1, 1)
    grid = Grid(line.shape, np.eye(4))
    keep_largest_foreground(line, SimpleNamespace(original_grid=grid, volume=grid.blank()))
    assert line.ravel().tolist() == [0, 0, 0, 0, 0, 0, 0, 1, 1, 2, 2, 0, 2]


@pytest.mark.parametrize(
    ("names", "start", "expected"),
    [(["wall", "cavity"], 8, True), (["wall", "cavity"], 14, False), (["a", "cyst"], 8, False)],
)
def test_the_foreground_is_a_candidate_if_its_labels_touch(tmp_path, names, start, expected):
    for n in range(6):
        image, mask, affine = phantom(n)
        mask[:] = 0
        mask[3:8, 4:9, 3:7], mask[start : start + 5, 4:9, 3:7] = 1, 2
        save(tmp_path / "train/images" / f"{n}.nii", image, affine)
        save(tmp_path / "train/labels" / f"{n}.nii", mask, affine)
    (tmp_path / "labels.json").write_text(json.dumps(dict(enumerate(names, 1))))
    data = training_of("segment-small", tmp_path).data
    assert has_single_piece_foreground(data.train, data.labels) == expected


@pytest.mark.parametrize(("second", "is_kept"), [(0.8, True), (0.7, False)])
def test_validation_vetoes_the_foreground_if_any_label_loses(second, is_kept):
    tried = CaseScores({"a": {"dice": 0.99}, "b": {"dice": second}}, 100, ())
    plain = CaseScores({"a": {"dice": 0.5}, "b": {"dice": 0.8}}, 100, ())
    chosen = with_better_foreground([replace(plain, largest_foreground=tried)])
    assert chosen == ([tried if is_kept else plain], is_kept)


def test_a_model_stores_its_rule_and_applies_it_wherever_it_predicts(segmenter, phantoms, tmp_path):
    assert ModelFolder.open(segmenter).info.single_piece_labels == (1, 2)
    assert "largest component of left box, right box" in (segmenter / "model/README.md").read_text()
    image, mask, affine = phantom(50)
    image = np.concatenate([image, image[:, :10]], axis=1)  # with a piece of each box again
    scan = save(tmp_path / "twice.nii", image, affine)

    medloom.predict(segmenter, scan, tmp_path / "out", probabilities=True, precision="fp32")

    written, beyond = voxels_of(tmp_path / "out/twice.nii.gz"), np.s_[:, mask.shape[1] + 1 :]
    assert voxels_of(tmp_path / "out/twice/left box.probability.nii.gz")[beyond].max() > 0.5
    assert not written[beyond].any() and np.mean(written[:, : mask.shape[1]] == mask) > 0.9
    in_python = medloom.load(segmenter, precision="fp32").predict(nib.load(scan))
    np.testing.assert_array_equal(in_python.dataobj, written)
    warnings = medloom.evaluate(segmenter, phantoms).warnings
    assert "postprocessing was fitted on 3 of these 3" in " ".join(warnings)


def test_postprocessing_can_be_turned_off(phantoms, tmp_path, capsys):
    settings = TINY["segment-small"] | {"postprocessing": "none"}
    result = medloom.train("segment-small", phantoms, tmp_path, steps=1, set=settings)
    assert "Postprocessing: none." in capsys.readouterr().err
    assert not ModelFolder.open(result.run).info.single_piece_labels and not result.warnings
