"""Checks whether medloom matches a peer's accuracy in a fraction of the peer's training time.

medloom's time covers the whole command, from an empty cache. A peer's covers only its training.
"""

import subprocess
from collections.abc import Iterator
from statistics import fmean, median

from nnunet_layout import export, rename_masks
from timing import measure_command, timed

from contests.setting import Row, Setting

SEEDS = 3


def hippocampus(setting: Setting) -> Iterator[Row]:
    return _hippocampus_against(setting, "MONAI", "monai_unet.py")


def nnunet(setting: Setting) -> Iterator[Row]:
    """One seed is enough against the weaker peer."""
    return _hippocampus_against(setting, "nnU-Net", "nnunet.py", seeds=1)


def _hippocampus_against(
    setting: Setting, name: str, script: str, seeds: int = SEEDS
) -> Iterator[Row]:
    data, folder = setting.data / "hippocampus", setting.scratch
    minutes, layout = 10 * setting.time_factor, folder / "data"
    (names, labels), scans = export(data, layout), layout / "imagesTs"
    peer, masks = setting.peer(script, folder / "peer"), folder / "peer-masks"
    measure_command(*peer, "train", layout, minutes)
    dices, peer_predict_s, predict_s = [], [], []
    for seed in range(seeds):
        run = folder / f"run-{seed}"
        length = ["--minutes", minutes / 5, "--seed", seed]
        setting.medloom("train", "segment-small", "--data", data, "--out", run, *length)
        peer_predict_s.append(measure_command(*peer, "predict", scans, masks).seconds)
        predict_s.append(
            setting.medloom("predict", run, scans, "--out", folder / str(seed)).seconds
        )
        dices.append(setting.score("dice", data, run))
    rename_masks(masks, names, labels)
    peer_score = setting.score("dice", data, "--predictions", masks)
    speedup = median(peer_predict_s) / median(predict_s)
    yield Row(
        f"Predicting {len(names)} hippocampus scans, against {name}",
        f"{name}: {median(peer_predict_s):.1f} s",
        f"{median(predict_s):.1f} s",
        f"{speedup:.2f} times",
        "2 times, at no lower Dice",
        speedup >= 2 and fmean(dices) >= peer_score,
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
