"""X-rays as they are displayed, pixel padding, PET in SUV, and CT in Hounsfield units."""

import json
import shutil
from pathlib import Path

import highdicom as hd
import numpy as np
import pydicom
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydicom import uid

import medloom
from medloom.data.checks import check_cases
from medloom.data.preprocessing.resize import cache_images
from medloom.data.reading import load_case, load_image
from medloom.data.settings import ImageSettings
from medloom.data.units import hounsfield_warnings
from medloom.io.files import read_yaml
from medloom.io.formats.dicom.display import display_of
from medloom.io.upgrade import upgrade_run

from support.dicom import change, image, item, save_dicom, write_series
from support.geometry import found_in, only_case
from support.phantoms import MORE_INPUTS, save

STORED = Path(__file__).parent / "stored"
SHADES = np.random.default_rng(0).random((12, 10))
VOXELS = np.random.default_rng(0).integers(1, 30000, (5, 4, 3))
AFFINE = np.diag([-1, -1.5, 3, 1])


def x_ray(pixels, bits=12, **values):
    tags = {"SOPClassUID": uid.DigitalXRayImageStorageForPresentation, "Modality": "DX"}
    tags |= {"BitsStored": bits, "HighBit": bits - 1}
    return image(np.rint(pixels).astype(np.uint16), **tags | values)


def shown(folder, dataset):
    return load_image(save_dicom(folder / "a.dcm", dataset))


def warnings_of(source):
    return " ".join(problem["message"] for problem in medloom.inspect(source).problems)


# X-rays


@pytest.mark.parametrize(("bits", "white"), [(10, 1023), (14, 16383), (15, 32767), (16, 4095)])
def test_every_bit_depth_is_equally_bright(tmp_path, bits, white):
    actual = shown(tmp_path, x_ray(SHADES * white, bits)).pixels[..., 0]
    np.testing.assert_allclose(actual, SHADES, atol=1e-3)


def test_a_dark_image_stays_dark(tmp_path):
    actual = shown(tmp_path, x_ray(SHADES * 900, 12)).pixels[..., 0]
    np.testing.assert_allclose(actual, SHADES * 900 / 4095, atol=1e-3)


@settings(max_examples=25, derandomize=True, deadline=None)
@given(
    centre=st.integers(500, 3500),
    width=st.integers(50, 6000),
    function=st.sampled_from(["LINEAR", "LINEAR_EXACT", "SIGMOID"]),
    inverse=st.booleans(),
    has_shape=st.booleans(),
    slope=st.sampled_from([1, 1.5]),
)
def test_windows_match_highdicom(centre, width, function, inverse, has_shape, slope):
    dataset = x_ray(
        SHADES * 4095,
        WindowCenter=[centre, 5],
        WindowWidth=[width, 7],
        VOILUTFunction=function,
        RescaleSlope=1 if function == "LINEAR" else slope,  # highdicom approximates that case
        RescaleIntercept=-20,
        PhotometricInterpretation="MONOCHROME1" if inverse else "MONOCHROME2",
    )
    if has_shape:
        dataset.PresentationLUTShape = "INVERSE" if inverse else "IDENTITY"
    expected = hd.Image.from_dataset(dataset).get_frame(1, apply_voi_transform=True)
    actual = display_of(dataset, dataset.pixel_array, None).pixels()
    np.testing.assert_allclose(actual[..., 0], expected, atol=1e-5)


@pytest.mark.parametrize("bits", [8, 12])
def test_a_voi_lut_is_preferred_to_a_window(tmp_path, bits):
    table = np.rint(np.linspace(0, 1, 1000) ** 2 * (2**bits - 1)).astype("<u2")
    lut = item()
    lut.add_new("LUTDescriptor", "US", [1000, 300, bits])
    lut.add_new("LUTData", "OW", table.tobytes())
    dataset = x_ray(SHADES * 2000, VOILUTSequence=[lut], WindowCenter=5, WindowWidth=9)
    expected = ((SHADES * 2000 - 300) / 999).clip(0, 1) ** 2
    np.testing.assert_allclose(shown(tmp_path, dataset).pixels[..., 0], expected, atol=0.004)


@pytest.mark.parametrize(
    ("tags", "warning", "expected"),
    [
        ({"WindowCenter": 100, "WindowWidth": 0}, "invalid VOI window", SHADES),
        ({"WindowCenter": 9000, "WindowWidth": 10}, "would be blank", SHADES),
        ({"PresentationLUTShape": "INVERSE"}, "negative", 1 - SHADES),
    ],
)
def test_a_contradictory_header_gets_a_warning(tmp_path, tags, warning, expected):
    actual = shown(tmp_path, x_ray(SHADES * 4095, **tags))
    np.testing.assert_allclose(actual.pixels[..., 0], expected, atol=1e-3)
    assert warning in warnings_of(tmp_path)


