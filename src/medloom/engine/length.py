"""Decides how many steps a run takes, and how often it validates."""

import math
import time
from itertools import count, pairwise

from medloom.core import ranks
from medloom.core.console import note, warn
from medloom.core.settings import Tree
from medloom.engine.batches import UNKNOWN_STEPS, load_steps, steps_per_epoch
from medloom.engine.deadline import Deadline
from medloom.engine.loop import MAX_SAVING_FRACTION
from medloom.engine.method import Method
from medloom.engine.optimizers import stage_starts
from medloom.engine.settings import TrainSettings
from medloom.engine.trainer import Trainer

VALIDATIONS = 5
VALIDATION_BATCHES = 100
MAX_VALIDATION_FRACTION = 0.05
TRIAL_FRACTION = 0.025
OVERHEAD_S = 3.0
"""The time reserved for opening the logs, drawing the report and exiting Python."""


def fixed_length(method: Method, settings: TrainSettings) -> Tree:
    """Returns the length settings that `steps` or `epochs` implies, with every `auto` resolved."""
    steps = settings.steps or math.ceil(
        (settings.epochs or 0) * steps_per_epoch(method, settings.batch_size)
    )
    cases = VALIDATION_BATCHES * method.validation_batch
    return _length_settings(settings, steps, VALIDATIONS, cases)


def timed_length(trainer: Trainer, deadline: float) -> tuple[Tree, Deadline]:
    """Returns the length settings that end the command at `deadline`, and a way to keep to that.

    The timing trial changes the weights of `trainer`, so it must not be used for training.
    """
    settings, method = trainer.settings, trainer.method
    assert settings.minutes is not None
    budget_s = 60 * settings.minutes
    started = time.perf_counter()
    trainer.begin()
    begin_s = time.perf_counter() - started
    step_s = _time_stages(trainer, TRIAL_FRACTION * budget_s)
    round_s = _time_validation(trainer)
    with trainer.evaluating():
        between_s = method.seconds_between_stages(trainer.network)
    closing_s = OVERHEAD_S + method.closing_batches * round_s
    remaining_s = _rank_zero_time(deadline - time.time() - begin_s - between_s) - closing_s

    # The last validation may take twice the allowed time before its number of cases is reduced.
    cases_per_round = ranks.world_size() * method.validation_batch
    allowed_s = MAX_VALIDATION_FRACTION * budget_s
    cases = settings.validation_cases
    if cases == "auto":
        affordable = max(1, int(2 * allowed_s / round_s)) * cases_per_round
        cases = min(VALIDATION_BATCHES * method.validation_batch, affordable)
    validation_s = math.ceil(min(cases, method.validation_size) / cases_per_round) * round_s
    validations = max(1, min(VALIDATIONS, int(allowed_s / max(validation_s, 1e-9))))
    times = Deadline(
        deadline, step_s, validation_s, between_s, closing_s, method.closing_validations
    )
    if settings.validate_every != "auto":
        step_s, validations = step_s + validation_s / settings.validate_every, 1
    remaining_s -= (validations + method.closing_validations) * validation_s
    steps = max(1, int(remaining_s / step_s / (1 + MAX_SAVING_FRACTION)))
    note(
        f"A step takes {step_s:.3g} s, so {settings.minutes:g} minutes allow about {steps:,} steps."
    )
    if steps == 1:
        warn("starting up takes most of that time, so the run will overrun. Increase --minutes.")
    return _length_settings(settings, steps, validations, cases), times


def _length_settings(settings: TrainSettings, steps: int, validations: int, cases: int) -> Tree:
    chosen = {"validate_every": math.ceil(steps / validations), "validation_cases": cases}
    return {"steps": steps} | {
        key: value if getattr(settings, key) == "auto" else getattr(settings, key)
        for key, value in chosen.items()
    }


def _time_stages(trainer: Trainer, trial_s: float) -> float:
    """Returns the mean time of a step in seconds, over stages whose updates may differ."""
    starts = stage_starts(trainer.method.schedule(trainer.settings.schedule), UNKNOWN_STEPS)
    fractions = {start: (end - start) / UNKNOWN_STEPS for start, end in pairwise(starts)}
    return sum(
        fraction * _time_steps(trainer, start, fraction * trial_s)
        for start, fraction in fractions.items()
    )


def _time_steps(trainer: Trainer, first: int, trial_s: float) -> float:
    started = time.perf_counter()
    ends: list[float] = []
    for micro_batches in load_steps(trainer.method, trainer.settings, count(first)):
        trainer.update(micro_batches, first + len(ends), UNKNOWN_STEPS)
        ends.append(_rank_zero_time(time.perf_counter() - started))
        if len(ends) >= 3 and ends[-1] - ends[0] > trial_s:
            break
    # The first steps also allocate memory and choose kernels.
    steady = ends[len(ends) // 5 :]
    return (steady[-1] - steady[0]) / (len(steady) - 1)


def _time_validation(trainer: Trainer) -> float:
    """Returns the seconds that it takes every rank to validate one batch of cases."""
    cases_per_round = ranks.world_size() * trainer.method.validation_batch
    for rounds in (1, 4):
        started = time.perf_counter()
        cases = len(trainer.validate(rounds * cases_per_round).by_case)
        elapsed_s = _rank_zero_time(time.perf_counter() - started)
        round_s = elapsed_s / max(1, math.ceil(cases / cases_per_round))
        if round_s > 1:
            break
    return round_s


def _rank_zero_time(seconds: float) -> float:
    """Returns the time that rank 0 measured, so that all ranks make the same decision."""
    return ranks.gather(seconds)[0]
