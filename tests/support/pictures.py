"""Small 2D images: coloured discs of three classes on noise, and rectangles with masks."""

import numpy as np
from PIL import Image

COLOURS = {"cyst": (200, 60, 60), "mole": (60, 200, 60), "scar": (60, 60, 200)}

_COMMON = {
    "device": "cpu",
    "precision": "fp32",
    "batch_size": 8,
    "backbone.name": "resnet14t_narrow",
    "images.size": 32,
}
_HEADS = {"heads": {"hidden_width": 32, "predictor_width": 32, "width": 16}}
TINY = {
    **dict.fromkeys(("byol", "byol-small", "simsiam", "simsiam-small"), _COMMON | _HEADS),
    **dict.fromkeys(("classify", "classify-small", "regress", "regress-small"), _COMMON),
}
"""Settings that make each recipe train quickly."""


def picture(seed, colour=(200, 60, 60)):
    """Returns an (H, W, 3) image that is wider than it is high."""
    rng = np.random.default_rng(seed)
    y, x = np.ogrid[:30, :40]
    disc = np.hypot(y - rng.integers(12, 18), x - rng.integers(15, 25)) < rng.integers(8, 12)
    return np.where(disc[..., None], colour, rng.integers(90, 150, (30, 40, 3))).astype(np.uint8)


def save_picture(path, pixels, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path, **options)
    return path


def write_table(path, *lines):
    path.write_text("\n".join(lines) + "\n", encoding="utf-8")
    return path


def write_pictures(folder, train=24, val=12, draw=None):
    """Writes images and their table. Each patient has two images of the same class."""
    lines = ["image,dx,lesion_id,split"]
    for index in range(train + val):
        name = list(COLOURS)[index // 2 % 3]
        pixels = draw(index, name) if draw else picture(index, COLOURS[name])
        save_picture(folder / "images" / f"case{index}.png", pixels)
        split = "train" if index < train else "val"
        lines.append(f"images/case{index}.png,{name},person{index // 2},{split}")
    return write_table(folder / "table.csv", *lines)


FLAT = {"device": "cpu", "precision": "fp32", "unet.widths": [8, 16, 16]}
"""Settings for `segment-small` on 2D images."""


def outline(seed):
    """Returns an image with a red rectangle above a blue one, both off-centre, and its mask."""
    rng = np.random.default_rng(seed)
    mask = np.zeros((30 + seed % 3, 41 + seed % 4), np.uint8)
    for value, corner in ((1, (2, 3)), (2, (16, 22))):
        top, left = corner + rng.integers(0, 4, 2)
        mask[top : top + 9, left : left + 13] = value
    colours = np.array([(120, 120, 120), (220, 140, 140), (30, 30, 160)])
    return (colours[mask] + rng.integers(-20, 20, (*mask.shape, 3))).astype(np.uint8), mask


def write_outlined(folder, train=10, val=4):
    for index in range(train + val):
        pixels, mask = outline(index)
        split = folder / ("train" if index < train else "val")
        save_picture(split / "images" / f"case{index}.png", pixels)
        save_picture(split / "masks" / f"case{index}.png", mask)
    (folder / "labels.json").write_text('{"1": "red", "2": "blue"}')
    return folder
