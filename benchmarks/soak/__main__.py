"""Runs the trials of the soak test, and prints a line for each."""

import argparse
import os
import sys
import tempfile
import time
import traceback
from pathlib import Path

from soak import cluster, damage, flat, kills
from soak.jobs import Bench, Unavailable

TRIALS = {
    trial.__name__: trial
    for trial in (
        kills.kills,
        cluster.two_nodes,
        cluster.slurm,
        damage.full_disk,
        damage.halved_checkpoint,
        damage.killed_loader,
        damage.nan_volume,
        flat.flat,
    )
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=TRIALS, default=TRIALS)
    failed = []
    with tempfile.TemporaryDirectory() as folder:
        os.environ |= {"MEDLOOM_CACHE": f"{folder}/cache", "OMP_NUM_THREADS": "1"}
        os.environ["TMPDIR"] = folder  # killed runs leave their temporary files behind
        os.environ |= {"HF_HUB_OFFLINE": "1", "GLOO_SOCKET_IFNAME": "lo"}
        names, bench = parser.parse_args().only, Bench(Path(folder))
        for name in names:
            started = time.monotonic()
            try:
                print(
                    f"{name}: {TRIALS[name](bench)} ({time.monotonic() - started:.0f} s)",
                    flush=True,
                )
            except Unavailable as reason:
                print(f"{name}: NOT RUN, since {reason}", flush=True)
            except AssertionError:
                traceback.print_exc()
                failed.append(name)
    if failed:
        sys.exit(f"failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
