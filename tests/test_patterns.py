"""Patterns as DATA, the table of `inspect --table`, and the layouts of labs and challenges."""

import csv
import json
import re
import shlex
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import medloom
from medloom.data.discover import discover
from medloom.data.labels import classes_of, label_key
from medloom.data.layouts.masks import structure_names
from medloom.data.layouts.pattern import Pattern, pattern_of
from medloom.data.reading import load_case
from medloom.data.settings import data_settings
from medloom.data.splits import assign_splits
from medloom.io.files import parse_assignments

from support.commands import run
from support.phantoms import INPUTS, MORE_INPUTS, TINY, save


def write(folder, scans="", masks=""):
    """Writes noise for each scan and a box for each mask. Names are separated by spaces."""
    rng = np.random.default_rng(0)
    for name in (*scans.split(), *masks.split()):
        values = rng.integers(1, 200, (9, 8, 4), np.uint8)
        if name in masks.split():
            values = np.pad(np.ones((3, 3, 2), np.uint8), ((2, 4), (2, 3), (1, 1)))
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        save(path, values) if ".nii" in name else Image.fromarray(values[..., 1]).save(path)


def read(data, **settings):
    return discover(data_settings(data, {f"data.{key}": v for key, v in settings.items()}))


def pairs(found, folder):
    """Maps each case's files, joined by +, to its label map or its structures' names."""

    def mask_of(case):
        if case.structures:
            return sorted(name for part in case.structures for name in structure_names(part))
        return case.mask and case.mask.relative_to(folder).as_posix()

    return {
        "+".join(path.relative_to(folder).as_posix() for path in case.images): mask_of(case)
        for case in found.cases
    }


def proposed(message):
    """Reads the data with the patterns that a message proposes, as a shell would pass them."""
    words = shlex.split(re.search(r"'/\S+'( --set '\S+')?", message)[0])
    return discover(data_settings(words[0], parse_assignments(words[2:])))


def test_a_pattern_gives_patients_channels_and_masks(tmp_path):
    names = [f"{patient}/v_1_{kind}.nii" for patient in ("ana", "bo") for kind in ("x", "y")]
    write(tmp_path, " ".join([*names, "ana/other.nii"]), "ana/v_1_seg.nii")
    found = read(tmp_path / "{patient}/{case}_{channel}.nii")

    assert pairs(found, tmp_path) == {
        "ana/v_1_x.nii+ana/v_1_y.nii": "ana/v_1_seg.nii",
        "bo/v_1_x.nii+bo/v_1_y.nii": None,
    }
    assert [(c.name, c.patient_id, c.class_labels) for c in found.cases] == [
        ("v_1", "ana", None),
        ("v_1", "bo", None),
    ]
    assert [problem.path.name for problem in found.problems] == ["other.nii"]
    chosen = read(tmp_path / "{patient}/{case}_{channel:y|x}.nii")
    assert chosen.cases[0].channel_names == ("y", "x")


def test_a_pattern_gives_splits_classes_and_further_columns(tmp_path):
    write(tmp_path, "TestSet/ill/rome/a/1.png train/well/oslo/1.png")
    found = read(tmp_path / "{split}/{label}/{site}/**/*.png")
    actual = [(case.split, classes_of(case), case.columns["site"]) for case in found.cases]
    assert actual == [("test", ["ill"], "rome"), ("train", ["well"], "oslo")]


@pytest.mark.parametrize(
    ("masks", "expected"),
    [
        ("drawn/{case}-liver.nii", "drawn/a-liver.nii"),
        ("drawn/{case}-{structure}.nii", ["liver", "spleen"]),
    ],
)
def test_a_second_pattern_says_which_files_are_masks(tmp_path, masks, expected):
    write(tmp_path, "ct/a.nii ct/b.nii", "drawn/a-liver.nii drawn/a-spleen.nii drawn/c-liver.nii")
    found = read(tmp_path / "ct/{case}.nii", masks=tmp_path / masks)
    assert pairs(found, tmp_path) == {"ct/a.nii": expected, "ct/b.nii": None}
    assert [problem.path.name for problem in found.problems] == ["c-liver.nii"]


