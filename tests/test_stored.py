"""Runs and models that a release stored open, whole, in every later one.

`stored/vN` holds tiny data sets, and for each method a run of that format that was stopped at
step 40 of 44, with what the release that wrote it made of them. Never write these files again.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import medloom

from support.commands import metrics_of
from support.phantoms import voxels_of


@pytest.fixture(
    params=sorted((Path(__file__).parent / "stored").iterdir()), ids=lambda path: path.name
)
def stored(request, tmp_path):
    return shutil.copytree(request.param, tmp_path / "stored")


@pytest.mark.parametrize(
    "name",
    ["hyspark", "unet", "hybrid", "byol", "classify", "ace", "ace-small", "terms", "sat", "flat"],
)
def test_a_stopped_run_goes_on_as_it_would_have(stored, name):
    run = medloom.train(stored / name / "config.yaml").run
    expected = {
        key: losses
        for file in stored.glob("*losses.json")
        for key, losses in json.loads(file.read_text()).items()
    }[name]
    assert [line["loss"] for line in metrics_of(run)[40:]] == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("name", ["unet", "hybrid"])
def test_a_model_predicts_as_it_did_and_knows_its_scans(stored, name, capsys):
    model = medloom.load(stored / name, device="cpu", precision="fp32")
    mask = np.asarray(model.predict(stored / "data/imagesTr/case2_0000.nii.gz").dataobj)
    assert np.mean(mask != voxels_of(stored / f"{name}.nii.gz")) < 0.002
    assert set(mask.flat) == {0, 1, 2}

    medloom.evaluate(stored / name, stored / "data", split="all")
    assert "the model was trained on 2 of these 3 scans" in capsys.readouterr().err


def test_2d_models_embed_and_predict_as_they_did(stored):
    expected, image = (
        json.loads((stored / "picture.json").read_text()),
        stored / "pictures/images/case7.png",
    )
    encoder, classifier = (
        medloom.load(stored / name, device="cpu", precision="fp32") for name in ("byol", "classify")
    )
    assert encoder.embed(image) == pytest.approx(expected["embedding"], abs=1e-4)
    assert classifier.predict(image) == pytest.approx(expected["probabilities"], abs=1e-4)


@pytest.mark.parametrize("name", ["ace", "ace-small"])
def test_an_image_text_model_predicts_as_it_did(stored, name):
    model = medloom.load(stored / name, device="cpu", precision="fp32")
    expected = json.loads((stored / "findings.json").read_text())[name]
    assert model.predict(stored / "reports/images/case6.png") == pytest.approx(expected, abs=1e-4)


def test_sat_and_a_2d_segmenter_predict_as_they_did(stored):
    sat, flat = (
        medloom.load(stored / own, device="cpu", precision="fp32") for own in ("sat", "flat")
    )
    mask = np.asarray(sat.predict(stored / "data/imagesTr/case2_0000.nii.gz").dataobj)
    assert np.mean(mask != voxels_of(stored / "sat.nii.gz")) < 0.002 < np.mean(mask > 0)
    mask = flat.predict(stored / "outlined/val/images/case2.png")
    assert np.mean(mask != np.asarray(Image.open(stored / "flat.png"))) < 0.002 < np.mean(mask > 0)
