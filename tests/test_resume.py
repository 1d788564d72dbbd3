"""Repeating a command resumes its run, which ends bit-identical to an uninterrupted one."""

import errno
import os
import random
import shutil
import signal
import time
from contextlib import nullcontext

import pytest
import torch
import yaml
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import medloom
from medloom.engine.checkpoints import load_checkpoint, save_checkpoint
from medloom.io.run_folder import RunFolder

from support.commands import Process, contents, metrics_of, model_bytes, steps_logged, weights_of
from support.phantoms import TINY, flags, phantom, save, write_data_set
from support.runs import crashing_at

STEPS = 30


def wait_until(condition, process):
    deadline = time.monotonic() + 300
    while not condition():
        assert process.status is None, process.output()
        assert time.monotonic() < deadline
        time.sleep(0.002)


def command(recipe, data, out, settings):
    return ("train", recipe, "--data", data, "--out", out, *flags(settings))


def test_a_killed_run_resumes_bit_for_bit(phantoms, tmp_path):
    """`make soak` does this to every recipe, also in two processes."""
    recipe = "segment-small"
    settings = TINY[recipe] | {"steps": STEPS, "save_every": 2, "validate_every": 7}
    reference = medloom.train(recipe, phantoms, tmp_path / "twin", set=settings).run
    run = tmp_path / "killed"
    kill_conditions = [
        run.exists,
        lambda: any((run / "checkpoints").glob(".partial-*")) or steps_logged(run) >= 20,
        lambda: steps_logged(run) >= STEPS,  # during the last save or the report
    ]
    rng = random.Random(0)

    for condition in kill_conditions:
        process = Process(*command(recipe, phantoms, run, settings))
        wait_until(condition, process)
        time.sleep(rng.uniform(0, 0.004))
        process.send_signal(signal.SIGKILL)
        process.output()
    assert not (run / "report.html").exists()
    medloom.train(recipe, phantoms, run, set=settings)

    assert model_bytes(run) == model_bytes(reference)
    assert metrics_of(run) == metrics_of(reference)
    assert [line["step"] for line in metrics_of(run)] == list(range(1, STEPS + 1))
    assert not list(run.rglob(".partial-*"))


@pytest.mark.slow
def test_no_process_outlives_a_killed_parent_and_the_run_resumes_on_one_device(phantoms, tmp_path):
    settings = TINY["hyspark-small"] | {"steps": STEPS, "save_every": 2, "precision": "fp64"}
    settings |= {"batch_size": 2, "validate_every": STEPS, "validation_cases": 1}
    run = tmp_path / "killed"
    process = Process(*command("hyspark-small", phantoms, run, settings), "--devices=2")
    wait_until(lambda: steps_logged(run) >= 5, process)
    process.send_signal(signal.SIGKILL)
    process.output()  # returns only when every child has closed the pipe
    assert steps_logged(run) < STEPS

    for folder in (run, tmp_path / "twin"):
        medloom.train("hyspark-small", phantoms, folder, set=settings)
    torch.testing.assert_close(weights_of(run), weights_of(tmp_path / "twin"), rtol=0, atol=1e-7)


@pytest.mark.parametrize(
    ("recipe", "overrides"),
    [("byol", {}), ("simsiam-small", {"workers": 2}), ("classify-small", {"freeze": "encoder"})],
)
def test_a_2d_run_stopped_mid_epoch_resumes_bit_for_bit(pictures, tmp_path, recipe, overrides):
    settings = TINY[recipe] | {"steps": 8, "save_every": 2, "validate_every": 3} | overrides
    reference = medloom.train(
        recipe, pictures, tmp_path / "twin", set=settings | {"workers": 0}
    ).run

    with crashing_at(5):
        medloom.train(recipe, pictures, tmp_path / "run", set=settings)
    run = medloom.train(recipe, pictures, tmp_path / "run", set=settings).run

    assert model_bytes(run) == model_bytes(reference)
    assert metrics_of(run) == metrics_of(reference)


@pytest.mark.parametrize(
    ("devices", "signal_number"),
    [
        (1, signal.SIGINT),
        (1, signal.SIGUSR1),
        pytest.param(2, signal.SIGUSR1, marks=pytest.mark.slow),
    ],
)
def test_a_signal_saves_a_checkpoint_and_a_model(phantoms, tmp_path, devices, signal_number):
    settings = TINY["segment-small"] | {"steps": 10**6, "devices": devices}
    process = Process(*command("segment-small", phantoms, tmp_path, settings))
    wait_until(lambda: steps_logged(tmp_path) >= 3, process)

    process.send_signal(signal_number)

    assert "Run the same command to resume" in process.output()
    assert process.status == 1
    [checkpoint] = (tmp_path / "checkpoints").iterdir()
    assert torch.load(checkpoint)["step"] == steps_logged(tmp_path)
    assert not medloom.load(tmp_path).training


@pytest.fixture
def train(phantoms, tmp_path):
    """Returns a function that trains 12 steps into a named folder, or crashes at `crash_at`."""

    def train(name, crash_at=None, data=phantoms, **changes):
        settings = (
            TINY["segment-small"] | {"steps": 12, "save_every": 5, "validation_cases": 1} | changes
        )
        with nullcontext() if crash_at is None else crashing_at(crash_at):
            medloom.train("segment-small", data, tmp_path / name, set=settings)
        return tmp_path / name

    return train


