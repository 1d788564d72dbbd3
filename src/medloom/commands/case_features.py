"""Cases on their way from their files through a model's encoder, in bounded memory."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from medloom.commands.open_model import OpenModel
from medloom.commands.prompting import Labeller
from medloom.core import ranks
from medloom.core.console import progress
from medloom.data.cache import READER_THREADS
from medloom.data.cases import Case, Problem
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
    """All, in order, in every process. One that cannot be read goes to `problems` instead."""

    def read(case: Case) -> tuple[Array | None, list[Problem]]:
        own: list[Problem] = []
        try:
            return model.read_input(case, own, modality), own
        except UnusableFile as error:
            return None, [Problem.of(error)]

    def encode(own: Sequence[Case]) -> Iterator[tuple[Array | None, list[Problem]]]:
        inputs = [*pool.map(read, own)]
        vectors = iter(model.features([values for values, _ in inputs if values is not None]))
        return ((None if values is None else next(vectors), found) for values, found in inputs)

    at_once = ranks.world_size() * (IMAGES_READ_AT_ONCE if model.info.has_backbone else 1)
    with ThreadPoolExecutor(READER_THREADS) as pool, progress(title, len(cases)) as advance:
        for start in range(0, len(cases), at_once):
            chunk = cases[start : start + at_once]
            for case, (vector, found) in zip(chunk, ranks.shared(encode, chunk), strict=True):
                problems += found
                advance("")
                if vector is not None:
                    yield case, vector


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
