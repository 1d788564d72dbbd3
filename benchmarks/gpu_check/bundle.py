"""Builds the folder `gpu-bundle`: the wheels that the check needs, and optionally some data."""

import argparse
import json
import random
import shutil
import sys
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

from gpu_check.wheels import BUNDLE, download_wheels
from medloom import UserError
from medloom.data.cases import Case
from medloom.data.discover import discover
from medloom.data.settings import data_settings
from medloom.data.splits import assign_splits
from medloom.io.tables import write_csv

MAX_BYTES = 44_000_000
"""This leaves room under 45 MB for the table of cases."""


def size_of(paths: Iterable[Path]) -> int:
    return sum(path.stat().st_size for path in paths if path.is_file())


def cases_that_fit(cases: Sequence[Case], max_bytes: int) -> list[Case]:
    """Takes whole patients at random, so that each split keeps its fraction of the patients."""
    splits: dict[str | None, dict[str, list[Case]]] = defaultdict(lambda: defaultdict(list))
    for case in cases:
        splits[case.split][case.patient].append(case)
    rng, queue = random.Random(0), []
    for patients in splits.values():
        shuffled = rng.sample([*patients.values()], len(patients))
        queue += [(index / len(shuffled), group) for index, group in enumerate(shuffled)]
    chosen: list[Case] = []
    for _, group in sorted(queue, key=lambda entry: entry[0]):
        max_bytes -= size_of(path for case in group for path in (*case.images, case.mask))
        if max_bytes < 0:
            break
        chosen += group
    return chosen


def copy_subset(data: Path, folder: Path, max_bytes: int) -> None:
    """Writes as many labelled cases as fit, in nnU-Net's layout."""
    cases = assign_splits(discover(data_settings(data, None)).cases)
    cases = [case for case in cases if case.mask and case.split != "test"]
    paths = [path for case in cases for path in (*case.images, case.mask)]
    if not paths or not all(path.name.endswith((".nii", ".nii.gz")) for path in paths):
        raise UserError(
            f"{data} is too large to copy whole, and a subset needs NIfTI scans with one label "
            f"map each. Give a folder of under {max_bytes / 1e6:.0f} MB."
        )
    cases = cases_that_fit(cases, max_bytes)
    if {case.split for case in cases} != {"train", "val"}:
        raise UserError(
            f"{max_bytes / 1e6:.0f} MB do not hold a training and a validation patient of {data}. "
            "Give a folder of smaller scans."
        )
    rows = []
    for index, case in enumerate(cases):
        copies = {f"imagesTr/case{index}_{n:04d}": path for n, path in enumerate(case.images)}
        for stem, path in (copies | {f"labelsTr/case{index}": case.mask}).items():
            copy = folder / (stem + path.name[path.name.rindex(".nii") :])
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, copy)
        rows.append({"case": f"case{index}", "patient": case.patient, "split": case.split})
    write_csv(folder / "cases.csv", rows)
    source = cases[0].source
    labels = {name: value for value, name in (source.labels or {}).items()}
    if source.regions:
        labels = {name: source.regions[value] for name, value in labels.items()}
    if source.ignore is not None:
        labels["ignore"] = source.ignore
    description = {"channel_names": dict(enumerate(cases[0].modalities)), "labels": labels}
    (folder / "dataset.json").write_text(json.dumps(description))


def add_data(data: Path, folder: Path, max_bytes: int) -> None:
    files = [path for path in data.rglob("*") if path.is_file()]
    if size_of(files) > max_bytes:
        return copy_subset(data, folder, max_bytes)
    # Unlike `copytree`, this does not copy permissions, so a read-only source can be replaced.
    for path in files:
        copy = folder / path.relative_to(data)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, copy)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="a folder of scans with masks")
    data = parser.parse_args().data
    if data and not data.is_dir():
        parser.error(f"{data} is not a folder")
    with TemporaryDirectory() as name:
        built = Path(name, BUNDLE.name)
        download_wheels(built / "wheels")
        if data:
            add_data(data, built / "data", MAX_BYTES - size_of(built.rglob("*")))
        if BUNDLE.exists():
            shutil.rmtree(BUNDLE)
        shutil.move(built, BUNDLE)
    sizes = (f"{part.name} {size_of(part.rglob('*')) / 1e6:.1f} MB" for part in BUNDLE.iterdir())
    print(f"Wrote {BUNDLE}: {', '.join(sizes)}")


if __name__ == "__main__":
    try:
        main()
    except UserError as error:
        sys.exit(f"error: {error}")
