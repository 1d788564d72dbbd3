"""Keeps a run to its time budget, by changing its number of steps with the machine's speed."""

import time
from dataclasses import dataclass

from medloom.core import ranks
from medloom.core.settings import Tree, resolved
from medloom.engine.pace import stage_at, validates_after
from medloom.engine.trainer import Trainer

CHECK_FRACTION = 0.15
"""The speed is measured again after this fraction of the steps that remain."""
MIN_CHECK_STEPS = 4
TOLERANCE = 0.01
"""The length stays as it is while the run would end within this fraction of its budget."""


@dataclass
class Deadline:
    """The time at which a run must end, and the seconds that the timing trial measured."""

    unix_time: float
    step_s: float
    validation_s: float
    between_stages_s: float
    closing_s: float
    """The work after the last validation."""
    closing_validations: int
    _since: tuple[int, float] | None = None
    """The step and the time from which the speed is being measured."""

    def changes(self, trainer: Trainer, step: int) -> Tree:
        """Returns the new length settings, if the run needs any. Every rank calls it."""
        planned, now = trainer.steps, time.perf_counter() - trainer.evaluating_s
        first, started = self._since = self._since or (step, now)
        if not first + max(MIN_CHECK_STEPS, CHECK_FRACTION * (planned - first)) <= step < planned:
            return {}
        self._since, step_s = (step, now), (now - started) / (step - first)
        steps = ranks.gather(self._affordable_steps(trainer, step, step_s))[0]
        earlier = (*trainer.settings.earlier_lengths, (step, planned))
        return {} if steps == planned else {"steps": steps, "earlier_lengths": earlier}

    def _affordable_steps(self, trainer: Trainer, step: int, step_s: float) -> int:
        settings, planned, slowdown = trainer.settings, trainer.steps, step_s / self.step_s
        validation_s = trainer.last_validation_s or slowdown * self.validation_s
        last = len(trainer.method.schedule(settings.schedule).stages) - 1
        stages_left = last - stage_at(trainer.method, settings, step - 1, planned)
        reserved_s = slowdown * (
            self.closing_s + self.between_stages_s * stages_left / max(last, 1)
        )
        left_s = self.unix_time - time.time() - reserved_s
        tolerated = TOLERANCE * 60 * (settings.minutes or 0) / step_s
        # A run that is out of time still takes a few steps, in which its learning rate decays.
        fewest = max(1, min(planned - step, int(tolerated)))

        def steps_that_fit(steps: int) -> int:
            every = resolved(settings.validate_every)
            later = range((step // every + 1) * every, steps, every)
            count = sum(validates_after(settings, n, steps) for n in later)
            count += 1 + self.closing_validations
            return step + max(fewest, int((left_s - count * validation_s) / step_s))

        steps = steps_that_fit(steps_that_fit(planned))
        return planned if abs(steps - planned) <= tolerated else steps
