"""The inference path: read, preprocess, predict with each model, and average.

`predict`, `evaluate`, `compare`, `embed`, `medloom.load` and validation all go through it. They
differ in where a case comes from, and in what they do with its output.
"""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from medloom.core import ranks
from medloom.core.console import progress
from medloom.core.errors import UserError
from medloom.core.memory import ReaderPool, refusing_lack_of_memory
from medloom.data.cache import READER_THREADS
from medloom.data.cases import Case, Discovered, Problem
from medloom.data.checks import stop_at_errors
from medloom.data.in_memory import is_batch_of_images
from medloom.data.preprocessing.base import Cached, Input
from medloom.data.preprocessing.registry import discover_for
from medloom.data.reading import blaming_memory_on
from medloom.data.settings import DataSettings
from medloom.inference.background import read_ahead
from medloom.inference.batches import ShrinkingBatches
from medloom.inference.finite import require_finite
from medloom.inference.model import Ensemble, LoadedModel
from medloom.io.files import UnusableFile
from medloom.io.formats.dicom.files import is_dicom
from medloom.io.volume import Array

CASES_PER_EXCHANGE = 1024
"""How many results each process holds before the processes exchange them."""

Model = TypeVar("Model", bound=LoadedModel)
In = TypeVar("In", bound=Input)
Output = TypeVar("Output")
R = TypeVar("R")


@dataclass(frozen=True)
class _Outcome(Generic[R]):
    result: R | Future[R] | None
    problems: list[Problem]
    case: Case | None = None

    @property
    def is_pending(self) -> bool:
        return isinstance(self.result, Future) and not self.result.done()

    def settled(self) -> tuple[R | None, list[Problem]]:
        if not isinstance(self.result, Future):
            return self.result, self.problems
        assert self.case
        try:
            with blaming_memory_on(self.case):
                return self.result.result(), self.problems
        except UnusableFile as error:
            return None, [*self.problems, Problem.of(error)]


