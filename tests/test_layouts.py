"""Every data set layout is read into the same table of cases."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st

import medloom
from medloom.data.cases import Case, Source, unique_names
from medloom.data.discover import discover
from medloom.data.settings import DataSettings
from medloom.data.splits import assign_splits, subsample_cases

from support.geometry import found_in
from support.phantoms import phantom, save

ROWS = [
    ["image", "mask", "patient", "split"],
    ["my scans/a.nii.gz", "masks/a.nii.gz", "0012", "train"],
    ["my scans/b.nii.gz", "", "None", "val"],
]


def touch(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()


def cases_in(source, **settings):
    discovered = discover(DataSettings(sources=(str(source),), **settings))
    assert not discovered.problems
    return discovered.cases


def as_rows(cases, folder):
    def relative(path):
        return path and path.relative_to(folder).as_posix()

    return [
        [*map(relative, case.images), relative(case.mask) or "", case.patient, case.split]
        for case in cases
    ]


def as_text(separator=",", newline="\n"):
    return newline.join(separator.join(row) for row in ROWS)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("t.csv", as_text().encode()),
        ("t.csv", as_text(";", "\r\n").encode("utf-8-sig")),
        ("t.csv", f"Données de l'étude\n{as_text(chr(59))}".encode("cp1252")),
        ("t.tsv", as_text("\t").encode("utf-16")),
        ("t.csv", f"Study of 2024\n\n{as_text(newline=chr(10) * 2)}\n,,,".encode()),
        (
            "t.csv",
            as_text(" , ").replace("patient", "Subject ID").replace("val", "Validation").encode(),
        ),
        ("t.csv", as_text().replace("/", "\\").replace("mask,", "label,").encode()),
        (
            "t.jsonl",
            "\n\n".join(
                json.dumps(dict(zip(ROWS[0], row, strict=True))) for row in ROWS[1:]
            ).encode(),
        ),
        ("t.xlsx", None),
    ],
)
def test_common_table_formats_and_encodings_give_the_same_cases(tmp_path, name, content):
    touch(tmp_path, "my scans/a.nii.gz", "my scans/b.nii.gz", "masks/a.nii.gz")
    if content:
        (tmp_path / name).write_bytes(content)
    else:
        book = openpyxl.Workbook()
        sheet = book.create_sheet()
        for row in [["A title"], [], *ROWS]:
            sheet.append(row)
        book.save(tmp_path / name)
    for discovered in map(found_in, (tmp_path / name, tmp_path)):
        assert as_rows(discovered.cases, tmp_path) == ROWS[1:]
        assert all("which gives 'Données'" in problem.message for problem in discovered.problems)


@given(
    patient=st.text("ab1é ,;\"'\n", min_size=1).map(lambda text: f"x{text}x"),
    separator=st.sampled_from(",;\t"),
)
def test_any_cell_value_round_trips(tmp_path_factory, patient, separator):
    folder = tmp_path_factory.mktemp("table")
    touch(folder, "a.nii")
    with (folder / "t.csv").open("w", encoding="utf-8", newline="") as file:
        csv.writer(file, delimiter=separator).writerows([["image", "patient"], ["a.nii", patient]])
    assert cases_in(folder / "t.csv")[0].patient == patient


def test_columns_can_be_remapped_and_can_be_channels(tmp_path):
    touch(tmp_path, "ct.nii", "pet.nii")
    (tmp_path / "t.csv").write_text("image_ct,image_pet,who\nct.nii,pet.nii,p1")
    [case] = cases_in(tmp_path, columns={"patient": "Who"})
    assert (case.modalities, case.patient, len(case.images)) == (("ct", "pet"), "p1", 2)


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        ("image\na.nii", r"a.nii \(row 2 of t.csv\) does not exist. Did you mean a.nii.gz\?"),
        ("image,split\na.nii.gz,holdout", "'holdout' in row 2"),
        ("image,patient\n,p1", "no image in row 2"),
        ("picture\na.nii.gz", "data.columns.image"),
        ("image", "no rows"),
        ("image,image\na,b", "two columns named image"),
    ],
)
def test_an_invalid_table_is_refused_with_the_cause(tmp_path, table, cause):
    touch(tmp_path, "a.nii.gz")
    (tmp_path / "t.csv").write_text(table)
    with pytest.raises(medloom.UserError, match=cause):
        medloom.train("hyspark-small", tmp_path / "t.csv", tmp_path / "run")


def test_a_folder_pairs_scans_with_masks(tmp_path):
    touch(
        tmp_path,
        "train/images/a_0000.nii.gz",
        "train/labels/a.nii",
        "train/images/b.nii",
        "val/images/c.nii",
        "val/labels/c.nii",
    )
    assert as_rows(cases_in(tmp_path), tmp_path) == [
        ["train/images/a_0000.nii.gz", "train/labels/a.nii", "a", "train"],
        ["train/images/b.nii", "", "b", "train"],
        ["val/images/c.nii", "val/labels/c.nii", "c", "val"],
    ]


@pytest.mark.parametrize(
    ("files", "channels"),
    [
        (["scan_0000.nii", "scan_0001.nii", "scan_0002.nii"], [1, 1, 1]),
        (["a_0000.nii", "a_0001.nii", "b_0000.nii", "b_0001.nii"], [2, 2]),
    ],
)
def test_numbered_scans_are_not_mistaken_for_channels(tmp_path, files, channels):
    touch(tmp_path, *files)
    assert [len(case.images) for case in cases_in(tmp_path)] == channels


def test_two_mask_folders_are_reported_as_ambiguous(tmp_path):
    touch(tmp_path, "images/a.nii", "labels/a.nii", "masks/a.nii")
    assert "masks of one scan" in medloom.inspect(tmp_path).problems[0]["message"]


def test_a_folder_and_a_table_of_it_have_the_same_patients(tmp_path):
    names = ["images/site/a.nii", "images/sub-07/anat/sub-07_T1w.nii"]
    touch(tmp_path, *names)
    in_folder = [case.patient for case in cases_in(tmp_path)]
    (tmp_path / "t.csv").write_text(f"image\n{tmp_path / names[0]}\n./{names[1]}")
    assert in_folder == [case.patient for case in cases_in(tmp_path)] == ["site/a", "sub-07"]


def test_a_plain_folder_keeps_its_test_scans_and_its_patients(tmp_path):
    touch(tmp_path, "imagesTr/a.nii", "imagesTr/b.nii", "imagesTs/c.nii")
    (tmp_path / "cases.csv").write_text("case,patient\na,p\nb,p")
    actual = [(case.patient, case.split) for case in assign_splits(cases_in(tmp_path))]
    assert actual == [("p", "train"), ("p", "train"), ("c", "test")]


def test_a_stray_mask_is_not_mistaken_for_a_scan(tmp_path):
    touch(tmp_path, "a_old.nii", "a_seg.nii", "mask.nii", "unmask.nii")
    discovered = discover(DataSettings(sources=(str(tmp_path),)))
    assert [case.name for case in discovered.cases] == ["a_old", "unmask"]
    assert [problem.severity for problem in discovered.problems] == ["warning"] * 2


def test_a_missing_channel_is_reported(tmp_path):
    touch(tmp_path, "a_0000.nii", "a_0001.nii", "b_0000.nii", "b_0001.nii", "c_0000.nii")
    discovered = discover(DataSettings(sources=(str(tmp_path),)))
    assert [len(case.images) for case in discovered.cases] == [2, 2]
    assert [problem.path.name for problem in discovered.problems] == ["c_0000.nii"]


def test_the_first_nnu_net_fold_is_the_default_split(phantoms, tmp_path):
    data = shutil.copytree(phantoms, tmp_path / "data")
    (data / "cases.csv").unlink()
    (data / "splits_final.json").write_text(
        json.dumps([{"train": ["case0"], "val": ["case1", "case2"]}])
    )
    assert [case.name for case in assign_splits(cases_in(data)) if case.split == "val"] == [
        "case1",
        "case2",
    ]


def test_a_4d_decathlon_scan_has_channels(tmp_path):
    image, mask, affine = phantom(0)
    save(tmp_path / "imagesTr/a.nii.gz", np.stack([image, -image], -1), affine)
    save(tmp_path / "labelsTr/a.nii.gz", mask, affine)
    description = {
        "modality": {"0": "T2", "1": "ADC"},
        "labels": {"0": "background", "1": "left", "2": "right"},
        "training": [{"image": "./imagesTr/a.nii.gz", "label": "./labelsTr/a.nii.gz"}],
    }
    (tmp_path / "dataset.json").write_text(json.dumps(description))
    assert "1 mr+mr" in str(medloom.inspect(tmp_path))


def test_duplicates_and_patients_in_two_splits_give_warnings(tmp_path):
    image, _, affine = phantom(0)
    save(tmp_path / "a.nii.gz", image, affine)
    save(tmp_path / "b.nii", image.transpose(1, 0, 2), affine[:, [1, 0, 2, 3]])
    (tmp_path / "t.csv").write_text("image,patient,split\na.nii.gz,p,train\nb.nii,p,test")
    duplicate, leakage = (problem["message"] for problem in medloom.inspect(tmp_path).problems)
    assert "same image as" in duplicate
    assert "patient p is also in train" in leakage


def cases_for_patients(patients):
    return [
        Case(Source(Path("/data")), (Path(f"/data/{n}.nii"),), ("mr",), str(n), patient)
        for n, patient in enumerate(patients)
    ]


@given(st.lists(st.integers(0, 30).map(str), max_size=40))
def test_a_patient_keeps_the_same_split_when_scans_are_added(added):
    first = [f"p{number}" for number in range(20)]
    before, after = (
        assign_splits(cases_for_patients(first)),
        assign_splits(cases_for_patients(first + added)),
    )
    assert after[: len(first)] == before
    assert len({(case.patient, case.split) for case in after}) == len({*first, *added})


def test_a_fifth_of_the_patients_are_held_out_unless_there_are_few():
    splits = [case.split for case in assign_splits(cases_for_patients(map(str, range(2000))))]
    assert 350 < splits.count("val") < 450
    few = [str(n) for n, split in enumerate(splits) if split == "val"][:4]
    assert {case.split for case in assign_splits(cases_for_patients(few))} == {"train"}
    train_patients = [str(n) for n, split in enumerate(splits) if split == "train"][:8]
    assert [case.split for case in assign_splits(cases_for_patients(train_patients))].count(
        "val"
    ) == 1


def test_a_smaller_subsample_is_a_subset_of_a_larger_one():
    cases = cases_for_patients(map(str, range(30)))
    few, more = ({case.name for case in subsample_cases(cases, count)} for count in (5, 12))
    assert len(few) == 5 and few < more


@given(
    st.lists(
        st.tuples(
            *[st.sampled_from(["a", "A", "b"])] * 2,
            st.sampled_from(["a", "A", "a-1", ".."]),
            st.sampled_from([".nii", ".nii.gz"]),
        ),
        unique=True,
    )
)
def test_no_two_cases_get_the_same_name(paths):
    cases = [
        Case(Source(Path("/")), (Path("/", x, y, name + suffix),), ("mr",), name, "")
        for x, y, name, suffix in paths
    ]
    names = unique_names(cases)
    assert len({name.casefold() for name in names}) == len(cases)
    assert not any(name.startswith("/") or ".." in name for name in names)


def test_the_real_data_sets_match_their_documentation(real_data):
    hippocampus, abdomen = (
        medloom.inspect(real_data / name) for name in ("hippocampus", "abdomen")
    )
    assert (hippocampus.cases, hippocampus.splits) == (207, {"train": 165, "val": 42})
    assert (abdomen.cases, len(abdomen.labels), sum(abdomen.labels.values())) == (
        3,
        18,
        18 + 17 + 10,
    )
    assert not hippocampus.problems and not abdomen.problems
