"""Measures how the time and memory of `inspect`, caching and start-up grow with the data set.

python benchmarks scale volumes     1,000 and 10,000 CT volumes of 32 × 32 × 24, with masks
python benchmarks scale images      10,000 and 100,000 images of 64 × 64, in a table with labels

The cases are small, so that the overhead per case dominates.
"""

import argparse
import os
import tempfile
from pathlib import Path

from timing import run_in_subprocess, timed

COUNTS = {"volumes": (1_000, 10_000), "images": (10_000, 100_000)}
RECIPES = {"volumes": "segment-small", "images": "classify-small"}


def write_cases(kind: str, count: int, folder: Path) -> None:
    import nibabel as nib
    import numpy as np
    from PIL import Image

    rng, rows = np.random.default_rng(0), ["image,label,patient"]
    for name in ("images", "labels"):
        (folder / name).mkdir()
    for index in range(count):
        if kind == "images":
            pixels = rng.integers(0, 256, (64, 64), np.uint8)
            Image.fromarray(pixels).save(folder / f"images/{index}.png", compress_level=1)
            rows.append(f"images/{index}.png,class {index % 5},patient {index // 3}")
            continue
        voxels = rng.integers(-1000, 400, (32, 32, 24), np.int16)
        for name, array in (("images", voxels), ("labels", np.uint8(voxels > 300))):
            nib.save(nib.Nifti1Image(array, np.eye(4)), folder / name / f"{index}.nii.gz")
    if kind == "images":
        (folder / "cases.csv").write_text("\n".join(rows))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("kind", choices=COUNTS)
    parser.add_argument("--counts", type=int, nargs="+")
    options = parser.parse_args()
    for count in options.counts or COUNTS[options.kind]:
        with tempfile.TemporaryDirectory() as name:
            data, os.environ["MEDLOOM_CACHE"] = Path(name, "data"), str(Path(name, "cache"))
            data.mkdir()
            run_in_subprocess(write_cases, options.kind, count, data)
            train = ["train", RECIPES[options.kind], "--data", data, "--steps", 1]
            train += ["--set", "validation_cases=8", "--out"]
            costs = {
                "inspect": timed("inspect", data),
                "first step, building the cache": timed(*train, Path(name, "cold")),
                "first step, with the cache": timed(*train, Path(name, "warm")),
            }
        for stage, cost in costs.items():
            print(f"{count:,} {options.kind}, {stage}: {cost}", flush=True)


if __name__ == "__main__":
    main()
