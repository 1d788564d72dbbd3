"""Reading 2D images of every bit depth, and their class labels from tables and folders."""

from pathlib import Path

import imagecodecs
import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import medloom
from medloom.data.cases import Case, Source
from medloom.data.checks import check_cases
from medloom.data.discover import discover
from medloom.data.labels import Classes
from medloom.data.preprocessing.resize import cache_images, fit_images, resize_image, to_unit_range
from medloom.data.reading import load_image
from medloom.data.settings import DataSettings, ImageSettings, ViewSettings
from medloom.data.splits import fraction_of_patients

from support.phantoms import save
from support.pictures import picture, save_picture, write_table

GREY = picture(0)[..., 0]


def cases_in(*sources, **settings):
    return discover(DataSettings(sources=tuple(map(str, sources)), **settings)).cases


@pytest.fixture
def folder(tmp_path):
    for number in range(1, 4):
        save_picture(tmp_path / f"{number}.png", picture(number))
    return tmp_path


@pytest.mark.parametrize(
    ("name", "pixels"),
    [
        ("16.png", GREY.astype(np.uint16) * 257),
        ("12.png", np.rint(GREY * (4095 / 255)).astype(np.uint16)),
        ("big-endian.tif", (GREY.astype(np.uint16) * 257).astype(">u2")),
        ("float.tif", GREY / np.float32(255)),
        ("grey as colour.png", np.stack([GREY] * 3, axis=2)),
        ("alpha.png", np.stack([GREY, 255 - GREY], axis=2)),
    ],
)
def test_an_image_gives_the_same_input_in_every_file_format(tmp_path, name, pixels):
    settings = ImageSettings(channels=3, white=255)
    actual, expected = (
        to_unit_range(resize_image(load_image(path), 16, settings))
        for path in (save_picture(tmp_path / name, pixels), save_picture(tmp_path / "8.png", GREY))
    )
    np.testing.assert_allclose(actual, expected, atol=1 / 255)


