"""Benchmarks medloom against its peers on the CPU, and against plain versions.

DATA holds the folders abdomen, chest, hippocampus, knowledge and skin. Run nothing else meanwhile.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import venv
from concurrent.futures import ProcessPoolExecutor
from importlib import import_module, metadata
from multiprocessing import get_context
from pathlib import Path

from contests.setting import Row, Setting

ROOT = Path(__file__).resolve().parents[1]
sys.path += [str(ROOT / "tests"), str(ROOT / "tests" / "parity")]

BENCHMARKS = {
    "start_up": "commands",
    "hippocampus": "accuracy",
    "nnunet": "accuracy",
    "whole_ct": "commands",
    "skin": "accuracy",
    "simsiam": "single_steps",
    "lightly": "single_steps",
    "published_steps": "single_steps",
    "data_shares": "single_steps",
}
PEERS = ["byol-pytorch", "lightly", "monai", "nnunetv2"]
"""timm is installed with medloom."""
HEADER = (
    "| Benchmark | Precision | Baseline | medloom | Result | Target | Met |\n" + "|---" * 7 + "|\n"
)


def peers_python() -> Path:
    """Returns the Python of an environment that has the peers and the same version of torch."""
    folder = ROOT / ".venv-peers"
    if not (folder / "installed").exists():
        venv.create(folder, with_pip=True)
        requirements = ["-e", ROOT, *PEERS, f"torch=={metadata.version('torch')}"]
        subprocess.run([folder / "bin" / "pip", "install", "--quiet", *requirements], check=True)
        (folder / "installed").touch()
    return folder / "bin" / "python"


def run_benchmark(benchmark: str, setting: Setting) -> list[Row]:
    os.environ["MEDLOOM_CACHE"] = str(setting.scratch / "cache")
    return [*getattr(import_module(f"contests.{BENCHMARKS[benchmark]}"), benchmark)(setting)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--only", nargs="+", choices=BENCHMARKS, default=BENCHMARKS)
    parser.add_argument("--precision", choices=["fp32", "bf16"], default="fp32")
    parser.add_argument("--quick", action="store_true", help="a short trial")
    options = parser.parse_args()
    python, factor = peers_python(), 0.02 if options.quick else 1
    print(HEADER, end="")
    for benchmark in options.only:
        # Each gets a fresh process, because a child's peak memory starts at its parent's.
        with (
            tempfile.TemporaryDirectory() as folder,
            ProcessPoolExecutor(1, get_context("spawn")) as pool,
        ):
            setting = Setting(
                options.data.resolve(), Path(folder), options.precision, python, factor
            )
            rows = pool.submit(run_benchmark, benchmark, setting).result()
        lines = [
            f"| {' | '.join([title, options.precision, *cells, 'yes' if is_met else '**no**'])} |"
            for title, *cells, is_met in rows
        ]
        print(*lines, sep="\n", flush=True)


if __name__ == "__main__":
    main()
