"""`evaluate --predictions` gives each scan its own mask, or refuses."""

import shutil

import pytest

import medloom
from medloom.io.predictions import Manifest, ManifestEntry
from medloom.tasks.segmentation.outputs import manifest_key

from support.geometry import found_in
from support.phantoms import phantom, save


def write_case(folder, seed, name="0"):
    scan, mask, affine = phantom(seed)
    save(folder / f"images/{name}.nii", scan, affine)
    save(folder / f"labels/{name}.nii", mask, affine)
    return folder


def predict_exactly(data, out, name="0"):
    """Writes the true mask with the manifest entry that `predict` would give it."""
    [case] = found_in(data).cases
    (out / name).parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(case.mask, out / f"{name}.nii")
    entry = ManifestEntry(manifest_key(case), name, suffix=".nii")
    Manifest(out, "masks", is_valid=True).add(entry)
    return out


def dice(predictions, data):
    return medloom.evaluate(predictions=predictions, data=data, split="all").metrics["dice"]


def test_the_mask_of_another_scan_with_the_same_name_is_refused(tmp_path):
    out = predict_exactly(write_case(tmp_path / "train/benign", 0), tmp_path / "out")
    test = write_case(tmp_path / "test/benign", 1)
    with pytest.raises(medloom.UserError, match=r"predicted for \S*train/benign/images/0.nii, not"):
        dice(out, test)
    assert dice(predict_exactly(test, out, "images/0"), test) == 1


@pytest.mark.parametrize("relocate", [shutil.move, shutil.copytree])
def test_masks_still_match_after_the_data_was_moved_or_copied(tmp_path, relocate):
    out = predict_exactly(write_case(tmp_path / "old", 0), tmp_path / "out")
    assert dice(out, relocate(tmp_path / "old", tmp_path / "new")) == 1


def test_moved_scans_that_shared_a_name_are_refused(tmp_path):
    predict_exactly(write_case(tmp_path / "old/a", 0), tmp_path / "out")
    predict_exactly(write_case(tmp_path / "old/b", 1), tmp_path / "out", "images/0")
    shutil.move(tmp_path / "old", tmp_path / "new")
    with pytest.raises(medloom.UserError, match=r"out/0.nii and \S*out/images/0.nii could both"):
        dice(tmp_path / "out", tmp_path / "new/b")


@pytest.mark.parametrize("recorded", [False, True])
def test_two_files_for_one_case_are_refused(tmp_path, recorded):
    data, out, (_, mask, affine) = write_case(tmp_path / "data", 0), tmp_path / "out", phantom(0)
    predict_exactly(data, out) if recorded else save(out / "0.nii", mask, affine)
    save(out / "0.nii.gz", mask, affine)
    with pytest.raises(medloom.UserError, match=r"0.nii and 0.nii.gz could both be the mask"):
        dice(out, data)


def test_one_file_for_two_cases_is_refused(tmp_path):
    for seed, name in enumerate("ab"):
        scan, mask, affine = phantom(seed)
        save(tmp_path / f"{name}.nii", scan, affine)
        save(tmp_path / name / "mask.nii", mask, affine)
    (tmp_path / "cases.csv").write_text("image,mask\na.nii,a/mask.nii\nb.nii,b/mask.nii\n")
    with pytest.raises(medloom.UserError, match=r"could be the mask of \S*a.nii or of \S*b.nii"):
        dice(tmp_path / "a", tmp_path / "cases.csv")
