"""Measures `medloom evaluate --predictions` on a made-up 512 × 512 × 600 CT with 117 labels.

python benchmarks evaluate_speed [FOLDER]

The case is kept in FOLDER, if one is given. Each command starts with an empty cache.
"""

import json
import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import nibabel as nib
import numpy as np
from timing import run_in_subprocess, timed

SHAPE, AFFINE = np.array([512, 512, 600]), np.diag([-0.8, 0.8, 1.0, 1])
LABELS, ISLANDS_PER_LABEL = 117, 3


def structures(rng: np.random.Generator) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yields the centres and the radii of the ellipsoids that make up each structure."""
    along = np.linspace(0, 1, 300)
    for x, z in ((170, 480), (340, 480), (190, 310), (330, 300), (256, 140)):  # 2 to 4 million
        yield np.array([[x, 256, z]]), rng.uniform(78, 102, 3)
    for _ in range(38):  # smaller organs and muscles
        yield rng.uniform((110, 130, 60), (400, 380, 540), (1, 3)), rng.uniform(12, 55, 3)
    for z in np.linspace(30, 570, 26):  # vertebrae
        yield np.array([[256, 110, z]]), np.array([28, 24, 10])
    for side in (-1, 1):
        for z in np.linspace(340, 580, 12):  # ribs
            x, y = 256 + side * 205 * np.sin(2.7 * along), 256 - 165 * np.cos(2.7 * along)
            yield np.stack([x, y, z - 90 * along], 1), np.array([5, 5, 7])
    for _ in range(24):  # vessels, which cross the body
        start, end = rng.uniform((100, 120), (410, 390), (2, 2))
        path = start + np.outer(along, end - start) + 20 * np.sin(9 * along)[:, None]
        yield np.column_stack([path, 20 + 560 * along]), np.full(3, rng.uniform(3, 11))


def draw(label_map: np.ndarray, value: int, centres: np.ndarray, radii: np.ndarray) -> None:
    for centre in centres:
        corners = np.clip([centre - radii - 3, centre + radii + 4], 0, SHAPE).astype(int)
        x, y, z = grid = np.ogrid[box := tuple(map(slice, *corners))]
        distance = sum(
            ((axis - c) / r) ** 2 for axis, c, r in zip(grid, centre, radii, strict=True)
        )
        bumps = np.sin(x / 5 + centre[0] // 8) * np.sin(y / 6) * np.sin(z / 4) * 4 / radii.max()
        label_map[box][distance < 1 + bumps] = value


def write_case(folder: Path) -> None:
    rng = np.random.default_rng(0)
    truth, predicted = (np.zeros(SHAPE, np.uint8, "F") for _ in range(2))
    for value, (centres, radii) in enumerate(structures(rng), start=1):
        draw(truth, value, centres, radii)
        draw(predicted, value, centres + rng.normal(0, 1.5, 3), radii + rng.normal(0, 0.7, 3))
        draw(predicted, value, rng.uniform(0, SHAPE, (ISLANDS_PER_LABEL, 3)), np.full(3, 3))
    x, y = np.ogrid[:512, :512]
    body = np.where(((x - 256) / 225) ** 2 + ((y - 256) / 185) ** 2 < 1, 0, -1000)
    contrast, scan = rng.normal(50, 150, LABELS + 1), np.empty(SHAPE, np.int16, "F")
    for z in range(SHAPE[2]):
        scan[..., z] = body + contrast[truth[..., z]] + rng.normal(0, 20, body.shape)
    for name, voxels in {"data/images": scan, "data/labels": truth, "masks": predicted}.items():
        (folder / name).mkdir(parents=True)
        nib.save(nib.Nifti1Image(voxels, AFFINE), folder / name / "ct.nii.gz")
    names = {str(value): f"structure {value}" for value in range(1, LABELS + 1)}
    (folder / "data/labels.json").write_text(json.dumps(names))


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(sys.argv[1] if sys.argv[1:] else scratch)
        if not (folder / "masks").exists():
            run_in_subprocess(write_case, folder)
        command = "evaluate", "--predictions", folder / "masks", "--data", folder / "data"
        costs = {}
        for name, out in {"without --out": (), "with --out": ("--out", f"{scratch}/out")}.items():
            os.environ["MEDLOOM_CACHE"] = tempfile.mkdtemp(dir=scratch)
            costs[name] = timed(*command, *out)
        for name, cost in costs.items():
            print(f"{name}: {cost}")


if __name__ == "__main__":
    main()