def test_a_pattern_matches_dicom_series_by_their_folder_or_their_files():
    study = MORE_INPUTS / "dicom-two-packages"
    for pattern in ("{patient}", "{patient}/*"):
        [case] = read(study / pattern).cases
        assert (case.patient, case.dimensions) == ("a", 3)


@pytest.mark.parametrize(
    ("scans", "masks", "cause"),
    [
        ("{case}.png", (), r"matches no scan.*a/1\.png"),
        ("{patinet}/*.png", (), "Did you mean {patient}"),
        ("{case/*.png", (), "brace without its pair"),
        ("{split}/*.png", (), "must be train, val or test"),
        ("a/{case}.png", "b/{name}.png", "shares no field"),
        ("a/{case}.png", "{rater:b|c}/{case}.png", "masks of one scan"),
        ("{channel}/{case}.png", (), "2D images several channels"),
        ("*" + "_*" * 9, (), "over 8 fields"),
    ],
)
def test_a_wrong_pattern_is_refused_with_the_cause(tmp_path, scans, masks, cause):
    write(tmp_path, "a/1.png", "b/1.png c/1.png")
    found = read(tmp_path / scans, masks=masks and tmp_path / masks)
    [error] = [str(problem) for problem in found.problems if problem.severity == "error"]
    assert re.search(cause, error)


NAMES = st.text("ab1_-. ()[+", min_size=1, max_size=5).filter(lambda name: name.strip("."))


@given(st.lists(st.tuples(NAMES, NAMES), min_size=1, max_size=4, unique=True))
def test_a_proposed_pattern_matches_the_files_that_it_came_from(parts):
    paths = [Path("/absent", folder, f"{name}.png") for folder, name in parts]
    pattern = Pattern(pattern_of(paths, Path("/absent")))
    assert all(pattern.fields_of(path) is not None for path in paths)


def test_a_run_on_patterns_is_evaluated_with_its_masks(tmp_path, monkeypatch, capsys):
    names = [f"p{number}" for number in range(5)]
    write(tmp_path, " ".join(f"{n}/x.nii" for n in names), " ".join(f"{n}/y.nii" for n in names))
    monkeypatch.chdir(tmp_path)
    settings = TINY["segment-small"] | parse_assignments(["data.masks={patient}/y.nii"])
    trained = medloom.train("segment-small", "{patient}/x.nii", ".run", steps=1, set=settings)

    outcome = run(capsys, "evaluate", trained.run, "--data", "{patient}/x.nii", "--json")

    assert json.loads(outcome.out)["metrics"]["dice"] == pytest.approx(
        trained.metrics["val_dice"], abs=0.02
    )
    assert "y.nii" not in "".join(path.read_text() for path in trained.model.glob("*.json"))


@pytest.mark.parametrize(
    "expected",
    [
        {"CT_image/1.nii": "CT_mask/1.nii", "CT_image/2.nii": None},
        {"a/CT_image.nii": "a/CT_mask.nii", "a/MR_image.nii": "a/MR_mask.nii"},
        {"Image_01L.jpg": "Image_01L_1stHO.png", "Image_01R.jpg": "Image_01R_1stHO.png"},
        {"img/img02.nii": "label/organs2.nii", "img/img20.nii": None},
        {"Seg_Data/CXR/a_0.png": "Seg_Data/masks/a_0_mask.png", "Seg_Data/CXR/b_0.png": None},
        {"TrainSet/im/1.png": "TrainSet/GT_png/1.png", "TestSet/im/1.png": "TestSet/GT_png/1.png"},
        {"Test_Input/1.png": "Test_Truth/1_seg.png", "Train_Input/1.png": None},
        {"with_mask/1.png": None, "without_mask/1.png": None},
        {"a.png": None, "a_flipped.png": None},
        {"x-t1c.nii+x-t2f.nii": "x-seg.nii", "y-t1c.nii+y-t2f.nii": None},
        {"a/CT.nii+a/SUV.nii": "a/SEG.nii", "b/CT.nii+b/SUV.nii": "b/SEG.nii"},
        {"a_ct.nii": "a_ct_seg.nii", "a_mr.nii": "a_mr_seg.nii"},
        {"sub-1/anat/sub-1_T1w.nii": None, "sub-1/anat/sub-1_T2w.nii": None},
    ],
    ids=lambda expected: next(iter(expected)),
)
def test_scans_and_masks_are_paired_as_they_are_meant(tmp_path, expected):
    write(tmp_path, " ".join(expected).replace("+", " "), " ".join(filter(None, expected.values())))
    found = read(tmp_path)
    assert (pairs(found, tmp_path), found.problems) == (expected, [])


