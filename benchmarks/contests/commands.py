"""Times whole commands, from the start of the process until the last file is written."""

import os
from collections.abc import Iterator
from pathlib import Path
from statistics import median

from timing import Cost, measure_command, run_in_subprocess, timed

from contests.setting import Row, Setting

CLASSES = 100
FIRST_SIDE = 160
MEMORY_FRACTION = 0.75
"""The scan is sized so that MONAI's peak is this fraction of the machine's memory."""


def start_up(setting: Setting) -> Iterator[Row]:
    scans = setting.data / "hippocampus"
    for title, arguments, max_seconds in [
        ("`medloom --help`", ["--help"], 0.3),
        ("`inspect` of the hippocampus scans", ["inspect", scans], 3),
    ]:
        seconds = median(timed(*arguments).seconds for _ in range(5))
        yield Row(title, "", f"{seconds:.2f} s", "", f"{max_seconds} s", seconds <= max_seconds)


def whole_ct(setting: Setting) -> Iterator[Row]:
    """The weights do not change the cost, so one step on noise is enough."""
    folder, scan = setting.scratch, setting.scratch / "ct.nii.gz"
    run_in_subprocess(_write_noise, folder / "noise")
    fixed = ["--steps", 1, "--set=data.modality=ct", "--set=preparation.trim=false"]
    setting.medloom(
        "train", "segment-small", "--data", folder / "noise", "--out", folder / "run", *fixed
    )

    def peer_cost(side: int) -> Cost:
        run_in_subprocess(
            _write_ct, setting.data / "abdomen/imagesTr/ct_001_0000.nii.gz", side, scan
        )
        return measure_command(
            *setting.peer("monai_whole_ct.py", folder / "run/model", scan, folder / "monai")
        )

    memory_gb = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 1e9
    side, peer = FIRST_SIDE, peer_cost(FIRST_SIDE)
    if setting.time_factor >= 1:
        side = round(side * (MEMORY_FRACTION * memory_gb / peer.peak_gb) ** (1 / 3))
        peer = peer_cost(side)
    cost = setting.medloom("predict", folder / "run", scan, "--out", folder / "medloom")
    speedup, memory = peer.seconds / cost.seconds, cost.peak_gb / peer.peak_gb
    yield Row(
        f"A whole CT with {CLASSES} classes",
        f"MONAI: {peer.seconds:.0f} s, {peer.peak_gb:.1f} GB of {memory_gb:.0f}, at {side}³",
        f"{cost.seconds:.0f} s, {cost.peak_gb:.2f} GB",
        f"{speedup:.1f} times, in {memory:.0%} of the memory",
        "2 times, in 25% of the memory",
        speedup >= 2 and memory <= 0.25,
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
