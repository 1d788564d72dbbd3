"""The training loop."""

import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, closing

import torch

from medloom.core import ranks
from medloom.core.console import note, progress
from medloom.core.errors import RunStopped
from medloom.core.settings import resolved
from medloom.engine.batches import load_steps
from medloom.engine.checkpoints import load_checkpoint, save_checkpoint
from medloom.engine.learner import Learner
from medloom.engine.logs import Logs
from medloom.engine.method import Scores, Validation
from medloom.engine.signals import on_stop_request
from medloom.engine.skips import Skips
from medloom.engine.taken_step import TakenStep
from medloom.io.run_folder import RunFolder

SAVE_EVERY_S = 30
MOST_TIME_SAVING = 0.02


def train(learner: Learner, run: RunFolder, save_model: Callable[[int], None]) -> Validation:
    """Takes the steps that the run still lacks, and returns the last validation.

    The first process calls `save_model` with the step, at each checkpoint.
    """
    settings, steps = learner.settings, learner.settings.steps
    assert steps is not None
    done = _resume(learner, run)
    last: Validation | None = None
    stop = threading.Event()
    with ExitStack() as stack:
        stack.enter_context(on_stop_request(stop.set))
        batches = load_steps(learner.method, settings, range(done, steps))
        advance = stack.enter_context(progress("Training", steps, done, shown=ranks.is_first()))
        recorder = _Recorder(learner, run, done, save_model) if ranks.is_first() else None
        if recorder:
            stack.enter_context(closing(recorder.logs))
        loss, validated, skips = "", "", Skips(settings)
        unread: list[TakenStep] = []
        for step, micro_batches in enumerate(batches, start=done + 1):
            unread.append(learner.take_step(micro_batches, step - 1, steps))
            stopping = step < steps and _any_process(stop.is_set())
            validating = step % resolved(settings.validate_every) == 0 or step == steps
            saving = stopping or step == steps or bool(recorder and recorder.is_due(step))
            if validating or saving or step % learner.hardware.steps_read_together == 0:
                read = [_read(unread.pop(0), skips) for _ in range(len(unread))]
                figures = read[-1][1]
                loss = f"loss {figures['loss']:.3f}"
                if validating:
                    last = learner.validate(resolved(settings.validation_cases))
                    means = last.scores.items()
                    figures |= {f"val_{name}": mean for name, mean in means}
                    validated = next((f", val {name} {mean:.3f}" for name, mean in means), "")
                if recorder:
                    recorder.record(read, saving)
            advance(loss + validated)
            if stopping:
                raise RunStopped(
                    f"stopped at step {step} of {steps}. Run the same command to go on."
                )
    if last is None:  # the run was stopped after its last checkpoint
        if ranks.is_first():
            save_model(steps)
        last = learner.validate(resolved(settings.validation_cases))
    return last


def _read(taken: TakenStep, skips: Skips) -> tuple[TakenStep, Scores]:
    skips.check(taken)
    return taken, taken.figures()


class _Recorder:
    """What the first process writes."""

    def __init__(
        self, learner: Learner, run: RunFolder, done: int, save_model: Callable[[int], None]
    ) -> None:
        self.learner, self.run, self.save_model = learner, run, save_model
        self.logs = Logs(run, done)
        self.save_at = time.monotonic() + SAVE_EVERY_S

    def is_due(self, step: int) -> bool:
        every = self.learner.settings.save_every
        return step % every == 0 if every else time.monotonic() >= self.save_at

    def record(self, read: list[tuple[TakenStep, Scores]], saving: bool) -> None:
        """`read` ends with the learner's latest step."""
        for taken, figures in read:
            self.logs.write(taken.number, taken.unix_time, figures)
        if saving:
            now = time.monotonic()
            self.logs.sync()
            self.save_model(taken.number)
            save_checkpoint(self.run.checkpoints, taken.number, self.learner.state())
            self.save_at = now + max(SAVE_EVERY_S, (time.monotonic() - now) / MOST_TIME_SAVING)


def _resume(learner: Learner, run: RunFolder) -> int:
    checkpoint = load_checkpoint(run.checkpoints)
    if checkpoint is None:
        learner.begin()
        return 0
    learner.restore(checkpoint)
    if ranks.is_first():
        note(f"Going on from step {checkpoint['step']} of {learner.settings.steps}.")
    return checkpoint["step"]


def _any_process(flag: bool) -> bool:
    return bool(ranks.sum_over_ranks(torch.tensor(int(flag))))
