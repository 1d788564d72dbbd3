"""`evaluate` for segmentation: metrics are correct and never optimistically biased."""

import json
import math
import shutil

import numpy as np
import pytest
from scipy import ndimage

import medloom

from support.commands import run
from support.masks import mask_scores
from support.phantoms import TINY, phantom, save, voxels_of, write_data_set

pytestmark = pytest.mark.usefixtures("plots")


def box(start, stop, shape=(20, 16, 12)):
    mask = np.zeros(shape, bool)
    mask[tuple(map(slice, start, stop))] = True
    return mask


def test_metrics_of_a_shifted_box_match_a_hand_calculation():
    truth, prediction, spacing = (
        box((4, 3, 2), (14, 11, 8)),
        box((4, 3, 3), (14, 11, 9)),
        (1.0, 1.5, 3.0),
    )
    assert mask_scores(prediction, truth, spacing, 3) == pytest.approx(
        {"dice": 5 / 6, "nsd": 1, "hd95": 3}
    )
    # Each box is 10 × 12 × 18 mm. Only the side walls, less one slice, are within 0.1 mm.
    assert mask_scores(prediction, truth, spacing, 0.1)["nsd"] == pytest.approx(
        44 * 18 / (44 * 18 + 2 * 120), abs=0.07
    )


def test_hd95_matches_brute_force_distances_between_surface_voxels():
    rng, spacing = np.random.default_rng(0), np.array([1.0, 1.5, 3.0])
    prediction, truth = (
        ndimage.gaussian_filter(rng.normal(size=(14, 12, 8)), 1.5) > 0.03 for _ in range(2)
    )
    a, b = (
        np.argwhere(mask & ~ndimage.binary_erosion(mask)) * spacing for mask in (prediction, truth)
    )
    distances = np.linalg.norm(a[:, None] - b, axis=-1)
    expected = max(np.percentile(distances.min(axis), 95) for axis in (0, 1))
    assert mask_scores(prediction, truth, tuple(spacing), 1)["hd95"] == pytest.approx(
        expected, rel=1e-5
    )


def test_a_missed_label_is_scored_and_two_empty_masks_are_not(tmp_path, capsys):
    full, empty = box((4, 3, 2), (9, 9, 6)), box((0, 0, 0), (0, 0, 0))
    pairs = {
        "exact": (full, full),
        "missed": (full, empty),
        "false": (empty, full),
        "empty": (empty, empty),
    }
    for seed, (name, (truth, prediction)) in enumerate(pairs.items()):
        save(
            tmp_path / "data/images" / f"{name}.nii", np.random.default_rng(seed).random(full.shape)
        )
        save(tmp_path / "data/labels" / f"{name}.nii", truth.astype(np.uint8))
        save(tmp_path / "found" / f"{name}.nii.gz", prediction.astype(np.uint8))

    outcome = run(
        capsys,
        "evaluate",
        "--predictions",
        tmp_path / "found",
        "--data",
        tmp_path / "data",
        "--json",
    )

    result = json.loads(outcome.out)
    expected = {"dice": 1 / 3, "nsd": 1 / 3, "hd95": 2 / 3 * math.hypot(*full.shape)}
    assert [*result][:6] == ["task", "split", "cases", "metrics", "intervals", "labels"]
    assert {key: result["metrics"][key] for key in expected} == pytest.approx(expected)
    expected |= {"cases": 3, "missed": 1, "falsely_found": 1}
    assert {key: result["labels"]["1"][key] for key in expected} == pytest.approx(expected)


def test_a_model_and_its_saved_masks_get_the_same_metrics(segmenter, phantoms, tmp_path, capsys):
    medloom.predict(segmenter, phantoms, tmp_path / "masks")
    from_model = medloom.evaluate(segmenter, phantoms, out=tmp_path / "scores")

    assert (from_model.split, from_model.cases) == ("val", 3)
    assert (
        from_model.as_dict()
        == medloom.evaluate(predictions=tmp_path / "masks", data=phantoms).as_dict()
    )
    truth, prediction = (
        voxels_of(folder / "case10.nii.gz") == 1
        for folder in (phantoms / "labelsTr", tmp_path / "masks")
    )
    assert from_model.per_case[0]["dice"] == pytest.approx(
        2 * (truth & prediction).sum() / (truth.sum() + prediction.sum())
    )
    assert from_model.metrics["dice"] > 0.85
    assert len((tmp_path / "scores" / "cases.csv").read_text().splitlines()) == 1 + 3 * 2
    assert medloom.evaluate(segmenter, phantoms, out=tmp_path / "scores") == from_model
    assert "trained on" not in capsys.readouterr().err

    (tmp_path / "masks" / "case9.nii.gz").unlink()
    with pytest.raises(medloom.UserError, match=r"lacks the masks of 1 case\n  case9"):
        medloom.evaluate(predictions=tmp_path / "masks", data=phantoms)


def test_labels_are_matched_by_name_not_by_value(segmenter, phantoms, tmp_path):
    swapped = write_data_set(tmp_path, labels={"left box": 7, "right box": 1})
    assert (
        medloom.evaluate(segmenter, swapped).labels == medloom.evaluate(segmenter, phantoms).labels
    )


def test_a_source_is_not_scored_on_a_label_it_lacks(segmenter, phantoms, tmp_path):
    partial = write_data_set(tmp_path, train=0, val=2, labels={"left box": 1}, first_seed=50)
    labels = medloom.evaluate(segmenter, [phantoms, partial]).labels
    assert (labels["left box"]["cases"], labels["right box"]["cases"]) == (5, 3)


def test_ignored_voxels_are_not_scored(tmp_path):
    data = write_data_set(tmp_path / "data", train=0, val=1, labels={"left box": 1, "ignore": 2})
    _, mask, affine = phantom(0)
    save(data / "labelsTr" / "case0.nii.gz", mask, affine)
    save(tmp_path / "found" / "case0.nii.gz", (mask > 0).astype(np.uint8), affine)
    result = medloom.evaluate(predictions=tmp_path / "found", data=data)
    assert result.metrics["dice"] == 1
    assert result.intervals["dice"] == (0, 1)  # one patient gives no estimate of the variance


def test_training_scans_are_recognised_under_any_name(segmenter, tmp_path, capsys):
    for name, seed in (("renamed", 0), ("new", 99)):
        image, mask, affine = phantom(seed)
        for folder, voxels in (("images", image), ("labels", mask)):
            save(
                tmp_path / folder / f"{name}.nii",
                voxels.transpose(2, 0, 1),
                affine[:, [2, 0, 1, 3]],
            )

    assert {row["case"] for row in medloom.evaluate(segmenter, tmp_path).per_case} == {"new"}
    assert medloom.evaluate(segmenter, tmp_path, split="all").cases == 2
    assert "the model was trained on 1 of these 2 scans" in capsys.readouterr().err


def test_scans_seen_only_in_pretraining_give_a_warning(phantoms, tmp_path, capsys):
    everything = shutil.copytree(phantoms, tmp_path / "data")
    (everything / "cases.csv").write_text(
        (phantoms / "cases.csv").read_text().replace(",val", ",train")
    )
    pretrained = medloom.train(
        "hyspark-small", everything, tmp_path / "pre", steps=1, set=TINY["hyspark-small"]
    )
    fine_tuned = medloom.train(
        "segment-small",
        phantoms,
        tmp_path / "seg",
        steps=1,
        init=pretrained.run,
        set=TINY["segment-small"],
    )
    medloom.evaluate(fine_tuned.run, phantoms)
    assert "--init was trained on 3 of these 3 scans" in capsys.readouterr().err
