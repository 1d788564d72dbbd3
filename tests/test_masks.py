"""Pairing masks with scans, one mask file per structure, and nested labels."""

import json

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
from scipy import ndimage

import medloom
from medloom.data.reading import load_case

from support.geometry import found_in, only_case
from support.phantoms import MORE_INPUTS, TINY, phantom, save, voxels_of, write_data_set
from support.pictures import save_picture, write_table

SCAN, MASK, AFFINE = phantom(0)


def regions(case):
    loaded = load_case(case)
    return {name: loaded.region(value) for value, name in case.source.labels.items()}


@pytest.mark.parametrize(
    ("scan", "folder", "table"),
    [
        ("s1/ct.nii.gz", "s1/segmentations", None),
        ("images/s1.nii.gz", "labels/s1", None),
        ("a.nii", "b", ["image,mask", "a.nii,b"]),
        (
            "a.nii",
            "b",
            ["image,mask_Liver,mask_left kidney", "a.nii,b/Liver.nii,b/left kidney.nii"],
        ),
        ("a/Liver_ct.nii", "a/segmentations", None),
    ],
)
def test_reads_one_mask_file_per_structure(tmp_path, scan, folder, table):
    save(tmp_path / scan, SCAN, AFFINE)
    save(tmp_path / folder / "Liver.nii", (MASK == 1) * np.uint8(255), AFFINE)
    transposed = (MASK == 2).transpose(1, 2, 0) * np.float32(0.99999)
    save(tmp_path / folder / "left kidney.nii", transposed, AFFINE[:, [1, 2, 0, 3]])
    if table:
        write_table(tmp_path / "t.csv", *table)
    [case] = found_in(tmp_path).cases
    np.testing.assert_equal(regions(case), {"Liver": MASK == 1, "left kidney": MASK == 2})


@pytest.mark.parametrize(
    ("scan", "mask"),
    [
        ("a.nii", "a_seg.nii"),
        ("case_1/imaging.nii", "case_1/segmentation.nii"),
        ("images/a.nii", "masks/a_mask.nii"),
        ("a.nii", "masks/a.nii"),
        ("volume-7.nii", "segmentation-7.nii"),
        ("images/h1_T1.nii", "labels/h1_gt.nii"),
        ("images/h1_ct.nii", "labels/h1.nii"),
        ("sub-1/anat/sub-1_T1w.nii", "derivatives/manual/sub-1/anat/sub-1_desc-a_dseg.nii"),
        ("sub-1/anat/sub-1_T1w.nii", "derivatives/labels/sub-1/anat/sub-1_T1w_label-a_seg.nii"),
        ("Task_Input/a.nii", "Task_GroundTruth/a_segmentation.nii"),
    ],
)
def test_label_maps_are_found_under_common_naming_conventions(tmp_path, scan, mask):
    for path in (scan, mask, "other/b.nii"):
        save(tmp_path / path, MASK)
    assert {case.images[0]: case.mask for case in found_in(tmp_path).cases} == {
        tmp_path / scan: tmp_path / mask,
        tmp_path / "other/b.nii": None,
    }


def test_contrasts_that_share_a_mask_are_channels_except_in_runs_of_format_1(tmp_path):
    for path in ("images/a_T1.nii", "images/a_T2.nii", "labels/a_gt.nii"):
        save(tmp_path / path, MASK)
    [case] = found_in(tmp_path).cases
    assert (case.channel_names, case.mask.name) == (("t1", "t2"), "a_gt.nii")
    discovered = found_in(tmp_path, split_version=1)
    assert [case.mask for case in discovered.cases] == [None, None]
    assert "or several" in str(discovered.problems[0])


def test_a_structure_without_a_file_is_not_scored_and_a_stray_label_map_is_reported(
    segmenter, tmp_path
):
    for number, names in enumerate([("left box", "right box"), ("left box",)]):
        scan, mask, affine = phantom(50 + number)
        save(tmp_path / "images" / f"{number}.nii", scan, affine)
        for value, name in enumerate(names, start=1):
            save(tmp_path / "labels" / str(number) / f"{name}.nii", np.uint8(mask == value), affine)
    assert "has no mask of right box" in medloom.inspect(tmp_path).problems[0]["message"]
    labels = medloom.evaluate(segmenter, tmp_path).labels
    assert [(scores["cases"], scores["falsely_found"]) for scores in labels.values()] == [
        (2, 0),
        (1, 0),
    ]

    save(tmp_path / "labels" / "1" / "all.nii", mask, affine)
    assert "holds the values 1 and 2" in medloom.inspect(tmp_path).problems[0]["message"]


