"""`compare`: verdicts, equal training conditions, and resuming after an interruption."""

import csv
import json

import numpy as np
import pytest
import yaml

import medloom
from medloom.comparison.results import _legends
from medloom.engine.trainer import Trainer
from medloom.tasks.embedding.probes import linear_probe

from support import phantoms as volumes
from support.commands import run
from support.pictures import COLOURS, TINY, write_pictures, write_table


def faint_stripes(index, name):
    """Draws an image whose class is a faint pattern, under an uninformative brightness and tint."""
    rng = np.random.default_rng(index)
    y, x = np.indices((32, 32))
    wave = np.sin(1.5 * [x, y, (x + y) * 0.7][list(COLOURS).index(name)] + rng.uniform(0, 6))
    values = rng.uniform(60, 190, 3) + 14 * wave[..., None] + rng.normal(0, 25, (32, 32, 3))
    return values.clip(0, 255).astype(np.uint8)


@pytest.mark.slow
def test_two_seeds_are_indistinguishable_and_both_beat_random_initialisation(tmp_path, capsys):
    table = write_pictures(tmp_path / "data", 120, 60, faint_stripes)
    no_augmentation = {
        "views": {"area": [1, 1], "aspect": 1, "rotation_degrees": 0, "flip": 0},
        "batch_size": 16,
        "validate_every": 999,
    }
    runs = [
        medloom.train(
            "classify-small",
            table,
            tmp_path / f"twin{seed}",
            steps=120,
            seed=seed,
            set=TINY["classify-small"] | no_augmentation,
        ).run
        for seed in (1, 2)
    ]

    outcome = run(
        capsys,
        "compare",
        *runs,
        "--data",
        table,
        "--out",
        tmp_path / "out",
        "--fractions",
        "0.2,1",
        "--seeds",
        2,
        "--json",
    )

    result = json.loads(outcome.out)
    assert [(row["model"], row["patients"], row["verdict"]) for row in result["rows"]] == [
        (name, patients, "unclear" if name == "scratch" else "better")
        for patients in (12, 60)
        for name in ("scratch", *map(str, runs))
    ]
    scratch, first = result["rows"][:2]
    assert first["gain"] == pytest.approx(first["score"] - scratch["score"])
    assert [row["verdict"] for row in result["pairs"]] == ["unclear", "unclear"]
    assert f"the data cannot tell {runs[1]} from {runs[0]}" in result["sentence"]
    assert "data:image/png" in (tmp_path / "out" / "report.html").read_text()


def test_a_finished_trial_is_reused_only_for_the_same_inputs(image_encoder, tmp_path, monkeypatch):
    table, probe_calls = write_pictures(tmp_path / "data", 12, 12), []

    def counting_probe(*arguments, fit=linear_probe):
        probe_calls.append(arguments)
        return fit(*arguments)

    def compare(fractions):
        probe_calls.clear()
        return medloom.compare(
            image_encoder, table, tmp_path / "out", fractions=fractions, seeds=1
        ), len(probe_calls)

    monkeypatch.setattr("medloom.tasks.classification.task.linear_probe", counting_probe)
    first, _ = compare([1])
    more, count = compare([0.5, 1])
    assert (more.rows[2:], count) == (first.rows, 2)
    table.write_text(table.read_text().replace("case0.png,cyst", "case0.png,mole"))
    assert compare([1])[1] == 2


def test_segmentation_trials_share_settings_and_splits_and_resume(encoder, tmp_path, monkeypatch):
    data, updates = volumes.write_data_set(tmp_path / "data", train=4, val=2), []

    def interrupting(self, *arguments, take_step=Trainer.take_step):
        updates.append(arguments[1])
        if len(updates) == 7:
            raise KeyboardInterrupt
        return take_step(self, *arguments)

    def compare():
        settings = {"crop": [16, 16, 8], "save_every": 2}
        return medloom.compare(
            encoder, data, tmp_path / "out", fractions=[0.5], steps=4, set=settings
        )

    monkeypatch.setattr(Trainer, "take_step", interrupting)
    with pytest.raises(KeyboardInterrupt):
        compare()
    result = compare()

    assert updates == [0, 1, 2, 3, 0, 1, 2, 2, 3]
    runs = sorted(
        (tmp_path / "out" / "trials").glob("*/run"),
        key=lambda folder: "scratch" not in folder.parent.name,
    )
    scratch, pretrained = (yaml.safe_load((folder / "config.yaml").read_text()) for folder in runs)
    assert scratch | {"init": str(encoder)} == pretrained and scratch["init"] is None
    splits = [
        list(csv.DictReader((folder / "splits.csv").read_text().splitlines())) for folder in runs
    ]
    assert splits[0] == splits[1] and [row["split"] for row in splits[0]].count("train") == 2
    for row, folder in zip(result.rows, runs, strict=True):
        assert row["score"] == pytest.approx(medloom.evaluate(folder, data).metrics["dice"])
    # Two scored patients are too few for any verdict.
    assert (result.metric, result.rows[1]["verdict"]) == ("dice", "unclear")


def test_each_architecture_gets_a_separate_baseline_in_fine_tuning(
    image_encoder, pictures, tmp_path
):
    settings = TINY["byol-small"] | {"backbone.name": "test_efficientnet", "steps": 1}
    other = medloom.train("byol-small", pictures, tmp_path / "other", set=settings).run
    rows = medloom.compare(
        [image_encoder, other], pictures, tmp_path / "out", fractions="1", steps=1
    ).rows
    assert [row["baseline"] for row in rows] == ["scratch"] * 2 + [f"scratch ({other})"] * 2


def test_channels_in_a_different_order_from_the_model_s_are_refused(tmp_path):
    for name in ("a", "b"):
        volumes.save(tmp_path / f"{name}.nii", volumes.phantom(0)[0])
    training_table = write_table(tmp_path / "seen.csv", "image_t1,image_t2", "a.nii,b.nii")
    reordered_table = write_table(tmp_path / "other.csv", "image_t2,image_t1", "b.nii,a.nii")
    model = medloom.train(
        "hyspark-small",
        training_table,
        tmp_path / "run",
        steps=1,
        set=volumes.TINY["hyspark-small"],
    ).run
    with pytest.raises(medloom.UserError, match="takes the channels t1, t2"):
        medloom.compare(model, reordered_table, tmp_path / "out")


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        (["--fractions", "10,100"], "fractions above 0 and up to 1"),
        (["--seeds", 0], "1 or more"),
        (["--set", "minutes=2"], "the same length"),
        (["--recipe", "byol-small"], "gives no labels or masks"),
    ],
)
def test_invalid_arguments_exit_2(image_encoder, pictures, tmp_path, capsys, args, cause):
    outcome = run(
        capsys, "compare", image_encoder, "--data", pictures, "--out", tmp_path / "out", *args
    )
    assert (outcome.status, cause in outcome.err) == (2, True), outcome.err
    assert not (tmp_path / "out").exists()


def test_a_model_has_one_curve_even_if_its_plan_changes_with_the_labels():
    rows = [
        {"model": model, "input_size": size, "parameters": 2e6}
        for model, size in [("a", "64"), ("a", "96"), ("b", "64"), ("b", "64")]
    ]
    assert _legends(rows) == {"a": "a", "b": "b: 64, 2 M parameters"}
