"""Tests multi-node training under torchrun and SLURM, on a single machine."""

import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

from soak.jobs import Bench, assert_identical, children_of, free_port, wait_until
from soak.slurm_cluster import temporary_slurm

from support.commands import steps_logged, weights_of

CLUSTER_PAGE = Path(__file__).parents[2] / "docs" / "clusters.md"
SETTINGS = {"steps": 150, "save_every": 20}


def _agents(arguments: list[str], run: Path) -> list[subprocess.Popen[str]]:
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2"]
    launcher += ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    command = ["-m", "medloom", *arguments, "--nodes=2", f"--out={run}"]
    piped = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return [subprocess.Popen([*launcher, f"--node-rank={n}", *command], **piped) for n in (0, 1)]


def _finish(agents: list[subprocess.Popen[str]]) -> None:
    output = "".join(agent.communicate(timeout=300)[0] for agent in agents)
    assert [agent.returncode for agent in agents] == [0, 0], output
    assert output.count("Trained for") == 1, output


def two_nodes(bench: Bench) -> str:
    arguments, run = (
        bench.arguments("hyspark-small", steps=1, precision="fp64"),
        bench.new_path("first"),
    )
    _finish(_agents(arguments, run))
    weights, expected = weights_of(run), weights_of(bench.start(arguments).end())
    error = max((weights[key] - expected[key]).abs().max().item() for key in expected)
    assert error < 1e-9, error

    arguments, run = bench.arguments("hyspark-small", **SETTINGS), bench.new_path("killed")
    survivor, victim = _agents(arguments, run)
    wait_until(lambda: steps_logged(run) > 30, "the nodes' steps")
    for pid in (*children_of(victim.pid), victim.pid):
        os.kill(pid, signal.SIGKILL)
    started = time.monotonic()
    assert "lost contact" in survivor.communicate(timeout=60)[0]
    ended_s = time.monotonic() - started
    victim.communicate()
    _finish(_agents(arguments, run))
    assert_identical(run, bench.start(arguments, processes=2).end())
    return (
        f"the first update matches one process's within {error:.0e}; with one node killed, "
        f"the other exited in {ended_s:.1f} s; the resumed run matched its reference"
    )


def slurm(bench: Bench) -> str:
    script, run, log = (bench.new_path(name) for name in ("script", "slurm-run", "slurm-log"))
    [text] = re.findall(r"#!/bin/bash.*?(?=```)", CLUSTER_PAGE.read_text("utf-8"), re.DOTALL)
    script.write_text(text)
    arguments = bench.arguments("segment-small", steps=400, workers=1)
    with temporary_slurm(bench.new_path("slurm")) as call:
        resources = ["--nodes=1", "--ntasks-per-node=2", f"--output={log}"]
        job = call("sbatch", "--parsable", *resources, script, *arguments[1:], f"--out={run}")
        wait_until(lambda: steps_logged(run) > 20, "the job's steps")
        call("scancel", "--batch", "--signal=USR1", job)  # as SLURM does before the time limit
        wait_until(lambda: not call("squeue", "--noheader") or time.sleep(1), "the job's end", 400)
        state, version = call("scontrol", "show", "job", job), call("sbatch", "--version")
    output = log.read_text()
    assert "JobState=COMPLETED" in state and "Restarts=1" in state, state + output
    [step] = re.findall(r"Resuming from step (\d+)", output)
    assert f"stopped at step {step} " in output, output
    assert_identical(run, bench.start(arguments, processes=2).end())
    return f"{version}: two tasks saved at step {step}, were requeued, and matched the reference"
