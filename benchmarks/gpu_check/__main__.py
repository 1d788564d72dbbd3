"""Runs the check from a clone, with nothing installed: `python benchmarks/gpu_check --help`."""

import os
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

ROOT = Path(__file__).resolve().parents[2]
sys.path[:1] = [str(ROOT / name) for name in ("src", "benchmarks", "tests", "tests/parity")]

from gpu_check.wheels import unpack_wheels  # noqa: E402

with TemporaryDirectory(prefix="gpu-check-") as name:
    scratch = Path(name)
    if unpack_wheels(scratch / "packages"):
        sys.path.insert(0, str(scratch / "packages"))
    os.environ |= {
        "PYTHONPATH": os.pathsep.join(sys.path),
        "PYTHONUNBUFFERED": "1",
        "HF_HUB_OFFLINE": "1",
        "MEDLOOM_CACHE": str(scratch / "cache"),
        "MEDLOOM_KEY_FILE": str(scratch / "key"),
    }
    from gpu_check.runner import main  # it needs the packages above

    sys.exit(main(scratch))
