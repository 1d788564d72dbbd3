"""The training loop."""

import threading
import time
from collections import Counter, deque
from collections.abc import Callable
from contextlib import ExitStack, closing

import torch

from medloom.core import ranks
from medloom.core.console import note, progress, warn
from medloom.core.errors import RunStopped, listing
from medloom.core.settings import resolved
from medloom.engine.batches import cases_of_update, load_steps
from medloom.engine.checkpoints import load_checkpoint, save_checkpoint
from medloom.engine.learner import Learner
from medloom.engine.logs import Logs
from medloom.engine.method import Scores, Validation
from medloom.engine.signals import on_stop_request
from medloom.io.run_folder import RunFolder

SAVE_EVERY_S = 30
MOST_TIME_SAVING = 0.02
MOST_SKIPS, AMONG_STEPS = 5, 50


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
        validated, skips = "", _Skips(learner)
        for step, micro_batches in enumerate(batches, start=done + 1):
            figures = learner.update(micro_batches, step - 1, steps)
            skips.check(step)
            if step % resolved(settings.validate_every) == 0 or step == steps:
                last = learner.validate(resolved(settings.validation_cases))
                means = last.scores
                figures |= {f"val_{name}": mean for name, mean in means.items()}
                validated = next((f", val {name} {mean:.3f}" for name, mean in means.items()), "")
            stopping = step < steps and _any_process(stop.is_set(), learner)
            if recorder:
                recorder.record(step, figures, must_save=stopping or step == steps)
            advance(f"loss {figures['loss']:.3f}{validated}")
            if stopping:
                raise RunStopped(
                    f"stopped at step {step} of {steps}. Run the same command to go on."
                )
    if last is None:  # the run was stopped after its last checkpoint
        if ranks.is_first():
            save_model(steps)
        last = learner.validate(resolved(settings.validation_cases))
    return last


class _Recorder:
    """What the first process writes after a step."""

    def __init__(
        self, learner: Learner, run: RunFolder, done: int, save_model: Callable[[int], None]
    ) -> None:
        self.learner, self.run, self.save_model = learner, run, save_model
        self.logs = Logs(run, done)
        self.save_at = time.monotonic() + SAVE_EVERY_S

    def record(self, step: int, figures: Scores, must_save: bool) -> None:
        self.logs.write(step, figures)
        every, now = self.learner.settings.save_every, time.monotonic()
        if must_save or (step % every == 0 if every else now >= self.save_at):
            self.logs.sync()
            self.save_model(step)
            save_checkpoint(self.run.checkpoints, step, self.learner.state())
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


def _any_process(flag: bool, learner: Learner) -> bool:
    if ranks.world_size() == 1:
        return flag
    return bool(ranks.sum_over_ranks(torch.tensor(int(flag), device=learner.hardware.device)))


class _Skips:
    """A loss that is not finite costs its update. Several close together end the run."""

    def __init__(self, learner: Learner) -> None:
        self.learner = learner
        self.latest: deque[tuple[int, list[str]]] = deque(maxlen=MOST_SKIPS)

    def check(self, step: int) -> None:
        if not (skipped := self.learner.skipped):
            return
        settings = self.learner.settings
        names = {
            update.objective.case_name(case): None
            for update in skipped
            for case in cases_of_update(update, settings.seed, step - 1)
        }
        self.latest.append((step, [*names]))
        fault = f"the loss or its gradient is not finite at step {step}"
        repeats = len(self.latest) == MOST_SKIPS and step - self.latest[0][0] < AMONG_STEPS
        if repeats or len(self.latest) == step == settings.steps:  # or no step was sound
            counts = Counter(name for _, own in self.latest for name in own)
            cases = [f"{name} (in {count} of them)" for name, count in counts.most_common()]
            raise RunStopped(
                f"{fault}, as in {len(self.latest) - 1} steps shortly before; the last checkpoint "
                f"is kept. Those steps held\n{listing(cases)}\nCheck those cases, or start a new "
                "run with a lower optimizer.lr, or with --precision fp32."
            )
        if ranks.is_first():
            warn(f"{fault}, so that update is skipped. It held\n{listing([*names])}")
