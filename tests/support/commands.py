"""Helpers that run the command line and read its outputs."""

import json
import subprocess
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


def start(*arguments):
    command = [sys.executable, "-m", "medloom", *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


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
