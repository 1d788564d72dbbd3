"""Is medloom, in a part of the time, as good as its rival is after all of it?

medloom's seconds are the whole command's, from an empty cache. A rival's count training alone.
"""

import csv
import shutil
import subprocess
from collections.abc import Iterator
from statistics import fmean, median

from timing import cost_of, timed

from contests.setting import Row, Setting

SEEDS = 3


def hippocampus(setting: Setting) -> Iterator[Row]:
    return _hippocampus_against(setting, "MONAI", "monai_hippocampus.py")


def nnunet(setting: Setting) -> Iterator[Row]:
    """One seed is enough against the weaker rival."""
    return _hippocampus_against(setting, "nnU-Net", "nnunet_hippocampus.py", seeds=1)


def half_an_hour(setting: Setting) -> Iterator[Row]:
    data, run = setting.data / "hippocampus", setting.scratch / "run"
    length = ["--minutes", 30 * setting.time_factor]
    cost = setting.medloom("train", "segment-small", "--data", data, "--out", run, *length)
    dice = setting.score("dice", data, run)
    yield Row(
        "Hippocampus, Dice in half an hour",
        "nnU-Net's published 0.89, from 9 GPU-hours",
        f"{dice:.4f} after {cost.seconds:.0f} s",
        f"{dice - 0.89:+.4f}",
        "0.89",
        dice >= 0.89,
    )


def _hippocampus_against(
    setting: Setting, name: str, script: str, seeds: int = SEEDS
) -> Iterator[Row]:
    data, folder = setting.data / "hippocampus", setting.scratch
    minutes, scans = 10 * setting.time_factor, folder / "scans"
    scans.mkdir()
    for row in csv.DictReader((data / "cases.csv").read_text().splitlines()):
        if row["split"] == "val":
            shutil.copy(data / "imagesTr" / f"{row['case']}.nii.gz", scans)

    peer, masks = setting.peer(script, folder / "peer"), folder / "peer-masks"
    cost_of(*peer, "train", data, minutes)
    seconds, dices, theirs, ours = [], [], [], []
    for seed in range(seeds):
        timed("cache", "--clear")
        run = folder / f"run-{seed}"
        length = ["--minutes", minutes / 5, "--seed", seed]
        seconds.append(
            setting.medloom("train", "segment-small", "--data", data, "--out", run, *length).seconds
        )
        theirs.append(cost_of(*peer, "predict", scans, masks).seconds)
        ours.append(setting.medloom("predict", run, scans, "--out", folder / str(seed)).seconds)
        dices.append(setting.score("dice", data, "--predictions", folder / str(seed)))
    rival, own = setting.score("dice", data, "--predictions", masks), fmean(dices)
    share, speed = fmean(seconds) / (60 * minutes), median(theirs) / median(ours)
    spread = f" ({min(dices):.4f} to {max(dices):.4f} by seed)" if seeds > 1 else ""
    yield Row(
        f"Hippocampus, Dice against {name}",
        f"{name}: {rival:.4f} after {60 * minutes:.0f} s",
        f"{own:.4f}{spread} after {fmean(seconds):.0f} s",
        f"{own - rival:+.4f} in {share:.2f} of the time",
        "no lower, in a fifth",
        own >= rival and round(share, 2) <= 0.2,
    )
    yield Row(
        f"Predicting its {len([*scans.iterdir()])} cases, against {name}",
        f"{name}: {median(theirs):.1f} s",
        f"{median(ours):.1f} s",
        f"{speed:.2f} times",
        "2 times, at no lower Dice",
        speed >= 2 and own >= rival,
    )


def skin(setting: Setting) -> Iterator[Row]:
    table, minutes = setting.data / "skin" / "metadata.csv", 5 * setting.time_factor
    theirs = setting.scratch / "timm"
    subprocess.run(setting.peer("timm_skin.py", table, minutes, theirs), check=True)
    start = ["--init", "timm:resnet18.a1_in1k", "--minutes", minutes / 2]
    seconds, scores = [], []
    for seed in range(SEEDS):
        timed("cache", "--clear")
        run = setting.scratch / f"run-{seed}"
        words = ["--data", table, "--out", run, *start, "--seed", seed]
        seconds.append(setting.medloom("train", "classify-small", *words).seconds)
        scores.append(setting.score("auroc", table, run))
    rival, own = setting.score("auroc", table, "--predictions", theirs), fmean(scores)
    share = fmean(seconds) / (60 * minutes)
    yield Row(
        "Skin, AUROC",
        f"timm: {rival:.3f} after {60 * minutes:.0f} s",
        f"{own:.3f} ({min(scores):.3f} to {max(scores):.3f} by seed) after {fmean(seconds):.0f} s",
        f"{own - rival:+.3f} in {share:.2f} of the time",
        "no lower, in half",
        own >= rival and round(share, 2) <= 0.5,
    )
