"""A full disk, a damaged checkpoint, a dead loader and a volume of NaN."""

import os
import shutil
import signal
import subprocess
from contextlib import suppress

import numpy as np
import torch

from soak.jobs import Bench, NotHere, assert_like, children_of

from support import phantoms
from support.commands import weights_of

SETTINGS = {"steps": 80, "save_every": 10}
ROOM_KB = (0, 8, 40, 90)
"""Left on the disk, so that it fills up in one kind of file after another."""


def full_disk(bench: Bench) -> str:
    (disk := bench.new_path("disk")).mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=8m", "tmpfs", str(disk)]
    if (tried := subprocess.run(mount, capture_output=True, text=True, check=False)).returncode:
        raise NotHere(f"no small file system can be mounted: {tried.stderr.strip()}")
    try:
        words = bench.words("segment-small", **SETTINGS)
        twin = bench.start(words).end()
        for room_kb in ROOM_KB:
            job = bench.start(words, disk / "run")
            job.reach(12)
            os.kill(job.ranks[0].pid, signal.SIGSTOP)
            with suppress(OSError):
                (disk / "filler").write_bytes(bytes(shutil.disk_usage(disk).free - 1024 * room_kb))
            os.kill(job.ranks[0].pid, signal.SIGCONT)
            job.end(1, "No space left on device, in")
            (disk / "filler").unlink()
            assert_like(bench.start(words, job.run).end(0, "Resuming from step"), twin)
            shutil.rmtree(job.run)
    finally:
        subprocess.run(["umount", "--lazy", disk], check=True)
    return f"filled {len(ROOM_KB)} times; each run said so, and went on to its twin's bits"


def halved_checkpoint(bench: Bench) -> str:
    words = bench.words("segment-small", **SETTINGS)
    twin, job = bench.start(words, processes=2).end(), bench.start(words, processes=2)
    job.reach(25)
    job.kill()
    newest = max((job.run / "checkpoints").glob("step-*"))
    os.truncate(newest, newest.stat().st_size // 2)
    assert_like(bench.start(words, job.run, 2).end(0, f"{newest.name} is damaged"), twin)
    return "two processes warned, took the one before, and reached their twin's bits"


def killed_loader(bench: Bench) -> str:
    words = bench.words("segment-small", workers=2, **SETTINGS)
    twin, job = bench.start(words).end(), bench.start(words)
    job.reach(12)
    os.kill(children_of(job.ranks[0].pid)[0], signal.SIGKILL)
    job.end(1, "a data loader worker was killed")
    job = bench.start(words, job.run)
    job.reach(40)
    for pid in (*children_of(job.ranks[0].pid), job.ranks[0].pid):  # as a scheduler does
        os.kill(pid, signal.SIGTERM)
    job.end(1, "stopped at step")
    assert_like(bench.start(words, job.run).end(), twin)
    return "the run said so; it also saved when all its processes got SIGTERM; the twin's bits"


def nan_volume(bench: Bench) -> str:
    data = shutil.copytree(bench.volumes, bench.new_path("data"))
    image, _, affine = phantoms.phantom(0)
    scan, image = data / "imagesTr" / "case0_0000.nii.gz", image.astype(np.float32)
    words = bench.words("segment-small", data, steps=8)
    image[::2] = np.nan
    phantoms.save(scan, image, affine)
    run = bench.start(words, processes=2).end(0, scan.name)
    assert all(map(torch.all, map(torch.isfinite, weights_of(run).values())))
    phantoms.save(scan, image * np.nan, affine)
    bench.start(words, processes=2).end(2, scan.name)
    return "half NaN: a warning with its name, and finite weights; all NaN: refused by name"
