"""Times a step of a published recipe against that of its plain version."""

import argparse
import os
import sys
import tempfile
from pathlib import Path

from medloom.engine.hardware import Hardware
from medloom.engine.settings import HardwareSettings

TESTS = Path(__file__).parents[1] / "tests"
sys.path += [str(TESTS), str(TESTS / "parity")]

from steps.made_up import SIZES  # noqa: E402
from steps.measure import compare  # noqa: E402

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipe", choices=SIZES)
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--crop", type=int, nargs=3, help="patch size, for 3D recipes")
    options = parser.parse_args()
    hardware = Hardware.choose(HardwareSettings(precision=options.precision))
    sizes = {"crop": options.crop} if options.crop else {}
    with tempfile.TemporaryDirectory() as folder:
        os.environ |= {"MEDLOOM_CACHE": folder, "HF_HUB_OFFLINE": "1"}
        row = compare(options.recipe, hardware, options.turns, Path(folder), **sizes).row()
    print("; ".join(f"{key}: {value}" for key, value in row.items()))