class Predictor(ABC, Generic[Model, In, Output]):
    def __init__(self, models: Ensemble[Model], modality: str | None = None) -> None:
        self.models, self.model, self.modality = models, models.first, modality
        self._cached: dict[int, Cached] = {}

    @abstractmethod
    def predict(self, model: Model, inputs: Sequence[In]) -> Sequence[Output]:
        """Returns one model's output for each input. An output may be computed lazily."""

    @abstractmethod
    def average(self, outputs: Sequence[Output]) -> Output:
        """Combines the outputs of several models for one case."""

    def with_modality(self, case: Case) -> Case:
        return self.model.preprocessor.with_modality(case, self.modality)

    def from_cache(self, cached: Sequence[Cached]) -> list[Case]:
        """Returns cases that will be read from a run's cache, and not from their files."""
        self._cached |= {id(entry.checked.case): entry for entry in cached}
        return [entry.checked.case for entry in cached]

    def input_of(self, case: Case) -> In:
        """Returns a case as a network sees it."""
        return next(iter(self._read(case).values()))

    def one(self, case: Case) -> tuple[In, Output]:
        """Predicts one case in this process alone."""
        [result] = self._outputs([self._read(case)])
        return result

    def in_memory(
        self, consume: Callable[[Any, In, Output], R], image: Any, affine: ArrayLike | None
    ) -> R | list[R]:
        """Predicts what a loaded model was given. A 2D model also takes a list of images."""
        preprocessor = self.model.preprocessor
        is_batch = preprocessor.spatial_dims == 2 and is_batch_of_images(image)
        if not (images := list(image) if is_batch else [image]):
            raise UserError("the list holds no image.")
        results, problems, smaller = [], [], ShrinkingBatches(preprocessor.batch_size)
        for batch in self._batches(images):
            loaded = (preprocessor.from_memory(source, self.modality, affine) for source in batch)
            with refusing_lack_of_memory():
                parts = smaller.map(self._outputs, [self._preprocess(*pair) for pair in loaded])
                outputs = chain.from_iterable(part for _, part in parts)
                for source, (preprocessed, output) in zip(batch, outputs, strict=True):
                    results.append(consume(source, preprocessed, output))
                    problems += preprocessed.problems
        stop_at_errors(problems, "")
        return results if is_batch else results[0]

    def each(
        self,
        consume: Callable[[In, Output], R | Future[R]],
        cases: Sequence[Case],
        problems: list[Problem],
        title: str = "",
    ) -> Iterator[tuple[Case, R]]:
        """Yields `consume(input, output)` for each case, in order, in every process.

        The processes divide the cases among them, and `consume` runs where the output is. A case
        that cannot be used is added to `problems` and does not stop the others. If `consume`
        returns a future, the next case is predicted before its result is awaited.
        """
        count = ranks.world_size()
        with closing(self._outcomes(consume, cases[ranks.rank() :: count], title)) as outcomes:
            for start in range(0, len(cases), CASES_PER_EXCHANGE * count):
                chunk = cases[start : start + CASES_PER_EXCHANGE * count]
                gathered = ranks.distribute(lambda local: islice(outcomes, len(local)), chunk)
                for case, (result, new_problems) in zip(chunk, gathered, strict=True):
                    problems += new_problems
                    if result is not None:
                        yield case, result

    def _outcomes(
        self, consume: Callable[[In, Output], R | Future[R]], cases: Sequence[Case], title: str
    ) -> Generator[tuple[R | None, list[Problem]], None, None]:
        def read(case: Case) -> dict[Model, In] | Problem:
            try:
                with blaming_memory_on(case):
                    return self._read(case)
            except UnusableFile as error:
                return Problem.of(error)

        def predict(batch: Sequence[dict[Model, In]]) -> Sequence[tuple[In, Output] | Problem]:
            try:
                with blaming_memory_on(next(iter(batch[0].values())).case):
                    return self._outputs(batch)
            except UnusableFile as error:
                if len(batch) == 1:
                    return [Problem.of(error)]
            return [predict([inputs])[0] for inputs in batch]

        def finish(predicted: tuple[In, Output] | Problem) -> _Outcome[R]:
            if isinstance(predicted, Problem):
                return _Outcome(None, [predicted])
            preprocessed, output = predicted
            try:
                with blaming_memory_on(case := preprocessed.case):
                    return _Outcome(consume(preprocessed, output), preprocessed.problems, case)
            except UnusableFile as error:
                return _Outcome(None, [*preprocessed.problems, Problem.of(error)])

        # This is a separate function so that a batch's memory is freed before the next is read.
        def run(inputs: Sequence[dict[Model, In] | Problem]) -> list[_Outcome[R]]:
            usable = [entry for entry in inputs if isinstance(entry, dict)]
            outputs = iter(predict(usable) if usable else ())
            return [finish(next(outputs) if isinstance(entry, dict) else entry) for entry in inputs]

        with (
            ReaderPool(READER_THREADS) as pool,
            progress(title, len(cases), shown=bool(title)) as advance,
        ):
            batches, waiting = [*self._batches(cases)], deque[_Outcome[R]]()
            loaded: Iterator[list[dict[Model, In] | Problem]] = (
                read_ahead(read, batches, pool)
                if self.has_accelerator
                else ([*(pool.map if len(batch) > 1 else map)(read, batch)] for batch in batches)
            )
            for number, outcome in enumerate(chain.from_iterable(map(run, loaded)), start=1):
                waiting.append(outcome)
                while len(waiting) > (outcome.is_pending and number < len(cases)):
                    advance("")
                    yield waiting.popleft().settled()

    @property
    def has_accelerator(self) -> bool:
        """On a CPU, reading and writing beside the network would only take its cores and memory."""
        return not self.model.weight.is_cpu

    def _batches(self, cases: Sequence[R]) -> Iterator[Sequence[R]]:
        size = self.model.preprocessor.batch_size
        return (cases[start : start + size] for start in range(0, len(cases), size))

    def _read(self, case: Case) -> dict[Model, Any]:
        if cached := self._cached.get(id(case)):
            return {self.model: cached.as_input()}
        case = self.with_modality(case)
        return self._preprocess(case, self.model.preprocessor.load(case))

    def _preprocess(self, case: Case, loaded: object) -> dict[Model, Any]:
        """A file is read once, and each model preprocesses it with its settings."""
        inputs = {}
        for model in self.models.members_for(case):
            reads_alike = model.info.dicom_intensities == self.model.info.dicom_intensities
            is_shared = reads_alike or not any(map(is_dicom, case.images))
            inputs[model] = model.preprocessor(
                case, loaded if is_shared else model.preprocessor.load(case)
            )
        return inputs

    def _outputs(self, batch: Sequence[dict[Model, In]]) -> list[tuple[In, Output]]:
        by_model = {
            model: iter(self.predict(model, [case[model] for case in batch if model in case]))
            for model in self.models.members
        }
        results = []
        for inputs in batch:
            first, *others = inputs.values()
            new_problems = dict.fromkeys(problem for other in others for problem in other.problems)
            first.problems.extend(
                problem for problem in new_problems if problem not in first.problems
            )
            outputs = [next(by_model[model]) for model in inputs]
            results.append((first, self.average(outputs) if others else outputs[0]))
        return results


class Embedder(Predictor[LoadedModel, Input, Array]):
    """Computes the embeddings of any model, whatever its task."""

    def __init__(self, model: LoadedModel, modality: str | None = None) -> None:
        super().__init__(Ensemble([model]), modality)

    def predict(self, model: LoadedModel, inputs: Sequence[Input]) -> list[Array]:
        embeddings = model.embed([preprocessed.array for preprocessed in inputs])
        require_finite(model, embeddings)
        return embeddings

    def average(self, outputs: Sequence[Array]) -> Array:
        return np.mean(outputs, axis=0)

    def embeddings(
        self, cases: Sequence[Case], problems: list[Problem], title: str = ""
    ) -> Iterator[tuple[Case, Array]]:
        return self.each(lambda _, embedding: embedding, cases, problems, title)


def embed_cached(model: LoadedModel, cached: Sequence[Cached], title: str = "") -> Array:
    """Returns the (cases, D) embeddings of a run's cases. Every process must call it."""
    embedder, problems = Embedder(model), list[Problem]()
    rows = [row for _, row in embedder.embeddings(embedder.from_cache(cached), problems, title)]
    stop_at_errors(problems, "Nothing was embedded.")
    return np.array(rows)


def find_inputs(settings: DataSettings, model: LoadedModel) -> Discovered:
    """Lists the scans that the model accepts, each once and without its mask."""
    discovered = discover_for(settings, model.info, str(model))
    # Two lines of SAT's data may ask one scan for different labels.
    cases = {
        (case.scan_key, case.source.data_set and id(case.source)): replace(case, mask=None)
        for case in discovered.cases
    }
    return Discovered([*cases.values()], discovered.problems)
