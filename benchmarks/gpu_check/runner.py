"""Runs the selected parts within their time limit, and carries on after a failure."""

import argparse
import platform
import signal
import sys
import time
import traceback
from collections.abc import Iterator, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from gpu_check.jobs import Context
from gpu_check.parts import PARTS, select
from gpu_check.results import CheckFailed, Result, require, summary, write_results
from gpu_check.wheels import BUNDLE
from medloom import UserError
from medloom.core.resources import cores_per_process
from medloom.engine.hardware import Hardware
from medloom.engine.settings import HardwareSettings

MAX_TIME_FACTOR = 2.5
"""A check may take this multiple of an equal division of the time left, so a hang spares others."""


def main(scratch: Path) -> int:
    parser = argparse.ArgumentParser("gpu_check", description="Checks medloom on a GPU.")
    parser.add_argument("parts", nargs="*", help=f"{', '.join(PARTS)}, or a check: speed/byol")
    parser.add_argument("--data", type=Path, help="scans with masks; by default the bundle's")
    parser.add_argument("--out", type=Path, default=Path("runs/gpu-check"), help="output folder")
    parser.add_argument("--device", default="auto", choices=["auto", "cuda", "cpu"])
    parser.add_argument("--minutes", type=float, default=9, help="time limit of each part")
    options = parser.parse_args()
    data = options.data or next(BUNDLE.glob("data"), None)
    if data and not data.exists():
        parser.error(f"{data} does not exist")
    try:
        hardware = Hardware.choose(HardwareSettings(device=options.device))
        if hardware.device.type != "cuda":
            hardware = Hardware(torch.device("cpu"), "fp32")
        selected = select(options.parts, hardware.device.type == "cuda")
    except UserError as error:
        parser.error(str(error))

    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # so that no job is left running
    machine, results, log = _describe(hardware, data), [], options.out / "log.txt"
    options.out.mkdir(parents=True, exist_ok=True)
    log.write_text("")
    write_results(options.out, machine, results)
    print(f"Checking on {machine['device']}", flush=True)
    for part, names in selected.items():
        with TemporaryDirectory(dir=scratch) as folder:
            context = Context(hardware, data and data.resolve(), Path(folder), log)
            for result in run_part(context, part, names, 60 * options.minutes):
                results.append(result)
                write_results(options.out, machine, results)
                print(f"{result.name}: {result.status}, {result.seconds:.0f} s", flush=True)
    print(f"\nThe results and the log are in {options.out}.\n\n{summary(machine, results)}", end="")
    return int(any(result.error for result in results))


def run_part(context: Context, part: str, names: Sequence[str], seconds: float) -> Iterator[Result]:
    end = time.monotonic() + seconds
    try:
        for index, name in enumerate(names):
            result, started = Result(f"{part}/{name}"), time.monotonic()
            fraction = min(1, MAX_TIME_FACTOR / (len(names) - index))
            context.deadline = started + fraction * (end - started)
            try:
                require(started < end, "not run, since the part was out of time. Run it alone")
                PARTS[part].check(context, name, result)
            except CheckFailed as error:
                result.error = str(error)
            except Exception as error:  # GPU time is expensive, so the other checks still run
                result.error = repr(error)
                with context.log.open("a", encoding="utf-8") as log:
                    log.write(f"\n## {result.name}\n{traceback.format_exc()}")
            result.seconds = time.monotonic() - started
            yield result
    finally:
        for job in context.jobs:
            job.close()


def _describe(hardware: Hardware, data: Path | None) -> dict[str, Any]:
    device = "the CPU, at tiny sizes; NO GPU WAS USED"
    if hardware.device.type == "cuda":
        device = f"{torch.cuda.get_device_name(hardware.device)}, {hardware.memory_gb:.0f} GB"
    return {
        "device": device,
        "precision": hardware.precision,
        "cores": cores_per_process(1),
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "data": str(data or "synthetic"),
    }
