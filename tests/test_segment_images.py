"""`segment` on 2D images, with masks in image formats."""

import json
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import medloom
from medloom.data.grids import positions
from medloom.data.preprocessing.images import at_common_size
from medloom.io.formats.images import read_2d_mask
from medloom.io.volume import Volume

from support.commands import model_bytes, run
from support.pictures import FLAT, outline, save_picture
from support.runs import training_of

pytestmark = pytest.mark.usefixtures("plots")

PIXELS, MASK = outline(99)


def read_pixels(path):
    return np.asarray(Image.open(path))


def test_a_2d_segmenter_learns_and_every_interface_gives_the_same_mask(
    image_segmenter, outlined, tmp_path, capsys
):
    scan = save_picture(tmp_path / "a_0000.png", PIXELS)
    options = ("--out", tmp_path / "out", "--separate", "--probabilities")
    assert run(capsys, "predict", image_segmenter, scan, *options).status == 0

    mask, model = read_pixels(tmp_path / "out" / "a.png"), medloom.load(image_segmenter)
    assert np.mean(mask == MASK) > 0.98
    np.testing.assert_equal(model.predict([scan, PIXELS, Image.open(scan)]), [mask] * 3)
    np.testing.assert_array_equal(read_pixels(tmp_path / "out/a/blue.png"), mask == 2)
    assert (
        np.mean((read_pixels(tmp_path / "out/a/blue.probability.png") > 2**15) == (mask == 2))
        > 0.99
    )
    assert f"a,red,,{np.sum(mask == 1)}\n" in (tmp_path / "out" / "volumes.csv").read_text()

    scores = medloom.evaluate(image_segmenter, outlined, out=tmp_path / "scores")
    medloom.predict(image_segmenter, outlined, tmp_path / "all")
    assert scores.cases == 4 and scores.metrics["dice"] > 0.93
    assert medloom.evaluate(predictions=tmp_path / "all", data=outlined).metrics == scores.metrics
    assert medloom.embed(image_segmenter, scan, tmp_path / "e.npz").width == 8 + 16 + 16


