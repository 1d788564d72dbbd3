"""The command line: settings, user errors and exit statuses."""

import csv
import json
import shutil
import subprocess
import sys
from importlib import import_module
from itertools import product
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import yaml

import medloom
from medloom.io.files import parse_assignments
from medloom.methods import registry
from medloom.training.request import Request

from support.commands import contents, run
from support.phantoms import INPUTS, phantom, save, voxels_of


def assert_refused(capsys, folder, args, *messages):
    before = contents(folder)
    outcome = run(capsys, *args)
    assert (outcome.status, outcome.out) == (2, "")
    assert all(message in outcome.err for message in messages), outcome.err
    assert contents(folder) == before


@pytest.fixture
def data(phantoms, tmp_path):
    return shutil.copytree(phantoms, tmp_path / "data")


def train_args(recipe, data, out):
    return ("train", recipe, "--data", data, "--out", out)


def test_an_empty_folder_is_refused(capsys, tmp_path):
    (tmp_path / "empty").mkdir()
    for args in (
        train_args("hyspark-small", tmp_path / "empty", tmp_path / "run"),
        ("inspect", tmp_path / "empty"),
    ):
        assert_refused(capsys, tmp_path, args, "empty holds no scans", "Give a folder of NIfTI")
    assert not (tmp_path / "run").exists()


def test_a_truncated_file_and_misaligned_masks_are_reported_together(capsys, data, tmp_path):
    shutil.copy(INPUTS / "truncated-volumes" / "b.nii.gz", data / "imagesTr" / "case0_0000.nii.gz")
    _, mask, affine = phantom(1)
    save(data / "labelsTr" / "case1.nii.gz", mask[..., :8], affine)
    _, mask, affine = phantom(2)
    affine[0, 3] += 1
    save(data / "labelsTr" / "case2.nii.gz", mask, affine)
    assert_refused(
        capsys,
        tmp_path,
        train_args("segment-small", data, tmp_path / "run"),
        *("case0_0000.nii.gz is truncated", "Copy or export it again"),
        *("x8 voxels, but its scan is", "case2.nii.gz lies 1.00 mm off", "on the scan's grid"),
    )


def test_a_run_folder_of_another_recipe_is_refused(capsys, phantoms, encoder):
    args = train_args("segment-small", phantoms, encoder)
    assert_refused(
        capsys, encoder, args, "recipe hyspark-small, not segment-small", "another --out"
    )


def test_a_non_empty_folder_that_is_not_a_run_is_refused(capsys, data):
    assert_refused(capsys, data, train_args("segment-small", data, data), "not a medloom run")


@pytest.mark.parametrize(
    ("recipe", "args", "message"),
    [
        ("segmnet-small", [], "Did you mean segment-small?"),
        ("segment-small", ["--set", "optimiser.lr=1"], "Did you mean optimizer.lr?"),
        ("segment-small", ["--set", "lr=1"], "Did you mean optimizer.lr?"),
        (
            "segment-small",
            ["--set", "batch_size=many"],
            "batch_size is 'many', but should be a valid integer",
        ),
        ("segment-small", ["--set", "crop=big"], "or should be 'auto'"),
        (
            "segment-small",
            ["--set", "network=hybrid", "--set", "crop=[9,8,8]"],
            "multiples of [8, 8, 8]",
        ),
        ("segment-small", ["--set", "augment.flip=[0.5,0,0]"], "swap left and right"),
        ("segment-small", ["--set", "freeze=encodr"], "Did you mean encoder?"),
        ("segment-small", ["--set", "preparation.modalities.MRI.intensity=zscore"], "MRI as mr"),
        ("segment-small", ["--set", "seed"], "KEY=VALUE"),
        ("segment-small", ["--steps", "3", "--minutes", "1"], "Give one"),
        ("segment-small", ["--minutes", "nan"], "minutes is nan"),
        ("segment-small", ["--device", "cuda:99"], "--device cpu"),
        ("hyspark-small", ["--set", "crop=[16,8,8]"], "too few to mask"),
    ],
)
def test_an_invalid_setting_is_refused(capsys, phantoms, tmp_path, recipe, args, message):
    assert_refused(
        capsys, tmp_path, [*train_args(recipe, phantoms, tmp_path / "run"), *args], message
    )
    assert not (tmp_path / "run").exists()


def test_segmentation_training_without_masks_is_refused(capsys, phantoms, tmp_path):
    args = train_args("segment-small", phantoms / "imagesTr", tmp_path / "run")
    assert_refused(capsys, tmp_path, args, "no scan has a mask")


def test_predict_refuses_a_pretrained_encoder(capsys, phantoms, encoder, tmp_path):
    assert_refused(
        capsys, tmp_path, ("predict", encoder, phantoms, "--out", tmp_path), "Fine-tune it first"
    )


def test_the_user_s_files_are_not_overwritten(capsys, data, segmenter):
    (data / "brain").mkdir()
    (data / "report.html").write_text("mine")
    assert_refused(capsys, data, ("demo", "--out", data), "not an earlier demo")
    assert_refused(
        capsys, data, ("evaluate", segmenter, "--data", data, "--out", data), "not an earlier"
    )


def test_a_newer_format_is_refused(capsys, phantoms, segmenter, tmp_path):
    config = shutil.copytree(segmenter / "model", tmp_path / "model") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"format_version": 99}))
    assert_refused(
        capsys, tmp_path, ("evaluate", tmp_path / "model", "--data", phantoms), "Upgrade medloom"
    )