@pytest.mark.parametrize(
    ("scans", "masks"),
    [
        ("images/left_1.nii images/right_2.nii", "labels/right_1.nii"),
        ("images/a1.nii images/b1.nii", "labels/c1.nii"),
        ("train/images/1.nii", "test/labels/1.nii"),
        ("images/x.nii", "labels/y.nii"),
    ],
)
def test_a_mask_is_not_paired_if_another_scan_may_be_meant(tmp_path, scans, masks):
    write(tmp_path, scans, masks)
    found = read(tmp_path)
    assert not any(case.mask for case in found.cases)
    assert [problem.path for problem in found.problems] == [tmp_path / masks]


def test_endings_are_structures_unless_they_only_count_observers(tmp_path):
    write(tmp_path / "organs", "1.png 2.png", "1_liver.png 1_spleen.png 2_liver.png")
    found = read(tmp_path / "organs")
    assert pairs(found, tmp_path / "organs") == {"1.png": ["liver", "spleen"], "2.png": ["liver"]}

    write(tmp_path / "eyes", "1.jpg 2.jpg", "1_1stHO.png 1_2ndHO.png 2_1stHO.png 2_2ndHO.png")
    found = read(tmp_path / "eyes")
    assert [case.mask.name for case in found.cases] == ["1_1stHO.png", "2_1stHO.png"]
    second = proposed(found.problems[0].message)
    assert [case.mask.name for case in second.cases] == ["1_2ndHO.png", "2_2ndHO.png"]


def test_the_patterns_in_an_error_resolve_it(tmp_path):
    write(tmp_path, "images/1.png images/2.png", "gt/1.png gt/2.png masks/1.png masks/2.png")
    [error] = read(tmp_path).problems
    expected = {"images/1.png": "gt/1.png", "images/2.png": "gt/2.png"}
    assert pairs(proposed(error.message), tmp_path) == expected


def test_slices_are_kept_with_their_patient_or_a_pattern_is_proposed(tmp_path):
    in_folders = read(MORE_INPUTS / "slices-in-folders").cases
    assert {(case.patient, case.class_labels) for case in in_folders} == {
        (f"HT_491{number}", None) for number in range(1, 7)
    }
    write(tmp_path, "images/A1_1.png images/A1_2.png images/A2_1.png", "masks/A1_2.png")
    [warning] = read(tmp_path).problems
    actual = [(case.patient, bool(case.mask)) for case in proposed(warning.message).cases]
    assert actual == [("A1", False), ("A1", True), ("A2", False)]


@pytest.mark.parametrize(
    ("folders", "classes"),
    [
        ("0 1 2", {"0", "1", "2"}),
        ("grade10 grade20", {"grade10", "grade20"}),
        ("01_tumour 02_stroma", {"01_tumour", "02_stroma"}),
        ("case1 case2", set()),
        ("HGG/B_001 HGG/B_002 LGG/B_003", {"HGG", "LGG"}),
        ("TrainSet/ill TrainSet/well TestSet/ill", {"ill", "well"}),
    ],
)
def test_a_folder_is_a_class_unless_it_is_a_patient_or_a_split(tmp_path, folders, classes):
    write(tmp_path, " ".join(f"{folder}/{n}.png" for folder in folders.split() for n in "ab"))
    assert {name for case in read(tmp_path).cases for name in classes_of(case)} == classes


@pytest.mark.parametrize(
    ("folders", "splits"),
    [
        ("TestSet TrainingSet", ["test", "train"]),
        ("Training_Data", [None]),
        ("images test_images", [None, "test"]),
        ("TrainVal testis", [None, None]),
    ],
)
def test_the_name_of_a_folder_may_give_a_split(tmp_path, folders, splits):
    write(tmp_path, " ".join(f"{folder}/1.png" for folder in folders.split()))
    assert [case.split for case in read(tmp_path).cases] == splits


