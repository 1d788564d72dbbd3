"""Reports as hospitals export them, and the published test tables."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from openpyxl import Workbook
from PIL import Image
from sklearn.model_selection import train_test_split
from torchvision import transforms

import medloom
from medloom.data.discover import discover
from medloom.data.labels import Classes, classes_of
from medloom.data.layouts.published_tables import CHEXPERT_FIVE
from medloom.data.preprocessing.resize import resize_image
from medloom.data.reading import LoadedImage, load_image
from medloom.data.settings import DataSettings, ImageSettings
from medloom.data.text import read_report_files, sample_sentences
from medloom.inference.settings import TextSettings
from medloom.tasks.zero_shot.model import report_text

from support.phantoms import INPUTS
from support.pictures import picture, save_picture, write_table
from support.reports import write_rows

CLEAN = "The heart's size is normal. No finding."


def cases_of(table, **settings):
    found = read_report_files(discover(DataSettings(sources=(str(table),), **settings)))
    assert not [problem for problem in found.problems if problem.severity == "error"]
    return found.cases


@pytest.mark.parametrize(
    ("cells", "columns"),
    [
        ({"Report": "The heart\u2019s  size\r\nis normal.\u00a0No &#102;inding."}, {}),
        ({"Impression": "No finding.", "FINDINGS": "The heart's size is normal."}, {}),
        ({"text": "nan", "findings": "", "impression": CLEAN}, {}),
        ({"Report": "Final", "findings": CLEAN}, {}),
        ({"text": CLEAN, "findings": "Other words."}, {}),
        ({"text": "Other words.", "findings": CLEAN, "impression": "More."}, {"text": "findings"}),
        ({"text": "Other words.", "Befund": CLEAN}, {"findings": "Befund"}),
        ({"report": "reports\\s1.txt"}, {}),
    ],
)
def test_every_export_gives_the_clean_report(tmp_path, cells, columns):
    (tmp_path / "reports").mkdir()
    (tmp_path / "reports" / "s1.txt").write_text(CLEAN.replace(". ", ".\n "), encoding="utf-16")
    row = {"image": save_picture(tmp_path / "a_x1024_y.png", picture(0)).name} | cells
    book = Workbook()
    book.active.append(list(row))
    book.active.append([cell.replace("\r", "_x000D_") for cell in row.values()])
    book.save(tmp_path / "table.xlsx")
    for table in (write_rows(tmp_path / "table.csv", [row]), tmp_path / "table.xlsx"):
        [case] = cases_of(table, columns=columns)
        assert report_text(case.report, TextSettings()) == CLEAN


@pytest.mark.parametrize("file", ["gone.txt", "letters/1.pdf"])
def test_a_report_file_that_cannot_be_read_is_named(tmp_path, file):
    row = {"image": save_picture(tmp_path / "a.png", picture(0)), "report": file}
    [problem] = medloom.inspect(write_rows(tmp_path / "table.csv", [row])).problems
    assert (problem["severity"], problem["path"]) == ("error", str(tmp_path / file))


def test_a_column_of_marks_is_a_finding_whatever_its_name(tmp_path):
    row = {"image": save_picture(tmp_path / "a.png", picture(0)), "Findings": 1, "Report": 1}
    [case] = cases_of(write_rows(tmp_path / "table.csv", [row]))
    assert (case.report, case.class_labels) == (None, {"Findings": 1, "Report": 1})


def test_an_open_quote_does_not_hide_rows(tmp_path):
    lines = ["image\ttext", 'a.png\t"Ground glass', "b.png\tClear.", "c.png\tClear."]
    [problem] = medloom.inspect(write_table(tmp_path / "table.tsv", *lines)).problems
    assert "row 2 that is not closed" in problem["message"]


@pytest.mark.parametrize(
    ("whole", "kept"),
    [
        (
            "FINAL REPORT\n INDICATION: Cough.\n\n FINDINGS:\n Lungs: clear. HEART: large.\n"
            " IMPRESSION: Cardiomegaly.\n RECOMMENDATION(S): Echo.",
            "Lungs: clear. HEART: large. Cardiomegaly.",
        ),
        ("Findings and impression: Clear.\nComparison: None.\nconclusion: Fine.", "Clear. Fine."),
        ("No headings here.", "No headings here."),
    ],
)
def test_findings_and_impression_are_cut_from_a_whole_report(whole, kept):
    assert report_text(whole, TextSettings(sections=True)) == kept


def test_some_sentences_are_whole_and_as_many_as_asked():
    sentences = [f"Finding {letter} is 1.5 cm." for letter in "abcdefghij"]
    rng, text = np.random.default_rng(0), "1. " + " ".join(sentences)
    draws = [sample_sentences(text, 0.5, rng) for _ in range(200)]
    assert all(sum(len(own) + 1 for own in sentences if own in it) == len(it) + 1 for it in draws)
    assert np.mean([own.count("cm.") for own in draws]) == pytest.approx(5, abs=0.4)


@given(st.integers(9, 70), st.integers(9, 70))
def test_both_geometries_are_torchvision_s(height, width):
    pixels = np.random.default_rng(0).integers(256, size=(height, width, 3), dtype=np.uint8)
    bicubic = transforms.InterpolationMode.BICUBIC
    for fit, size in {"crop": 24, "squash": (24, 24)}.items():
        settings = ImageSettings(channels=3, white=255, fit=fit, resampling="bicubic")
        expected = transforms.CenterCrop(24)(
            transforms.Resize(size, bicubic)(Image.fromarray(pixels))
        )
        found = resize_image(LoadedImage(pixels, ()), 24, settings)
        np.testing.assert_array_equal(found.transpose(1, 2, 0), expected)


def test_an_inverted_x_ray_is_read_as_its_twin():
    first, second = (load_image(own).pixels for own in (INPUTS / "xray-monochrome1").rglob("*.dcm"))
    np.testing.assert_array_equal(first, second)


def competition(folder, rows, ids):
    x_ray = next((INPUTS / "xray-monochrome1").rglob("*.dcm")).read_bytes()
    (folder / "images" / "deep").mkdir(parents=True)
    for name in ids:
        (folder / "images" / "deep" / f"{name}.dcm").write_bytes(x_ray)
    table = write_rows(folder / "stage_2.csv", rows)
    assert medloom.inspect(table).cases == len(set(ids))
    tested = {case.name: classes_of(case) for case in cases_of(table) if case.split == "test"}
    return tested, pd.read_csv(table, dtype=str)


def test_rsna_s_table_gives_the_published_test_cases(tmp_path):
    ids = [f"p{7 * number % 41}" for number in range(41)]
    box = dict.fromkeys(("x", "y", "width", "height"), "")
    rows = [{"patientId": own, **box, "Target": n % 2} for n, own in enumerate(ids)]
    tested, frame = competition(tmp_path, rows + rows[1::2], ids)
    _, expected = train_test_split(
        frame.groupby("patientId").Target.max(), test_size=0.15, random_state=0
    )
    assert tested == {
        name: [["No Finding", "pneumonia"][int(own)]] for name, own in expected.items()
    }


def test_siim_s_table_gives_the_published_test_cases(tmp_path):
    ids = [f"1.2.{7 * number % 41}" for number in range(41)]
    rows = [
        {"ImageId": own, "EncodedPixels": "3 4" if n % 2 else "-1"} for n, own in enumerate(ids)
    ]
    tested, frame = competition(tmp_path, rows + rows[1::2], ids)
    expected = frame.drop_duplicates("ImageId").sample(12, random_state=42)
    assert tested == {
        name: ["No Finding" if own == "-1" else "pneumothorax"] for name, own in expected.to_numpy()
    }


def test_chexpert_s_five_are_rivals_among_its_other_columns(tmp_path):
    folder, rows = tmp_path / "CheXpert-v1.0", []
    for number, name in enumerate(CHEXPERT_FIVE * 2):
        path = save_picture(folder / "train" / f"patient{number}" / "view1.jpg", picture(number))
        row = {"Path": path.relative_to(tmp_path), "Support Devices": number % 2}
        rows.append(row | {own: "1.0" if own == name else "" for own in CHEXPERT_FIVE})
    assert Classes.of(cases_of(write_rows(folder / "5x2.csv", rows))) == Classes(
        CHEXPERT_FIVE, False
    )
    assert Classes.of(cases_of(write_rows(folder / "other.csv", rows[1:]))).multi_label