def test_an_exif_rotated_photograph_gets_its_mask_as_displayed(image_segmenter, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    scan = save_picture(tmp_path / "a.jpg", np.rot90(PIXELS), exif=exif, quality=95)
    mask = read_pixels(medloom.predict(image_segmenter, scan, tmp_path / "out").masks["a"])
    assert np.mean(mask == MASK) > 0.95


def test_surface_distances_are_2d_and_in_pixels(tmp_path):
    truth = np.zeros((40, 50), np.uint8)
    truth[5:25, 10:30] = 1
    save_picture(tmp_path / "data/images/a.png", truth * 9)
    save_picture(tmp_path / "data/masks/a.png", truth)
    save_picture(tmp_path / "found/a.png", np.roll(truth, 5, axis=1))
    scores = medloom.evaluate(predictions=tmp_path / "found", data=tmp_path / "data")
    # The top and bottom edges of the two contours coincide for 15 of their 20 pixels. The
    # tolerance adds a pixel at each end of those stretches, and around one corner.
    expected = {"dice": 0.75, "iou": 0.6, "hd95": 5, "nsd": 36 / 80}
    assert {key: scores.metrics[key] for key in expected} == pytest.approx(expected, abs=0.02)
    assert "HD95, pixels" in str(scores)


def test_an_nnunet_folder_of_grey_and_colour_images_trains_reproducibly(tmp_path):
    for index in range(3):
        pixels, mask = (array.repeat(12, 0).repeat(12, 1) for array in outline(index))
        save_picture(
            tmp_path / f"data/imagesTr/c{index}_0000.png", pixels if index else pixels[..., 0]
        )
        save_picture(tmp_path / f"data/labelsTr/c{index}.png", mask)
    description = {"channel_names": dict(enumerate("RGB")), "labels": {"red": 1, "blue": 2}}
    (tmp_path / "data/dataset.json").write_text(json.dumps(description))
    for recipe in ("segment", "segment-small"):
        first = medloom.train(
            recipe, tmp_path / "data", tmp_path / recipe, steps=1, batch_size=2, set=FLAT
        ).run
        assert medloom.load(first).predict(pixels[..., 0]).shape == mask.shape
    again = medloom.train(first / "config.yaml", out=tmp_path / "again").run
    assert model_bytes(again) == model_bytes(first)


def test_init_requires_a_model_of_the_same_kind(image_segmenter, outlined, tmp_path):
    run = medloom.train("segment-small", outlined, tmp_path / "a", init=image_segmenter, steps=1)
    assert run.metrics["val_dice"] > 0.8
    with pytest.raises(medloom.UserError, match="cannot start from"):
        medloom.train("byol-small", outlined, tmp_path / "b", init=image_segmenter, steps=1)


def with_palette(indices, colours):
    image = Image.fromarray(indices)
    image.putpalette(np.ravel(colours).tolist())
    return image


FOREGROUND = np.uint8(MASK > 0)


@pytest.mark.parametrize(
    ("name", "image", "expected"),
    [
        ("palette.png", with_palette(MASK, [(0, 0, 0), (128, 0, 0), (0, 128, 0)]), MASK),
        ("greys.png", with_palette(MASK, [(0,) * 3, (128,) * 3, (255,) * 3]), MASK),
        ("optimised.png", with_palette(FOREGROUND, [(0,) * 3, (2,) * 3]), 2 * FOREGROUND),
        ("white first.png", with_palette(1 - FOREGROUND, [(255,) * 3, (0,) * 3]), 255 * FOREGROUND),
        ("red first.png", with_palette(1 - FOREGROUND, [(255, 0, 0), (0, 0, 0)]), 255 * FOREGROUND),
        ("white.png", Image.fromarray(FOREGROUND * np.uint16(65535)), 255 * FOREGROUND),
        ("bits.png", Image.fromarray(MASK > 0), 255 * FOREGROUND),
        ("deep.png", Image.fromarray(MASK * np.uint16(300)), MASK * np.uint16(300)),
        ("float.tif", Image.fromarray(np.float32(MASK)), MASK),
        ("rgb.png", Image.fromarray(np.dstack([MASK] * 3)), MASK),
        (
            "red.png",
            Image.fromarray(np.dstack([200 * FOREGROUND, 0 * FOREGROUND, 0 * FOREGROUND])),
            255 * FOREGROUND,
        ),
        (
            "alpha.png",
            Image.fromarray(np.dstack([0 * FOREGROUND] * 3 + [90 * FOREGROUND])),
            255 * FOREGROUND,
        ),
        ("ringing.jpg", Image.fromarray(255 * FOREGROUND), 255 * FOREGROUND),
    ],
)
def test_masks_are_read_from_every_common_encoding(tmp_path, name, image, expected):
    image.save(tmp_path / name)
    np.testing.assert_array_equal(read_2d_mask(tmp_path / name), expected)


@pytest.mark.parametrize(
    ("suffix", "mask", "cause"),
    [
        (".png", np.dstack([255 * FOREGROUND, 100 * MASK, 0 * MASK]), "several colours"),
        (".png", np.uint8(np.where(FOREGROUND, 255, np.arange(44) // 4 * 9)), "blurred edges"),
        (".jpg", MASK, "blurred its labels"),
        (".png", MASK[1:], "44x29 pixels, but its scan is 44x30"),
    ],
)
def test_an_ambiguous_mask_is_reported(outlined, tmp_path, suffix, mask, cause):
    shutil.copy(outlined / "labels.json", tmp_path)
    save_picture(tmp_path / "images" / "a.png", PIXELS)
    save_picture(tmp_path / "masks" / f"a{suffix}", mask)
    assert cause in medloom.inspect(tmp_path).problems[0]["message"]


@pytest.mark.parametrize("factor", [3, 0.7])
def test_an_image_of_another_size_gets_the_same_mask(image_segmenter, factor):
    image, truth = (Image.fromarray(array) for array in outline(50))
    size = [round(side * factor) for side in image.size]
    mask = medloom.load(image_segmenter).predict(image.resize(size, Image.Resampling.BICUBIC))
    expected = np.array(truth.resize(size, Image.Resampling.NEAREST))
    assert mask.shape == expected.shape and np.mean(mask == expected) > 0.96


@given(st.integers(8, 60), st.integers(8, 60), st.integers(100, 3000))
def test_a_resized_image_lies_where_the_original_does(width, height, pixels):
    ramp = np.indices((width, height, 1), np.float32)[:2]
    original = Volume(ramp, np.diag([1, 1, 999, 1.0]))
    resized = at_common_size(original, pixels)
    for axis, coordinates in enumerate(positions(resized.grid, original.grid)[:2]):
        middle = tuple(side // 2 for side in resized.grid.shape)
        assert resized.voxels[axis][middle] == pytest.approx(coordinates[middle[axis]], abs=0.1)


def test_images_turn_freely_only_if_they_have_no_orientation(outlined, phantoms, tmp_path):
    augment = training_of(
        "segment-small", outlined, FLAT | {"any_orientation": "auto"}
    ).config.augment
    assert (augment.flip, augment.rotation_degrees) == ((0.5, 0.5, 0), 180)
    sided = shutil.copytree(outlined, tmp_path / "sided")
    (sided / "labels.json").write_text('{"1": "left eye", "2": "right eye"}')
    augment = training_of("segment-small", sided, FLAT | {"any_orientation": "auto"}).config.augment
    assert augment.flip == (0, 0, 0) and augment.rotation_degrees <= 30
    for data, setting in (
        (sided, {"any_orientation": True}),
        (phantoms, {"augment.rotation_degrees": 90}),
    ):
        with pytest.raises(medloom.UserError, match="would swap left and right"):
            training_of("segment-small", data, setting)


@pytest.mark.usefixtures("rendered")
def test_a_runs_report_shows_an_image_in_its_own_colours(outlined):
    training = training_of("segment-small", outlined, FLAT)
    network = training.build_network().eval()
    [figure, *_] = training.sections(network, training.validate(network, [0]))[0].figures
    shown = figure.drawing.axes[0].images[0].get_array()
    [red, green, blue] = shown[np.unravel_index(shown[..., 0].argmin(), shown.shape[:2])]
    assert blue > 3 * max(red, green)  # the blue rectangle is (30, 30, 160)
