"""The awkward inputs in `inputs/` that are NIfTI or pictures, against their right results."""

import json
import re
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest

import medloom

from support.commands import contents, run
from support.phantoms import INPUTS, save

EXPECTED = json.loads((INPUTS / "expected.json").read_text())
NAMES = [
    *(name for name in EXPECTED if name.startswith(("nifti-", "mask-", "png-", "table-"))),
    *("decathlon", "nnunet-channels", "macos-litter", "nothing-usable"),
    *("truncated-volumes", "enormous-header", "truncated-pictures"),
    *("jpeg-exif", "tiff-compressed", "picture-misnamed", "class-folders", "chexpert"),
]


@pytest.mark.parametrize("name", NAMES)
def test_inspect_gives_the_right_result(capsys, name):
    expected, before = EXPECTED[name], contents(INPUTS / name)

    outcome = run(capsys, "inspect", INPUTS / name / expected["data"], "--json")

    found = json.loads(outcome.out)
    assert outcome.status == expected["exit"]
    for key in expected.keys() & {"cases", "labels", "splits"}:
        assert found[key] == expected[key]
    items = {Path(item["path"]): item for item in found["items"]}
    for wanted in expected.get("items", []):
        for key in wanted.keys() - {"path"}:
            assert items[INPUTS / name / wanted["path"]][key] == pytest.approx(
                wanted[key], abs=expected.get("tolerance", {}).get(key, 0.002)
            )
    listed = [
        own for own in expected["problems"] if not own["paths"][0].endswith((".mha", ".nrrd"))
    ]
    for wanted in listed:
        assert any(
            problem["severity"] == wanted["severity"]
            and problem["path"].endswith(tuple(wanted["paths"]))
            and re.search(wanted.get("says", ""), problem["message"], re.IGNORECASE)
            for problem in found["problems"]
        )
    errors = [
        [problem for problem in problems if problem["severity"] == "error"]
        for problems in (found["problems"], listed)
    ]
    assert len(errors[0]) == len(errors[1])
    assert contents(INPUTS / name) == before


def test_a_mask_in_another_orientation_lies_on_its_box(tmp_path):
    data = INPUTS / "mask-other-orientation"
    for scan in (data / "imagesTr").iterdir():
        image = nib.load(scan)
        save(tmp_path / scan.name, (image.get_fdata() > -1000).astype(np.uint8), image.affine)
    assert medloom.evaluate(predictions=tmp_path, data=data).metrics == {
        "dice": 1,
        "nsd": 1,
        "hd95": 0,
    }


@pytest.mark.parametrize(
    "name", ["skewed", "two-affines", "no-affine", "one-slice", "nan", "misnamed"]
)
def test_a_mask_keeps_its_scan_s_geometry(segmenter, tmp_path, name):
    scan = INPUTS / f"nifti-{name}" / "a.nii.gz"
    medloom.predict(segmenter, scan, tmp_path, probabilities=True)

    given = nib.Nifti1Image.from_bytes(scan.read_bytes()) if name == "misnamed" else nib.load(scan)
    mask = nib.load(tmp_path / "a.nii.gz")
    assert mask.shape == given.shape
    np.testing.assert_array_equal(mask.affine, given.affine)
    for form in ("get_qform", "get_sform"):
        np.testing.assert_equal(*(getattr(image, form)(coded=True) for image in (mask, given)))
    assert np.isfinite(nib.load(tmp_path / "a" / "left box.probability.nii.gz").get_fdata()).all()


def test_a_flipped_bit_in_a_packed_file_is_found(tmp_path):
    path = save(
        tmp_path / "a.nii.gz",
        np.random.default_rng(0).integers(256, size=(20, 20, 20), dtype=np.uint8),
    )
    damaged = bytearray(path.read_bytes())
    damaged[4000] ^= 1
    path.write_bytes(damaged)
    assert "damaged" in medloom.inspect(tmp_path).problems[0]["message"]


def test_metres_and_nifti_2_are_read(tmp_path):
    image = nib.Nifti2Image(
        np.arange(24, dtype=np.int16).reshape(2, 3, 4), np.diag([0.001, 0.002, 0.003, 1])
    )
    image.header.set_xyzt_units("meter")
    image.header.set_slope_inter(2, -10)
    nib.save(image, tmp_path / "a.nii")
    [item] = medloom.inspect(tmp_path).items
    assert (item["spacing"], item["intensity"]) == (pytest.approx((1, 2, 3)), (-10, 36))
