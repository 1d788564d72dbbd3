"""`medloom demo`: the whole pipeline, on a brain MRI that comes with the package."""

import os
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from medloom.commands.evaluate import evaluate
from medloom.commands.inspect import inspect
from medloom.commands.predict import predict
from medloom.commands.train import train
from medloom.core.console import note
from medloom.core.results import Result
from medloom.data.demo import write_demo_data
from medloom.engine.launch import refuse_launcher
from medloom.io.files import (
    PARTIAL,
    PathLike,
    UnusableFile,
    absolute,
    check_writable,
    is_occupied,
    make_folder,
    pretty_path,
)
from medloom.io.run_folder import RunFolder

PRETRAIN_MINUTES = 0.75
SEGMENT_MINUTES = 1.75


@dataclass(frozen=True)
class DemoResult(Result):
    dice: float
    """The Dice score on the back of the brain, which neither run trained on."""
    report: Path
    masks: Path

    def _page(self) -> Path:
        return self.report

    def __str__(self) -> str:
        return (
            f"Masks: {pretty_path(self.masks)}\n"
            f"Dice on the back of the brain, which it did not train on: {self.dice:.3f}\n"
            f"Report: {self.report}"
        )


def demo(
    out: PathLike = "medloom-demo", *, device: str = "auto", precision: str = "auto"
) -> DemoResult:
    """Pre-train, fine-tune, evaluate and predict grey and white matter, in a few minutes."""
    refuse_launcher("demo")
    folder = absolute(out)
    data, pre, seg, masks = (folder / name for name in ("brain", "pre", "seg", "masks"))
    marker = folder / ".medloom-demo"
    check_writable(folder)
    if is_occupied(folder) and not marker.exists():
        raise UnusableFile(
            folder, "exists and is not an earlier demo. Choose a new or empty folder for --out."
        )
    make_folder(folder)
    marker.touch()
    hardware = {"device": device, "precision": precision}

    held_out = _write_missing_data(data)
    _announce("inspect", data)
    note(str(inspect(data)).partition("\nNext:")[0])
    _announce("train hyspark-small --data", data, "--out", pre, "--minutes", PRETRAIN_MINUTES)
    train("hyspark-small", data, pre, minutes=PRETRAIN_MINUTES, set=hardware)
    flags = "--out", seg, "--init", pre, "--minutes", SEGMENT_MINUTES
    _announce("train segment-small --data", data, *flags)
    train("segment-small", data, seg, init=pre, minutes=SEGMENT_MINUTES, set=hardware)
    _announce("evaluate", seg, "--data", data, "--split val")
    scores = evaluate(seg, data, split="val", device=device, precision=precision)
    note(str(scores))
    _announce("predict", seg, held_out, "--out", masks)
    predict(seg, held_out, masks, device=device, precision=precision)
    return DemoResult(scores.metrics["dice"], RunFolder(seg).report, masks)


def _write_missing_data(folder: Path) -> Path:
    """Returns a held-out scan. The files of an earlier demo stay, as they may have been edited."""
    with TemporaryDirectory(prefix=PARTIAL, dir=folder.parent) as draft:
        held_out = write_demo_data(Path(draft))
        for file in [*filter(Path.is_file, Path(draft).rglob("*"))]:
            if not os.path.lexists(target := folder / file.relative_to(draft)):
                make_folder(target.parent)
                file.replace(target)
    return folder / held_out.relative_to(draft)


def _announce(*words: object) -> None:
    texts = (pretty_path(word) if isinstance(word, Path) else str(word) for word in words)
    note(f"\n$ medloom {' '.join(texts)}")