def test_speed_settings_may_change_on_resume(train):
    train("run", crash_at=7)
    assert model_bytes(train("run", workers=2, save_every=1)) == model_bytes(train("twin"))


def test_the_thread_count_is_kept_on_resume(train):
    train("run", crash_at=7, threads=2)
    assert model_bytes(train("run")) == model_bytes(train("twin", threads=2))
    assert torch.get_num_threads() == 1


def test_a_damaged_checkpoint_falls_back_to_the_previous_one(train, capsys):
    newest = max((train("run", crash_at=11) / "checkpoints").iterdir())
    newest.write_bytes(newest.read_bytes()[: newest.stat().st_size // 2])

    run, reference = train("run"), train("twin")

    assert "step-000000010.pt is damaged" in capsys.readouterr().err
    assert (model_bytes(run), metrics_of(run)) == (model_bytes(reference), metrics_of(reference))
    assert len(list((run / "checkpoints").iterdir())) == 2


@pytest.mark.parametrize("content", [[1], {"format_version": 1}, {}])
def test_a_torch_file_with_other_content_counts_as_a_damaged_checkpoint(tmp_path, content):
    valid = dict.fromkeys(("network", "optimizer", "scaler"), torch.ones(1))
    save_checkpoint(tmp_path, 1, valid)
    torch.save(content, tmp_path / "step-000000002.pt")
    assert load_checkpoint(tmp_path)["step"] == 1


def test_a_checkpoint_that_would_run_code_is_refused(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "sprung"),)

    save_checkpoint(tmp_path, 1, dict.fromkeys(("network", "optimizer", "scaler")))
    save_checkpoint(tmp_path, 2, {"network": Trap()})
    with pytest.raises(medloom.UserError, match="would run code"):
        load_checkpoint(tmp_path)
    assert not (tmp_path / "sprung").exists()


def test_tensorboard_logs_each_step_once_after_a_resume(train):
    train("run", crash_at=8)
    run = train("run")
    events = EventAccumulator(str(run / "tensorboard")).Reload().Scalars("loss")
    assert [event.step for event in events] == [*range(1, 13)]
    assert [event.value for event in events] == pytest.approx(
        [line["loss"] for line in metrics_of(run)]
    )


def test_a_full_disk_leaves_the_last_good_checkpoint(train, monkeypatch):
    def fill_the_disk(state, file):
        file.write(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    run = train("run", crash_at=7)
    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(torch, "save", fill_the_disk)
        train("run")

    assert [path.name for path in (run / "checkpoints").iterdir()] == ["step-000000005.pt"]
    assert model_bytes(train("run")) == model_bytes(train("twin"))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"steps": 13}, "steps: 12 in the run, 13 now"),
        ({"optimizer.lr": 0.5}, "optimizer.lr: .* in the run, 0.5 now"),
        ({"crop": "auto"}, r"crop: \[16, 16, 8\] in the run"),
        ({"steps": None, "minutes": 1}, "minutes: not set in the run, 1.0 now"),
        ({"steps": None, "epochs": 1}, "steps: 12 in the run, 4 now"),
        ({"precision": "fp64"}, "precision: fp32 in the run"),
    ],
)
def test_changed_settings_are_refused_and_the_difference_is_shown(train, change, message):
    before = contents(run := train("run", crash_at=6))
    with pytest.raises(medloom.UserError, match=message):
        train("run", **change)
    assert contents(run) == before


def test_data_may_move_but_not_change(train, phantoms, tmp_path):
    train("run", crash_at=6)
    moved = shutil.copytree(phantoms, tmp_path / "moved")
    train("run", crash_at=7, data=moved)

    image, _, affine = phantom(0)
    save(moved / "imagesTr" / "case0_0000.nii.gz", image + 1, affine)
    for file in moved.glob("*/case1[_.]*"):
        file.unlink()
    with pytest.raises(medloom.UserError, match=r"data.*\n  case0 has changed\n  case1 is gone\n"):
        train("run", data=moved)


def test_a_finished_run_is_not_modified(train, capsys):
    before = contents(run := train("run"))
    train("run")
    assert "already finished" in capsys.readouterr().err
    assert contents(run) == before


def test_a_run_in_progress_cannot_be_started_again(train, tmp_path, monkeypatch):
    monkeypatch.setattr("medloom.io.run_folder._LOCK_WAIT_S", 0)
    with RunFolder(tmp_path / "run").locked(), pytest.raises(medloom.UserError, match="in use"):
        train("run")


def test_a_time_budget_resolves_to_a_step_count_that_reproduces_the_run(tmp_path):
    data = write_data_set(tmp_path / "data", train=3, val=1)
    settings = TINY["hyspark-small"]
    timed = medloom.train("hyspark-small", data, tmp_path / "timed", minutes=0.1, set=settings)
    assert yaml.safe_load((timed.run / "config.yaml").read_text())["steps"] == timed.steps

    timed.report.unlink()  # as if it had been stopped at the very end
    assert (
        medloom.train("hyspark-small", data, timed.run, minutes=0.1, set=settings).steps
        == timed.steps
    )
    assert medloom.train(timed.run / "config.yaml").run == timed.run
    # The steps that measured the speed do not affect the weights.
    again = medloom.train(timed.run / "config.yaml", out=tmp_path / "again")
    assert model_bytes(again.run) == model_bytes(timed.run)