def test_bids_has_its_tables_its_masks_and_no_scans_from_derivatives(tmp_path):
    scans = "sub-1/anat/sub-1_T1w.nii sub-2/anat/sub-2_T1w.nii sourcedata/1.nii"
    write(tmp_path, f"{scans} derivatives/clean/sub-1/anat/sub-1_desc-preproc_T1w.nii")
    write(tmp_path, masks="derivatives/drawn/sub-1/anat/sub-1_dseg.nii")
    (tmp_path / "derivatives/drawn/dseg.tsv").write_text("index\tname\n1\tcortex\n")
    (tmp_path / "participants.tsv").write_text("participant_id\tdiagnosis\nsub-1\till\nsub-2\twell")
    found = read(tmp_path)

    assert [classes_of(case) for case in found.cases] == [["ill"], ["well"]]
    assert [problem.path.name for problem in found.problems] == ["derivatives", "sourcedata"]
    assert medloom.inspect(tmp_path).labels == {"cortex": 1}

    (tmp_path / "derivatives/drawn/sub-1/anat/sub-1_dseg.nii").unlink()
    masks = (f"derivatives/drawn/sub-1/anat/sub-1_label-{name}_mask.nii" for name in ("GM", "WM"))
    write(tmp_path, masks=" ".join(masks))
    assert medloom.inspect(tmp_path).labels == {"GM": 1, "WM": 1}


@pytest.mark.parametrize(
    ("name", "heading", "data"),
    [("meta.csv", "image_id", "."), ("meta.csv", "image_id", "meta.csv"), ("t.csv", "case", ".")],
)
def test_a_table_may_name_the_folders_of_cases(tmp_path, name, heading, data):
    write(tmp_path, "ana/ct.nii bo/ct.nii", "ana/segmentations/liver.nii")
    (tmp_path / name).write_text(f"{heading};age;split\nana;61;train\nbo;48;test\n")
    found = read(tmp_path / data)
    assert pairs(found, tmp_path) == {"ana/ct.nii": ["liver"], "bo/ct.nii": None}
    assert [(c.split, c.columns["age"]) for c in found.cases] == [("train", "61"), ("test", "48")]


def test_isic_2018_is_read_as_it_unpacks(tmp_path):
    write(tmp_path, "T3_Input/ISIC_1.jpg T3_Input/ISIC_2.jpg")
    (tmp_path / "T3_GroundTruth").mkdir()
    truth = tmp_path / "T3_GroundTruth/T3_GroundTruth.csv"
    truth.write_text("image,MEL,NV\nISIC_1,1.0,0.0\nISIC_2,0.0,1.0\n")
    (tmp_path / "T3_LesionGroupings.csv").write_text("image,lesion_id\nISIC_1,H1\nISIC_2,H1\n")
    for data in (tmp_path, truth):
        actual = [(case.patient, classes_of(case)) for case in read(data).cases]
        assert actual == [("H1", ["MEL"]), ("H1", ["NV"])]


@pytest.mark.parametrize(
    ("table", "classes"),
    [
        ("image_name,diagnosis,benign_malignant,target\n1,unknown,benign,0", ["0"]),
        ("image,label\n1.png,edema | nodule", ["edema", "nodule"]),
    ],
)
def test_the_label_of_a_row(tmp_path, table, classes):
    write(tmp_path, "1.png")
    (tmp_path / "t.csv").write_text(table)
    assert classes_of(read(tmp_path).cases[0]) == classes


def test_chest_x_ray_14_has_the_test_split_of_its_list(tmp_path):
    write(tmp_path, "images_001/images/1_000.png images_002/images/2_000.png")
    rows = "Image Index,Finding Labels,Patient ID\n1_000.png,Mass|Edema,1\n2_000.png,No Finding,2"
    (tmp_path / "Data_Entry_2017.csv").write_text(rows)
    (tmp_path / "BBox_List_2017.csv").write_text("Image Index,Finding Label\n1_000.png,Mass")
    (tmp_path / "test_list.txt").write_text("2_000.png\r\n")
    (tmp_path / "train_val_list.txt").write_text("1_000.png")
    assert [case.split for case in read(tmp_path).cases] == [None, "test"]


def test_an_id_without_its_zeros_is_not_guessed_between_two_files(tmp_path):
    write(tmp_path, "scans/02.png scans/002.png")
    (tmp_path / "t.csv").write_text("image\n2\n")
    assert "could be" in read(tmp_path).problems[0].message


