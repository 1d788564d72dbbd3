"""Trains medloom, MONAI and nnU-Net by turns on four tasks, and scores them on `val`.

DATA holds the folders hippocampus, heart, head-neck and breast. A result is kept in OUT, so the
same command continues after an interruption. Run nothing else meanwhile.

medloom's time covers the whole command, from an empty cache. A peer's covers only its training.
"""

import argparse
import json
import os
import shutil
import sys
from pathlib import Path

from against_peers import peers_python
from nnunet_layout import export, rename_masks
from timing import measure_command

import medloom
from medloom.engine.hardware import Hardware
from medloom.engine.settings import HardwareSettings

from contests.setting import Setting

PEERS = {"MONAI": "monai_unet.py", "nnU-Net": "nnunet.py"}
PEER_MINUTES = 10
MINUTES = {"hippocampus": (2, 30), "heart": (2, 10), "head-neck": (2, 10), "breast": (2,)}
"""medloom's budgets on each task. It gets no other setting."""


def run_peer(setting: Setting, tool: str, data: Path, minutes: float) -> dict[str, object]:
    layout, masks = setting.scratch / "data", setting.scratch / "masks"
    names, labels = export(data, layout)
    command = setting.peer(PEERS[tool], setting.scratch / "model")
    measure_command(*command, "train", layout, minutes)
    measure_command(*command, "predict", layout / "imagesTs", masks)
    rename_masks(masks, names, labels)
    result = medloom.evaluate(predictions=masks, data=data, split="val")
    return {"seconds": 60 * minutes, "metrics": result.metrics, "intervals": result.intervals}


def run_medloom(setting: Setting, data: Path, minutes: float) -> dict[str, object]:
    run = setting.scratch / "run"
    arguments = "--data", data, "--out", run, "--minutes", minutes
    cost = setting.medloom("train", "segment-small", *arguments)
    result = medloom.evaluate(run, data, split="val")
    return {"seconds": cost.seconds, "metrics": result.metrics, "intervals": result.intervals}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--tasks", nargs="+", choices=MINUTES, default=[*MINUTES])
    parser.add_argument(
        "--tools", nargs="+", choices=["medloom", *PEERS], default=["medloom", *PEERS]
    )
    parser.add_argument("--longest", type=float, default=30, help="skip longer runs, in minutes")
    parser.add_argument("--quick", action="store_true", help="a trial, with 2%% of each budget")
    options = parser.parse_args()
    precision, factor = Hardware.choose(HardwareSettings()).precision, 0.02 if options.quick else 1
    python = peers_python() if PEERS.keys() & options.tools else Path(sys.executable)
    runs = [
        (task, tool, factor * minutes)
        for task in options.tasks
        for tool in options.tools
        for minutes in ((PEER_MINUTES,) if tool in PEERS else MINUTES[task])
        if minutes <= options.longest
    ]
    for task, tool, minutes in runs:
        folder = options.out.resolve() / f"{task}-{tool}-{minutes:g}"
        setting = Setting(options.data.resolve(), folder, precision, python, factor)
        if not (record := folder / "result.json").exists():
            shutil.rmtree(folder, ignore_errors=True)  # what an interrupted run left
            os.environ["MEDLOOM_CACHE"] = str(folder / "cache")
            data = setting.data / task
            if tool in PEERS:
                record.write_text(json.dumps(run_peer(setting, tool, data, minutes)))
            else:
                record.write_text(json.dumps(run_medloom(setting, data, minutes)))
        result = json.loads(record.read_text())
        metrics, (low, high) = result["metrics"], result["intervals"]["dice"]
        print(
            f"| {task} | {tool} | {result['seconds']:.0f} s | {metrics['dice']:.4f} "
            f"({low:.3f} to {high:.3f}) | {metrics['hd95']:.1f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
