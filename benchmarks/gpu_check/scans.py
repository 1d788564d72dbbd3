"""Synthetic CT scans of any size: a body with ellipsoids, each of its own density."""

import json
import math
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np

from support import terms
from support.phantoms import save
from support.reports import write_rows

NAMES = [f"{side} {thing}" for side, thing in product(terms.SIDES, terms.THINGS)]
"""The synthetic text encoders know these words."""
AIR_HU, BODY_HU, NOISE_HU = -1000, 40, 20


class Grid(NamedTuple):
    shape: tuple[int, int, int]
    spacing_mm: tuple[float, float, float]

    @property
    def affine(self) -> np.ndarray:
        """The axes are LPS, as from a scanner, so that medloom has to reorient the scan."""
        return np.diag([*np.multiply(self.spacing_mm, [-1, -1, 1]), 1])


def phantom(grid: Grid, structures: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the image and the label map. The anatomy fills the field of view of any grid."""
    rng = np.random.default_rng(seed)
    axes = [(2 * np.arange(side) + 1) / side - 1 for side in grid.shape]  # from -1 to 1
    cells = math.ceil(structures ** (1 / 3))
    mask = np.zeros(grid.shape, np.uint8)
    for label, cell in enumerate(rng.permutation(cells**3)[:structures], start=1):
        position = np.add(np.unravel_index(cell, [cells] * 3), rng.uniform(0.4, 0.6, 3))
        centre, radii = 0.75 * (2 * position / cells - 1), rng.uniform(0.5, 0.7, 3) / cells
        squares = [((a - c) / r) ** 2 for a, c, r in zip(axes, centre, radii, strict=True)]
        box = np.ix_(*(square < 1 for square in squares))
        inside = sum(np.ix_(*(square[square < 1] for square in squares))) < 1
        mask[box] = np.where(inside, label, mask[box])
    densities = np.array([BODY_HU, *np.linspace(-700, 900, structures)], np.int16)
    image = densities[mask]
    image[np.add.outer(axes[0] ** 4, axes[1] ** 4) > 0.8] = AIR_HU
    image += rng.integers(-NOISE_HU, NOISE_HU + 1, grid.shape, np.int16)
    return image, mask


def write_scans(folder: Path, grid: Grid, structures: int, train: int, val: int) -> Path:
    """Writes an nnU-Net folder, unless an earlier check has."""
    if (folder / "dataset.json").exists():
        return folder
    rows = []
    for index in range(train + val):
        image, mask = phantom(grid, structures, index)
        save(folder / f"imagesTr/case{index}_0000.nii", image, grid.affine)
        save(folder / f"labelsTr/case{index}.nii", mask, grid.affine)
        split = "train" if index < train else "val"
        rows.append({"case": f"case{index}", "patient": f"person{index}", "split": split})
    write_rows(folder / "cases.csv", rows)
    labels = {name: value for value, name in enumerate(["background", *NAMES[:structures]])}
    description = {"channel_names": {0: "CT"}, "labels": labels}
    (folder / "dataset.json").write_text(json.dumps(description))
    return folder
