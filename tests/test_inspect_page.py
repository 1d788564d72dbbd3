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
from support.copies import tissue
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

    _side_by_side, first, second = images_in(tmp_path / "page.html")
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


def test_an_edited_page_is_kept_and_a_page_of_the_earlier_release_is_replaced(tmp_path):
    page, old = tmp_path / "a.html", tmp_path / "old.html"
    medloom.inspect(INPUTS / "decathlon", out=page)
    old.write_text(page.read_text())
    page.write_text(edited := page.read_text() + "<p>My notes</p>")
    for out in (page, old):
        medloom.inspect(INPUTS / "class-folders", out=out)
        assert "class-folders" in out.read_text()
    assert [backup.read_text() for backup in tmp_path.glob("backup-*/a.html")] == [edited]


def test_copies_are_shown_side_by_side_with_conflicts_first(tmp_path):
    images = {"benign/a": tissue(0), "benign/b": tissue(0)[3:], "benign/c": tissue(1)}
    images |= {"malignant/d": tissue(1)[:, 4:] // 2, "malignant/e": tissue(2)}
    for name, pixels in images.items():
        save_picture(tmp_path / "data" / f"{name}.png", pixels)
    medloom.inspect(tmp_path / "data", out=(page := tmp_path / "page.html"))

    titles = re.findall("<figcaption>(.*)</figcaption>", page.read_text())
    assert titles[:2] == ["2 scans with conflicting labels", "2 scans"] and len(titles) == 2 + 5
    assert re.search(r"c\.png: benign · [^<]*d\.png: malignant", page.read_text())
    conflict, _, _, _, c, d, _ = images_in(page)
    np.testing.assert_array_equal(conflict, np.hstack([c, d]))
