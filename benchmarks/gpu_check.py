"""Runs the parity tests on a device, then times each published recipe against its plain version.

It needs no data and no network. Without a GPU it runs on the CPU, at small sizes.
"""

import argparse
import gc
import os
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path

import torch

from medloom.engine.hardware import Hardware
from medloom.engine.settings import HardwareSettings

TESTS = Path(__file__).parents[1] / "tests"
sys.path += [str(TESTS), str(TESTS / "parity")]

from steps.made_up import SIZES  # noqa: E402
from steps.measure import compare  # noqa: E402


def parity_tests_pass(device: torch.device) -> bool:
    files = sorted(TESTS.glob("test_*_parity.py"))
    command = [sys.executable, "-m", "pytest", "-q", "-m", "on_device", f"--device={device}"]
    return subprocess.run([*command, *files], check=False).returncode == 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "recipes", nargs="*", help=f"time only these recipes, from {', '.join(SIZES)}"
    )
    parser.add_argument("--device", default="auto")
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--crop", type=int, nargs=3, help="patch size, for 3D recipes")
    options = parser.parse_args()
    hardware = Hardware.choose(HardwareSettings(device=options.device, precision=options.precision))
    on_cuda = hardware.device.type == "cuda"
    name = torch.cuda.get_device_name(hardware.device) if on_cuda else hardware.device
    print(f"{name}, {hardware.precision}, torch {torch.__version__}", flush=True)

    sizes = {"crop": options.crop} if options.crop else {}
    os.environ["HF_HUB_OFFLINE"] = "1"
    failed = [] if options.recipes or parity_tests_pass(hardware.device) else ["parity"]
    with tempfile.TemporaryDirectory() as folder:
        os.environ["MEDLOOM_CACHE"] = folder
        for recipe in options.recipes or SIZES:
            try:
                row = compare(recipe, hardware, options.turns, Path(folder), **sizes).row()
                print("; ".join(f"{key}: {value}" for key, value in row.items()), flush=True)
            except Exception:  # GPU time is expensive, so the other recipes still run
                traceback.print_exc()
                failed.append(recipe)
            gc.collect()
            torch.cuda.empty_cache()
    if failed:
        sys.exit(f"failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
