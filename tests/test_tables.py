"""Resolving a table's cells to files, and combining related tables."""

import csv
import gzip
import io
import json
import shutil
import unicodedata

import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.geometry import found_in
from support.phantoms import INPUTS
from support.pictures import write_table


def touch(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()


@given(
    cells=st.lists(
        st.text("ab1é ,;\"'|<=", max_size=6).map(lambda text: f"x{text}x"), min_size=1, max_size=4
    ),
    kind=st.sampled_from(["csv", "csv.gz", "xlsx", "jsonl"]),
    separator=st.sampled_from(",;\t|"),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    newline=st.sampled_from(["\n", "\r\n", "\r"]),
    spelling=st.sampled_from([str.lower, str.upper, " {} ".format]),
    above=st.sampled_from([[], [["A study"], []], [["sep=;"]]]),
    slash=st.sampled_from("/\\"),
    order=st.permutations(range(3)),
)
def test_a_table_saved_in_any_way_gives_the_same_cases(
    tmp_path_factory, cells, kind, separator, encoding, newline, spelling, above, slash, order
):
    folder = tmp_path_factory.mktemp("table")
    touch(folder, *(f"my scans/{n}.png" for n in range(len(cells))))
    rows = [["Image", "Patient ID", "Split"]]
    rows = [[*map(spelling, rows[0])]]
    rows += ([f"my scans{slash}{n}.png", cell, spelling("train")] for n, cell in enumerate(cells))
    header, *body = ([row[column] for column in order] for row in rows)
    lines, path = [*above, header, *body[:1], ["", "", ""], *body[1:]], folder / f"t.{kind}"
    if kind == "xlsx":
        book = openpyxl.Workbook()
        for line in lines:
            book.active.append(line)
        book.save(path)
    elif kind == "jsonl":
        path.write_text(
            "\n".join(json.dumps(dict(zip(header, row, strict=True))) for row in body), encoding
        )
    else:
        csv.writer(text := io.StringIO(), delimiter=separator, lineterminator=newline).writerows(
            lines
        )
        content = text.getvalue().encode(encoding)
        path.write_bytes(gzip.compress(content) if kind.endswith("gz") else content)

    discovered = found_in(folder)

    assert all(encoding == "cp1252" and "UTF-8" in p.message for p in discovered.problems)
    assert [(case.images[0], case.patient, case.split) for case in discovered.cases] == [
        (folder / "my scans" / f"{n}.png", cell, "train") for n, cell in enumerate(cells)
    ]


@pytest.mark.parametrize(
    "cell",
    [
        "D:\\Studies\\2024\\scans\\é1.png",
        "\\\\server\\share\\Scans\\é1.png",
        "SCANS/É1.PNG",
        unicodedata.normalize("NFD", "scans/é1.png"),
        "scans/é1",
        "é1.png",
        "é1",
    ],
)
def test_a_path_in_any_style_resolves_to_its_file(tmp_path, cell):
    touch(tmp_path, "scans/é1.png", "masks/é1.png")
    [case] = found_in(write_table(tmp_path / "t.csv", "image,mask", f"{cell},masks/é1.png")).cases
    assert case.images[0].samefile(tmp_path / "scans/é1.png")


def test_an_ambiguous_or_missing_file_is_never_guessed(tmp_path):
    touch(tmp_path, "a/1.png", "b/1.png", "a/2.png", "3.png")
    [problem] = found_in(write_table(tmp_path / "t.csv", "image_id", "1", "2")).problems
    assert "could be" in problem.message
    # If other rows name files beside the table, subfolders are not searched for a missing one.
    [problem] = found_in(write_table(tmp_path / "t.csv", "image", "2.png", "3.png")).problems
    assert "does not exist" in problem.message


def test_a_chexpert_folder_takes_its_splits_from_its_tables(tmp_path):
    data = shutil.copytree(
        INPUTS / "chexpert/CheXpert-v1.0-small", tmp_path / "CheXpert-v1.0-small"
    )
    header, *rows = (data / "train.csv").read_text().splitlines()
    write_table(data / "train.csv", header, *rows[:2])
    write_table(data / "valid.csv", header, rows[2])
    assert [case.split for case in found_in(data).cases] == ["train", "train", "val"]


def test_isic_metadata_groups_images_by_lesion(tmp_path):
    data = shutil.copytree(INPUTS / "isic", tmp_path / "isic")
    rows = ("ISIC_0000001,55,HAM_1", "ISIC_0000002,60,", "ISIC_0000003_downsampled,55,HAM_1")
    write_table(data / "ISIC_2019_Training_Metadata.csv", "image,age_approx,lesion_id", *rows)
    first, second, third = found_in(data).cases
    assert first.patient == third.patient != second.patient
    assert second.class_labels == {"MEL": 1}


def test_a_subset_of_mimic_is_read_with_one_warning(tmp_path):
    data = shutil.copytree(INPUTS / "mimic", tmp_path / "mimic")
    shutil.rmtree(data / "files" / "p10")
    discovered = found_in(data / "mimic-cxr-2.0.0-chexpert.csv.gz")
    assert len(discovered.cases) == 1
    assert "lists 3 images that do not exist" in discovered.problems[-1].message


def test_a_missing_file_is_not_replaced_by_another_with_the_same_name(tmp_path):
    touch(tmp_path, "p1/images/1.png", "images/1.png", "images/2.png", "masks/1.png")
    rows = (f"D:\\study\\{patient}\\images\\1.png" for patient in ("p1", "p2"))
    assert len(found_in(write_table(tmp_path / "t.csv", "image", *rows)).cases) == 1
    [problem] = found_in(write_table(tmp_path / "t.csv", "image,mask", "2.png,2.png")).problems
    assert "both image and mask" in problem.message


def test_merged_cells_apply_to_each_row_and_a_split_column_is_known_by_its_values(tmp_path):
    touch(tmp_path, "1.png", "2.png")
    book = openpyxl.Workbook()
    for row in (
        ["image", "Patient No", "Data Set"],
        ["1.png", 4, "Train"],
        ["2.png", None, "Test"],
    ):
        book.active.append(row)
    book.save(tmp_path / "t.xlsx")
    assert "no Patient No in 1 row" in found_in(tmp_path).problems[0].message
    book.active.merge_cells("B2:B3")
    book.save(tmp_path / "t.xlsx")
    assert [(case.patient, case.split) for case in found_in(tmp_path).cases] == [
        ("4", "train"),
        ("4", "test"),
    ]


def test_a_possible_patient_column_is_reported(tmp_path):
    touch(tmp_path, "1.png", "2.png")
    [problem] = found_in(
        write_table(tmp_path / "t.txt", "image\tStudy ID", "1.png\t7", "2.png\t7")
    ).problems
    assert "--set 'data.columns.patient=Study ID'" in problem.message


def test_a_label_that_one_table_lacks_is_unknown_for_that_split(tmp_path):
    touch(tmp_path, "1.png", "2.png")
    write_table(tmp_path / "train.csv", "image,edema,nodule", "1.png,1,1")
    write_table(tmp_path / "valid.csv", "image,edema", "2.png,1")
    assert found_in(tmp_path).cases[1].class_labels == {"edema": 1, "nodule": -1}


@pytest.mark.parametrize("row", ["cyst;a/1.png", "cyst,a/1.png", "cyst\ta/1.png"])
def test_an_image_column_with_an_unknown_name_is_reported(tmp_path, row):
    touch(tmp_path, "a/1.png")
    table = write_table(tmp_path / "list.csv", f"Diagnostic{row[4]}X-ray file", row)
    write_table(tmp_path / "ages.csv", "name,age", "a,1")
    for source, severity in ((tmp_path, "warning"), (table, "error")):
        [problem] = found_in(source).problems
        assert (problem.path, problem.severity) == (table, severity)
        assert "--set 'data.columns.image=X-ray file'" in str(problem)


def test_images_renumbered_in_each_split_belong_to_different_patients(tmp_path):
    files = [f"{split}/cyst/{name}.png" for split in ("train", "test") for name in (1, "patient7")]
    touch(tmp_path / "images", *files)
    table = write_table(tmp_path / "t.csv", "image", *(f"images/{file}" for file in files))
    for source in (tmp_path / "images", table):
        assert len({case.patient for case in found_in(source).cases}) == 3
    [problem] = found_in(table).problems
    assert "mixes the scans of the folders test and train" in str(problem)


def test_label_and_report_columns_with_unknown_names_are_reported(tmp_path):
    touch(tmp_path, *(f"{n}.png" for n in range(6)))
    rows = [f"{n}.png,{'AB'[n % 2]},The lungs are clear on day {n},{40 + n}" for n in range(6)]
    table = write_table(tmp_path / "t.csv", "image,Befund,Bericht,age", *rows)
    label, text = map(str, found_in(table).problems)
    assert "To use Befund instead, add --set data.columns.label=Befund" in label
    assert "--set data.columns.text=Bericht" in text
    assert not found_in(table, columns={"label": "Befund"}).problems
