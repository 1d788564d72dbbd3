"""Helpers that build a recipe's training object and make a run crash."""

from contextlib import contextmanager

import pytest

from medloom.engine.trainer import Trainer
from medloom.training.cases import build_training, fit_preprocessor, select_training_cases
from medloom.training.config import configure
from medloom.training.request import Request


def training_of(recipe, data, settings=()):
    sources = [str(source) for source in (data if isinstance(data, list) else [data])]
    overrides = {"data.sources": sources, "workers": 0} | dict(settings)
    config, base = configure(Request.read(recipe, overrides))
    return build_training(
        *fit_preprocessor(config, select_training_cases(config, base), base), base
    )


class Crash(Exception):
    pass


@contextmanager
def crashing_at(crash_step):
    """Crashes the run inside the block just before `crash_step`, and fails if it does not."""
    take_step = Trainer.take_step

    def crashing(self, batches, step, steps):
        if step == crash_step:
            raise Crash
        return take_step(self, batches, step, steps)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(Crash):
        patch.setattr(Trainer, "take_step", crashing)
        yield
