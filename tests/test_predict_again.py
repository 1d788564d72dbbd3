"""A second `predict` writes only what is missing, and never replaces another scan's result."""

import csv
import shutil

import numpy as np
import pytest

import medloom

from support.commands import run
from support.dicom import write_series
from support.phantoms import phantom, save, voxels_of
from support.pictures import TINY, outline, picture, save_picture


def modification_times(folder, pattern):
    return {path.name: path.stat().st_mtime_ns for path in folder.glob(pattern)}


def test_a_rerun_predicts_only_the_repaired_and_missing_files(image_segmenter, tmp_path, capsys):
    for number in range(100):
        save_picture(tmp_path / "in" / f"{number}.png", outline(number)[0])
    intact = (broken := tmp_path / "in" / "41.png").read_bytes()
    broken.write_bytes(intact[:200])
    command = ("predict", image_segmenter, tmp_path / "in", "--out", out := tmp_path / "out")

    outcome = run(capsys, *command)
    assert outcome.status == 2 and "41.png is truncated" in outcome.err
    assert len(before := modification_times(out, "*.png")) == 99

    broken.write_bytes(intact)
    (out / "7.png").unlink()
    outcome = run(capsys, *command)
    assert outcome.status == 0 and "Wrote 2 masks" in outcome.out
    assert {*dict(modification_times(out, "*.png").items() - before.items())} == {"7.png", "41.png"}
    assert len((out / "volumes.csv").read_text().splitlines()) == 1 + 2 * 100


def test_a_changed_scan_model_or_option_is_predicted_again(segmenter, phantoms, tmp_path):
    scan, out = save(tmp_path / "a.nii", *phantom(0)[::2]), tmp_path / "out"
    first = medloom.predict(segmenter, scan, out)
    again = medloom.predict(shutil.copytree(segmenter / "model", tmp_path / "copy"), scan, out)
    assert (first.kept, again.kept, again.volumes_ml) == (0, 1, first.volumes_ml)

    save(scan, *phantom(1)[::2])
    assert not medloom.predict(segmenter, scan, out).kept
    assert not medloom.predict(segmenter, scan, out, separate=True).kept
    other = medloom.train("segment-small", phantoms, tmp_path / "run", init=segmenter, steps=1)
    assert not medloom.predict(other.model, scan, out, separate=True).kept


def test_an_interrupted_call_keeps_its_finished_masks(segmenter, phantoms, tmp_path, monkeypatch):
    from medloom.tasks.segmentation import outputs as mask_files

    def write_three(path, *arguments, write=mask_files.write_nifti):
        if len([*tmp_path.glob("*.gz")]) == 3:
            raise KeyboardInterrupt
        write(path, *arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(mask_files, "write_nifti", write_three)
        medloom.predict(segmenter, phantoms, tmp_path)
    with next(tmp_path.glob(".medloom*")).open("a") as manifest:
        manifest.write('\n{"scan": "cut sh')
    assert [medloom.predict(segmenter, phantoms, tmp_path).kept for _ in range(2)] == [3, 11]


def test_scans_with_one_name_in_separate_calls_each_keep_their_mask(segmenter, tmp_path):
    scans = [save(tmp_path / f"p{n}" / "t1.nii", *phantom(n)[::2]) for n in range(2)]
    names = [
        [*medloom.predict(segmenter, inputs, tmp_path / "out").masks] for inputs in (*scans, scans)
    ]
    assert names == [["t1"], ["p1/t1"], ["t1", "p1/t1"]]
    expected = medloom.load(segmenter).predict(scans[0]).dataobj
    np.testing.assert_array_equal(voxels_of(tmp_path / "out" / "t1.nii.gz"), expected)


@pytest.mark.parametrize("name", ["=1+1", "'=a", "..", "-x"])
def test_a_scan_name_is_escaped_and_stays_inside_the_output_folder(segmenter, tmp_path, name):
    scan = save(tmp_path / "a.nii", *phantom(0)[::2]).rename(tmp_path / f"{name}.nii")
    for _ in range(2):
        [mask] = medloom.predict(segmenter, scan, tmp_path / "out", separate=True).masks.values()
    assert mask.parent == tmp_path / "out" and {*tmp_path.iterdir()} == {scan, mask.parent}
    _, *rows = csv.reader((tmp_path / "out" / "volumes.csv").read_text().splitlines())
    assert len(rows) == 2 and not rows[0][0].startswith(("=", "-"))


def test_class_predictions_are_added_to_those_of_earlier_calls(pictures, tmp_path):
    model = medloom.train(
        "classify-small", pictures, tmp_path / "run", steps=1, set=TINY["classify-small"]
    ).run
    scans = [save_picture(tmp_path / "in" / f"{n}.png", picture(n)) for n in range(3)]
    scans[1].write_bytes(b"")
    with pytest.raises(medloom.UserError, match="labels of 2 scans"):
        medloom.predict(model, tmp_path / "in", tmp_path / "out")
    save_picture(scans[1], picture(1))
    medloom.predict(model, scans[1], tmp_path / "out")
    assert len((tmp_path / "out" / "predictions.csv").read_text().splitlines()) == 4

    again, fresh = (
        medloom.predict(model, tmp_path / "in", tmp_path / folder) for folder in ("out", "new")
    )
    assert (again.kept, [*again.labels]) == (3, [*map(str, scans)])
    for scan, row in fresh.probabilities.items():
        assert again.probabilities[scan] == pytest.approx(row, abs=0.02)


def test_evaluate_matches_masks_to_scans_and_user_files_are_not_overwritten(segmenter, tmp_path):
    for number in range(2):
        image, mask, affine = phantom(number)
        save(tmp_path / f"p{number}/images/a.nii", image, affine)
        save(tmp_path / f"p{number}/labels/a.nii", mask, affine)
        medloom.predict(segmenter, tmp_path / f"p{number}", tmp_path / "out")
    assert (
        medloom.evaluate(predictions=tmp_path / "out", data=tmp_path / "p1").metrics["dice"] > 0.8
    )

    save(tmp_path / "out" / "b.nii.gz", mask, affine)
    with pytest.raises(medloom.UserError, match="not an earlier prediction"):
        medloom.predict(segmenter, save(tmp_path / "b.nii", image, affine), tmp_path / "out")


def test_a_series_that_gains_a_slice_replaces_its_earlier_mask(segmenter, tmp_path):
    first = write_series(tmp_path / "a", *phantom(0)[::2])[0]
    moved = first.rename(tmp_path / "away")
    medloom.predict(segmenter, tmp_path / "a", tmp_path / "out")
    moved.rename(first)
    masks = medloom.predict(segmenter, tmp_path / "a", tmp_path / "out").masks
    assert voxels_of(masks["a"]).shape == phantom(0)[0].shape
