"""Pictures of every depth, and the labels that tables and folders give them."""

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
def test_one_picture_gives_one_input_however_it_is_saved(tmp_path, name, pixels):
    settings = ImageSettings(channels=3, white=255)
    found, clean = (
        to_unit_range(resize_image(load_image(path), 16, settings))
        for path in (save_picture(tmp_path / name, pixels), save_picture(tmp_path / "8.png", GREY))
    )
    np.testing.assert_allclose(found, clean, atol=1 / 255)


def test_a_camera_s_rotation_is_undone(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    save_picture(tmp_path / "a.png", np.rot90(picture(0)), exif=exif)
    np.testing.assert_array_equal(load_image(tmp_path / "a.png").pixels, picture(0))


def test_a_stack_of_frames_is_not_read_as_its_first(tmp_path):
    save_picture(tmp_path / "a.tif", GREY, save_all=True, append_images=[Image.fromarray(GREY)])
    assert "holds 2 frames" in medloom.inspect(tmp_path).problems[0]["message"]


def test_deep_pictures_share_one_white_and_the_set_s_statistics(tmp_path):
    values = [GREY.astype(np.uint16) * factor for factor in (4, 20)]  # of 10 and 12 bits
    for number, own in enumerate(values):
        save_picture(tmp_path / f"{number}.png", own)
    checked = check_cases(cases_in(tmp_path)).cases

    settings = fit_images(ImageSettings(size=16), [case.stats for case in checked])

    assert (settings.channels, settings.white) == (1, 4095)
    wanted = np.mean(values) / 4095, np.std(values) / 4095
    assert (*settings.mean, *settings.std) == pytest.approx(wanted, abs=1e-4)
    dark, bright = cache_images(checked, settings, ViewSettings(area=(0.25, 1)))
    np.testing.assert_allclose(bright.preprocessed(), 5 * dark.preprocessed(), rtol=1e-5)
    whole = bright.source_of_views()
    bright.file.write_bytes(b"cut short")
    again = cache_images(checked, settings, ViewSettings(area=(0.25, 1)))[1]
    np.testing.assert_array_equal(again.source_of_views(), whole)
    assert whole.shape == (1, 32, 32)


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
def test_a_table_s_labels(folder, lines, names, multi_label, truth):
    files = ("image", "1.png", "2.png", "3.png")
    rows = (f"{file},{line}" for file, line in zip(files, lines, strict=True))
    cases = cases_in(write_table(folder / "t.csv", *rows))
    assert Classes.of(cases) == Classes(names, multi_label)
    assert Classes.of(cases).truth(cases).tolist() == truth


def test_a_finding_that_a_source_lacks_is_unknown_there(folder):
    first = write_table(folder / "a.csv", "image,edema", "1.png,1", "2.png,0")
    second = write_table(folder / "b.csv", "image,Nodule,Edema", "3.png,1,1")
    cases = cases_in(first, second)
    assert Classes.of(cases).truth(cases).tolist() == [[1, -1], [0, -1], [1, 1]]


def test_a_slip_in_a_finding_s_column_is_named(folder):
    rows = [f"{n % 3 + 1}.png,{n % 2 if n else 'l'}" for n in range(12)]
    table = write_table(folder / "t.csv", "image,edema", *rows)
    assert "'l' in row 2 of the column edema" in str(medloom.inspect(table))
    named = medloom.inspect(table, set={"data.findings": ["edema"]})
    assert [problem["severity"] for problem in named.problems] == ["error"]


def test_sub_folders_are_classes_below_any_wrapper_and_split(tmp_path):
    for seed, path in enumerate(["train/mel/IMG_0000", "train/nv/x/IMG_0001", "test/nv/IMG_0000"]):
        save_picture(tmp_path / "export" / f"{path}.jpg", picture(seed))
    assert [(case.name, case.split, case.class_labels) for case in cases_in(tmp_path)] == [
        ("IMG_0000", "test", {"nv": 1}),
        ("IMG_0000", "train", {"mel": 1}),
        ("IMG_0001", "train", {"nv": 1}),
    ]


def test_predictions_among_the_data_are_not_its_truth(tmp_path):
    save_picture(tmp_path / "a" / "1.png", picture(0))
    write_table(tmp_path / "predictions.csv", "image,label,a,b", "a/1.png,b,0.1,0.9")
    assert [case.class_labels for case in cases_in(tmp_path)] == [{"a": 1}]


DEEP = picture(0) * np.uint16(16) + np.uint16(3)


@pytest.mark.parametrize(
    ("name", "write", "wanted"),
    [
        ("colour.png", lambda path: path.write_bytes(imagecodecs.png_encode(DEEP)), DEEP),
        (
            "alpha.png",
            lambda path: path.write_bytes(imagecodecs.png_encode(DEEP[..., :2].copy())),
            DEEP[..., :1],
        ),
        ("lzw.tif", lambda path: tifffile.imwrite(path, DEEP, compression="lzw"), DEEP),
        (
            "planes.tif",
            lambda path: tifffile.imwrite(
                path, np.moveaxis(DEEP, 2, 0), photometric="rgb", planarconfig="separate"
            ),
            DEEP,
        ),
        (
            "signed.tif",
            lambda path: tifffile.imwrite(path, -DEEP[..., 0].astype(np.int16)),
            -DEEP[..., :1].astype(int),
        ),
        (
            "double.tif",
            lambda path: tifffile.imwrite(path, DEEP[..., 0] / 4096),
            DEEP[..., :1] / 4096,
        ),
        (
            "inverted.tif",
            lambda path: tifffile.imwrite(path, ~DEEP[..., 0], photometric="miniswhite"),
            DEEP[..., :1],
        ),
    ],
)
def test_deep_pictures_keep_every_bit(tmp_path, name, write, wanted):
    write(tmp_path / name)
    np.testing.assert_array_equal(load_image(tmp_path / name).pixels, wanted)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_deep_tiff_is_turned_as_pillow_turns_one_of_8_bits(tmp_path, orientation):
    tags = [(274, "H", 1, orientation)]
    for kind in (np.uint8, np.uint16):
        tifffile.imwrite(tmp_path / f"{kind.__name__}.tif", GREY.astype(kind), extratags=tags)
    np.testing.assert_array_equal(*(load_image(path).pixels for path in tmp_path.iterdir()))


def test_a_guessed_bit_depth_is_told(image_encoder, capsys):
    medloom.load(image_encoder).embed(GREY.astype(np.uint16) * 16)
    assert "read with 4095 as white" in capsys.readouterr().err


def test_previews_beside_volumes_are_left_out_of_a_3d_run(encoder, tmp_path, capsys):
    save(tmp_path / "a.nii", np.random.default_rng(0).random((9, 9, 9)))
    save_picture(tmp_path / "a.png", picture(0))
    assert medloom.embed(encoder, tmp_path, tmp_path / "e.npz").paths == [str(tmp_path / "a.nii")]
    assert "leaving out 1 2D image" in capsys.readouterr().err


@given(st.lists(st.integers(0, 3), min_size=1, max_size=60), st.floats(0.01, 1), st.integers(0, 9))
def test_shares_are_nested_whole_patients_with_every_class(labels, share, seed):
    cases = [
        Case(Source(Path()), (Path(f"{n}-{copy}"),), (), "", f"p{n}", class_labels={str(label): 1})
        for n, label in enumerate(labels)
        for copy in range(2)
    ]
    small, large = (fraction_of_patients(cases, own, seed) for own in (share / 2, share))
    assert {case.images for case in small} <= {case.images for case in large}
    assert len(large) == 2 * max(len(set(labels)), round(share * len(labels)))
    assert len({name for case in small for name in case.class_labels}) == len(set(labels))


@pytest.mark.parametrize(("highest", "is_dark"), [(200, True), (4000, True), (16000, False)])
def test_an_image_of_far_fewer_bits_is_warned_of(tmp_path, highest, is_dark):
    for name, top in {"full": 65535, "low": highest}.items():
        Image.fromarray((GREY / GREY.max() * top).astype(np.uint16)).save(tmp_path / f"{name}.png")
    warned = [own["path"] for own in medloom.inspect(tmp_path).problems]
    assert warned == [str(tmp_path / "low.png")] * is_dark
