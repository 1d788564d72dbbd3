"""Time and peak memory of `inspect`, cache building and the start of training, by count of cases.

python benchmarks/scale.py volumes     1,000 and 10,000 CT volumes of 32 × 32 × 24, with masks
python benchmarks/scale.py images      10,000 and 100,000 images of 64 × 64, in a table with labels

The cases are small, so that what each one costs beyond its pixels shows.
"""

import argparse
import os
import tempfile
from pathlib import Path

from timing import apart, timed

COUNTS = {"volumes": (1_000, 10_000), "images": (10_000, 100_000)}
RECIPES = {"volumes": "segment-small", "images": "classify-small"}


def write_cases(kind: str, count: int, folder: Path) -> None:
    import nibabel as nib
    import numpy as np
    from PIL import Image

    rng, rows = np.random.default_rng(0), ["image,label,patient"]
    for name in ("images", "labels"):
        (folder / name).mkdir()
    for number in range(count):
        if kind == "images":
            pixels = rng.integers(0, 256, (64, 64), np.uint8)
            Image.fromarray(pixels).save(folder / f"images/{number}.png", compress_level=1)
            rows.append(f"images/{number}.png,class {number % 5},patient {number // 3}")
            continue
        voxels = rng.integers(-1000, 400, (32, 32, 24), np.int16)
        for name, own in (("images", voxels), ("labels", np.uint8(voxels > 300))):
            nib.save(nib.Nifti1Image(own, np.eye(4)), folder / name / f"{number}.nii.gz")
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
            apart(write_cases, options.kind, count, data)
            train = ["train", RECIPES[options.kind], "--data", data, "--steps", 1]
            train += ["--set", "validation_cases=8", "--out"]
            took = {
                "inspect": timed("inspect", data),
                "first step, building the cache": timed(*train, Path(name, "cold")),
                "first step, with the cache": timed(*train, Path(name, "warm")),
            }
        for what, cost in took.items():
            print(f"{count:,} {options.kind}, {what}: {cost}", flush=True)


if __name__ == "__main__":
    main()
