"""Learning rate and weight decay schedules: stateless functions of the step, counted from 0."""

import math
from bisect import bisect_right
from itertools import accumulate

from medloom.engine.settings import OptimizerSettings, ScheduleSettings


def stage_starts(settings: ScheduleSettings, steps: int) -> list[int]:
    """Returns the first step of each stage, followed by `steps`."""
    lengths = list(accumulate((stage.length for stage in settings.stages), initial=0.0))
    return [round(steps * length / lengths[-1]) for length in lengths]


def stage_of(settings: ScheduleSettings, step: int, steps: int) -> int:
    return bisect_right(stage_starts(settings, steps)[:-1], step) - 1


def lr_factor(settings: ScheduleSettings, step: int, steps: int) -> float:
    """Returns the learning rate as a fraction of its peak."""
    starts, index = stage_starts(settings, steps), stage_of(settings, step, steps)
    stage = settings.stages[index]
    step, steps = step - starts[index], starts[index + 1] - starts[index]

    warmup = round(steps * (settings.warmup if stage.warmup is None else stage.warmup))
    step += settings.counts_from_one
    if step < warmup:
        return stage.peak * (settings.start + (1 - settings.start) * step / warmup)
    last = steps if settings.ends_after_last_step else steps - 1
    if settings.counts_from_one:
        last = steps + (step == steps)
    progress = (step - warmup) / max(last - warmup, 1)
    decay = {
        "cosine": _cosine(progress),
        "polynomial": (1 - progress) ** settings.power,
        "constant": 1,
    }
    return stage.peak * (settings.end + (1 - settings.end) * decay[settings.shape])


def weight_decay(settings: OptimizerSettings, step: int, steps: int) -> float:
    first, last = settings.weight_decay, settings.final_weight_decay
    return first if last is None else last + (first - last) * _cosine(step / max(steps - 1, 1))


def _cosine(progress: float) -> float:
    return (1 + math.cos(math.pi * progress)) / 2
