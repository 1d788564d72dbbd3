"""Tests a full disk, a damaged checkpoint, a killed data loader worker and NaN voxels."""

import os
import shutil
import signal
import subprocess
from contextlib import suppress

import numpy as np
import torch

from soak.jobs import Bench, Unavailable, assert_identical, children_of

from support import phantoms
from support.commands import weights_of

SETTINGS = {"steps": 80, "save_every": 10}
FREE_KB = (0, 8, 40, 90)
"""The space left on the disk varies, so that it runs out in different kinds of file."""


def full_disk(bench: Bench) -> str:
    (disk := bench.new_path("disk")).mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=8m", "tmpfs", str(disk)]
    if (result := subprocess.run(mount, capture_output=True, text=True, check=False)).returncode:
        raise Unavailable(f"no small file system can be mounted: {result.stderr.strip()}")
    try:
        arguments = bench.arguments("segment-small", **SETTINGS)
        reference = bench.start(arguments).end()
        for free_kb in FREE_KB:
            job = bench.start(arguments, disk / "run")
            job.reach(12)
            os.kill(job.ranks[0].pid, signal.SIGSTOP)
            with suppress(OSError):
                (disk / "filler").write_bytes(bytes(shutil.disk_usage(disk).free - 1024 * free_kb))
            os.kill(job.ranks[0].pid, signal.SIGCONT)
            job.end(1, "No space left on device, in")
            (disk / "filler").unlink()
            assert_identical(
                bench.start(arguments, job.run).end(0, "Resuming from step"), reference
            )
            shutil.rmtree(job.run)
    finally:
        subprocess.run(["umount", "--lazy", disk], check=True)
    return f"filled {len(FREE_KB)} times; each run reported it, resumed and matched its reference"


def halved_checkpoint(bench: Bench) -> str:
    arguments = bench.arguments("segment-small", **SETTINGS)
    reference, job = bench.start(arguments, processes=2).end(), bench.start(arguments, processes=2)
    job.reach(25)
    job.kill()
    newest = max((job.run / "checkpoints").glob("step-*"))
    os.truncate(newest, newest.stat().st_size // 2)
    assert_identical(
        bench.start(arguments, job.run, 2).end(0, f"{newest.name} is damaged"), reference
    )
    return "two processes warned, used the previous checkpoint, and matched the reference"


def killed_loader(bench: Bench) -> str:
    arguments = bench.arguments("segment-small", workers=2, **SETTINGS)
    reference, job = bench.start(arguments).end(), bench.start(arguments)
    job.reach(12)
    os.kill(children_of(job.ranks[0].pid)[0], signal.SIGKILL)
    job.end(1, "a data loader worker was killed")
    job = bench.start(arguments, job.run)
    job.reach(40)
    for pid in (*children_of(job.ranks[0].pid), job.ranks[0].pid):  # as a scheduler does
        os.kill(pid, signal.SIGTERM)
    job.end(1, "stopped at step")
    assert_identical(bench.start(arguments, job.run).end(), reference)
    return (
        "the run reported it, saved when all its processes got SIGTERM, and matched its reference"
    )


def nan_volume(bench: Bench) -> str:
    data = shutil.copytree(bench.volumes, bench.new_path("data"))
    image, _, affine = phantoms.phantom(0)
    scan, image = data / "imagesTr" / "case0_0000.nii.gz", image.astype(np.float32)
    arguments = bench.arguments("segment-small", data, steps=8)
    image[::2] = np.nan
    phantoms.save(scan, image, affine)
    run = bench.start(arguments, processes=2).end(0, scan.name)
    assert all(map(torch.all, map(torch.isfinite, weights_of(run).values())))
    phantoms.save(scan, image * np.nan, affine)
    bench.start(arguments, processes=2).end(2, scan.name)
    return "half NaN: a warning with its name, and finite weights; all NaN: refused by name"
