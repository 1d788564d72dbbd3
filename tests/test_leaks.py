"""No score on a patient or an image that a model has learnt from goes without a warning."""

import csv
import hashlib
import json
import re
import shutil
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import medloom
from medloom.core.seeds import stable_hash
from medloom.data import patients
from medloom.data.cases import Case, Source
from medloom.data.checks import check_cases
from medloom.data.discover import discover
from medloom.data.duplicates import near_duplicate_groups
from medloom.data.settings import DataSettings
from medloom.data.splits import assign_fold, assign_splits
from medloom.io.files import read_yaml, to_yaml
from medloom.io.records import user_key
from medloom.io.run_folder import RunFolder

from support.commands import contents, model_bytes
from support.pictures import TINY, save_picture
from support.reports import read_rows, write_rows
from support.runs import crashing_at

PER_SOURCE = {"data.patient_ids": "per-source"}
IDS = [f"MRN{number}" for number in range(700, 712)]


def write_visits(table, ids, first_seed, split=None, edited=False, append=False):
    """Writes an unrelated image for each id. `edited` makes near-duplicates of the same seeds'."""
    lines = [] if append else ["image,label,patient,split"]
    for seed, patient in enumerate(ids, first_seed):
        noise = np.random.default_rng(seed).integers(40, 220, (24, 24), np.uint8)
        pixels = np.array(Image.fromarray(noise).resize((64, 64), Image.Resampling.BICUBIC))
        pixels[1, 1] ^= edited
        name = f"{'copy' if edited else 'scan'}{seed}.png"
        save_picture(table.parent / name, pixels)
        lines.append(f"{name},{'ab'[seed % 2]},{patient},{split or ''}")
    with table.open("a" if append else "w") as file:
        file.write("\n".join(lines) + "\n")
    return table


def train(data, out, steps=1, set=(), **options):
    settings = TINY["classify-small"] | {"batch_size": 2} | dict(set)
    return medloom.train("classify-small", data, out, steps=steps, set=settings, **options).run


def with_warnings(command, *arguments, **options):
    """Returns the result, and its warnings about leaks and unfinished runs as one text."""
    result = command(*arguments, **options)
    return result, about_leaks(result.warnings)


def about_leaks(warnings):
    return "\n".join(filter(re.compile("trained on|train split|step").search, warnings))


def evaluate(model, data, **options):
    return with_warnings(medloom.evaluate, model, data, precision="fp32", **options)


def in_split(run, split, column="patient"):
    rows = csv.DictReader((run / "splits.csv").read_text().splitlines())
    return [row[column] for row in rows if row["split"] == split]


def split_up(*sources, **settings):
    settings = DataSettings(sources=[*map(str, sources)], **settings)
    return patients.split_cases(discover(settings).cases, settings, with_masks=False)


def as_format_1(run):
    """Rewrites a run that has the first splitting rule as the first release stored it."""
    config = read_yaml(run / "config.yaml") | {"format_version": 1}
    assert config["data"].pop("split_version") == "1" and config["data"].pop("patient_ids")
    (run / "config.yaml").write_text(to_yaml(config))
    shutil.rmtree(run / "private")
    info = json.loads((run / "model/config.json").read_text()) | {"format_version": 2}
    for new, old in {"training_record": "trained_on", "init_record": "init_trained_on"}.items():
        info[old] = [scan for source in info.pop(new)["sources"] for scan in source["scans"]]
    del info["planned_steps"], info["split_version"], info["calibration"], info["fitting_record"]
    del info["label_column"]
    (run / "model/config.json").write_text(json.dumps(info))


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    return write_visits(tmp_path_factory.mktemp("visits") / "visits.csv", IDS, 0)


@pytest.fixture(scope="module")
def run(table, tmp_path_factory):
    return train(table, tmp_path_factory.mktemp("run"))


@pytest.fixture
def follow_up(run, tmp_path):
    """A test table of three training patients, spelt otherwise, and two new ones."""
    ids = [f" {patient.lower()}" for patient in in_split(run, "train")[:3]]
    return write_visits(tmp_path / "later" / "visits.csv", [*ids, "N1", "N2"], 100, "test")


