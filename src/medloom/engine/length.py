"""How many steps a run takes, and how often it validates."""

import math
import time
from itertools import count, pairwise

from medloom.core import ranks
from medloom.core.console import note, warn
from medloom.core.settings import Tree
from medloom.engine.batches import ENDLESS, load_steps, steps_per_epoch
from medloom.engine.loop import MOST_TIME_SAVING
from medloom.engine.method import Method
from medloom.engine.schedules import stage_starts
from medloom.engine.settings import TrainSettings
from medloom.engine.trainer import Trainer

VALIDATIONS = 5
VALIDATION_BATCHES = 100
MOST_TIME_VALIDATING = 0.05
TIME_FOR_TRIAL = 0.025
CLOSING_S = 3.0
"""Opening the logs, drawing the report and leaving Python."""


def fixed_length(method: Method, settings: TrainSettings) -> Tree:
    """The length that `steps` or `epochs` asks for, with no `auto` left."""
    steps = settings.steps or math.ceil(
        (settings.epochs or 0) * steps_per_epoch(method, settings.batch_size)
    )
    return _length(settings, steps, VALIDATIONS, VALIDATION_BATCHES * method.validation_batch)


def timed_length(trainer: Trainer, deadline: float) -> Tree:
    """The length that ends the command at `deadline`, a Unix time. It spoils `learner`."""
    settings, method = trainer.settings, trainer.method
    assert settings.minutes is not None
    budget_s = 60 * settings.minutes
    began = time.perf_counter()
    trainer.begin()
    begin_s = time.perf_counter() - began
    step_s = _time_stages(trainer, TIME_FOR_TRIAL * budget_s)
    round_s = _time_validation(trainer)
    left_s = _agreed(deadline - time.time() - begin_s) - CLOSING_S
    left_s -= 3 * round_s  # the report's pictures

    # The last validation may take twice the share, before it is cut to fewer cases.
    at_once, allowed_s = (
        ranks.world_size() * method.validation_batch,
        MOST_TIME_VALIDATING * budget_s,
    )
    cases = settings.validation_cases
    if cases == "auto":
        affordable = max(1, int(2 * allowed_s / round_s)) * at_once
        cases = min(VALIDATION_BATCHES * method.validation_batch, affordable)
    validation_s = math.ceil(min(cases, method.validation_size) / at_once) * round_s
    validations = max(1, min(VALIDATIONS, int(allowed_s / max(validation_s, 1e-9))))
    if settings.validate_every != "auto":
        step_s, validations = step_s + validation_s / settings.validate_every, 1
    left_s -= (validations + method.closing_validations) * validation_s
    steps = max(1, int(left_s / step_s / (1 + MOST_TIME_SAVING)))
    note(f"A step takes {step_s:.3g} s, so {settings.minutes:g} minutes hold {steps:,} steps.")
    if steps == 1:
        warn("starting up takes most of that time, so the run will overrun. Give it more minutes.")
    return _length(settings, steps, validations, cases)


def _length(settings: TrainSettings, steps: int, validations: int, cases: int) -> Tree:
    chosen = {"validate_every": math.ceil(steps / validations), "validation_cases": cases}
    return {"steps": steps} | {
        key: value if getattr(settings, key) == "auto" else getattr(settings, key)
        for key, value in chosen.items()
    }


def _time_stages(trainer: Trainer, trial_s: float) -> float:
    """The mean step's seconds. Stages may differ in their updates."""
    starts = stage_starts(trainer.method.schedule(trainer.settings.schedule), ENDLESS)
    shares = {start: (end - start) / ENDLESS for start, end in pairwise(starts)}
    return sum(
        share * _time_steps(trainer, start, share * trial_s) for start, share in shares.items()
    )


def _time_steps(trainer: Trainer, first: int, trial_s: float) -> float:
    began = time.perf_counter()
    ends: list[float] = []
    for micro_batches in load_steps(trainer.method, trainer.settings, count(first)):
        trainer.update(micro_batches, first + len(ends), ENDLESS)
        ends.append(_agreed(time.perf_counter() - began))
        if len(ends) >= 3 and ends[-1] - ends[0] > trial_s:
            break
    # The first steps also allocate memory and choose kernels.
    settled = ends[len(ends) // 5 :]
    return (settled[-1] - settled[0]) / (len(settled) - 1)


def _time_validation(trainer: Trainer) -> float:
    """Seconds in which every process validates one batch of cases."""
    at_once = ranks.world_size() * trainer.method.validation_batch
    for rounds in (1, 4):
        began = time.perf_counter()
        cases = len(trainer.validate(rounds * at_once).by_case)
        round_s = _agreed(time.perf_counter() - began) / max(1, math.ceil(cases / at_once))
        if round_s > 1:
            break
    return round_s


def _agreed(seconds: float) -> float:
    """The first process's clock, so that all of them decide alike."""
    return ranks.gather(seconds)[0]