@pytest.mark.parametrize(
    ("bits", "padding", "photometric"),
    [(16, 65535, "MONOCHROME2"), (12, 65535, "MONOCHROME2"), (12, 0, "MONOCHROME1")],
)
def test_padding_is_black_and_does_not_darken_the_anatomy(tmp_path, bits, padding, photometric):
    pixels = np.rint(SHADES * 4000 + 1)
    pixels[5, 5], pixels[:2] = 4095, padding
    dataset = x_ray(pixels, bits, PhotometricInterpretation=photometric)
    dataset.add_new("PixelPaddingValue", "US", padding)
    expected = pixels / 4095 if photometric == "MONOCHROME2" else 1 - pixels / 4095
    expected[:2] = 0
    np.testing.assert_allclose(shown(tmp_path, dataset).pixels[..., 0], expected, atol=1e-6)
    assert medloom.inspect(tmp_path).items[0]["intensity"][1] <= 4095


def test_the_cache_notices_another_window_and_another_way_of_reading(tmp_path):
    def cached(**data):
        cases = check_cases(found_in(tmp_path, **data).cases).cases
        images = ImageSettings(size=8, channels=1, white=4095)
        return cache_images(cases, images, None)[0].preprocessed().mean()

    path = save_dicom(tmp_path / "a.dcm", x_ray(np.full((9, 9), 1000)))
    assert cached() == pytest.approx(1000 / 4095, abs=1e-3)
    change(path, WindowCenter=1000, WindowWidth=2000)
    assert cached() == pytest.approx(0.5, abs=1e-3)
    assert cached(dicom_intensities="rescaled") == pytest.approx(1000 / 4095, abs=1e-3)


def test_a_model_reads_an_x_ray_as_it_was_trained_to_even_in_an_ensemble(tmp_path):
    old = STORED / "v1" / "classify" / "model"
    new = shutil.copytree(old, tmp_path / "new")
    config = json.loads((new / "config.json").read_text()) | {"dicom_intensities": "standard"}
    (new / "config.json").write_text(json.dumps(config))
    stored = np.rint(SHADES * 4095).astype(np.uint16)
    window = {"WindowCenter": 500, "WindowWidth": 1000, "VOILUTFunction": "LINEAR_EXACT"}
    path = save_dicom(tmp_path / "in" / "a.dcm", x_ray(stored, **window))

    expected = []
    for folder, pixels in ((old, stored), (new, (stored / 1000).clip(0, 1))):
        model = medloom.load(folder, device="cpu", precision="fp32")
        vector = model.embed(pixels)
        assert model.embed(path) == pytest.approx(vector, abs=1e-4)
        [embedded] = medloom.embed(folder, path, tmp_path / "e.npz", precision="fp32").embeddings
        assert embedded == pytest.approx(vector, abs=1e-4)
        expected.append(model.predict(pixels))

    medloom.predict(old, path, tmp_path / "out", ensemble=new, precision="fp32")
    header, row = (tmp_path / "out" / "predictions.csv").read_text().splitlines()
    name = header.split(",")[-1]
    first, second = (probabilities[name] for probabilities in expected)
    assert abs(first - second) > 0.004
    assert float(row.split(",")[-1]) == pytest.approx((first + second) / 2, abs=0.001)


@pytest.mark.parametrize("run", ["v1/unet", "v3/stopped", "v4/stopped"])
def test_a_stored_run_keeps_its_way_of_reading(run):
    saved = read_yaml(STORED / run / "config.yaml")
    assert upgrade_run(saved)["data"]["dicom_intensities"] == "rescaled"
    saved["data"]["dicom_intensities"] = "standard"
    assert upgrade_run(saved)["data"]["dicom_intensities"] == "standard"


def test_a_new_model_records_the_standard_reading_and_init_passes_on_the_earlier(image_encoder):
    config = json.loads((image_encoder / "model" / "config.json").read_text())
    assert config["dicom_intensities"] == "standard"
    old = STORED / "v1"
    plan = medloom.train("classify-small", old / "pictures", init=old / "byol", dry_run=True)
    assert plan.settings["data"]["dicom_intensities"] == "rescaled"


# CT


