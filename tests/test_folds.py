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

pytestmark = pytest.mark.usefixtures("no_plots")


@given(st.lists(st.tuples(st.integers(0, 24), st.booleans()), min_size=1), st.integers(2, 6))
def test_each_patient_outside_test_is_validated_once_in_even_folds(scans, count):
    source = Source(Path())
    cases = [
        Case(
            source,
            (Path(f"{n}.png"),),
            ("auto",),
            str(n),
            str(patient),
            split="test" if patient > 20 else "val" if flag else "train",
            class_labels={"rare" if patient < 6 else "common": 1},
        )
        for n, (patient, flag) in enumerate(scans)
    ]
    validated, sizes, rare = Counter(), [], []
    for number in range(1, count + 1):
        split = assign_fold(cases, f"{number}/{count}")
        of = {
            name: {int(own.patient) for own in split if own.split == name}
            for name in ("train", "val", "test")
        }
        assert not of["train"] & of["val"] and of["test"] == {n for n, _ in scans if n > 20}
        validated.update(of["val"])
        sizes.append(len(of["val"]))
        rare.append(sum(patient < 6 for patient in of["val"]))
    assert validated == Counter({n for n, _ in scans if n <= 20})
    assert max(sizes) - min(sizes) <= 1 and max(rare) - min(rare) <= 1
    assert assign_fold(cases[::-1], f"0/{count}")[::-1] == split


def test_nnu_net_s_folds_keep_their_numbers(phantoms, tmp_path):
    data = shutil.copytree(phantoms, tmp_path / "data", ignore=shutil.ignore_patterns("*.csv"))
    names = [f"case{n}" for n in range(11)]
    folds = [{"val": names[n::3], "train": [*{*names} - {*names[n::3]}]} for n in range(3)]
    (data / "splits_final.json").write_text(json.dumps(folds))
    for number in range(4):
        cases = discover(DataSettings(sources=[str(data)], fold=f"{number}/3")).cases
        assert {own.name for own in cases if own.split == "val"} == {*names[number % 3 :: 3]}


@pytest.mark.parametrize(
    ("recipe", "score"), [("classify-small", "probability/cyst"), ("segment-small", "dice")]
)
def test_the_pooled_result_has_each_case_from_its_own_fold(recipe, score, data_for, tmp_path):
    data, expected, fp32 = data_for(recipe), [], {"precision": "fp32"}
    for number in (1, 2):
        out = tmp_path / "cv" / str(number)
        medloom.train(recipe, data, out, steps=6, fold=f"{number}/2", set=TINY[recipe])
        rows = csv.DictReader((out / "splits.csv").read_text().splitlines())
        own = medloom.evaluate(out, data, **fp32).per_case
        assert {row["case"] for row in own} == {
            row["case"] for row in rows if row["split"] == "val"
        }
        expected += own
    pooled = medloom.evaluate(tmp_path / "cv", data, **fp32)

    def scores(rows):
        return {(row["case"], row.get("label")): row[score] for row in rows}

    assert (pooled.split, len(pooled.per_case)) == ("val", len(expected))
    assert scores(pooled.per_case) == pytest.approx(scores(expected), abs=1e-5)


@pytest.mark.parametrize(
    ("fold", "words"), [("6/5", "write K/N"), ("1", "write K/N"), ("20/20", "fewer folds")]
)
def test_an_impossible_fold_is_refused(fold, words, phantoms, tmp_path, capsys):
    ended = run(
        capsys, "train", "segment-small", "--data", phantoms, "--out", tmp_path, "--fold", fold
    )
    assert ended.status == 2 and words in ended.err