def test_slicer_segments_keep_their_names_layers_and_bounding_box(tmp_path):
    save(tmp_path / "a.nii", SCAN, np.diag([-1, -1, 1, 1]))
    layers = (MASK[2:, 3:], np.uint8(MASK[2:, 3:] > 0))
    segmentation = sitk.Compose([sitk.GetImageFromArray(layer.T.copy()) for layer in layers])
    segmentation.SetOrigin((2, 3, 0))
    for number, fields in enumerate([("left", 0, 1), ("right", 0, 2), ("both", 1, 1)]):
        for key, value in zip(("Name", "Layer", "LabelValue"), fields, strict=True):
            segmentation.SetMetaData(f"Segment{number}_{key}", str(value))
    sitk.WriteImage(segmentation, tmp_path / "a.seg.nrrd")
    [case], reoriented = found_in(tmp_path).cases, MASK[::-1, ::-1]
    expected = {"left": reoriented == 1, "right": reoriented == 2, "both": reoriented > 0}
    np.testing.assert_equal(regions(case), expected)


def test_nnunet_regions_are_trained_predicted_and_scored_as_unions(tmp_path, capsys):
    data = write_data_set(tmp_path / "data")
    labels = {"background": 0, "both": [1, 2], "right": 2, "ignore": 3}
    (data / "dataset.json").write_text(json.dumps({"channel_names": {"0": "MR"}, "labels": labels}))
    run = medloom.train(
        "segment-small", data, tmp_path / "run", steps=150, set=TINY["segment-small"]
    )
    assert "both holds right" in (stderr := capsys.readouterr().err) and "overlap" not in stderr

    result = medloom.predict(run.model, data, tmp_path / "out", separate=True, probabilities=True)

    predicted, truth = voxels_of(result.masks["case9"]), voxels_of(data / "labelsTr/case9.nii.gz")
    assert np.mean(predicted == truth) > 0.97
    np.testing.assert_array_equal(voxels_of(tmp_path / "out/case9/both.nii.gz"), predicted > 0)
    assert voxels_of(tmp_path / "out/case9/both.probability.nii.gz")[predicted == 2].min() > 0.5
    assert result.volumes_ml["case9"]["both"] == pytest.approx(np.sum(predicted > 0) * 3.75 / 1000)
    scores = medloom.evaluate(run.model, data)
    expected_dice = (
        2 * np.sum((predicted > 0) & (truth > 0)) / (np.sum(predicted > 0) + np.sum(truth > 0))
    )
    [row] = [
        entry for entry in scores.per_case if (entry["case"], entry["label"]) == ("case9", "both")
    ]
    assert row["dice"] == pytest.approx(expected_dice)
    assert run.metrics["val_dice"] == pytest.approx(scores.metrics["dice"], abs=0.01)
    assert medloom.evaluate(predictions=tmp_path / "out", data=data).metrics == scores.metrics
    assert medloom.evaluate(predictions=data / "labelsTr", data=data).metrics["dice"] == 1


def test_mixed_foreground_values_of_1_and_255_are_reported(tmp_path):
    for value in (1, 255):
        save(tmp_path / "images" / f"{value}.nii", SCAN + value)
        save(tmp_path / "labels" / f"{value}.nii", (MASK > 0) * np.uint8(value))
    assert "labels.json" in medloom.inspect(tmp_path).problems[0]["message"]
    (tmp_path / "labels.json").write_text('{"1": "box"}')
    assert medloom.inspect(tmp_path).labels == {"box": 2}
    (tmp_path / "images" / "1.nii").unlink()
    np.testing.assert_array_equal(only_case(tmp_path).mask, MASK > 0)


@pytest.mark.parametrize(
    "files",
    [
        ["p1/ct.nii", "p2/ct_seg.nii", "p2/mr.nii", "p2/pet.nii"],
        ["case10.nii", "case1_seg.nii"],
        ["a.nii", "labels/b.nii"],
        ["a.nii", "a_mask_1.nii"],
    ],
)
def test_a_mask_that_may_belong_to_another_scan_is_not_paired(tmp_path, files):
    for name in files:
        save(tmp_path / name, MASK)
    discovered = found_in(tmp_path)
    assert [case.mask for case in discovered.cases] == [None] * (len(files) - 1)
    assert "seems to be a mask" in discovered.problems[-1].message


