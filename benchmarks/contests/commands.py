"""Whole commands, from the start of the process to the last file."""

import os
from collections.abc import Iterator
from pathlib import Path
from statistics import median

from timing import Cost, apart, cost_of, timed

from contests.setting import Row, Setting

CLASSES = 100
FIRST_SIDE = 160
MEMORY_SHARE = 0.75
"""Of the machine's, at which the rival's peak is aimed."""


def start_up(setting: Setting) -> Iterator[Row]:
    scans = setting.data / "hippocampus"
    for work, words, most in [
        ("`medloom --help`", ["--help"], 0.3),
        ("`inspect` of the hippocampus scans", ["inspect", scans], 3),
    ]:
        seconds = median(timed(*words).seconds for _ in range(5))
        yield Row(work, "", f"{seconds:.2f} s", "", f"{most} s", seconds <= most)


def whole_ct(setting: Setting) -> Iterator[Row]:
    """The weights do not change the cost, so one step on noise will do."""
    folder, scan = setting.scratch, setting.scratch / "ct.nii.gz"
    apart(_write_noise, folder / "noise")
    fixed = ["--steps", 1, "--set=data.modality=ct", "--set=preparation.trim=false"]
    setting.medloom(
        "train", "segment-small", "--data", folder / "noise", "--out", folder / "run", *fixed
    )

    def rival_at(side: int) -> Cost:
        apart(_write_ct, setting.data / "abdomen/imagesTr/ct_001_0000.nii.gz", side, scan)
        return cost_of(
            *setting.peer("monai_whole_ct.py", folder / "run/model", scan, folder / "monai")
        )

    memory_gb = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 1e9
    side, rival = FIRST_SIDE, rival_at(FIRST_SIDE)
    if setting.time_factor >= 1:
        side = round(side * (MEMORY_SHARE * memory_gb / rival.peak_gb) ** (1 / 3))
        rival = rival_at(side)
    own = setting.medloom("predict", folder / "run", scan, "--out", folder / "medloom")
    speed, memory = rival.seconds / own.seconds, own.peak_gb / rival.peak_gb
    yield Row(
        f"A whole CT with {CLASSES} classes",
        f"MONAI: {rival.seconds:.0f} s, {rival.peak_gb:.1f} GB of {memory_gb:.0f}, at {side}³",
        f"{own.seconds:.0f} s, {own.peak_gb:.2f} GB",
        f"{speed:.1f} times, in {memory:.0%}",
        "2 times, in 25%",
        speed >= 2 and memory <= 0.25,
    )


def _write_noise(folder: Path) -> None:
    import nibabel as nib
    import numpy as np

    rng = np.random.default_rng(0)
    for name, low, high in (("images", -1000, 1000), ("labels", 0, CLASSES)):
        (folder / name).mkdir(parents=True)
        voxels = rng.integers(low, high, (32, 48, 32), np.int16)
        nib.save(nib.Nifti1Image(voxels, np.diag([2, 2, 2, 1])), folder / name / "a.nii")


def _write_ct(source: Path, side: int, path: Path) -> None:
    import nibabel as nib
    from nibabel.processing import conform

    nib.save(conform(nib.load(source), (side,) * 3, order=1, cval=-1000), path)
