"""Cross-validation by patient, and its pooled result."""

import csv
import json
import shutil
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import medloom
from medloom.data.cases import Case, Source
from medloom.data.discover import discover
from medloom.data.settings import DataSettings
from medloom.data.splits import assign_fold

from support.commands import run
from support.phantoms import TINY


@given(st.lists(st.tuples(st.integers(0, 24), st.booleans()), min_size=1), st.integers(2, 6))
def test_each_non_test_patient_is_validated_once_in_balanced_folds(scans, count):
    source = Source(Path())
    cases = [
        Case(
            source,
            (Path(f"{n}.png"),),
            ("auto",),
            str(n),
            str(patient),
            split="test" if patient > 20 else "val" if is_val else "train",
            class_labels={"rare" if patient < 6 else "common": 1},
        )
        for n, (patient, is_val) in enumerate(scans)
    ]
    validated, sizes, rare = Counter(), [], []
    for number in range(1, count + 1):
        split = assign_fold(cases, f"{number}/{count}")
        patients = {
            name: {int(case.patient) for case in split if case.split == name}
            for name in ("train", "val", "test")
        }
        assert not patients["train"] & patients["val"] and patients["test"] == {
            n for n, _ in scans if n > 20
        }
        validated.update(patients["val"])
        sizes.append(len(patients["val"]))
        rare.append(sum(patient < 6 for patient in patients["val"]))
    assert validated == Counter({n for n, _ in scans if n <= 20})
    assert max(sizes) - min(sizes) <= 1 and max(rare) - min(rare) <= 1
    assert assign_fold(cases[::-1], f"0/{count}")[::-1] == split


def test_nnu_net_folds_keep_their_numbers(phantoms, tmp_path):
    data = shutil.copytree(phantoms, tmp_path / "data", ignore=shutil.ignore_patterns("*.csv"))
    names = [f"case{n}" for n in range(11)]
    folds = [{"val": names[n::3], "train": [*{*names} - {*names[n::3]}]} for n in range(3)]
    (data / "splits_final.json").write_text(json.dumps(folds))
    for number in range(4):
        cases = discover(DataSettings(sources=[str(data)], fold=f"{number}/3")).cases
        assert {case.name for case in cases if case.split == "val"} == {*names[number % 3 :: 3]}


@pytest.mark.parametrize(
    ("recipe", "score"), [("classify-small", "probability/cyst"), ("segment-small", "dice")]
)
def test_the_pooled_result_scores_each_case_with_its_held_out_fold(
    recipe, score, data_for, tmp_path
):
    data, expected, fp32 = data_for(recipe), [], {"precision": "fp32"}
    for number in (1, 2):
        out = tmp_path / "cv" / str(number)
        medloom.train(recipe, data, out, steps=6, fold=f"{number}/2", set=TINY[recipe])
        rows = csv.DictReader((out / "splits.csv").read_text().splitlines())
        fold_rows = medloom.evaluate(out, data, **fp32).per_case
        assert {row["case"] for row in fold_rows} == {
            row["case"] for row in rows if row["split"] == "val"
        }
        expected += fold_rows
    pooled = medloom.evaluate(tmp_path / "cv", data, **fp32)

    def scores(rows):
        return {(row["case"], row.get("label")): row[score] for row in rows}

    assert (pooled.split, len(pooled.per_case)) == ("val", len(expected))
    assert scores(pooled.per_case) == pytest.approx(scores(expected), abs=1e-5)


@pytest.mark.parametrize(
    ("fold", "message"), [("6/5", "write K/N"), ("1", "write K/N"), ("20/20", "fewer folds")]
)
def test_an_impossible_fold_is_refused(fold, message, phantoms, tmp_path, capsys):
    outcome = run(
        capsys, "train", "segment-small", "--data", phantoms, "--out", tmp_path, "--fold", fold
    )
    assert outcome.status == 2 and message in outcome.err