def test_reads_one_folder_per_structure_and_warns_of_a_mask_taken_as_a_scan(tmp_path):
    save(tmp_path / "images" / "a.nii", SCAN)
    for value, name in enumerate(["left", "right"], start=1):
        save(tmp_path / "masks" / name / "a.nii", np.uint8(value == MASK))
    save(tmp_path / "GTV.nii", MASK)
    inspection = medloom.inspect(tmp_path)
    assert inspection.labels == {"left": 1, "right": 1}
    assert "GTV.nii is taken as a scan" in inspection.problems[0]["message"]


def test_further_masks_of_a_scan_are_added_to_its_first():
    folder = MORE_INPUTS / "busi-further-masks"
    result = medloom.evaluate(predictions=folder / "right", data=folder / "study", split="all")
    assert (result.cases, result.metrics["dice"]) == (4, 1)


def test_a_cropped_mask_in_another_axis_order_is_put_in_its_place(tmp_path):
    save(tmp_path / "a.nii", SCAN, AFFINE)
    cropped = nib.Nifti1Image(MASK, AFFINE).slicer[1:, 2:-2, 1:]
    nib.save(cropped.as_reoriented([[2, -1], [0, 1], [1, -1]]), tmp_path / "a_seg.nii")
    np.testing.assert_array_equal(only_case(tmp_path).mask, MASK)

    save(tmp_path / "a_seg.nii", MASK[1:], AFFINE + 0.5 * np.eye(4, k=3))
    assert "0.50 mm off its scan" in medloom.inspect(tmp_path).problems[0]["message"]


@pytest.mark.parametrize(
    ("mask", "affine"),
    [(MASK, np.eye(4)), (MASK, np.diag([1, 1.5, 2.5, 1])), (MASK, None), (MASK[2:], np.eye(4))],
)
def test_a_mask_that_has_lost_its_affine_is_told_so(tmp_path, mask, affine):
    save(tmp_path / "a.nii", SCAN, AFFINE)
    nib.save(nib.Nifti1Image(mask, affine), tmp_path / "a_seg.nii")
    [problem] = medloom.inspect(tmp_path).problems
    assert problem["severity"] == "error" and "lost its affine" in problem["message"]


DISC = np.hypot(*np.ogrid[-20:20, -22:26]) < 12


def write_2d_masks(folder, masks, suffix=".png"):
    for number, mask in enumerate(masks):
        image = np.random.default_rng(number).integers(256, size=mask.shape, dtype=np.uint8)
        save_picture(folder / "images" / f"{number}.png", image)
        save_picture(folder / "masks" / f"{number}{suffix}", np.uint8(mask))
    return [load_case(case).mask[:, ::-1, 0].T for case in found_in(folder).cases]


def test_stray_greys_on_edges_are_not_labels_and_get_one_note(tmp_path):
    blurred, speckled = ndimage.gaussian_filter(255.0 * DISC, 1).round(), 255 * DISC
    speckled[[8, 9, 20], [22, 22, 10]] = 1, 254, 60
    masks = write_2d_masks(tmp_path, [blurred, speckled])
    np.testing.assert_array_equal(masks, [255 * (blurred > 127), 255 * DISC])
    inspection = medloom.inspect(tmp_path)
    [note] = inspection.problems
    assert inspection.labels == {"255": 2} and "stray grey" in note["message"]

    (tmp_path / "labels.json").write_text('{"1": "disc"}')
    inspection = medloom.inspect(tmp_path)
    assert inspection.labels == {"disc": 2}
    assert ["1 more mask" in problem["message"] for problem in inspection.problems] == [True] * 2


@pytest.mark.parametrize("suffix", [".png", ".gif"])
def test_grey_regions_and_thin_lines_stay_labels(tmp_path, suffix):
    regions, line = np.where(np.arange(48) < 22, 128, 255) * DISC, 255 * DISC
    line[1] = 128
    masks = [regions, line, 255 * DISC]
    np.testing.assert_array_equal(write_2d_masks(tmp_path, masks, suffix), masks)


def test_small_numbered_objects_are_not_taken_for_a_blur(tmp_path):
    objects = np.kron(np.arange(256).reshape(16, 16)[:, 1:], np.pad(np.ones((2, 2), int), 1))
    objects[objects == 255] = 0
    np.testing.assert_array_equal(write_2d_masks(tmp_path, [objects]), [objects])


def test_a_declared_grey_on_an_edge_stays_a_label(tmp_path):
    walled = np.where(ndimage.binary_erosion(DISC), 255, 128) * DISC
    (tmp_path / "labels.json").write_text('{"128": "wall", "255": "lumen"}')
    np.testing.assert_array_equal(write_2d_masks(tmp_path, [walled]), [walled])