def test_values_are_parsed_by_the_type_of_their_setting(tmp_path):
    (tmp_path / "mine.yaml").write_text(
        "recipe: segment-small\nminutes: 2\ndata: scans\nfreeze: no\noptimizer:\n  lr: 1e-4\n"
    )
    flags = parse_assignments(
        ["optimizer.clip=null", "data.columns.patient=${no}: 1", "preparation.trim=false"]
    )

    config = Request.read(tmp_path / "mine.yaml", flags).config()

    assert (config.optimizer.lr, config.optimizer.clip, config.optimizer.weight_decay) == (
        1e-4,
        None,
        0.05,
    )
    assert (config.freeze, config.data.columns, config.preparation.trim) == (
        "no",
        {"patient": "${no}: 1"},
        False,
    )
    assert (config.steps, config.minutes, config.data.sources) == (
        None,
        2,
        (str(tmp_path / "scans"),),
    )


@pytest.mark.parametrize("name", registry.recipe_files())
def test_a_printed_recipe_gives_the_same_config(capsys, tmp_path, name):
    assert name in run(capsys, "recipes").out.split()
    (tmp_path / "printed.yaml").write_text(run(capsys, "recipes", name).out)
    assert Request.read(tmp_path / "printed.yaml", {}).config() == Request.read(name, {}).config()


def test_the_hyspark_recipe_has_the_published_hyperparameters():
    recipe = yaml.safe_load(medloom.recipes("hyspark"))
    optimizer = {
        key: recipe["optimizer"][key]
        for key in ("lr", "weight_decay", "final_weight_decay", "clip")
    }
    assert optimizer == {"lr": 1e-4, "weight_decay": 0.04, "final_weight_decay": 0.2, "clip": 5}
    assert (recipe["epochs"], recipe["schedule"]["warmup"], recipe["mask_ratio"]) == (
        100,
        0.4,
        0.75,
    )
    assert (recipe["encoder"]["widths"], recipe["decoder_width"]) == ([32, 64, 128, 256, 384], 768)


def test_clearing_the_cache_keeps_other_files(phantoms, tmp_path, monkeypatch):
    monkeypatch.setenv("MEDLOOM_CACHE", str(tmp_path))
    (tmp_path / "notes.txt").write_text("mine")
    medloom.evaluate(predictions=phantoms / "labelsTr", data=phantoms)
    size = medloom.cache().size_bytes
    assert medloom.cache(clear=True).cleared_bytes == size > 0
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


@pytest.mark.parametrize(
    "args", [["--help"], ["recipes", "segment"], ["inspect", INPUTS / "decathlon"]]
)
def test_quick_commands_of_the_installed_script_do_not_import_torch(args):
    script = Path(sys.executable).with_name("medloom")
    process = subprocess.run(
        [sys.executable, "-X", "importtime", script, *args],
        capture_output=True,
        text=True,
        check=True,
    )
    imported = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert "typer" in imported and "torch" not in imported


@pytest.mark.parametrize("blocks", ["few", pytest.param("all", marks=pytest.mark.slow)])
def test_the_demo_runs_the_whole_pipeline(capsys, tmp_path, monkeypatch, blocks):
    if blocks == "few":
        data = import_module("medloom.data.demo")
        monkeypatch.setattr(data, "X_STARTS", data.X_STARTS[:2])
        monkeypatch.setattr(data, "Z_STARTS", data.Z_STARTS[1:2])
        monkeypatch.setattr(data, "BLOCK_SIZE", 32)
    demo = import_module("medloom.commands.demo")
    monkeypatch.setattr(demo, "PRETRAIN_MINUTES", 0.01)
    monkeypatch.setattr(demo, "SEGMENT_MINUTES", 0.01)

    outcome = run(capsys, "demo", "--out", tmp_path)

    *_, dice, report = outcome.out.splitlines()
    assert Path(report.removeprefix("Report: ")).is_file()
    assert "inflates" not in outcome.err

    # The demo writes one mask, but scores the whole validation split.
    brain, repeated = tmp_path / "brain", tmp_path / "again"
    rows = csv.DictReader((brain / "cases.csv").read_text().splitlines())
    names = [Path(row["image"]).name for row in rows if row["split"] == "val"]
    medloom.predict(tmp_path / "seg", [brain / "images" / name for name in names], repeated)
    [written] = (tmp_path / "masks").glob("*.nii.gz")
    np.testing.assert_array_equal(voxels_of(written), voxels_of(repeated / written.name))
    scores = []
    for name, label in product(names, (1, 2)):
        prediction, truth = (
            voxels_of(folder / name) == label for folder in (repeated, brain / "labels")
        )
        scores.append(2 * np.sum(prediction & truth) / (prediction.sum() + truth.sum()))
    assert float(dice.split()[-1]) == pytest.approx(np.mean(scores), abs=5e-4)  # three decimals
    assert np.mean(scores) > 0.01


@pytest.mark.parametrize("args", [("predict", "model", "scans", "--out", "masks"), ("cache",)])
@pytest.mark.parametrize("while_importing", [False, True])
def test_an_interrupted_command_says_so_and_exits_with_1(
    capsys, monkeypatch, args, while_importing
):
    monkeypatch.setattr(medloom, args[0], interrupt := Mock(side_effect=KeyboardInterrupt))
    if while_importing:
        monkeypatch.delattr(medloom, args[0])
        monkeypatch.setattr(medloom, "__getattr__", interrupt)

    outcome = run(capsys, *args)

    assert (outcome.status, outcome.out) == (1, "")
    assert outcome.err == "error: interrupted before the command had finished.\n"
