"""Measures the recall, the false alarms and the cost of the search for near-duplicates.

python benchmarks duplicates recall DATA...    changed copies of 200 scans, hidden among all
python benchmarks duplicates found DATA...     what is found in the data as it is
python benchmarks duplicates scale DATA        1,000 to 100,000 images that resemble DATA's

The thresholds were chosen on copies of scans from the start of each data set, so recall is measured
on every second scan from its end.
"""

import argparse
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from PIL import Image
from scipy.ndimage import zoom

from medloom.data.cases import Case
from medloom.data.discover import discover
from medloom.data.duplicates import first_linked, near_duplicate_groups, near_duplicate_pairs
from medloom.data.labels import classes_of
from medloom.data.reading import load_case, load_image
from medloom.data.settings import data_settings
from medloom.data.signatures import signature_of
from medloom.data.splits import assign_splits
from medloom.io.volume import Array

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support import copies

IMAGES_CHANGED, VOLUMES_CHANGED = 200, 25
COUNTS = (1_000, 10_000, 100_000)
MIXED = 12


def resampled(voxels: Array, rng: np.random.Generator) -> Array:
    return zoom(voxels, rng.uniform(0.6, 1.3, 3), order=1, mode="nearest")


def cropped(voxels: Array, rng: np.random.Generator) -> Array:
    margins = np.rint(rng.uniform(0, 0.05, (2, 3)) * voxels.shape).astype(int)
    return voxels[tuple(map(slice, margins[0], voxels.shape - margins[1]))]


def windowed(voxels: Array, rng: np.random.Generator) -> Array:
    low, high = np.quantile(voxels, (rng.uniform(0, 0.02), rng.uniform(0.99, 1)))
    return np.interp(voxels, (low, high), (0, 255)).astype(np.uint8)


def read(case: Case) -> Array:
    if case.dimensions == 2:
        return load_image(case.images[0]).pixels
    return load_case(case).image.voxels


def changed_signature(values: Array, change: Callable, rng: np.random.Generator) -> bytes:
    if values.ndim == 4:
        return signature_of(change(values[0], rng)[None])
    return signature_of(np.atleast_3d(change(Image.fromarray(values.squeeze()), rng)))


def fraction_found(signatures: list[bytes], changed: dict[int, bytes]) -> float:
    """`changed` holds the signatures of copies, by the index of their original."""
    every = [*signatures, *changed.values()]
    group = first_linked(len(every), near_duplicate_pairs(every))
    return np.mean([group[n] == group[copy] for copy, n in enumerate(changed, len(signatures))])


def recall(cases: Sequence[Case]) -> None:
    is_2d, rng = cases[0].dimensions == 2, np.random.default_rng(0)
    signatures = [signature_of(read(case)) for case in cases]
    chosen = range(1, len(cases), 2)[-(IMAGES_CHANGED if is_2d else VOLUMES_CHANGED) :]
    scans = {index: read(cases[index]) for index in chosen}
    for change in copies.CHANGES if is_2d else (resampled, cropped, windowed):
        changed = {index: changed_signature(scan, change, rng) for index, scan in scans.items()}
        print(f"  {change.__name__}: {fraction_found(signatures, changed):.1%} of {len(changed)}")


def found(cases: Sequence[Case]) -> None:
    groups = near_duplicate_groups([signature_of(read(case)) for case in cases])
    across = [group for group in groups if len({cases[n].identity for n in group}) > 1]
    conflicts = sum(len({(*classes_of(cases[n]),) for n in group}) > 1 for group in across)
    splits = [case.split for case in assign_splits(cases)]  # by patient alone
    leaking = [group for group in groups if any(splits[n] == "train" for n in group)]
    leaks = sum(splits[n] == "val" for group in leaking for n in group)
    print(
        f"  {len(cases)} scans; {len(groups) - len(across)} groups within a patient; {len(across)} "
        f"across patients, of {sum(map(len, across))} scans, {conflicts} with conflicting classes; "
        f"{leaks} of {splits.count('val')} validation scans have a copy in train"
    )


def scale(cases: Sequence[Case]) -> None:
    """A synthetic image is the mean image plus the scaled differences from it of a few others."""
    rng = np.random.default_rng(0)
    real = [Image.open(case.images[0]).convert("L").resize((112, 112)) for case in cases]
    differences = np.array(real, np.float32)
    differences -= (mean := differences.mean(0))
    signatures, changed = [], {}
    for count in COUNTS:
        while len(signatures) < count:
            mixed = np.tensordot(
                rng.choice(np.float32([-1, 1]), MIXED), differences[rng.choice(len(real), MIXED)], 1
            )
            pixels = (mean + mixed / MIXED**0.5).clip(0, 255).astype(np.uint8)[..., None]
            if len(signatures) % 50 == 0:
                changed[len(signatures)] = changed_signature(pixels, copies.cropped, rng)
            signatures.append(signature_of(pixels))
        start = time.process_time()
        fraction = fraction_found(signatures, changed)
        seconds = time.process_time() - start
        groups = near_duplicate_groups([*signatures, *changed.values()])
        false_alarms = sum(sum(n < count for n in group) > 1 for group in groups)
        print(
            f"  {count:,} images: {seconds:.1f} CPU seconds, {fraction:.1%} of {len(changed)} "
            f"cropped copies found, {false_alarms} false groups",
            flush=True,
        )


def main() -> None:
    measurements = {function.__name__: function for function in (recall, found, scale)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measurement", choices=measurements)
    parser.add_argument("data", nargs="+", type=Path)
    options = parser.parse_args()
    for data in options.data:
        print(data.name, flush=True)
        measurements[options.measurement](discover(data_settings(data, None)).cases)


if __name__ == "__main__":
    main()