@pytest.mark.parametrize(("bits", "vr", "value"), [(16, "US", 63536), (12, "SS", -2000)])
def test_padding_in_ct_is_read_as_the_lowest_value(tmp_path, bits, vr, value):
    stored = VOXELS % 3000 + 24
    stored[0], stored[1, 0], stored[1, 1] = -2000, 24, 2096  # the last has the padding's 12 bits
    tags = {"Modality": "CT", "RescaleSlope": 1, "RescaleIntercept": -1024}
    for file in write_series(tmp_path, stored, AFFINE, **tags):
        dataset = pydicom.dcmread(file)
        dataset.update({"PixelRepresentation": 0, "BitsStored": bits, "HighBit": bits - 1})
        dataset.add_new("PixelPaddingValue", vr, value)
        dataset.save_as(file)

    expected = np.where(stored == -2000, 24, stored) - 1024
    np.testing.assert_array_equal(only_case(tmp_path).scans[0].volume.voxels[0], expected)
    assert load_image(file).hounsfield == (-1000, expected[..., -1].max())
    [earlier] = found_in(tmp_path, dicom_intensities="rescaled").cases
    assert load_case(earlier).scans[0].volume.voxels[0, 0, 0, 0] == 63536 % 2**bits - 1024


def test_only_values_that_are_not_hounsfield_units_get_a_warning():
    def warned(*channels):
        paths = [Path(str(n)) for n in range(len(channels))]
        found = hounsfield_warnings(np.stack(channels), ["ct"] * len(channels), paths)
        return [int(problem.path.name) for problem in found]

    ct = np.random.default_rng(0).choice(
        [-1000.0, -100, 40, 700], (9, 8, 7), p=[0.5, 0.1, 0.395, 0.005]
    )
    suv = np.random.default_rng(0).exponential(1, ct.shape)
    assert warned(ct) == warned(ct.clip(-175, 250)) == warned(ct, suv) == warned(suv, ct) == []
    padded = (np.where(suv > 2, padding, ct + 1024) for padding in (-2000, -1024))
    for wrong in (ct + 1024, ct - 1024, *padded, (ct - ct.mean()) / ct.std(), suv):
        assert warned(wrong) == [0]
    assert warned(ct, ct + 1024) == [1]


@pytest.mark.parametrize("modality", [None, "ct"])
def test_predict_warns_of_a_ct_without_its_intercept(segmenter, tmp_path, capsys, modality):
    model = shutil.copytree(segmenter / "model", tmp_path / "model")
    (model / "config.json").write_text((model / "config.json").read_text().replace('"mr"', '"ct"'))
    scans = MORE_INPUTS / "ct-not-in-hounsfield" / "imagesTr"
    medloom.predict(model, scans, tmp_path / "out", modality=modality)
    [warning] = (line for line in capsys.readouterr().err.splitlines() if "Hounsfield" in line)
    assert "case_c_0000" in warning


# PET

HALF_LIFE_S = 6000
UNDECAYED = 70_000 / 350e6
"""70 kg over 350 MBq."""


def write_pet(folder, drug=(), private=(), **values):
    """By default, the scan starts one half-life after the injection."""
    drug = {
        "RadionuclideTotalDose": 350e6,
        "RadionuclideHalfLife": HALF_LIFE_S,
        "RadiopharmaceuticalStartTime": "090000",
    } | dict(drug)
    tags = {"Modality": "PT", "Units": "BQML", "DecayCorrection": "START", "PatientWeight": 70}
    tags |= {"SeriesDate": "20200301", "SeriesTime": "104000", "AcquisitionTime": "104500"}
    tags |= {"RescaleSlope": 0.5, "RadiopharmaceuticalInformationSequence": [item(**drug)]}
    files = write_series(folder, VOXELS, AFFINE, **tags | values)
    for file in files if private else ():
        dataset, (group, creator, element, vr, value) = pydicom.dcmread(file), private
        dataset.private_block(group, creator, create=True).add_new(element, vr, value)
        dataset.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian
        dataset.save_as(file)
    return files


