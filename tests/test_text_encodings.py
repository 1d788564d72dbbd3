"""A text file is read rightly, or the user is told to save it as UTF-8."""

import pytest

import medloom
from medloom.io.files import read_json

from support.phantoms import INPUTS

IMAGE = next((INPUTS / "png-alpha").glob("*.png"))


def inspect_table(folder, label, encoding):
    (folder / "t.csv").write_bytes(f"image,label\n{IMAGE},{label}\n".encode(encoding))
    return medloom.inspect(folder)


@pytest.mark.parametrize(
    ("label", "encoding"),
    [("œdème", "utf-8"), ("опухоль", "utf-8-sig"), ("肿瘤", "utf-16"), ("plain", "cp1251")],
)
def test_unicode_and_ascii_are_read_without_a_warning(tmp_path, label, encoding):
    inspection = inspect_table(tmp_path, label, encoding)
    assert (inspection.labels, inspection.problems) == ({label: 1}, [])


def test_windows_1252_is_read_and_the_assumption_is_shown(tmp_path):
    inspection = inspect_table(tmp_path, "œdème", "cp1252")
    [problem] = inspection.problems
    assert (inspection.labels, problem["severity"]) == ({"œdème": 1}, "warning")
    assert "Windows-1252, which gives 'œdème'" in problem["message"]


@pytest.mark.parametrize(
    ("label", "encoding"),
    [
        ("guz złośliwy", "cp1250"),
        ("опухоль", "cp1251"),
        ("肿瘤", "gbk"),
        ("腫瘍、良性", "shift_jis"),
        ("plain", "utf-16-le"),
    ],
)
def test_another_encoding_is_reported_once_with_its_remedy(tmp_path, label, encoding):
    [problem] = inspect_table(tmp_path, label, encoding).problems
    assert "encoding" in problem["message"] and "Save it as UTF-8" in problem["message"]


def test_any_other_text_file_gets_the_warning_too(tmp_path, capsys):
    (tmp_path / "labels.json").write_bytes('{"1": "печень"}'.encode("cp1251"))
    read_json(tmp_path / "labels.json")
    assert "labels.json is not UTF-8" in capsys.readouterr().err
