"""`segment` on 2D images, with masks that are pictures."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image

import medloom
from medloom.io.formats.images import read_2d_mask

from support.commands import model_bytes, run
from support.pictures import FLAT, outline, save_picture

PIXELS, MASK = outline(99)


def opened(path):
    return np.asarray(Image.open(path))


def test_it_learns_and_every_way_gives_the_same_mask(image_segmenter, outlined, tmp_path, capsys):
    scan = save_picture(tmp_path / "a_0000.png", PIXELS)
    words = ("--out", tmp_path / "out", "--separate", "--probabilities")
    assert run(capsys, "predict", image_segmenter, scan, *words).status == 0

    mask, model = opened(tmp_path / "out" / "a.png"), medloom.load(image_segmenter)
    assert np.mean(mask == MASK) > 0.98
    np.testing.assert_equal(model.predict([scan, PIXELS, Image.open(scan)]), [mask] * 3)
    np.testing.assert_array_equal(opened(tmp_path / "out/a/blue.png"), mask == 2)
    assert np.mean((opened(tmp_path / "out/a/blue.probability.png") > 2**15) == (mask == 2)) > 0.99
    assert f"a,red,,{np.sum(mask == 1)}\n" in (tmp_path / "out" / "volumes.csv").read_text()

    scores = medloom.evaluate(image_segmenter, outlined, out=tmp_path / "scores")
    medloom.predict(image_segmenter, outlined, tmp_path / "all")
    assert scores.cases == 4 and scores.metrics["dice"] > 0.93
    assert medloom.evaluate(predictions=tmp_path / "all", data=outlined).metrics == scores.metrics
    assert medloom.embed(image_segmenter, scan, tmp_path / "e.npz").width == 8 + 16 + 16


def test_a_turned_photograph_gets_its_mask_as_it_is_displayed(image_segmenter, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    scan = save_picture(tmp_path / "a.jpg", np.rot90(PIXELS), exif=exif, quality=95)
    mask = opened(medloom.predict(image_segmenter, scan, tmp_path / "out").masks["a"])
    assert np.mean(mask == MASK) > 0.95


def test_distances_are_in_pixels_and_in_the_plane(tmp_path):
    truth = np.zeros((40, 50), np.uint8)
    truth[5:25, 10:30] = 1
    save_picture(tmp_path / "data/images/a.png", truth * 9)
    save_picture(tmp_path / "data/masks/a.png", truth)
    save_picture(tmp_path / "found/a.png", np.roll(truth, 5, axis=1))
    scores = medloom.evaluate(predictions=tmp_path / "found", data=tmp_path / "data")
    # Of each outline, the top and the bottom lie on the other's for 15 of their 20 pixels,
    # and the tolerance adds a pixel at each end of those, and round one corner.
    assert scores.metrics == pytest.approx({"dice": 0.75, "hd95": 5, "nsd": 36 / 80}, abs=0.02)
    assert "HD95, pixels" in str(scores)


def test_an_nnu_net_folder_of_grey_and_colour_trains_large_and_small_and_repeats(tmp_path):
    for index in range(3):
        pixels, mask = (own.repeat(12, 0).repeat(12, 1) for own in outline(index))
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


def test_it_starts_from_its_own_kind_alone(image_segmenter, image_encoder, outlined, tmp_path):
    run = medloom.train("segment-small", outlined, tmp_path / "a", init=image_segmenter, steps=1)
    assert run.metrics["val_dice"] > 0.8
    for recipe, init in (("segment-small", image_encoder), ("byol-small", image_segmenter)):
        with pytest.raises(medloom.UserError, match="cannot start from"):
            medloom.train(recipe, outlined, tmp_path / "b", init=init, steps=1)


def with_palette(indices, colours):
    picture = Image.fromarray(indices)
    picture.putpalette(np.ravel(colours).tolist())
    return picture


SOME = np.uint8(MASK > 0)


@pytest.mark.parametrize(
    ("name", "picture", "wanted"),
    [
        ("palette.png", with_palette(MASK, [(0, 0, 0), (128, 0, 0), (0, 128, 0)]), MASK),
        ("greys.png", with_palette(MASK, [(0,) * 3, (128,) * 3, (255,) * 3]), MASK),
        ("optimised.png", with_palette(SOME, [(0,) * 3, (2,) * 3]), 2 * SOME),
        ("white first.png", with_palette(1 - SOME, [(255,) * 3, (0,) * 3]), 255 * SOME),
        ("red first.png", with_palette(1 - SOME, [(255, 0, 0), (0, 0, 0)]), 255 * SOME),
        ("white.png", Image.fromarray(SOME * np.uint16(65535)), 255 * SOME),
        ("bits.png", Image.fromarray(MASK > 0), 255 * SOME),
        ("deep.png", Image.fromarray(MASK * np.uint16(300)), MASK * np.uint16(300)),
        ("float.tif", Image.fromarray(np.float32(MASK)), MASK),
        ("rgb.png", Image.fromarray(np.dstack([MASK] * 3)), MASK),
        ("red.png", Image.fromarray(np.dstack([200 * SOME, 0 * SOME, 0 * SOME])), 255 * SOME),
        ("alpha.png", Image.fromarray(np.dstack([0 * SOME] * 3 + [90 * SOME])), 255 * SOME),
        ("ringing.jpg", Image.fromarray(255 * SOME), 255 * SOME),
    ],
)
def test_a_mask_as_people_save_it(tmp_path, name, picture, wanted):
    picture.save(tmp_path / name)
    np.testing.assert_array_equal(read_2d_mask(tmp_path / name), wanted)


@pytest.mark.parametrize(
    ("suffix", "mask", "cause"),
    [
        (".png", np.dstack([255 * SOME, 100 * MASK, 0 * MASK]), "several colours"),
        (".png", np.asarray(Image.fromarray(255 * SOME).resize((97, 71))), "blurred edges"),
        (".jpg", MASK, "blurred its labels"),
        (".png", MASK[1:], "44x29 pixels, but its scan is 44x30"),
    ],
)
def test_an_ambiguous_mask_is_named(outlined, tmp_path, suffix, mask, cause):
    shutil.copy(outlined / "labels.json", tmp_path)
    save_picture(tmp_path / "images" / "a.png", PIXELS)
    save_picture(tmp_path / "masks" / f"a{suffix}", mask)
    assert cause in medloom.inspect(tmp_path).problems[0]["message"]
