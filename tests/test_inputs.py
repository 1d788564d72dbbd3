"""Checks the edge-case inputs in `inputs/` and `inputs-2/` against their expected results."""

import json
import re
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
import torch

import medloom
from medloom.data.text import read_report_files
from medloom.networks.heads import EncoderDecoder

from support.commands import contents, run
from support.geometry import found_in
from support.phantoms import INPUTS, MORE_INPUTS, TINY, save

EXPECTED = {
    name: expected | {"folder": inputs / name}
    for inputs in (INPUTS, MORE_INPUTS)
    for name, expected in json.loads((inputs / "expected.json").read_text()).items()
}


def is_at(entry, path):
    """Returns whether the entry is at `path`. A series is listed under one of its files."""
    return path in (Path(entry["path"]), Path(entry["path"]).parent)


@pytest.mark.parametrize("name", EXPECTED)
def test_inspect_gives_the_expected_result(capsys, name):
    expected = EXPECTED[name]
    before = contents(folder := expected["folder"])

    outcome = run(capsys, "inspect", folder / expected["data"], "--json")

    actual = json.loads(outcome.out)
    assert outcome.status == expected["exit"]
    assert actual["cases"] == expected.get("cases", 0)
    for key in expected.keys() & {"labels", "splits"}:
        assert {name: count for name, count in actual[key].items() if count} == expected[key]
    tolerances = {"shape": 0, "spacing": 0.002, "intensity": 0.01, "center": 0.05}
    tolerances |= expected.get("tolerance", {})
    items = list(actual["items"])
    for entry in expected.get("items", []):
        items.remove(
            next(
                item
                for item in items
                if is_at(item, folder / entry["path"])
                and all(
                    item[key] == pytest.approx(entry[key], abs=tolerances[key])
                    for key in entry.keys() - {"path"}
                )
            )
        )
    assert not items or "items" not in expected
    for entry in expected["problems"]:
        assert any(
            problem["severity"] == entry["severity"]
            and any(is_at(problem, folder / path) for path in entry["paths"])
            and re.search(entry.get("says", ""), problem["message"], re.IGNORECASE)
            for problem in actual["problems"]
        )
    errors = [
        [problem for problem in problems if problem["severity"] == "error"]
        for problems in (actual["problems"], expected["problems"])
    ]
    assert len(errors[0]) == len(errors[1])
    assert not any(name in str(actual["problems"]) for name in expected.get("quiet", []))
    assert contents(folder) == before


@pytest.mark.parametrize("name", [name for name in EXPECTED if "masks" in EXPECTED[name]])
def test_the_masks_are_read_as_the_right_ones(name):
    expected = EXPECTED[name]
    masks, data = (expected["folder"] / expected[key] for key in ("masks", "data"))

    assert medloom.evaluate(predictions=masks, data=data).metrics["dice"] == 1


@pytest.fixture
def threshold(phantoms, tmp_path_factory, monkeypatch):
    """A model that crops the air around a scan and segments everything above −900 HU."""
    window = {
        "spacing_mm": [1, 1.5, 3],
        "intensity": {"low": -950, "high": 0, "mean": -900, "std": 1},
    }
    settings = TINY["segment-small"] | {
        "data.modalities.mr": "ct",
        "preparation.modalities.ct": window,
    }
    out = tmp_path_factory.mktemp("threshold")
    run = medloom.train("segment-small", phantoms, out, steps=1, set=settings).run
    monkeypatch.setattr(
        EncoderDecoder, "forward", lambda _, x: torch.cat([0 * x, x, 0 * x - 1], dim=1)
    )
    return run


def test_a_mask_in_another_orientation_is_aligned_with_its_scan(tmp_path):
    data = INPUTS / "mask-other-orientation"
    for scan in (data / "imagesTr").iterdir():
        image = nib.load(scan)
        save(tmp_path / scan.name, (image.get_fdata() > -1000).astype(np.uint8), image.affine)
    metrics = medloom.evaluate(predictions=tmp_path, data=data).metrics
    assert (metrics["dice"], metrics["nsd"], metrics["hd95"]) == (1, 1, 0)


@pytest.mark.parametrize(
    "name", ["skewed", "two-affines", "no-affine", "one-slice", "nan", "misnamed"]
)
def test_a_predicted_mask_keeps_the_geometry_of_its_scan(segmenter, tmp_path, name):
    scan = INPUTS / f"nifti-{name}" / "a.nii.gz"
    medloom.predict(segmenter, scan, tmp_path, probabilities=True)

    original = (
        nib.Nifti1Image.from_bytes(scan.read_bytes()) if name == "misnamed" else nib.load(scan)
    )
    mask = nib.load(tmp_path / "a.nii.gz")
    assert mask.shape == original.shape
    np.testing.assert_array_equal(mask.affine, original.affine)
    for form in ("get_qform", "get_sform"):
        np.testing.assert_equal(*(getattr(image, form)(coded=True) for image in (mask, original)))
    assert np.isfinite(nib.load(tmp_path / "a" / "left box.probability.nii.gz").get_fdata()).all()


@pytest.mark.parametrize(
    "name", ["nifti-orientations", "dicom-orientations", "mha-oblique", "nrrd-spaces"]
)
def test_every_predicted_mask_has_the_box_at_the_right_position(threshold, tmp_path, name):
    masks = medloom.predict(threshold, INPUTS / name, tmp_path).masks

    assert len(masks) == EXPECTED[name]["cases"]
    for expected in EXPECTED[name]["items"]:
        mask = nib.load(masks[re.sub(r"\.(nii\.gz|mha|nrrd)$", "", expected["path"])])
        box = np.argwhere(mask.get_fdata())
        assert (list(mask.shape), len(box)) == (expected["shape"], 32)
        centre = nib.affines.apply_affine(mask.affine, box.mean(0))
        assert centre == pytest.approx(expected["center"], abs=0.05)


def test_monochrome1_and_monochrome2_x_rays_have_the_same_embedding(image_encoder, tmp_path):
    first, second = medloom.embed(
        image_encoder, INPUTS / "xray-monochrome1", tmp_path / "e.npz", precision="fp32"
    ).embeddings
    np.testing.assert_allclose(first, second, atol=1e-5)


def test_images_with_the_same_name_get_a_mask_each(image_segmenter, tmp_path):
    medloom.predict(image_segmenter, INPUTS / "class-folders", tmp_path)
    written = {path.relative_to(tmp_path).as_posix() for path in tmp_path.rglob("*.png")}
    assert written == {"no finding/1.png", "œdème/1.png", "scan [2].png"}


@pytest.mark.parametrize(
    ("data", "patients"),
    [
        ("chexpert/CheXpert-v1.0-small/train.csv", ["patient00001"] * 2 + ["patient00002"]),
        ("mimic", ["p10000001"] * 3 + ["p11000002"]),
    ],
)
def test_patients_are_inferred_from_chexpert_and_mimic_layouts(data, patients):
    assert [case.patient for case in found_in(INPUTS / data).cases] == patients


def test_each_mimic_image_gets_the_report_of_its_study():
    cases = read_report_files(found_in(INPUTS / "mimic")).cases
    assert [case.report for case in cases] == [
        Path(f"{case.images[0].parent}.txt").read_text() for case in cases
    ]


def test_a_flipped_bit_in_a_gzip_file_is_detected(tmp_path):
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
