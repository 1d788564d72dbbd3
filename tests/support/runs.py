"""A recipe as the engine sees it, without a run folder."""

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
