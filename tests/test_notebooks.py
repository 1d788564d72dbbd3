"""What only Python offers: DataFrames, loaded models as arguments, and results shown inline."""

import json
import os
import sys
from functools import partial
from pathlib import Path
from types import MappingProxyType

import numpy as np
import pandas as pd
import pytest
import SimpleITK as sitk
import torch

import medloom
from medloom.core import console
from medloom.data.frames import saved_as_table
from medloom.tasks.results import PredictResult

from support.commands import metrics_of
from support.geometry import found_in
from support.phantoms import TINY, voxels_of
from support.pictures import picture, save_picture


def test_a_dataframe_gives_what_its_file_gives(pictures, image_encoder, tmp_path, monkeypatch):
    monkeypatch.chdir(pictures.parent)
    frame = pd.read_csv(pictures)
    from_file, from_frame = medloom.inspect(pictures), medloom.inspect(frame)
    assert from_frame.as_dict() == from_file.as_dict()

    chosen = frame[frame.split == "val"].assign(image=lambda rows: rows.image.map(Path))
    embedded = medloom.embed(image_encoder, chosen, tmp_path / "a.npz").to_frame()
    assert [*embedded.path] == [str(path.absolute()) for path in chosen.image]
    expected = medloom.load(image_encoder).embed([*chosen.image])
    np.testing.assert_allclose(np.stack(embedded.embedding), expected, atol=1e-5)


def test_a_dataframe_keeps_whole_numbers_its_index_and_the_names_of_masks(phantoms, tmp_path):
    frame = pd.DataFrame(
        {
            "image": [phantoms / "imagesTr" / f"case{n}_0000.nii.gz" for n in range(3)],
            "mask": [phantoms / "labelsTr" / "case0.nii.gz", None, np.nan],
            "patient": [7, None, 9],
        }
    ).set_index("patient")
    frame.attrs["labels"] = {1: "liver", 2: "spleen"}
    assert medloom.inspect(frame, table=tmp_path / "a.csv").labels == {"liver": 1, "spleen": 1}
    assert [*pd.read_csv(tmp_path / "a.csv", dtype=str).patient[::2]] == ["7", "9"]


def test_a_dataframe_may_list_several_masks_and_repeat_its_index(phantoms, monkeypatch):
    monkeypatch.chdir(phantoms)
    masks = [phantoms / "labelsTr" / f"case{n}.nii.gz" for n in range(2)]
    cell = "; ".join(f"labelsTr/{mask.name}" for mask in masks)
    frame = pd.DataFrame({"image": ["imagesTr/case0_0000.nii.gz"], "mask": [cell], "patient": [7]})
    [case] = found_in(saved_as_table(frame.set_index("patient", drop=False))).cases
    assert ([case.mask, *case.further_masks], case.patient) == (masks, "7")
    for unusable in (frame[:0], frame[["image", "image"]]):
        with pytest.raises(medloom.UserError, match="at least one row, and columns with distinct"):
            medloom.inspect(unusable)


def test_a_dataframe_has_the_patients_of_its_folder_wherever_the_cache_is(tmp_path, monkeypatch):
    scans = [tmp_path / "study" / site / f"{n}.png" for site in ("north", "south") for n in (1, 2)]
    for n, scan in enumerate(scans):
        scan.parent.mkdir(parents=True, exist_ok=True)
        save_picture(scan, picture(n))
    expected = [case.patient for case in found_in(tmp_path / "study").cases]
    for cache in (tmp_path / "cache", tmp_path / "study" / "north" / ".cache"):
        monkeypatch.setenv("MEDLOOM_CACHE", str(cache))
        table = saved_as_table(pd.DataFrame({"image": scans}))
        assert [case.patient for case in found_in(table).cases] == expected


def test_results_give_dataframes_and_their_reports(segmenter, phantoms, tmp_path, monkeypatch):
    monkeypatch.setattr("medloom.commands.evaluate.is_notebook", lambda: True)
    scores = medloom.evaluate(segmenter, phantoms)
    overall = scores.to_frame().query("scope == 'overall'").set_index("metric")
    assert overall.value.dice == pytest.approx(scores.to_frame("cases").dice.mean())
    html = scores._repr_mimebundle_()["text/html"]
    assert "<table" in html and "<img" in html and "<head" not in html and " body " not in html

    masks = medloom.predict(segmenter, phantoms / "imagesTr" / "case1_0000.nii.gz", tmp_path)
    [row] = masks.to_frame().to_dict("records")
    voxels = np.count_nonzero(voxels_of(row["mask"]) == 1)
    assert row["left box"] == pytest.approx(voxels * 1.5 * 2.5 / 1000)
    assert "Predictions to check" in masks._repr_mimebundle_()["text/html"]
    with pytest.raises(medloom.UserError, match="Did you mean cases"):
        scores.to_frame("case")


