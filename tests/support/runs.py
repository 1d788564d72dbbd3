"""A recipe as the engine sees it, and a run that crashes."""

from contextlib import contextmanager

import pytest

from medloom.engine.trainer import Trainer
from medloom.training.cases import build_training, fit_preprocessor, select_training_cases
from medloom.training.config import configure
from medloom.training.request import Request


def training_of(recipe, data, settings=()):
    sources = [str(own) for own in (data if isinstance(data, list) else [data])]
    given = {"data.sources": sources, "workers": 0} | dict(settings)
    config, base = configure(Request.read(recipe, given))
    return build_training(
        *fit_preprocessor(config, select_training_cases(config, base), base), base
    )


class Crash(Exception):
    pass


@contextmanager
def crashing_at(crash_step):
    """The run within the block must crash, just before that step."""
    take_step = Trainer.take_step

    def crashing(self, batches, step, steps):
        if step == crash_step:
            raise Crash
        return take_step(self, batches, step, steps)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(Crash):
        patch.setattr(Trainer, "take_step", crashing)
        yield
