"""`review.csv` and `review.html`: the confidence of each prediction, and its flags."""

import json
import re
import shutil

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from safetensors.torch import load_file, save_file

import medloom
from medloom.core.errors import UserError
from medloom.tasks.novelty import novelty, typical_features
from medloom.tasks.review import THUMBNAILS, Reviewer
from medloom.tasks.segmentation.confidence import MaskConfidence

from support.phantoms import TINY, phantom, save
from support.reports import read_rows


def review_of(folder):
    return {row["case"]: row for row in read_rows(folder / "review.csv")}


def confidence_of(probabilities):
    confidence, classes = MaskConfidence(probabilities.shape[:3]), probabilities.argmax(-1).numpy()
    for x, plane in enumerate(probabilities):
        confidence.add((x, slice(None), slice(None)), plane.log(), classes[x])
    return confidence, classes


def test_the_confidence_of_a_mask_is_the_mean_probability_of_each_label_after_postprocessing():
    voxels = [[0.1, 0.9, 0, 0], [0.3, 0.7, 0, 0], [0.6, 0.4, 0, 0], [0.4, 0, 0.6, 0]]
    confidence, classes = confidence_of(torch.tensor(voxels).view(2, 1, 2, 4))
    assert confidence.of(classes, 4) == pytest.approx((0.8 + 0.6) / 2, abs=0.002)
    assert confidence.of(classes, 4, expected=[3]) == pytest.approx((0.8 + 0.6) / 3, abs=0.002)
    classes[0, 0, 1] = 0
    assert confidence.of(classes, 4) == pytest.approx((0.9 + 0.6) / 2, abs=0.002)

    empty, classes = confidence_of(torch.tensor([[0.9, 0.1], [0.7, 0.3]]).view(2, 1, 1, 2))
    assert empty.of(classes, 2) == pytest.approx(0.7)


@given(st.lists(st.floats(0, 1), max_size=40, unique=True))
def test_the_least_confident_cases_have_pictures_in_any_order(confidences):
    reviewer = Reviewer()
    drawn = {c for c in confidences if reviewer.review(c, None, (), lambda: b"png")["png_base64"]}
    assert drawn >= {*sorted(confidences)[:THUMBNAILS]}


@pytest.mark.parametrize("scans", [5, 64])
def test_new_samples_of_the_training_distribution_are_not_novel_and_shifted_ones_are(scans):
    rng = np.random.default_rng(0)
    scales = rng.lognormal(size=100)
    typical = typical_features(rng.normal(size=(scans, 100)) * scales, range(scans))
    new = rng.normal(size=(50, 100))
    assert max(novelty(row * scales, typical) for row in new) < 1
    assert min(novelty((row + 4) * scales, typical) for row in new) > 1
    assert typical_features(new[:4], "aabb") is None
    assert typical_features(np.ones((9, 3)), range(9)) is None


def test_unusual_scans_and_structures_are_flagged_and_come_first(segmenter, tmp_path):
    image, mask, affine = phantom(50)
    scans = {
        "plain": image,
        "one-box": np.where(mask == 2, image + 200, image),
        "=noise": np.random.default_rng(0).normal(300, 15, image.shape).astype(np.float32),
    }
    for name, voxels in scans.items():
        save(tmp_path / "scans" / f"{name}.nii.gz", voxels, affine)
    save(tmp_path / "scans" / "twice.nii.gz", image, affine * [1.3, 1.3, 1.3, 1])
    medloom.predict(segmenter, tmp_path / "scans", out := tmp_path / "out")

    rows = review_of(out)
    assert [*rows["plain"]] == ["case", "confidence", "flags"] and rows["plain"]["flags"] == ""
    assert "right box is missing" in rows["one-box"]["flags"]
    assert "left box is unusually large" in rows["twice"]["flags"]
    assert "unlike the training scans" in rows["'=noise"]["flags"]
    confidences = [float(row["confidence"]) for row in rows.values()]
    assert confidences == sorted(confidences) and confidences[0] >= 0 and confidences[-1] <= 1
    assert float(rows["plain"]["confidence"]) > 0.9 > float(rows["one-box"]["confidence"])

    page = (out / "review.html").read_text()
    assert re.findall("<figcaption>(.*)</", page) == [name.lstrip("'") for name in rows]
    medloom.predict(segmenter, tmp_path / "scans" / "plain.nii.gz", out)  # which predicts nothing
    assert (review_of(out), (out / "review.html").read_text()) == (rows, page)


def test_a_model_and_a_folder_without_the_records_still_get_a_review(segmenter, tmp_path):
    model = shutil.copytree(segmenter / "model", tmp_path / "model")
    config = json.loads((model / "config.json").read_text())
    config = {key: value for key, value in config.items() if not key.startswith("typical_")}
    (model / "config.json").write_text(json.dumps(config))
    first, second = (save(tmp_path / f"{n}.nii.gz", *phantom(n)[::2]) for n in (1, 2))
    medloom.predict(model, first, out := tmp_path / "out")
    manifest = out / ".medloom-masks.jsonl"
    manifest.write_text(re.sub(r', "review": .*', "}", manifest.read_text()))

    assert medloom.predict(model, [first, second], out).kept == 1
    rows = review_of(out)
    assert [*rows] == ["2", "1"] and rows["1"]["confidence"] == "" != rows["2"]["confidence"]


def test_the_masks_of_another_model_are_flagged_and_not_ranked(segmenter, tmp_path):
    other = shutil.copytree(segmenter / "model", tmp_path / "other")
    weights = load_file(file := other / "model.safetensors")
    save_file({key: 1.01 * w if "heads." in key else w for key, w in weights.items()}, file)
    first, second = (save(tmp_path / f"{n}.nii.gz", *phantom(n)[::2]) for n in (1, 2))
    medloom.predict(other, first, out := tmp_path / "out")
    medloom.predict(segmenter, second, out)

    rows = review_of(out)
    assert [(name, bool(row["confidence"])) for name, row in rows.items()] == [
        ("2", True),
        ("1", False),
    ]
    assert ["another model" in row["flags"] for row in rows.values()] == [False, True]


def test_a_review_of_the_users_own_is_not_replaced(segmenter, phantoms, tmp_path):
    (tmp_path / "review.csv").write_text("mine")
    with pytest.raises(UserError, match=r"review\.csv"):
        medloom.predict(segmenter, phantoms / "imagesTr", tmp_path)
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [
        ("review.csv", "mine")
    ]


@pytest.mark.parametrize("recipe", ["classify-small", "regress-small"])
def test_whole_image_models_rank_their_predictions_and_flag_other_images(
    recipe, data_for, pictures, tmp_path
):
    run = medloom.train(recipe, data_for(recipe), tmp_path / "run", steps=30, set=TINY[recipe]).run
    checkers = np.indices((32, 32)).sum(0) % 8 // 4 * 255
    Image.fromarray(checkers.astype(np.uint8)).save(other := tmp_path / "other.png")
    result = medloom.predict(run, [pictures, other], tmp_path / "out")

    rows = review_of(tmp_path / "out")
    assert rows.keys() == (result.labels or result.values).keys()
    assert [case for case, row in rows.items() if row["flags"]] == [str(other)]
    for case, probabilities in result.probabilities.items():
        expected = max(probabilities.values()) / (2 if case == str(other) else 1)
        assert float(rows[case]["confidence"]) == pytest.approx(expected, abs=1e-6)
