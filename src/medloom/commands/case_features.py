"""Cases on their way from their files through a model's encoder, in bounded memory."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TypeVar

from medloom.commands.open_model import OpenModel
from medloom.core import ranks
from medloom.core.console import progress
from medloom.data.cache import READER_THREADS
from medloom.data.cases import Case, Problem
from medloom.io.files import UnusableFile
from medloom.io.model_folder import ModelInfo
from medloom.io.volume import Array

IMAGES_READ_AT_ONCE = 64

T = TypeVar("T")


def features_by_case(
    model: OpenModel,
    cases: Sequence[Case],
    problems: list[Problem],
    title: str,
    modality: str | None = None,
) -> Iterator[tuple[Case, Array]]:
    read = partial(model.read_input, modality=modality)
    return results_by_case(model.info, read, model.features, cases, problems, title)


def results_by_case(
    info: ModelInfo,
    read: Callable[[Case, list[Problem]], T],
    compute: Callable[[list[T]], list[Array]],
    cases: Sequence[Case],
    problems: list[Problem],
    title: str,
) -> Iterator[tuple[Case, Array]]:
    """All, in order, in every process. One that cannot be read goes to `problems` instead."""

    def attempt(case: Case) -> tuple[T | None, list[Problem]]:
        own: list[Problem] = []
        try:
            return read(case, own), [*dict.fromkeys(own)]
        except UnusableFile as error:
            return None, [Problem.of(error)]

    def encode(own: Sequence[Case]) -> Iterator[tuple[Array | None, list[Problem]]]:
        inputs = [*pool.map(attempt, own)]
        vectors = iter(compute([values for values, _ in inputs if values is not None]))
        return ((None if values is None else next(vectors), found) for values, found in inputs)

    at_once = ranks.world_size() * (IMAGES_READ_AT_ONCE if info.has_backbone else 1)
    with ThreadPoolExecutor(READER_THREADS) as pool, progress(title, len(cases)) as advance:
        for start in range(0, len(cases), at_once):
            chunk = cases[start : start + at_once]
            for case, (vector, found) in zip(chunk, ranks.distribute(encode, chunk), strict=True):
                problems += found
                advance("")
                if vector is not None:
                    yield case, vector