def describe(tmp_path, **content):
    content = {"channel_names": {"0": "CT"}, "labels": {"background": 0, "liver": 1}} | content
    (tmp_path / "dataset.json").write_text(json.dumps(content))
    return read(tmp_path)


def test_regions_are_predicted_with_the_values_of_their_class_order(tmp_path):
    write(tmp_path, "imagesTr/a_0000.nii")
    kidney, tumour, cyst = 1, 2, 3
    stored = np.zeros((9, 8, 4), np.uint8)
    stored[1:4] = np.array([kidney, tumour, cyst])[:, None, None]
    save(tmp_path / "labelsTr/a.nii", stored)
    regions = {"background": 0, "kidney": [1, 2, 3], "masses": [2, 3], "tumor": 2}
    describe(tmp_path, labels=regions, regions_class_order=[1, 3, 2])

    [case] = read(tmp_path).cases

    assert case.source.labels == {kidney: "kidney", tumour: "tumor", cyst: "masses"}
    np.testing.assert_array_equal(load_case(case).region(cyst), stored > 1)
    error = describe(tmp_path, labels=regions, regions_class_order=[1, 2]).problems[0]
    assert "regions_class_order" in error.message


def test_dataset_json_may_list_its_cases(tmp_path):
    write(tmp_path, "x/a.nii x/b.nii imagesTr/c_0000.nii", "y/a.nii y/b.nii")
    lists = {
        key: [{"image": f"./x/{name}.nii", "label": f"./y/{name}.nii"}]
        for key, name in (("training", "a"), ("validation", "b"))
    }
    found = describe(tmp_path, **lists)
    assert [(case.name, case.split) for case in found.cases] == [("a", "train"), ("b", "val")]
    assert [problem.path.name for problem in found.problems] == ["c_0000.nii"]

    dataset = {"ana": {"images": ["x/a.nii", str(tmp_path / "x/b.nii")], "label": "y/a.nii"}}
    found = describe(tmp_path, dataset=dataset, channel_names={"0": "either_CT_or_MR", "1": "CT"})
    assert pairs(found, tmp_path) == {"x/a.nii+x/b.nii": "y/a.nii"}
    assert (found.cases[0].name, found.cases[0].modalities) == ("ana", ("either_ct_or_mr", "ct"))


def understood(data):
    def facts(case):
        loaded, labels = load_case(case), case.source.labels or {}
        masks = {
            label_key(name): loaded.region(n).tobytes() for n, name in labels.items() if case.mask
        }
        classes = sorted(classes_of(case)) if len(case.source.classes) > 1 else []
        mask = None if loaded.mask is None else loaded.mask.tobytes()
        return loaded.digest(), loaded.modalities, case.patient, case.split, classes, mask, masks

    return [*map(facts, assign_splits(read(data).cases))]


@pytest.mark.parametrize(
    "data",
    [
        *(INPUTS / name for name in ("decathlon", "nnunet-channels", "class-folders", "isic")),
        *(INPUTS / name for name in ("dicom-mixed-folder", "chexpert/CheXpert-v1.0-small")),
        *(MORE_INPUTS / name for name in ("brats-folders", "mask-folder-names")),
        *(MORE_INPUTS / name / "study" for name in ("busi-further-masks", "rtstruct-plain")),
    ],
    ids=lambda path: path.name,
)
def test_the_table_of_inspect_gives_the_same_cases_back(tmp_path, data):
    medloom.inspect(data, table=tmp_path / "cases.csv")
    assert understood(tmp_path / "cases.csv") == understood(data) != []


def test_the_table_is_safe_to_open_and_to_edit(tmp_path):
    write(tmp_path, "=ill/1.png well/2.png")
    medloom.inspect(tmp_path, table=(table := tmp_path / "cases.csv"))
    with table.open() as file:
        assert not any(cell.startswith("=") for row in csv.reader(file) for cell in row)

    table.write_text(table.read_text().replace(",well,", ",cured,"))

    assert medloom.inspect(table).labels == {"=ill": 1, "cured": 1}
    assert "give it as the data" in medloom.inspect(tmp_path).problems[0]["message"]
    with pytest.raises(medloom.UserError, match=r"an input\. Choose another --table"):
        medloom.inspect(table, table=table)
