"""Measures the time and peak memory of `medloom predict` on a large scan, with 2 and 100 labels.

python benchmarks predict_memory
"""

import tempfile
from pathlib import Path

import nibabel as nib
import numpy as np
from timing import timed

SHAPE = (256, 256, 160)


def save(path: Path, voxels: np.ndarray) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    nib.save(nib.Nifti1Image(voxels, np.eye(4)), path)
    return path


def main() -> None:
    rng = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as name:
        scan = save(Path(name, "scan.nii"), rng.random(SHAPE, np.float32))
        for labels in (2, 100):
            # The weights do not change the cost, so one step on noise is enough.
            folder = Path(name, str(labels))
            save(folder / "images/a.nii", rng.random((32, 48, 32), np.float32))
            save(
                folder / "labels/a.nii", rng.integers(labels + 1, size=(32, 48, 32), dtype=np.uint8)
            )
            timed("train", "segment-small", "--data", folder, "--out", folder / "run", "--steps", 1)
            print(
                f"{labels} labels:",
                timed("predict", folder / "run", scan, "--out", folder / "out"),
                flush=True,
            )


if __name__ == "__main__":
    main()
