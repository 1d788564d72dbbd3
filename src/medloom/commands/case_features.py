"""Cases on their way from their files through a model's encoder, in bounded memory."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from medloom.commands.open_model import OpenModel
from medloom.commands.prompting import Labeller
from medloom.core.console import progress
from medloom.data.cases import Case, Problem
from medloom.data.survey import READER_THREADS
from medloom.io.files import UnusableFile
from medloom.io.volume import Array

IMAGES_READ_AT_ONCE = 64


def features_by_case(
    model: OpenModel,
    cases: Sequence[Case],
    problems: list[Problem],
    title: str,
    modality: str | None = None,
) -> Iterator[tuple[Case, Array]]:
    """In order. A case that cannot be read goes to `problems`, and does not stop the others."""

    def read(case: Case) -> tuple[Array | None, list[Problem]]:
        own: list[Problem] = []
        try:
            return model.read_input(case, own, modality), own
        except UnusableFile as error:
            return None, [Problem.of(error)]

    at_once = IMAGES_READ_AT_ONCE if model.info.has_backbone else 1
    with ThreadPoolExecutor(READER_THREADS) as pool, progress(title, len(cases)) as advance:
        for start in range(0, len(cases), at_once):
            chunk, usable, inputs = cases[start : start + at_once], [], []
            for case, (values, own) in zip(chunk, pool.map(read, chunk), strict=True):
                problems += own
                if values is not None:
                    usable.append(case)
                    inputs.append(values)
                advance("")
            yield from zip(usable, model.features(inputs), strict=True)


def probabilities_by_case(
    model: OpenModel,
    labeller: Labeller,
    cases: Sequence[Case],
    problems: list[Problem],
    modality: str | None = None,
) -> tuple[list[Case], Array]:
    """The cases that could be read, and their (cases, classes) probabilities."""
    done, rows = [], []
    for case, features in features_by_case(model, cases, problems, "Predicting", modality):
        done.append(case)
        rows.append(labeller.probabilities([features])[0])
    return done, np.reshape(rows, (-1, len(labeller.classes.names)))