def test_a_loaded_model_is_used_with_the_weights_that_it_has_now(segmenter, phantoms):
    model = medloom.load(segmenter)
    assert (
        medloom.evaluate(model, phantoms).metrics == medloom.evaluate(segmenter, phantoms).metrics
    )
    with torch.no_grad():
        model.network.heads[0].bias[0] += 1e4  # everything is now background
    assert medloom.evaluate(model, phantoms).metrics["dice"] == 0


def test_a_loaded_classifier_is_not_calibrated_twice():
    folder = Path(__file__).parent / "stored/v3/classify"
    model = medloom.load(folder, device="cpu")
    assert model._stored_as() == folder
    with torch.no_grad():
        model.network.head.bias[0] += 1
    saved = medloom.load(model, device="cpu")
    torch.testing.assert_close(saved.state_dict(), model.state_dict())


def test_a_label_does_not_replace_the_column_of_the_same_name(tmp_path):
    result = PredictResult(tmp_path, {"a": tmp_path / "a.nii.gz"}, {"a": {"mask": 2.5}})
    [row] = result.to_frame().to_dict("records")
    assert row == {"case": "a", "mask": tmp_path / "a.nii.gz", "mask (class)": 2.5}


def test_arguments_are_converted_and_none_keeps_the_default(pictures, tmp_path):
    arguments = {"steps": "7", "seed": np.array(3), "batch_size": 4.0}
    settings = MappingProxyType(TINY["classify-small"])
    plan = medloom.train("classify-small", (pictures,), set=settings, dry_run=True, **arguments)
    assert [plan.settings[key] for key in arguments] == [7, 3, 4]
    assert medloom.cache(clear=None).cleared_bytes == 0
    (recipe := tmp_path / "recipe.yaml").write_text(medloom.recipes("classify-small"))
    assert medloom.recipes(recipe) == medloom.recipes(str(recipe))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: medloom.inspect(np.zeros((4, 4))), "ndarray as `data`.*medloom.load"),
        (lambda: medloom.inspect(sitk.Image(512, 512, 99, sitk.sitkUInt8)), "Image as `data`"),
        (lambda: medloom.inspect({"image": ["a.png"]}), "dict as `data`"),
        (lambda: medloom.inspect("image,label\n" + "a.png,x\n" * 99), "too long"),
        (lambda: medloom.load(torch.nn.Linear(2, 2)), "Linear as `model`"),
        (lambda: medloom.predict(pd.DataFrame(), "a", "b"), "DataFrame as `model`"),
        (lambda: medloom.train("segment", "a", 3), "int as `out`"),
        (lambda: medloom.train("segment", "a", "b", set="seed=1"), "str as `set`"),
        (lambda: medloom.evaluate("a", "b", tolerance_mm="1 mm"), "str as `tolerance_mm`"),
    ],
)
def test_a_wrong_type_is_named(call, message):
    with pytest.raises(medloom.UserError, match=message):
        call()


def tracked(tracker, pictures, out):
    settings = TINY["classify-small"] | {"tracker": tracker}
    return medloom.train("classify-small", pictures, out, steps=3, set=settings).run


def test_mlflow_gets_the_logged_metrics(pictures, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", (tmp_path / "mlruns").as_uri())
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    run = tracked("mlflow", pictures, tmp_path / "run")
    from mlflow import MlflowClient

    name = json.loads((run / "trackers.json").read_text())["mlflow"]
    history = {entry.step: entry.value for entry in MlflowClient().get_metric_history(name, "loss")}
    assert history == {line["step"]: line["loss"] for line in metrics_of(run)}
    assert str(pictures.parent) not in str(MlflowClient().get_run(name).data)


def test_wandb_gets_the_logged_metrics_and_no_path_of_the_data(pictures, tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    for name in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / "wandb"))
    run = tracked("wandb", pictures, tmp_path / "run")
    sys.modules["wandb"].teardown()
    [file] = run.glob("wandb/offline-*/*.wandb")
    recorded = file.read_bytes()
    assert all(repr(line["loss"]).encode() in recorded for line in metrics_of(run))
    assert os.fsencode(pictures.parent) not in recorded


def test_a_missing_tracker_names_its_extra(pictures, tmp_path, monkeypatch):
    monkeypatch.setattr("medloom.core.errors.find_spec", lambda name: None)
    with pytest.raises(medloom.UserError, match=r"medloom\[wandb\]"):
        tracked("wandb", pictures, tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_progress_in_a_notebook_is_plain_lines(monkeypatch, capsys, recwarn):
    monkeypatch.setattr(console, "Console", partial(console.Console, force_jupyter=True))
    monkeypatch.setattr(console, "LOG_LINE_EVERY_S", -1)
    with console.progress("Reading", 1) as advance:
        advance("")
    assert capsys.readouterr().err == "Reading 1/1, 0:00:00 left\n" and not recwarn