PHILIPS = 0x7053, "Philips PET Private Group"
LATE = {"SeriesTime": "150000", "AcquisitionDate": "20200301"}
SUV_CASES = {
    "start": ({}, 2 * UNDECAYED),
    "admin": ({"DecayCorrection": "ADMIN"}, UNDECAYED),
    "suv already": ({"Units": "GML"}, 1),
    "grams and MBq": ({"PatientWeight": 70000, "drug": {"RadionuclideTotalDose": 350}}, 4e-4),
    "midnight": (
        {"SeriesTime": "004000", "AcquisitionTime": "004000"}
        | {"drug": {"RadiopharmaceuticalStartTime": "230000"}},
        2 * UNDECAYED,
    ),
    "midnight during the scan": (
        {"SeriesTime": "235900", "AcquisitionTime": "000400"}
        | {"drug": {"RadiopharmaceuticalStartTime": "221900"}},
        2 * UNDECAYED,
    ),
    "a date that was not anonymised": (
        {"drug": {"RadiopharmaceuticalStartDateTime": "20140618090000.00+0100"}},
        2 * UNDECAYED,
    ),
    "days": (
        {
            "drug": {
                "RadiopharmaceuticalStartDateTime": "20200228104000",
                "RadionuclideHalfLife": 86400,
            }
        },
        4 * UNDECAYED,
    ),
    "late series time": (LATE, 2 ** (6300 / 6000) * UNDECAYED),
    "late series time, GE": (
        LATE | {"private": (0x0009, "GEMS_PETD_01", 0x0D, "DT", "20200301104000.00")},
        2 * UNDECAYED,
    ),
    "late series time, frame reference": (
        LATE | {"FrameReferenceTime": 360_000, "ActualFrameDuration": 120_000},
        2 * UNDECAYED,
    ),
    "Philips SUV": ({"Units": "CNTS", "private": (*PHILIPS, 0, "DS", 0.002)}, 0.002),
    "Philips activity": ({"Units": "CNTS", "private": (*PHILIPS, 9, "DS", 3)}, 6 * UNDECAYED),
}


@pytest.mark.parametrize("name", SUV_CASES)
def test_pet_is_converted_to_suv(tmp_path, name):
    tags, factor = SUV_CASES[name]
    write_pet(tmp_path, **tags)
    loaded = only_case(tmp_path)
    np.testing.assert_allclose(loaded.scans[0].volume.voxels[0], VOXELS / 2 * factor, rtol=1e-4)
    assert not loaded.warnings


def test_without_decay_correction_each_slice_is_corrected_over_its_own_frame(tmp_path):
    files = write_pet(tmp_path, DecayCorrection="NONE", ActualFrameDuration=1_200_000)
    for index, file in enumerate(files):
        change(file, AcquisitionTime=f"11{20 * index:02}00")
    seconds = 7200 + 1200 * np.arange(3)[:, None] + np.linspace(0, 1200, 2001)
    remaining = (0.5 ** (seconds / HALF_LIFE_S)).mean(1)
    actual = only_case(tmp_path).scans[0].volume.voxels[0]
    np.testing.assert_allclose(actual, VOXELS / 2 * UNDECAYED / remaining, rtol=1e-4)


@pytest.mark.parametrize(
    ("tags", "cause"),
    [
        ({"PatientWeight": 0}, "no PatientWeight"),
        ({"Units": "CNTS"}, "no scale factor"),
        ({"Units": "GML", "SUVType": "LBM"}, "stays in SUV (LBM)"),
        ({"CorrectedImage": ["DECY", "NORM"]}, "attenuation"),
        ({"drug": {"RadiopharmaceuticalStartTime": ""}}, "no RadiopharmaceuticalStartTime"),
        ({"drug": {"RadiopharmaceuticalStartTime": "130000"}}, "do not fit together"),
        ({"drug": {"RadionuclideHalfLife": 282000}}, "date of the injection"),
    ],
)
def test_pet_that_cannot_be_converted_keeps_its_values_with_a_warning(tmp_path, tags, cause):
    write_pet(tmp_path, **tags)
    loaded = only_case(tmp_path)
    np.testing.assert_array_equal(loaded.scans[0].volume.voxels[0], VOXELS / 2)
    assert cause in loaded.warnings[0].message


def test_mixed_pet_units_get_a_warning(tmp_path):
    write_pet(tmp_path / "a")
    save(tmp_path / "b.nii", np.float32(VOXELS / 3000), AFFINE)
    pet = {"data.modality": "pet"}
    assert "mixed" not in str(medloom.inspect(tmp_path, set=pet).problems)
    write_pet(tmp_path / "c", PatientWeight=0)
    save(tmp_path / "d.nii", np.float32(VOXELS), AFFINE)
    problems = str(medloom.inspect(tmp_path, set=pet).problems)
    assert "mixed units" in problems and "2 in SUV" in problems and "2 in BQML" in problems


def test_an_earlier_model_gets_pet_in_the_scanners_units(tmp_path):
    write_pet(tmp_path)
    [case] = found_in(tmp_path, dicom_intensities="rescaled").cases
    np.testing.assert_array_equal(load_case(case).scans[0].volume.voxels[0], VOXELS / 2)


def test_the_real_pet_series_is_in_suv_already(real_data):
    folder = real_data / "radiotherapy" / "dicom" / "STS_001_PET"
    slices = [pydicom.dcmread(file) for file in folder.glob("0*.dcm")]
    [scan] = only_case(folder).scans
    highest = max(file.pixel_array.max() * file.RescaleSlope for file in slices)
    assert (scan.units, scan.volume.voxels.max()) == ("SUV", pytest.approx(highest))
