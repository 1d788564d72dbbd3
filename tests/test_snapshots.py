"""A run keeps models along the way, and records the code that made it."""

import shutil
import subprocess

import pytest

import medloom
from medloom.training.versions import git_commit

from support.commands import model_bytes
from support.phantoms import TINY
from support.runs import crashing_at


def test_a_snapshot_is_the_model_of_its_step_and_can_be_compared(pictures, tmp_path):
    settings = TINY["byol"] | {"schedule.shape": "constant", "schedule.warmup": 0}

    def train(name, steps, **options):
        return medloom.train(
            "byol", pictures, tmp_path / name, steps=steps, set=settings, **options
        )

    with crashing_at(3):
        train("long", 5, keep_every=2)
    snapshots = sorted((train("long", 5).run / "snapshots").iterdir())

    assert [path.name for path in snapshots] == ["step-000002", "step-000004"]
    assert (snapshots[1] / "model.safetensors").read_bytes() == model_bytes(train("short", 4).run)
    compared = str(
        medloom.compare(snapshots, pictures, tmp_path / "compared", fractions=1, seeds=1)
    )
    assert all(path.name in compared for path in snapshots) and "stopped early" not in compared


@pytest.mark.skipif(not shutil.which("git"), reason="git is not installed")
def test_the_commit_of_a_clone_is_recorded_and_marked_if_it_has_changes(tmp_path):
    def git(*words):
        options = ["-c", "user.name=a", "-c", "user.email=a@example.org", "-c", "commit.gpgsign=0"]
        return subprocess.check_output(["git", *options, *words], cwd=tmp_path, text=True).strip()

    (source := tmp_path / "src/medloom/a.py").parent.mkdir(parents=True)
    source.touch()
    assert git_commit(tmp_path) is None
    for words in (["init"], ["add", "."], ["commit", "-m", "a"], ["tag", "-am", "v1", "v1"]):
        git(*words)
    assert git_commit(tmp_path) == git("rev-parse", "HEAD")
    source.write_text("changed")
    assert git_commit(tmp_path) == git("rev-parse", "HEAD") + "-dirty"
