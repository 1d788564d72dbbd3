"""The training loop."""

import threading
import time
from collections.abc import Callable, Generator
from contextlib import closing

import torch

from medloom.core import ranks
from medloom.core.console import note, progress
from medloom.core.errors import RunStopped
from medloom.core.settings import resolved
from medloom.core.tensors import sum_over_ranks
from medloom.engine.batches import load_steps
from medloom.engine.checkpoints import load_checkpoint, save_checkpoint
from medloom.engine.failures import SkipMonitor
from medloom.engine.launch import on_stop_request
from medloom.engine.logs import Logs, StepResult
from medloom.engine.method import Batch, Validation
from medloom.engine.pace import end_of_stage, stage_at, starts_stage, validates_after
from medloom.engine.trainer import Trainer
from medloom.io.run_folder import RunFolder

SAVE_EVERY_S = 30
MAX_SAVING_FRACTION = 0.02


def train(
    trainer: Trainer,
    run: RunFolder,
    save_model: Callable[[int], None],
    after_step: Callable[[int], None] = lambda step: None,
) -> Validation:
    """Runs the remaining steps, and returns the last validation.

    At each checkpoint, rank 0 calls `save_model` with the step. `after_step` may change the number
    of steps, by replacing the trainer's settings.
    """
    done, stop = _resume(trainer, run), threading.Event()
    with (
        on_stop_request(stop.set),
        closing(_load_stages(trainer, done)) as batches,
        progress("Training", trainer.steps, done) as advance,
        closing(_Recorder(trainer, run, done, save_model)) as recorder,
    ):
        for step, micro_batches in enumerate(batches, start=done + 1):
            result = trainer.take_step(micro_batches, step - 1, steps := trainer.steps)
            stopping = step < steps and _on_any_rank(stop.is_set())
            recorder.add(result, must_save=stopping or step == steps)
            if stopping:
                ranks.wait_for_all()  # a launcher kills the rest once one has ended
                raise RunStopped(
                    f"stopped at step {step} of {steps}. Run the same command to resume."
                )
            after_step(step)
            advance(recorder.status, trainer.steps)
    return recorder.validation or trainer.validate(resolved(trainer.settings.validation_cases))


def _load_stages(trainer: Trainer, done: int) -> Generator[list[Batch], None, None]:
    """Each stage has its own loader, since what it learns from may depend on the stage before.

    A new number of steps needs a new loader too, as it moves the stages.
    """
    method, begun = trainer.method, None
    while begun is None or done < trainer.steps:
        settings, steps = trainer.settings, trainer.steps
        # The report may need the last stage, even if a resumed run has no step left.
        if (stage := stage_at(method, settings, min(done, steps - 1), steps)) != begun:
            is_new = done < steps and starts_stage(method, settings, done, steps)
            with trainer.evaluating():
                method.begin_stage(trainer.network, begun := stage, is_resumed=not is_new)
        remaining = range(done, end_of_stage(method, settings, stage, steps))
        with closing(load_steps(method, settings, remaining)) as loaded:
            for micro_batches in loaded:
                yield micro_batches
                done += 1
                if trainer.settings is not settings:
                    break


class _Recorder:
    """Checks and validates the steps on every rank. Rank 0 also writes logs and checkpoints."""

    def __init__(
        self, trainer: Trainer, run: RunFolder, done: int, save_model: Callable[[int], None]
    ) -> None:
        self.trainer, self.run, self.save_model = trainer, run, save_model
        self.validation: Validation | None = None
        self.status = ""
        self._logs = Logs(run, done, trainer.settings) if ranks.is_first() else None
        self._skips = SkipMonitor(trainer.settings.seed, done)
        self._pending: list[StepResult] = []
        self._save_at = time.monotonic() + SAVE_EVERY_S

    def add(self, latest: StepResult, must_save: bool) -> None:
        settings, step = self.trainer.settings, latest.number
        self._pending.append(latest)
        validating = validates_after(settings, step, self.trainer.steps)
        saving = must_save or self._is_save_due(step)
        if not (validating or saving or step % self.trainer.hardware.metrics_read_interval == 0):
            return
        while self._pending:
            self._skips.check(result := self._pending.pop(0), self.trainer.steps)
            metrics = result.metrics()
            if validating and result is latest:
                self.validation = self.trainer.validate(resolved(settings.validation_cases))
                metrics |= {f"val_{name}": mean for name, mean in self.validation.scores.items()}
            if self._logs:
                self._logs.write(result.number, result.unix_time, metrics)
        means = self.validation.scores.items() if self.validation else ()
        score = next((f", val {name} {mean:.3f}" for name, mean in means), "")
        self.status = f"loss {metrics['loss']:.3f}{score}"
        if saving and self._logs:
            self._save(self._logs, step)

    def _is_save_due(self, step: int) -> bool:
        settings, every = self.trainer.settings, self.trainer.settings.save_every
        is_due = step % every == 0 if every else time.monotonic() >= self._save_at
        return (is_due or settings.keeps_snapshot(step)) and ranks.is_first()

    def _save(self, logs: Logs, step: int) -> None:
        now = time.monotonic()
        logs.sync()
        self.save_model(step)
        save_checkpoint(self.run.checkpoints, step, self.trainer.state())
        self._save_at = now + max(SAVE_EVERY_S, (time.monotonic() - now) / MAX_SAVING_FRACTION)

    def close(self) -> None:
        if self._logs:
            self._logs.close()


def _resume(trainer: Trainer, run: RunFolder) -> int:
    checkpoint = load_checkpoint(run.checkpoints)
    done = checkpoint["step"] if checkpoint else 0
    ranks.require_same(
        done, f"the nodes see different checkpoints in {run.path}. Use a shared folder."
    )
    if checkpoint:
        trainer.restore(checkpoint)
        note(f"Resuming from step {done} of {trainer.settings.steps}.")
    else:
        trainer.begin()
    return done


def _on_any_rank(flag: bool) -> bool:
    return bool(sum_over_ranks(torch.tensor(int(flag))))
