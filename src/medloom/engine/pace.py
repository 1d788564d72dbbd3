"""Where a step stands in the schedule, also in a run whose length changed to keep its time budget.

The schedule is always that of the first length. After a change, the steps that remain pass through
the rest of it faster or more slowly, so no step that was taken is affected.
"""

from bisect import bisect_right

from medloom.engine.method import Method
from medloom.engine.optimizers import stage_of
from medloom.engine.settings import TrainSettings


def schedule_position(settings: TrainSettings, step: int, steps: int) -> tuple[int, int]:
    """Maps step `step` of `steps` to a step of the schedule, and returns that with its length."""
    if not settings.earlier_lengths:
        return step, steps
    start, position, length = 0, 0.0, settings.earlier_lengths[0][1]
    for end, planned in (*settings.earlier_lengths, (steps, steps)):
        if step > start:
            position += (min(step, end) - start) * (length - position) / (planned - start)
        start = end
    return min(int(position), length - 1), length


def stage_at(method: Method, settings: TrainSettings, step: int, steps: int) -> int:
    return stage_of(method.schedule(settings.schedule), *schedule_position(settings, step, steps))


def starts_stage(method: Method, settings: TrainSettings, step: int, steps: int) -> bool:
    before, now = (stage_at(method, settings, n, steps) for n in (max(step - 1, 0), step))
    return step == 0 or before != now


def end_of_stage(method: Method, settings: TrainSettings, stage: int, steps: int) -> int:
    return bisect_right(range(steps), stage, key=lambda n: stage_at(method, settings, n, steps))


def validates_after(settings: TrainSettings, step: int, steps: int) -> bool:
    """`step` counts from 1. A changed length must not add a validation just before the last."""
    every = settings.validate_every
    assert every != "auto"
    is_too_late = bool(settings.earlier_lengths) and 2 * (steps - step) < every
    return step == steps or (step % every == 0 and not is_too_late)
