"""Runs and models saved by one release must work in every later release.

`stored/v1` holds tiny data sets, and for each method a run that was stopped at step 40 of 44, with
the outputs of the release that wrote it. `stored/v2` to `v4` hold models of those formats, with
their outputs. `v3` and `v4` also hold a stopped run, of run formats 2 and 3, with its data.
Never regenerate these files.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import medloom
from medloom.io.files import read_yaml
from medloom.io.model_folder import ModelFolder

from support.commands import contents, metrics_of
from support.phantoms import voxels_of
from support.pictures import write_table

STORED = Path(__file__).parent / "stored"
RUNS = ["hyspark", "unet", "hybrid", "byol", "classify", "ace", "ace-small", "terms", "sat", "flat"]
MODELS = sorted(
    path.parent.relative_to(STORED).as_posix() for path in STORED.glob("v[2-9]/*/config.json")
)


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(STORED / "v1", tmp_path / "stored")


@pytest.mark.parametrize("name", RUNS)
def test_a_stopped_run_resumes_by_recipe_name_with_the_recorded_losses(stored, name):
    """The recipes' defaults differ from these runs' settings, and some settings are newer."""
    migrated = ModelFolder.open(stored / name).info
    recipe = read_yaml(stored / name / "config.yaml")["recipe"]

    run = medloom.train(recipe, out=stored / name, device="cpu").run

    written = ModelFolder.open(run).info
    fields = {"format_version", "encoder", "preprocessor", "is_base"}
    assert migrated.model_dump(include=fields) == written.model_dump(include=fields)
    expected = {
        key: losses
        for file in stored.glob("*losses.json")
        for key, losses in json.loads(file.read_text()).items()
    }[name]
    assert [line["loss"] for line in metrics_of(run)[40:]] == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("name", ["unet", "hybrid"])
def test_a_3d_model_predicts_as_recorded_and_recognises_its_training_scans(stored, name, capsys):
    model = medloom.load(stored / name, device="cpu", precision="fp32")
    mask = np.asarray(model.predict(stored / "data/imagesTr/case2_0000.nii.gz").dataobj)
    assert np.mean(mask != voxels_of(stored / f"{name}.nii.gz")) < 0.002
    assert set(mask.flat) == {0, 1, 2}

    medloom.evaluate(stored / name, stored / "data", split="all")
    warnings = capsys.readouterr().err
    assert "the model was trained on 2 of these 3 scans" in warnings
    assert "the model is from step 40 of 44" in warnings


def test_2d_models_embed_and_predict_as_recorded(stored):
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
def test_an_image_text_model_predicts_as_recorded(stored, name):
    model = medloom.load(stored / name, device="cpu", precision="fp32")
    expected = json.loads((stored / "findings.json").read_text())[name]
    assert model.predict(stored / "reports/images/case6.png") == pytest.approx(expected, abs=1e-4)


def test_sat_and_a_2d_segmenter_predict_as_recorded(stored):
    sat, segmenter_2d = (
        medloom.load(stored / name, device="cpu", precision="fp32") for name in ("sat", "flat")
    )
    mask = np.asarray(sat.predict(stored / "data/imagesTr/case2_0000.nii.gz").dataobj)
    assert np.mean(mask != voxels_of(stored / "sat.nii.gz")) < 0.002 < np.mean(mask > 0)
    mask = segmenter_2d.predict(stored / "outlined/val/images/case2.png")
    assert np.mean(mask != np.asarray(Image.open(stored / "flat.png"))) < 0.002 < np.mean(mask > 0)


def test_a_stopped_run_also_resumes_by_its_config_file(stored):
    run = medloom.train(stored / "unet" / "config.yaml").run
    expected = json.loads((stored / "losses.json").read_text())["unet"]
    assert [line["loss"] for line in metrics_of(run)[40:]] == pytest.approx(expected, rel=1e-3)


def test_opening_a_model_of_format_1_does_not_modify_its_files(stored):
    before = contents(stored / "unet")
    medloom.predict(stored / "unet", stored / "data/imagesTr/case2_0000.nii.gz", stored / "out")
    assert contents(stored / "unet") == before


def test_a_bare_open_clip_model_of_format_1_is_still_a_base(stored):
    model = medloom.import_checkpoint("open-clip", stored / "reports/clip", stored / "imported")
    written = ModelFolder.open(model).info
    config = json.loads((model / "config.json").read_text())
    for key in ("encoder", "preprocessor", "is_base", "flipped_axes"):
        del config[key]
    for key in ("planned_steps", "training_record", "init_record", "split_version"):
        del config[key]
    del config["single_piece_labels"]
    del config["calibration"], config["fitting_record"], config["label_column"]
    config |= {"format_version": 1, "flat": False, "mirrored_axes": [], "trained_on": []}
    (model / "config.json").write_text(json.dumps(config))

    assert ModelFolder.open(model).info == written and written.is_base


@pytest.mark.parametrize("name", MODELS)
def test_a_model_of_a_later_format_gives_the_recorded_outputs(name):
    folder = STORED / name
    expected = json.loads(folder.with_name("outputs.json").read_text())[folder.name]
    model = medloom.load(folder, device="cpu", precision="fp32")
    image = STORED / "v1" / expected["input"]

    assert model.embed(image) == pytest.approx(expected["embedding"], abs=1e-4)
    if "probabilities" in expected:
        assert model.predict(image) == pytest.approx(expected["probabilities"], abs=1e-4)
    if "value" in expected:
        assert model.predict(image) == pytest.approx(expected["value"], abs=1e-3)
    if "voxels_by_value" in expected:
        mask = model.predict(image)
        counts = np.bincount(np.asarray(getattr(mask, "dataobj", mask)).ravel())
        assert counts == pytest.approx(expected["voxels_by_value"], abs=3)


def test_a_stopped_run_of_format_2_resumes_calibrates_and_knows_its_patients(tmp_path):
    stored = shutil.copytree(STORED / "v3", tmp_path / "stored")

    run = medloom.train("classify-small", out=stored / "stopped").run

    expected = json.loads((stored / "losses.json").read_text())
    assert [line["loss"] for line in metrics_of(run)[40:]] == pytest.approx(expected, rel=1e-3)
    image = stored / "data/23.png"
    resumed, finished = (
        medloom.load(path, precision="fp32") for path in (run, stored / "classify")
    )
    assert resumed.predict(image) == pytest.approx(finished.predict(image), abs=1e-3)

    rows = (f"{STORED}/v1/pictures/images/case{n}.png,mole,MRN7{n}0,test" for n in range(3))
    table = write_table(tmp_path / "later.csv", "image,label,patient,split", *rows)
    warnings = medloom.evaluate(run, table).warnings
    assert any("trained on the patients of 2 of these 3" in warning for warning in warnings)


def test_a_stopped_run_of_format_3_resumes_with_its_alignment_and_augmentation(tmp_path):
    stored = shutil.copytree(STORED / "v4", tmp_path / "stored")
    run = medloom.train("segment-small", out=stored / "stopped").run
    expected = json.loads((stored / "losses.json").read_text())
    assert [line["loss"] for line in metrics_of(run)[40:]] == pytest.approx(expected, rel=1e-3)


def test_a_run_of_an_earlier_format_is_repeated_without_the_newer_defaults(stored):
    saved = medloom.train(stored / "unet" / "config.yaml", dry_run=True).settings
    assert (saved["batch_dice"], saved["unet"]["normalisation"]) == (False, "instance")
    assert (saved["augment"]["elastic"], saved["preparation"]["slice_axis"]) == (0, None)


@pytest.mark.parametrize(
    ("recipe", "name"), [("sat-knowledge-small", "terms"), ("sat-small", "sat")]
)
def test_a_stored_sat_model_keeps_its_plain_unet_as_init(stored, recipe, name):
    data = [stored / "data", *[stored / "anatomy"] * (name == "terms")]
    settings = {"steps": 1, "text.length": 12, "text.trained_layers": 0}
    plan = medloom.train(recipe, data, init=STORED / "v2" / name, set=settings, dry_run=True)
    assert not plan.settings["unet"]["residual"]


def test_a_stored_unet_is_fine_tuned_with_its_own_architecture(stored):
    plan = medloom.train("segment", stored / "data", init=stored / "unet", steps=1, dry_run=True)
    assert (plan.settings["unet"]["block_convolutions"], plan.parameters) == (
        1,
        sum(weight.numel() for weight in medloom.load(stored / "unet").parameters()),
    )
