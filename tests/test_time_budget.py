"""`--minutes` holds when the machine's speed changes, and such a run can be repeated exactly."""

import time
from types import SimpleNamespace

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

import medloom
from medloom.engine.deadline import Deadline
from medloom.engine.pace import schedule_position
from medloom.engine.settings import TrainSettings
from medloom.engine.trainer import Trainer

from support.commands import metrics_of, model_bytes
from support.phantoms import TINY
from support.runs import crashing_at


def positions(steps, earlier=()):
    settings = TrainSettings(steps=steps, earlier_lengths=earlier)
    return [schedule_position(settings, step, steps)[0] for step in range(steps)]


def test_the_remaining_steps_share_the_rest_of_the_schedule():
    assert positions(5, [(2, 8)]) == [0, 1, 2, 4, 6]
    assert positions(6, [(2, 4)]) == [0, 1, 2, 2, 3, 3]


@given(st.integers(2, 60), st.lists(st.tuples(st.integers(1, 9), st.integers(1, 40)), max_size=4))
def test_a_new_length_changes_no_step_that_was_taken(steps, changes):
    earlier, step, first = [], 0, steps
    for gap, left in changes:
        if (step := step + gap) >= steps:
            break
        before = positions(steps, earlier)
        earlier.append((step, steps))
        after = positions(steps := step + left, earlier)
        assert after[: step + 1] == before[: step + 1]
        assert after == sorted(after) and after[-1] < first


def test_a_run_that_is_out_of_time_still_finishes_its_schedule(monkeypatch):
    settings = TrainSettings(steps=5000, minutes=10, validate_every=5000)
    trainer = SimpleNamespace(settings=settings, steps=5000, evaluating_s=0, last_validation_s=0)
    trainer.method = SimpleNamespace(schedule=lambda given: given)
    deadline = Deadline(time.time(), 0.125, 0, 0, 0, 0)
    for step in (4000, 4200):
        monkeypatch.setattr(time, "perf_counter", lambda step=step: step * 0.125)
        changes = deadline.changes(trainer, step)
    assert changes["steps"] == 4200 + 48  # 1% of ten minutes, at eight steps a second
    assert positions(changes["steps"], changes["earlier_lengths"])[-1] > 4980


@pytest.mark.parametrize("later_step_s", [20, 5])
def test_a_run_keeps_its_budget_and_is_repeated_exactly(phantoms, tmp_path, later_step_s):
    """The clock is simulated: it moves only with the steps, which take 10 s at first."""
    settings = TINY["segment-small"] | {"data.labelled_patients": 2, "unlabelled": "use"}
    settings |= {"core_minutes": 1, "threads": 1}
    take_step, clock = Trainer.take_step, [started := time.time()]

    def timed_step(trainer, *arguments):
        clock[0] += 10 if clock[0] < started + 200 else later_step_s
        return take_step(trainer, *arguments)

    def ticking():
        clock[0] += 1e-4
        return clock[0]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Trainer, "take_step", timed_step)
        for name in ("time", "perf_counter"):
            patch.setattr(time, name, ticking)
        timed = medloom.train("segment-small", phantoms, tmp_path / "a", minutes=8, set=settings)

    assert clock[0] - started == pytest.approx(8 * 60, rel=0.05)
    saved = yaml.safe_load((config := timed.run / "config.yaml").read_text())
    assert saved["earlier_lengths"] and saved["steps"] == len(metrics_of(timed.run))
    with crashing_at(timed.steps - 2):
        medloom.train(config, out=tmp_path / "b", save_every=5)
    again = medloom.train("segment-small", phantoms, tmp_path / "b", minutes=8, set=settings)
    assert model_bytes(again.run) == model_bytes(timed.run)
