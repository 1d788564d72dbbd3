"""The HTML page that `inspect --out` writes."""

import base64
import io
import re
import shlex

import numpy as np
import pytest
from PIL import Image

import medloom
from medloom.report.figures import COLOURS

from support.commands import run
from support.phantoms import INPUTS, phantom, save
from support.pictures import picture, save_picture, write_table

pytestmark = pytest.mark.usefixtures("plots")


def images_in(page):
    encoded_images = re.findall(r"base64,([^\"]+)", page.read_text())
    return [
        np.asarray(Image.open(io.BytesIO(base64.b64decode(encoded)))) for encoded in encoded_images
    ]


def centroid_of(colour, pixels):
    return np.argwhere((pixels == [*bytes.fromhex(colour[1:])]).all(2)).mean(0)


def test_the_page_shows_a_mask_at_its_anatomical_position(tmp_path):
    image, _, affine = phantom(0)
    mask = np.zeros(image.shape, np.uint8)
    mask[-6:, -5:, -3:] = 1  # right, front and top
    for name, order in (("a", [0, 1, 2]), ("b", [2, 0, 1])):
        for folder, voxels in (("images", image), ("labels", mask)):
            save(tmp_path / folder / f"{name}.nii", voxels.transpose(order), affine[:, [*order, 3]])
    medloom.inspect(tmp_path, out=tmp_path / "page.html")

    first, second = images_in(tmp_path / "page.html")
    np.testing.assert_array_equal(first, second)
    for view in np.split(first, 3, axis=1):
        row, column = centroid_of(COLOURS[0], view)
        assert row < 70 and column > 130


def test_a_2d_image_and_its_mask_overlay_keep_their_orientation(outlined, tmp_path):
    medloom.inspect(outlined, out=tmp_path / "page.html")
    images = images_in(tmp_path / "page.html")
    assert len(images) == 14
    assert (centroid_of(COLOURS[0], images[0]) < centroid_of(COLOURS[1], images[0])).all()


def test_names_are_escaped_in_the_page_and_in_the_suggested_command(tmp_path, capsys):
    folder = tmp_path / "a; rm $HOME"
    save_picture(folder / "<script>.png", picture(0))
    write_table(
        folder / "t.csv",
        "image,label,patient",
        "<script>.png,<script>,<script>",
        "<script>x.png,=1+1,",
    )
    outcome = run(capsys, "inspect", folder, "--out", tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert "<script" not in page and "&lt;script&gt;x.png (row 3" in page
    assert str(folder) in shlex.split(re.search("medloom train.*", outcome.out)[0])


def test_only_an_earlier_page_is_replaced(tmp_path, capsys):
    for _ in range(2):
        assert (
            run(capsys, "inspect", INPUTS / "nothing-usable", "--out", tmp_path / "a.html").status
            == 2
        )
    assert "a.nii.gz is not a NIfTI" in (tmp_path / "a.html").read_text()
    (tmp_path / "mine.html").write_text("mine")
    for name in ("mine.html", "scan.nii"):
        with pytest.raises(medloom.UserError, match="--out"):
            medloom.inspect(INPUTS / "decathlon", out=tmp_path / name)
