"""Folders with one case each: structures beside the scan, visits, and tables that go with them."""

import shlex

import numpy as np
import pytest
from PIL import Image

import medloom
from medloom.data.discover import discover
from medloom.data.settings import data_settings

from support.dicom import write_series
from support.phantoms import phantom, save

PEOPLE = ("Adams", "Baker", "Clark", "Davis")


def write(root, scan_path, *mask_paths, people=PEOPLE):
    for seed, person in enumerate(people):
        scan, mask, affine = phantom(seed)
        save(root / scan_path.format(person), scan, affine)
        for n, path in enumerate(mask_paths):
            save(root / path.format(person), (mask == 1 + n % 2).astype(np.uint8), affine)
    return root


def read(data, masks=None):
    return discover(data_settings(data, {"data.masks": str(masks)} if masks else None))


def structures_of(found):
    return [sorted(part.name for part in case.structures) for case in found.cases]


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        (["liver", "spleen"], ["liver", "spleen"]),
        (["liver", "tumor_mask"], ["liver", "tumor"]),
        (["L1", "L2"], ["L1", "L2"]),
        (["liver"], []),
    ],
)
def test_structures_beside_a_scan_are_its_masks(tmp_path, files, expected):
    found = read(write(tmp_path, "{}/ct.nii", *(f"{{}}/{name}.nii" for name in files)))
    assert [(case.images, case.mask.parent, case.class_labels) for case in found.cases] == [
        ((tmp_path / person / "ct.nii",), tmp_path / person, None) for person in PEOPLE
    ]
    assert (structures_of(found), found.problems) == ([expected] * 4, [])


def test_a_mask_pattern_that_also_matches_the_scans_leaves_them_scans(tmp_path):
    write(tmp_path, "{}/ct.nii", "{}/liver.nii")
    found = read(tmp_path / "{patient}/ct.nii", tmp_path / "{patient}/{structure}.nii")
    assert (structures_of(found), found.problems) == ([["liver"]] * 4, [])


def test_visits_that_recur_under_many_people_are_not_patients(tmp_path):
    for visit in ("baseline", "followup"):
        write(tmp_path, f"{{}}/{visit}/ct.nii", f"{{}}/{visit}/mask.nii")
    assert [case.patient for case in read(tmp_path).cases] == sorted(PEOPLE * 2)


def test_a_table_of_case_folders_also_applies_to_a_pattern(tmp_path):
    write(tmp_path, "{}/ct.nii", people=("s01", "s02", "s03"))
    (tmp_path / "meta.csv").write_text("image_id;split\ns01;test\ns02;train\ns03;val\n")
    splits = [case.split for case in read(tmp_path / "{patient}/ct.nii").cases]
    assert splits == ["test", "train", "val"]


def test_a_scan_that_the_table_of_splits_lacks_gets_a_warning(tmp_path):
    write(tmp_path, "images/{}.nii")
    (tmp_path / "cases.csv").write_text("case,split\nAdams,train\nBaker,val\nClark,test\n")
    [problem] = read(tmp_path).problems
    assert (problem.path.name, "has no row in cases.csv" in problem.message) == ("Davis.nii", True)


def test_bids_masks_are_named_by_their_label_and_side(tmp_path):
    masks = (f"derivatives/a/sub-{{0}}/anat/sub-{{0}}_hemi-{s}_label-CA1_mask.nii" for s in "LR")
    found = read(write(tmp_path, "sub-{0}/anat/sub-{0}_T1w.nii", *masks))
    assert structures_of(found) == [["left CA1", "right CA1"]] * 4


@pytest.mark.parametrize(
    ("scan", "masks", "has_pattern"),
    [
        ("images/{}.nii", ["labels/{}_1st.nii", "labels/{}_2nd.nii"], True),
        ("{}.nii", ["{}_L1.nii", "{}_L2.nii"], False),
    ],
)
def test_a_pattern_is_suggested_only_if_it_pairs_the_files(tmp_path, scan, masks, has_pattern):
    message = read(write(tmp_path, scan, *masks)).problems[0].message
    assert ("data.masks=" in message) == has_pattern
    if has_pattern:
        scans, _, setting = shlex.split(message.partition(" give ")[2].partition(", or a table")[0])
        found = read(scans, setting.removeprefix("data.masks="))
        assert [case.mask.name for case in found.cases] == [f"{p}_2nd.nii" for p in PEOPLE]


def test_a_mask_on_the_second_channels_grid_gets_the_remedy_that_works(tmp_path):
    for person in PEOPLE[:2]:
        scan, mask, affine = phantom(len(person) + ord(person[0]))
        coarse = affine @ np.diag([2, 2, 1, 1])
        save(tmp_path / person / "CT.nii", scan, affine)
        save(tmp_path / person / "SUV.nii", scan[::2, ::2] / 100, coarse)
        save(tmp_path / person / "SEG.nii", mask[::2, ::2], coarse)

    def errors(data):
        return [p["message"] for p in medloom.inspect(data).problems if p["severity"] == "error"]

    assert "Put SUV.nii first" in errors(tmp_path)[0]
    assert not errors(tmp_path / "{patient}/{channel:SUV|CT}.nii")


def test_a_tables_channel_columns_may_name_series_folders_beside_it(tmp_path):
    scan, _, affine = phantom(0)
    for folder in ("first", "second"):
        write_series(tmp_path / folder, scan.astype(np.int16), affine)
    (tmp_path / "table.csv").write_text("image_t1,image_t2\nfirst,second\n")
    [case] = read(tmp_path / "table.csv").cases
    assert [path.parent.name for path in case.images] == ["first", "second"]


@pytest.mark.parametrize(("key", "cell"), [("image", "images/{}.nii"), ("patient", "id-{}")])
def test_labels_from_a_second_table_follow_their_case_and_not_the_row_order(tmp_path, key, cell):
    write(tmp_path, "images/{}.nii")
    rows = "".join(f"images/{person}.nii,id-{person},a report\n" for person in PEOPLE)
    (tmp_path / "reports.csv").write_text(f"image,patient,text\n{rows}")

    def labels(lines):
        (table := tmp_path / "labels.csv").write_text(f"{key},edema,cyst\n{lines}")
        return discover(data_settings(tmp_path / "reports.csv", {"data.label_table": str(table)}))

    found = labels(f"{cell.format('Clark')},1,0\n{cell.format('Adams')},0,1\n")
    expected = [{"cyst": 1}, None, {"edema": 1}, None]
    assert [case.class_labels for case in found.cases] == expected
    assert "gives no case a label" in labels("nobody,1,0\n").problems[-1].message


def test_drives_field_of_view_is_not_taken_as_the_ground_truth(tmp_path):
    pixels = Image.fromarray(np.eye(8, dtype=np.uint8) * 255)
    for split, number in (("training", 21), ("training", 22), ("test", 11), ("test", 12)):
        files = f"images/{number}_{split}.tif", f"mask/{number}_{split}_mask.gif"
        for name in (*files, f"1st_manual/{number}_manual1.gif"):
            (path := tmp_path / split / name).parent.mkdir(parents=True, exist_ok=True)
            pixels.save(path)
    [problem] = read(tmp_path).problems
    assert problem.severity == "error"

    scans, _, masks = shlex.split(problem.message.partition(", give ")[2].partition(". Or ")[0])
    found = read(scans, masks.removeprefix("data.masks="))
    assert [case.mask.name for case in found.cases] == ["21_manual1.gif", "22_manual1.gif"]