@pytest.fixture
def another_user(tmp_path, monkeypatch):
    monkeypatch.setenv("MEDLOOM_KEY_FILE", str(tmp_path / "home" / "key"))


# Patients and splits


def test_spellings_of_one_id_are_equal_and_other_ids_are_not():
    same = [
        ("AB12", "ab 12"),
        ("12", "12.0"),
        ("0012", "12"),
        ("\uff3aoé", "zoe\u0301"),
        ("0", "0.0"),
        ("A\u20117", "a-7"),
    ]
    different = [("120", "12"), ("1.10", "1.1"), ("A01", "A1"), ("12.5", "12"), ("12,000", "12")]
    for pairs, expected in ((same, 1), (different, 2)):
        assert [len({*map(patients.normalised_id, pair)}) for pair in pairs] == [expected] * len(
            pairs
        )


def test_ids_in_paths_are_shared_between_sources_but_file_names_are_not(tmp_path):
    for name in ("a/1.nii", "a/sub-01/t1.nii", "b/1.nii", "b/sub-01_t2.nii"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    cases = discover(DataSettings(sources=[str(tmp_path / "a"), str(tmp_path / "b")])).cases
    a, subject_in_a, b, subject_in_b = (case.patient_key for case in cases)
    assert a != b and subject_in_a == subject_in_b


@given(st.lists(st.tuples(st.integers(0, 1), st.integers(0, 15)), min_size=1), st.integers(2, 5))
def test_sources_that_share_nothing_are_each_split_by_the_ids_as_written(scans, count):
    cases = [
        Case(Source(Path(str(site))), (Path(),), (), "", name, patient_id=name.lower())
        for site, number in scans
        for name in [f"Site{site}-{number}"]
    ]
    val, fold = set(), set()
    for site in "01":
        names = {case.patient for case in cases if case.source.path.name == site}
        if len(names) >= 5:
            val |= {n for n in names if stable_hash(n) % 5 == 0} or {min(names, key=stable_hash)}
        fold |= {*sorted(names, key=lambda name: stable_hash(f"fold/{name}"))[1::count]}
    assert {case.patient for case in assign_splits(cases) if case.split == "val"} == val
    assert {c.patient for c in assign_fold(cases, f"2/{count}") if c.split == "val"} == fold


@pytest.mark.parametrize("folds", [[None], ["1/3", "2/3", "3/3"]])
def test_a_patient_and_near_duplicates_stay_together_across_sources(folds, table, tmp_path):
    later = write_visits(tmp_path / "later.csv", [name.lower() for name in IDS[:9]], 100)
    write_visits(later, [f"X{number}" for number in range(12)], 0, edited=True, append=True)
    validated = Counter()
    for fold in folds:
        cases, splits = split_up(table, later, fold=fold), defaultdict(set)
        for case in cases:
            splits[int(case.name[4:]) % 100].add(case.split)  # the seed tells whose scan it is
        assert {*map(frozenset, splits.values())} == {frozenset(["train"]), frozenset(["val"])}
        validated.update(patient for patient in splits if splits[patient] == {"val"})
        assert fold is None or [*splits.values()].count({"val"}) == 4
        assert {c.name: c.split for c in split_up(later, table, fold=fold)} == {
            case.name: case.split for case in cases
        }
    assert folds == [None] or validated == Counter(range(12))


def test_a_case_without_a_split_follows_its_group_and_declared_splits_stay(tmp_path, monkeypatch):
    declared = write_visits(tmp_path / "a.csv", ["1", "2"], 0, "test")
    write_visits(declared, ["2"], 2, "train", append=True)
    free = write_visits(tmp_path / "b.csv", ["1.0", "8"], 10)
    write_visits(free, ["9"], 0, edited=True, append=True)
    expected = ["test", "test", "train", "test", "train", "test"]
    assert [case.split for case in split_up(declared, free)] == expected
    monkeypatch.delattr(patients, "check_cases")  # so no scan is read
    assert [case.split for case in split_up(declared)] == expected[:3]


def test_inspect_reports_patients_that_sources_share(tmp_path):
    def messages(first_split, second_split, **options):
        a = write_visits(tmp_path / "a.csv", ["AB12", "12", "7"], 0, first_split)
        b = write_visits(tmp_path / "b.csv", ["ab12", "12.0", "8"], 10, second_split)
        return [problem["message"] for problem in medloom.inspect([a, b], **options).problems]

    [shared] = messages(None, None)
    assert "b.csv shares 2 patients with" in shared and "data.patient_ids=per-source" in shared
    assert ["is also in train of" in text for text in messages("train", "test")] == [True, True]
    assert messages("train", "test", set=PER_SOURCE) == []


@pytest.mark.slow
def test_no_near_duplicate_of_a_real_ultrasound_crosses_the_split(real_data):
    def crossing(**settings):
        checked = check_cases(split_up(real_data / "breast", **settings)).cases
        groups = near_duplicate_groups([entry.stats.signature for entry in checked])
        return sum(len({checked[n].case.split for n in group}) > 1 for group in groups)

    assert crossing() == crossing(fold="2/5") == 0 < crossing(split_version=1)


# Scores


def test_second_visits_and_copies_are_not_unseen(run, table, tmp_path):
    table = shutil.copytree(table.parent, tmp_path / "data") / table.name
    assert evaluate(run, table)[1] == ""
    write_visits(table, IDS, 100, append=True)
    write_visits(table, [f"X{number}" for number in range(12)], 0, edited=True, append=True)
    result, warnings = evaluate(run, table)
    held_out = [IDS.index(patient) for patient in in_split(run, "val")]
    assert {row["case"] for row in result.per_case} == {
        name for n in held_out for name in (f"scan{n}", f"scan{n + 100}", f"copy{n}")
    }
    assert f"leaving out {2 * (12 - len(held_out))} new scans" in warnings


def test_a_test_table_of_training_patients_is_scored_with_a_warning(run, follow_up, capsys):
    result, warnings = evaluate(run, follow_up)
    assert result.cases == 5 and "trained on the patients of 3 of these 5 scans" in warnings
    assert "mrn" not in warnings.lower() and ".png" not in warnings
    assert "scan100.png (patient mrn" in capsys.readouterr().err
    assert evaluate(run, follow_up, set=PER_SOURCE)[1] == ""

    write_visits(follow_up, in_split(run, "train")[:4], 100)
    result, warnings = evaluate(run, follow_up)
    assert result.split == "new" and "the patients of 4 of these 4 scans" in warnings


def test_a_training_scan_reveals_its_patient_under_a_new_id(run, tmp_path):
    data = write_visits(tmp_path / "t.csv", ["Z"], IDS.index(in_split(run, "train")[0]), "train")
    write_visits(data, ["Z", "Y"], 100, "test", append=True)
    assert "trained on the patients of 1 of these 2 scans" in evaluate(run, data)[1]


def test_a_near_duplicate_in_a_separate_test_set_is_found_with_the_run(run, table, tmp_path):
    copies = write_visits(tmp_path / "copies.csv", range(12), 0, "test", edited=True)
    expected = f"near-duplicates of {len(in_split(run, 'train'))} of these 12 scans"
    assert expected in evaluate(run, copies)[1]

    declared = write_visits(tmp_path / "all.csv", IDS, 0, "train")
    alone = shutil.copytree(run / "model", tmp_path / "model")
    assert expected in evaluate(alone, [declared, copies])[1]


def test_separate_sites_hide_no_leak_within_a_site(tmp_path):
    a, b = (write_visits(tmp_path / f"{n}.csv", [1, 2], 10 * n, "train") for n in (0, 1))
    write_visits(a, [3, 4], 2, "val", append=True)
    write_visits(b, [3, 4], 12, "train", append=True)
    run = train([a, b], tmp_path / "run", set=PER_SOURCE)
    warnings = about_leaks(RunFolder(run).read_warnings())
    model = shutil.copytree(run / "model", tmp_path / "model")
    assert warnings == evaluate(model, [a, b])[1] == ""

    leak = "the patients of 1 of these 2 scans"
    write_visits(a, [1, 3], 50, "test")  # the same table, which only the run knows by its path
    assert leak in evaluate(run, a, set=PER_SOURCE)[1]
    write_visits(a, [2], 1, "train", append=True)  # and now by a training scan too
    assert leak in evaluate(model, a, set=PER_SOURCE)[1]
    assert leak in evaluate(model, write_visits(tmp_path / "new.csv", [1, 9], 60, "test"))[1]


def test_training_warns_of_leaks_into_val_and_the_init_chain_is_kept(run, follow_up, tmp_path):
    data = write_visits(tmp_path / "tune.csv", ["A", "B"], 20, "train")
    write_visits(data, ["a", in_split(run, "train")[0]], 30, "val", append=True)
    write_visits(data, ["C"], 21, "val", edited=True, append=True)
    tuned = train(data, tmp_path / "tuned", init=run)
    warnings = about_leaks(RunFolder(tuned).read_warnings())
    for leak in ("model was trained on the patients", "near-duplicates", "--init was trained on"):
        assert any(
            leak in line and "1 of these 3 validation" in line for line in warnings.split("\n")
        )

    last = train(data, tmp_path / "last", init=shutil.copytree(tuned / "model", tmp_path / "m"))
    assert "--init was trained on the patients of 3 of these 5" in evaluate(last, follow_up)[1]
    assert "model was trained on the patients of 3" in evaluate(last, follow_up, ensemble=run)[1]


def test_a_case_goes_only_to_the_folds_that_never_saw_its_patient(table, tmp_path):
    folds = [train(table, tmp_path / "cv" / f"{n}", fold=f"{n}/2") for n in (1, 2)]
    later = write_visits(tmp_path / "later.csv", IDS, 100, "test")
    expected = {
        row["patient"]: row["probability/a"]
        for fold in folds
        for row in evaluate(fold, later)[0].per_case
        if row["patient"] in in_split(fold, "val")
    }
    pooled, warnings = evaluate(tmp_path / "cv", later)
    actual = {row["patient"]: row["probability/a"] for row in pooled.per_case}
    assert actual == pytest.approx(expected, abs=1e-5) and warnings == ""
    assert "the patients of 6 of these 12" in evaluate(folds[0], later, ensemble=folds[0])[1]


def test_compare_warns_of_leaks_into_its_scored_cases(run, tmp_path):
    data = write_visits(tmp_path / "t.csv", "ABCD", 20, "train")
    write_visits(data, ["a", *in_split(run, "train")[:2], "E"], 30, "val", append=True)
    options = {"fractions": 1, "seeds": 1, "precision": "fp32"}
    _, warnings = with_warnings(medloom.compare, run, data, tmp_path / "out", **options)
    assert "the train split holds the patients of 1 of these 4" in warnings
    assert "the model was trained on the patients of 2 of these 4" in warnings


# The record and its key


def test_a_model_folder_reveals_no_patient_and_twin_runs_write_the_same(run, table, tmp_path):
    def files(folder):
        return {path.name: content for path, content in contents(folder / "model").items()}

    text = b" ".join(files(run).values()).lower()
    keys = json.loads((run / "private/keys.json").read_text())["keys"].values()
    hashes = [hashlib.sha256(name.lower().encode()).hexdigest()[:16] for name in IDS]
    for secret in (*IDS, *hashes, *keys, user_key(create=False).hex(), str(table.parent)):
        assert secret.lower().encode() not in text
    assert files(train(table, tmp_path / "twin")) == files(run)


def test_patients_are_checked_with_the_users_key_or_the_run(run, follow_up, tmp_path, request):
    leak = "the model was trained on the patients of 3"
    model = shutil.copytree(run / "model", tmp_path / "model")
    assert evaluate(model, follow_up)[1].startswith(leak)

    request.getfixturevalue("another_user")
    assert evaluate(shutil.copytree(run, tmp_path / "moved"), follow_up)[1].startswith(leak)
    assert evaluate(model, follow_up)[1].startswith("it could not be checked")
    assert evaluate(model, write_visits(follow_up, [""] * 4, 100, "test"))[1] == ""


def test_the_key_is_private_and_an_unwritable_home_does_not_stop_training(
    run, table, follow_up, another_user, tmp_path
):
    (tmp_path / "home").touch()
    assert "the patients of 3" in evaluate(train(table, tmp_path / "run"), follow_up)[1]

    (tmp_path / "home").unlink()
    assert user_key(create=True) == user_key(create=True) == user_key(create=False)
    [key] = (tmp_path / "home").iterdir()
    assert key.stat().st_mode & 0o777 == 0o600


def test_a_patient_column_is_preferred_to_a_lesion_column(run, follow_up):
    rows = read_rows(follow_up)
    renamed = [{"lesion_id": n, "mrn": row.pop("patient")} | row for n, row in enumerate(rows)]
    assert "the patients of 3 of these 5" in evaluate(run, write_rows(follow_up, renamed))[1]


def test_what_could_not_be_checked_is_said(run, tmp_path, capsys):
    data = write_visits(tmp_path / "new.csv", ["", ""], 200, "test")
    evaluate(run, data)
    notes = capsys.readouterr().err
    assert "2 of these scans have none to check" in notes and "Near-duplicates" not in notes
    model = shutil.copytree(run / "model", tmp_path / "model")
    medloom.predict(model, data, tmp_path / "out")
    evaluate(model, data)
    assert "Near-duplicates of the model's training scans cannot" in capsys.readouterr().err
    shutil.rmtree(model)
    medloom.evaluate(predictions=tmp_path / "out", data=data)
    assert "has moved or changed" in capsys.readouterr().err


def test_another_tools_predictions_are_checked_for_near_duplicates_in_train(tmp_path):
    data = write_visits(tmp_path / "t.csv", "AB", 20, "train")
    write_visits(data, "CD", 21, "test", edited=True, append=True)
    rows = [{"image": f"copy{n}.png", "a": 0.5, "b": 0.5} for n in (21, 22)]
    (tmp_path / "tool").mkdir()
    write_rows(tmp_path / "tool/predictions.csv", rows)
    _, warnings = with_warnings(medloom.evaluate, predictions=tmp_path / "tool", data=data)
    assert "the train split holds near-duplicates of 1 of these 2" in warnings


# Earlier runs, and unfinished ones


def test_a_run_of_format_1_keeps_its_split_and_its_leaks_are_found(table, tmp_path):
    later = write_visits(tmp_path / "later.csv", [name.lower() for name in IDS], 100)
    settings = {"data.split_version": 1, "save_every": 1}
    with crashing_at(1):
        train([table, later], run := tmp_path / "run", steps=2, set=settings)
    assert "from step 1 of 2" in evaluate(shutil.copytree(run / "model", tmp_path / "m"), table)[1]
    as_format_1(run)

    result, warnings = evaluate(run, [table, later], split="val")
    assert [row["case"] for row in result.per_case] == in_split(run, "val", "case")
    assert "trained on the patients of" in warnings and "from step 1 of 2" in warnings
    external = write_visits(tmp_path / "external.csv", in_split(run, "train")[:2], 200, "test")
    assert "trained on the patients of 2 of these 2" in evaluate(run, external)[1]

    repeated = medloom.train(run / "config.yaml", out=tmp_path / "repeated").run
    assert model_bytes(train([table, later], run, steps=2)) == model_bytes(repeated)
    assert in_split(repeated, "val") == in_split(run, "val")
    assert in_split(run, "val") != [c.patient for c in split_up(table, later) if c.split == "val"]


def test_locking_a_run_removes_its_own_partial_files_but_no_other_commands(tmp_path):
    own = ["checkpoints/.partial-1.pt", "model/.partial-2.json"]
    others = [".partial-3/model.onnx", ".partial-3/.partial-4.json", "masks/.partial-5.nii"]
    for name in own + others:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    with RunFolder(tmp_path).locked():
        assert [name for name in own + others if (tmp_path / name).exists()] == others
