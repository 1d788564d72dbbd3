"""Reading radiology reports as hospitals export them, and the published test splits."""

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
    discovered = read_report_files(discover(DataSettings(sources=(str(table),), **settings)))
    assert not [problem for problem in discovered.problems if problem.severity == "error"]
    return discovered.cases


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
def test_an_unreadable_report_file_is_reported(tmp_path, file):
    row = {"image": save_picture(tmp_path / "a.png", picture(0)), "report": file}
    [problem] = medloom.inspect(write_rows(tmp_path / "table.csv", [row])).problems
    assert (problem["severity"], problem["path"]) == ("error", str(tmp_path / file))


def test_a_binary_column_is_a_label_whatever_its_name(tmp_path):
    row = {"image": save_picture(tmp_path / "a.png", picture(0)), "Findings": 1, "Report": 1}
    [case] = cases_of(write_rows(tmp_path / "table.csv", [row]))
    assert (case.report, case.class_labels) == (None, {"Findings": 1, "Report": 1})


def test_an_unclosed_quote_is_reported(tmp_path):
    lines = ["image\ttext", 'a.png\t"Ground glass', "b.png\tClear.", "c.png\tClear."]
    [problem] = medloom.inspect(write_table(tmp_path / "table.tsv", *lines)).problems
    assert "row 2 that is not closed" in problem["message"]


@pytest.mark.parametrize(
    ("report", "expected"),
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
def test_findings_and_impression_are_extracted_from_a_full_report(report, expected):
    assert report_text(report, TextSettings(sections=True)) == expected


def test_sentence_sampling_keeps_whole_sentences_at_the_requested_fraction():
    sentences = [f"Finding {letter} is 1.5 cm." for letter in "abcdefghij"]
    rng, text = np.random.default_rng(0), "1. " + " ".join(sentences)
    draws = [sample_sentences(text, 0.5, rng) for _ in range(200)]
    assert all(
        sum(len(sentence) + 1 for sentence in sentences if sentence in draw) == len(draw) + 1
        for draw in draws
    )
    assert np.mean([draw.count("cm.") for draw in draws]) == pytest.approx(5, abs=0.4)


@given(st.integers(9, 70), st.integers(9, 70))
def test_crop_and_squash_resizing_match_torchvision(height, width):
    pixels = np.random.default_rng(0).integers(256, size=(height, width, 3), dtype=np.uint8)
    bicubic = transforms.InterpolationMode.BICUBIC
    for fit, size in {"crop": 24, "squash": (24, 24)}.items():
        settings = ImageSettings(channels=3, white=255, fit=fit, resampling="bicubic")
        expected = transforms.CenterCrop(24)(
            transforms.Resize(size, bicubic)(Image.fromarray(pixels))
        )
        actual = resize_image(LoadedImage(pixels, ()), 24, settings)
        np.testing.assert_array_equal(actual.transpose(1, 2, 0), expected)


def test_a_monochrome1_x_ray_matches_its_monochrome2_copy():
    first, second = (
        load_image(path).pixels for path in (INPUTS / "xray-monochrome1").rglob("*.dcm")
    )
    np.testing.assert_array_equal(first, second)


def competition_test_split(folder, rows, ids):
    x_ray = next((INPUTS / "xray-monochrome1").rglob("*.dcm")).read_bytes()
    (folder / "images" / "deep").mkdir(parents=True)
    for name in ids:
        (folder / "images" / "deep" / f"{name}.dcm").write_bytes(x_ray)
    table = write_rows(folder / "stage_2.csv", rows)
    assert medloom.inspect(table).cases == len(set(ids))
    tested = {case.name: classes_of(case) for case in cases_of(table) if case.split == "test"}
    return tested, pd.read_csv(table, dtype=str)


def test_the_rsna_table_gives_the_published_test_split(tmp_path):
    ids = [f"p{7 * number % 41}" for number in range(41)]
    box = dict.fromkeys(("x", "y", "width", "height"), "")
    rows = [{"patientId": patient, **box, "Target": n % 2} for n, patient in enumerate(ids)]
    actual, frame = competition_test_split(tmp_path, rows + rows[1::2], ids)
    _, expected = train_test_split(
        frame.groupby("patientId").Target.max(), test_size=0.15, random_state=0
    )
    assert actual == {
        name: [["No Finding", "pneumonia"][int(target)]] for name, target in expected.items()
    }


def test_the_siim_table_gives_the_published_test_split(tmp_path):
    ids = [f"1.2.{7 * number % 41}" for number in range(41)]
    rows = [
        {"ImageId": image_id, "EncodedPixels": "3 4" if n % 2 else "-1"}
        for n, image_id in enumerate(ids)
    ]
    actual, frame = competition_test_split(tmp_path, rows + rows[1::2], ids)
    expected = frame.drop_duplicates("ImageId").sample(12, random_state=42)
    assert actual == {
        name: ["No Finding" if rle == "-1" else "pneumothorax"] for name, rle in expected.to_numpy()
    }


def test_the_five_chexpert_labels_are_multi_class_despite_other_columns(tmp_path):
    folder, rows = tmp_path / "CheXpert-v1.0", []
    for number, name in enumerate(CHEXPERT_FIVE * 2):
        path = save_picture(folder / "train" / f"patient{number}" / "view1.jpg", picture(number))
        row = {"Path": path.relative_to(tmp_path), "Support Devices": number % 2}
        rows.append(row | {column: "1.0" if column == name else "" for column in CHEXPERT_FIVE})
    assert Classes.of(cases_of(write_rows(folder / "5x2.csv", rows))) == Classes(
        CHEXPERT_FIVE, False
    )
    assert Classes.of(cases_of(write_rows(folder / "other.csv", rows[1:]))).multi_label
