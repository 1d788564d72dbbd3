"""Helpers that run the command line and read its outputs."""

import json
import multiprocessing
import os
import sys
from dataclasses import dataclass

import pytest
from safetensors.torch import load_file

from medloom import cli


@dataclass
class Outcome:
    status: int
    out: str
    err: str


def run(capsys, *arguments):
    """Runs the command in this process, which avoids importing torch again."""
    capsys.readouterr()
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit) as exit_info:
        patch.setattr(sys, "argv", ["medloom", *map(str, arguments)])
        cli.main()
    return Outcome(exit_info.value.code or 0, *capsys.readouterr())


class Process:
    """The command in a process of its own, forked from a server that has imported torch."""

    def __init__(self, *arguments):
        forks = multiprocessing.get_context("forkserver")
        forks.set_forkserver_preload(["medloom.training.run", "torch._dynamo", "pytest"])
        self._output, writer = forks.Pipe(duplex=False)
        self._process = forks.Process(target=_main, args=[[*map(str, arguments)], writer])
        self._process.start()
        writer.close()

    @property
    def status(self):
        """None while it runs."""
        return self._process.exitcode

    def send_signal(self, number):
        os.kill(self._process.pid, number)

    def output(self):
        """Waits until the process, and every child of it, has closed stdout and stderr."""
        text = b""
        while True:
            assert self._output.poll(timeout=60), "a process is still running"
            if not (chunk := os.read(self._output.fileno(), 2**16)):
                self._process.join()
                return text.decode()
            text += chunk


def _main(arguments, output):
    for descriptor in (1, 2):
        os.dup2(output.fileno(), descriptor)
    sys.stdout, sys.stderr = os.fdopen(1, "w"), os.fdopen(2, "w")
    sys.argv = ["medloom", *arguments]
    cli.main()


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and path.name != ".lock")
    return {path: path.read_bytes() for path in files}


def weights_of(run_folder):
    return load_file(run_folder / "model" / "model.safetensors")


def model_bytes(run_folder):
    return (run_folder / "model" / "model.safetensors").read_bytes()


def steps_logged(run_folder):
    metrics = run_folder / "metrics.jsonl"
    return metrics.read_bytes().count(b"\n") if metrics.exists() else 0


def metrics_of(run_folder):
    """Returns the logged metrics without their timestamps."""
    lines = map(json.loads, (run_folder / "metrics.jsonl").read_text().splitlines())
    return [{key: value for key, value in line.items() if key != "time"} for line in lines]