def test_exif_orientation_is_applied(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    save_picture(tmp_path / "a.png", np.rot90(picture(0)), exif=exif)
    np.testing.assert_array_equal(load_image(tmp_path / "a.png").pixels, picture(0))


def test_a_multi_frame_tiff_is_reported(tmp_path):
    save_picture(tmp_path / "a.tif", GREY, save_all=True, append_images=[Image.fromarray(GREY)])
    assert "holds 2 frames" in medloom.inspect(tmp_path).problems[0]["message"]


def test_high_bit_depth_images_share_one_white_level_and_normalisation(tmp_path):
    values = [GREY.astype(np.uint16) * factor for factor in (4, 20)]  # 10-bit and 12-bit
    for number, pixels in enumerate(values):
        save_picture(tmp_path / f"{number}.png", pixels)
    checked = check_cases(cases_in(tmp_path)).cases

    settings = fit_images(ImageSettings(size=16), [case.stats for case in checked])

    assert (settings.channels, settings.white) == (1, 4095)
    expected = np.mean(values) / 4095, np.std(values) / 4095
    assert (*settings.mean, *settings.std) == pytest.approx(expected, abs=1e-4)
    dark, bright = cache_images(checked, settings, ViewSettings(area=(0.25, 1)))
    np.testing.assert_allclose(bright.preprocessed(), 5 * dark.preprocessed(), rtol=1e-5)
    intact = bright.source_of_views()
    bright.file.write_bytes(b"cut short")
    rebuilt = cache_images(checked, settings, ViewSettings(area=(0.25, 1)))[1]
    np.testing.assert_array_equal(rebuilt.source_of_views(), intact)
    assert intact.shape == (1, 32, 32)


@pytest.mark.parametrize(
    ("lines", "names", "multi_label", "truth"),
    [
        (["dx", "Mel", "nv", "mel "], ("Mel", "nv"), False, [[1, 0], [0, 1], [1, 0]]),
        (["label", "1.0", "", "0"], ("0", "1"), False, [[0, 1], [-1, -1], [1, 0]]),
        (["label", "NA", "None", "-1"], ("None",), False, [[-1], [1], [-1]]),
        (["label", "-1", "1", "1.0"], ("-1", "1"), False, [[1, 0], [0, 1], [0, 1]]),
        (["edema,note", "NA,NA", "1,NA", "0,"], ("edema",), True, [[-1], [1], [0]]),
        (["label", "a; b", "b", "a"], ("a", "b"), True, [[1, 1], [0, 1], [1, 0]]),
        (
            ["MEL,NV", "1.0,0.0", "0.0,1.0", "1.0,0.0"],
            ("MEL", "NV"),
            False,
            [[1, 0], [0, 1], [1, 0]],
        ),
        (
            ["Lung Opacity,Edema,Sex,age,notes", "1,-1,0,3,", ",1,1,40,", "0,,1,1,"],
            ("Lung Opacity", "Edema"),
            True,
            [[1, -1], [0, 1], [0, 0]],
        ),
        (["malignant", "yes", "no", "TRUE"], ("malignant",), True, [[1], [0], [1]]),
    ],
)
def test_class_labels_are_parsed_from_a_table(folder, lines, names, multi_label, truth):
    files = ("image", "1.png", "2.png", "3.png")
    rows = (f"{file},{line}" for file, line in zip(files, lines, strict=True))
    cases = cases_in(write_table(folder / "t.csv", *rows))
    assert Classes.of(cases) == Classes(names, multi_label)
    assert Classes.of(cases).truth(cases).tolist() == truth


def test_a_label_that_a_source_lacks_is_unknown_for_that_source(folder):
    first = write_table(folder / "a.csv", "image,edema", "1.png,1", "2.png,0")
    second = write_table(folder / "b.csv", "image,Nodule,Edema", "3.png,1,1")
    cases = cases_in(first, second)
    assert Classes.of(cases).truth(cases).tolist() == [[1, -1], [0, -1], [1, 1]]


def test_a_typo_in_a_label_column_is_reported(folder):
    rows = [f"{n % 3 + 1}.png,{n % 2 if n else 'l'}" for n in range(12)]
    table = write_table(folder / "t.csv", "image,edema", *rows)
    assert "'l' in row 2 of the column edema" in str(medloom.inspect(table))
    inspection = medloom.inspect(table, set={"data.findings": ["edema"]})
    assert [problem["severity"] for problem in inspection.problems] == ["error"]


def test_subfolders_below_wrapper_and_split_folders_are_classes(tmp_path):
    for seed, path in enumerate(["train/mel/IMG_0000", "train/nv/x/IMG_0001", "test/nv/IMG_0000"]):
        save_picture(tmp_path / "export" / f"{path}.jpg", picture(seed))
    assert [(case.name, case.split, case.class_labels) for case in cases_in(tmp_path)] == [
        ("IMG_0000", "test", {"nv": 1}),
        ("IMG_0000", "train", {"mel": 1}),
        ("IMG_0001", "train", {"nv": 1}),
    ]


def test_a_predictions_table_is_not_read_as_ground_truth(tmp_path):
    save_picture(tmp_path / "a" / "1.png", picture(0))
    write_table(tmp_path / "predictions.csv", "image,label,a,b", "a/1.png,b,0.1,0.9")
    assert [case.class_labels for case in cases_in(tmp_path)] == [{"a": 1}]
    problems = medloom.inspect(tmp_path).problems
    assert any("holds predicted probabilities" in problem["message"] for problem in problems)

    write_table(tmp_path / "predictions.csv", "image,label,a,b", "a/1.png,b,0,1")
    assert [case.class_labels for case in cases_in(tmp_path)] == [{"b": 1}]


PIXELS_16_BIT = picture(0) * np.uint16(16) + np.uint16(3)


@pytest.mark.parametrize(
    ("name", "write", "expected"),
    [
        (
            "colour.png",
            lambda path: path.write_bytes(imagecodecs.png_encode(PIXELS_16_BIT)),
            PIXELS_16_BIT,
        ),
        (
            "alpha.png",
            lambda path: path.write_bytes(imagecodecs.png_encode(PIXELS_16_BIT[..., :2].copy())),
            PIXELS_16_BIT[..., :1],
        ),
        (
            "lzw.tif",
            lambda path: tifffile.imwrite(path, PIXELS_16_BIT, compression="lzw"),
            PIXELS_16_BIT,
        ),
        (
            "planes.tif",
            lambda path: tifffile.imwrite(
                path, np.moveaxis(PIXELS_16_BIT, 2, 0), photometric="rgb", planarconfig="separate"
            ),
            PIXELS_16_BIT,
        ),
        (
            "signed.tif",
            lambda path: tifffile.imwrite(path, -PIXELS_16_BIT[..., 0].astype(np.int16)),
            -PIXELS_16_BIT[..., :1].astype(int),
        ),
        (
            "double.tif",
            lambda path: tifffile.imwrite(path, PIXELS_16_BIT[..., 0] / 4096),
            PIXELS_16_BIT[..., :1] / 4096,
        ),
        (
            "inverted.tif",
            lambda path: tifffile.imwrite(path, ~PIXELS_16_BIT[..., 0], photometric="miniswhite"),
            PIXELS_16_BIT[..., :1],
        ),
    ],
)
def test_high_bit_depth_images_are_read_losslessly(tmp_path, name, write, expected):
    write(tmp_path / name)
    np.testing.assert_array_equal(load_image(tmp_path / name).pixels, expected)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_16_bit_tiff_is_oriented_like_an_8_bit_one(tmp_path, orientation):
    tags = [(274, "H", 1, orientation)]
    for dtype in (np.uint8, np.uint16):
        tifffile.imwrite(tmp_path / f"{dtype.__name__}.tif", GREY.astype(dtype), extratags=tags)
    np.testing.assert_array_equal(*(load_image(path).pixels for path in tmp_path.iterdir()))


def test_a_guessed_bit_depth_is_reported(image_encoder, capsys):
    medloom.load(image_encoder).embed(GREY.astype(np.uint16) * 16)
    assert "read with 4095 as white" in capsys.readouterr().err


def test_previews_beside_volumes_are_skipped_by_a_3d_model(encoder, tmp_path, capsys):
    save(tmp_path / "a.nii", np.random.default_rng(0).random((9, 9, 9)))
    save_picture(tmp_path / "a.png", picture(0))
    assert medloom.embed(encoder, tmp_path, tmp_path / "e.npz").paths == [str(tmp_path / "a.nii")]
    assert "leaving out 1 2D image" in capsys.readouterr().err


@given(st.lists(st.integers(0, 3), min_size=1, max_size=60), st.floats(0.01, 1), st.integers(0, 9))
def test_data_fractions_are_nested_and_keep_whole_patients_and_every_class(labels, fraction, seed):
    cases = [
        Case(Source(Path()), (Path(f"{n}-{copy}"),), (), "", f"p{n}", class_labels={str(label): 1})
        for n, label in enumerate(labels)
        for copy in range(2)
    ]
    small, large = (fraction_of_patients(cases, size, seed) for size in (fraction / 2, fraction))
    assert {case.images for case in small} <= {case.images for case in large}
    assert len(large) == 2 * max(len(set(labels)), round(fraction * len(labels)))
    assert len({name for case in small for name in case.class_labels}) == len(set(labels))


@pytest.mark.parametrize(("highest", "is_dark"), [(200, True), (4000, True), (16000, False)])
def test_an_image_of_much_lower_bit_depth_gets_a_warning(tmp_path, highest, is_dark):
    for name, maximum in {"full": 65535, "low": highest}.items():
        Image.fromarray((GREY / GREY.max() * maximum).astype(np.uint16)).save(
            tmp_path / f"{name}.png"
        )
    problems = medloom.inspect(tmp_path).problems
    warned = [problem["path"] for problem in problems if "near-duplicate" not in problem["message"]]
    assert warned == [str(tmp_path / "low.png")] * is_dark
