"""Checks whether medloom matches a peer's accuracy in a fraction of the peer's training time.

medloom's time covers the whole command, from an empty cache. A peer's covers only its training.
"""

import csv
import shutil
import subprocess
from collections.abc import Iterator
from statistics import fmean, median

from timing import measure_command, timed

from contests.setting import Row, Setting

SEEDS = 3


def hippocampus(setting: Setting) -> Iterator[Row]:
    return _hippocampus_against(setting, "MONAI", "monai_hippocampus.py")


def nnunet(setting: Setting) -> Iterator[Row]:
    """One seed is enough against the weaker peer."""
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
    measure_command(*peer, "train", data, minutes)
    seconds, dices, peer_predict_s, predict_s = [], [], [], []
    for seed in range(seeds):
        timed("cache", "--clear")
        run = folder / f"run-{seed}"
        length = ["--minutes", minutes / 5, "--seed", seed]
        seconds.append(
            setting.medloom("train", "segment-small", "--data", data, "--out", run, *length).seconds
        )
        peer_predict_s.append(measure_command(*peer, "predict", scans, masks).seconds)
        predict_s.append(
            setting.medloom("predict", run, scans, "--out", folder / str(seed)).seconds
        )
        dices.append(setting.score("dice", data, "--predictions", folder / str(seed)))
    peer_score, score = setting.score("dice", data, "--predictions", masks), fmean(dices)
    time_ratio, speedup = (
        fmean(seconds) / (60 * minutes),
        median(peer_predict_s) / median(predict_s),
    )
    spread = f" ({min(dices):.4f} to {max(dices):.4f} by seed)" if seeds > 1 else ""
    yield Row(
        f"Hippocampus, Dice against {name}",
        f"{name}: {peer_score:.4f} after {60 * minutes:.0f} s",
        f"{score:.4f}{spread} after {fmean(seconds):.0f} s",
        f"{score - peer_score:+.4f} in {time_ratio:.2f} of the time",
        "no lower, in a fifth of the time",
        score >= peer_score and round(time_ratio, 2) <= 0.2,
    )
    yield Row(
        f"Predicting its {len([*scans.iterdir()])} cases, against {name}",
        f"{name}: {median(peer_predict_s):.1f} s",
        f"{median(predict_s):.1f} s",
        f"{speedup:.2f} times",
        "2 times, at no lower Dice",
        speedup >= 2 and score >= peer_score,
    )


def skin(setting: Setting) -> Iterator[Row]:
    table, minutes = setting.data / "skin" / "metadata.csv", 5 * setting.time_factor
    predictions = setting.scratch / "timm"
    subprocess.run(setting.peer("timm_skin.py", table, minutes, predictions), check=True)
    flags = ["--init", "timm:resnet18.a1_in1k", "--minutes", minutes / 2]
    seconds, scores = [], []
    for seed in range(SEEDS):
        timed("cache", "--clear")
        run = setting.scratch / f"run-{seed}"
        arguments = ["--data", table, "--out", run, *flags, "--seed", seed]
        seconds.append(setting.medloom("train", "classify-small", *arguments).seconds)
        scores.append(setting.score("auroc", table, run))
    peer_score, score = setting.score("auroc", table, "--predictions", predictions), fmean(scores)
    time_ratio = fmean(seconds) / (60 * minutes)
    spread = f"({min(scores):.3f} to {max(scores):.3f} by seed)"
    yield Row(
        "Skin, AUROC",
        f"timm: {peer_score:.3f} after {60 * minutes:.0f} s",
        f"{score:.3f} {spread} after {fmean(seconds):.0f} s",
        f"{score - peer_score:+.3f} in {time_ratio:.2f} of the time",
        "no lower, in half the time",
        score >= peer_score and round(time_ratio, 2) <= 0.5,
    )
