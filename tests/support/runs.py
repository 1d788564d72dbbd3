"""A recipe as the engine sees it, without a run folder."""

from medloom.commands.configuration import Request
from medloom.commands.training_cases import select_cases
from medloom.commands.training_config import configure
from medloom.commands.training_data import fit_to_data


def training_of(recipe, data, settings=()):
    sources = [str(own) for own in (data if isinstance(data, list) else [data])]
    given = {"data.sources": sources, "workers": 0} | dict(settings)
    config, base = configure(Request.read(recipe, given))
    return fit_to_data(config, select_cases(config, base.info if base else None), base)
