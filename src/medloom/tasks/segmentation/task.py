"""Segmentation into a fixed set of labels, by sliding-window inference."""

import zlib
from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial, reduce
from itertools import chain, combinations
from typing import Any, Self

import numpy as np

from medloom.core.console import warn, warn_about_scores
from medloom.core.settings import Tree, resolved
from medloom.data.cases import Case
from medloom.data.checks import CheckedCase, nesting_in
from medloom.data.grids import interpolated, positions
from medloom.data.labels import Labels, label_key, to_label_values
from medloom.data.masks import with_nested
from medloom.data.preprocessing.base import ScanInput
from medloom.data.training_data import TrainingData
from medloom.inference.model import Ensemble, LoadedModel
from medloom.inference.sliding_window import (
    OnLogits,
    OnProbabilities,
    Planes,
    finite_planes,
    logit_planes,
    most_probable,
)
from medloom.io.files import pretty_path
from medloom.io.model_folder import COLOUR, ModelInfo
from medloom.io.spill import SpilledProbabilities
from medloom.io.volume import Array
from medloom.networks.heads import Segmenter
from medloom.tasks.base import Options, PrimaryMetric
from medloom.tasks.intervals import Estimate, estimate
from medloom.tasks.leaks import fitted_on_message
from medloom.tasks.results import Evaluation
from medloom.tasks.segmentation.base import BLEND, MaskTarget, MaskTask
from medloom.tasks.segmentation.confidence import MaskConfidence
from medloom.tasks.segmentation.metrics import (
    CaseScores,
    MatchedMasks,
    match_label_map,
    require_common_label,
)
from medloom.tasks.segmentation.orientation import Turned, best_turn
from medloom.tasks.segmentation.outputs import MaskFiles, SavedMask, class_sizes
from medloom.tasks.segmentation.postprocessing import (
    has_single_piece_foreground,
    keep_largest,
    keep_largest_foreground,
    not_harmed,
    single_piece_labels,
    with_better_foreground,
)
from medloom.tasks.segmentation.structures import typical_structures
from medloom.tasks.tta import FlipTTA

SEARCH = (
    " medloom also tries the eight rotations by right angles that keep the slices in their plane, "
    "and uses the one in which the network is most confident."
)


class LabelMapTarget(MaskTarget):
    def labels(self, train: Sequence[CheckedCase], all_cases: Sequence[Case]) -> Labels:
        labels = super().labels(train, all_cases)
        _warn_of_overlaps(train, labels)
        return labels

    def summary(self, data: TrainingData[Any], info: ModelInfo) -> dict[str, str]:
        nested = "; ".join(
            f"{info.labels[outer]} holds {', '.join(info.labels[value] for value in inner)}"
            for outer, inner in info.nesting.items()
        )
        return {"labels": ", ".join(info.labels.values())} | ({"nested": nested} if nested else {})


def _warn_of_overlaps(cases: Sequence[CheckedCase], labels: Labels) -> None:
    """Warns if two labels overlap and neither contains the other, which no label map can show."""
    nested = {
        frozenset(label_key(labels[value]) for value in (outer, inner))
        for outer, within in nesting_in(cases, labels).items()
        for inner in within
    }
    for checked in cases:
        for pair in chain(*(combinations(values, 2) for values in checked.stats.label_sets)):
            first, second = (checked.labels[value] for value in pair)
            if {label_key(first), label_key(second)} not in nested:
                path = pretty_path(checked.case.mask or checked.case.images[0])
                return warn(
                    f"in {path}, {first} and {second} overlap in part, and a label map gives such "
                    "voxels to one of them. The masks of sat-small may overlap."
                )


class MeanDice(PrimaryMetric):
    name, title, validation_cases = "dice", "Dice", 1

    def estimate(self, values: Mapping[str, Array]) -> Estimate | None:
        return estimate(np.stack([*values.values()], axis=1), self.patients)


class SegmentationModel(LoadedModel):
    @property
    def input_shape(self) -> tuple[int, ...]:
        return self.settings.window.size or super().input_shape


class Segmentation(MaskTask[LoadedModel, list[Planes]]):
    """An output holds one stream of logits for each model."""

    model_kind, target = "a segmentation model", LabelMapTarget()
    flags, primary_metric, model_class = ("tta", "separate", "format"), MeanDice, SegmentationModel

    def __init__(self, models: Ensemble[LoadedModel], options: Options) -> None:
        super().__init__(models, options)
        self.labels, self.nesting = self.model.info.labels, self.model.info.nesting
        self.single_piece = set(self.labels).intersection(
            *(model.info.single_piece_labels for model in models.members)
        )
        self.single_foreground = all(model.info.single_piece_foreground for model in models.members)
        self._candidates: Collection[int] = ()
        """The labels that a validation scores both with and without postprocessing."""
        self._is_foreground_candidate = False

    @classmethod
    def for_validation(cls, model: LoadedModel, data: TrainingData[Any]) -> Self:
        task = super().for_validation(model, data)
        if model.settings.postprocessing == "auto":
            cases = [*data.train, *data.val]
            task._candidates = single_piece_labels(cases, task.labels)
            task._is_foreground_candidate = has_single_piece_foreground(cases, task.labels)
        return task

    @classmethod
    def for_scoring(
        cls, models: Ensemble[LoadedModel], options: Options, cases: Sequence[CheckedCase]
    ) -> Self:
        for checked in cases:
            require_common_label(checked.case, models.first.info.labels)
        return cls(models, options)

    def predict(self, model: LoadedModel, inputs: Sequence[ScanInput]) -> list[list[Planes]]:
        return [[finite_planes(model, self._logits(model, scan))] for scan in inputs]

    def _logits(self, model: LoadedModel, scan: ScanInput) -> Planes:
        network, settings, turn = model.network, model.settings, None
        assert isinstance(network, Segmenter)
        patch_size, window = resolved(settings.crop), settings.window
        window_size = window.size or patch_size
        if settings.find_orientation:
            slice_axis = settings.preparation.slice_axis
            turn = best_turn(network, scan.array, patch_size, slice_axis, window.batch, window.size)
        if self.options.tta:
            axis = model.preprocessor.left_right_axis
            network = FlipTTA(network, [*self.labels.values()], axis, model.info.flipped_axes)
        if turn is not None:
            network = Turned(network, turn)
            window_size = network.patch_size(window_size)
        yield from logit_planes(network, scan.volume, scan.original_grid, window_size, window)

    def average(self, outputs: Sequence[list[Planes]]) -> list[Planes]:
        return [*chain(*outputs)]  # `most_probable` averages them plane by plane

    def label_map(self, scan: ScanInput, output: list[Planes]) -> Array:
        return self._postprocessed(scan, output)

    def segment(
        self, scan: ScanInput, output: list[Planes], on_probabilities: OnProbabilities | None = None
    ) -> tuple[Array, float]:
        """Returns the `label_map`, and its confidence."""
        confidence = MaskConfidence(scan.original_grid.shape)
        classes = self._postprocessed(scan, output, on_probabilities, confidence.add)
        typical = self.model.info.typical_structures
        always = {label for label in typical if typical[label].is_always_present}
        always -= self.nesting.keys()  # a label that holds others may have no voxels of its own
        expected = [index for index, label in enumerate(self.labels, 1) if label in always]
        return classes, confidence.of(classes, len(self.labels) + 1, expected)

    def _postprocessed(
        self,
        scan: ScanInput,
        output: list[Planes],
        on_probabilities: OnProbabilities | None = None,
        on_logits: OnLogits | None = None,
    ) -> Array:
        with self.model.autocast():
            classes = most_probable(output, scan.original_grid, on_probabilities, on_logits)
        self._postprocess(scan, classes)
        return classes

    def _postprocess(self, scan: ScanInput, classes: Array) -> None:
        if self.single_foreground:
            keep_largest_foreground(classes, scan)
        keep_largest(classes, scan, self.single_piece, self.labels, self.nesting)

    def score(self, preprocessed: ScanInput, output: list[Planes]) -> CaseScores:
        classes, alternative = self.label_map(preprocessed, output), None
        prediction = zlib.compress(classes.data, level=1) if self._cached else b""
        if self._is_foreground_candidate:
            keep_largest_foreground(foreground := classes.copy(), preprocessed)
            alternative = replace(self._score(preprocessed, foreground), prediction=prediction)
        scores = self._score(preprocessed, classes)
        return replace(scores, largest_foreground=alternative, prediction=prediction)

    def _score(self, scan: ScanInput, classes: Array) -> CaseScores:
        """Scores `classes` before and after it postprocesses the candidate labels, in place."""
        scores = CaseScores.of(self._match(scan, classes), self.options.tolerance_mm)
        if not self._candidates:
            return scores
        keep_largest(classes, scan, self._candidates, self.labels, self.nesting)
        postprocessed = CaseScores.of(self._match(scan, classes), self.options.tolerance_mm)
        return replace(scores, postprocessed=postprocessed)

    def fit_postprocessing(
        self, cases: Sequence[Case], scores: Sequence[CaseScores]
    ) -> tuple[Sequence[CaseScores], Tree]:
        scores, foreground = with_better_foreground(scores)
        chosen = not_harmed(scores, {value: self.labels[value] for value in self._candidates})
        fields = {"single_piece_labels": (*chosen,), "single_piece_foreground": foreground}
        scores = [case.postprocessed_for(chosen.values()) for case in scores]
        return scores, fields if chosen or foreground else {}

    @staticmethod
    def describe_postprocessing(info: ModelInfo) -> str:
        names = ", ".join(info.labels[value] for value in info.single_piece_labels)
        steps = filter(None, ["all labels together" * info.single_piece_foreground, names])
        described = ", and then that of ".join(steps)
        return f"keep the largest component of {described}" if described else "none"

    def summarise(
        self, split: str, cases: Sequence[Case], scores: Sequence[CaseScores]
    ) -> Evaluation:
        if fitted_on := sum(case.scan_key in self.models.fitted_on for case in cases):
            warn_about_scores(fitted_on_message(fitted_on, len(cases)))
        return super().summarise(split, cases, scores)

    def match_again(self, case: Case, scores: CaseScores) -> MatchedMasks:
        if not scores.prediction:
            return super().match_again(case, scores)
        scan, stored = self.input_of(case), bytearray(zlib.decompress(scores.prediction))
        classes = np.frombuffer(stored, np.int16).reshape(scan.original_grid.shape)
        self._postprocess(scan, classes)
        return self._match(scan, classes)

    def match(self, scan: ScanInput, output: list[Planes]) -> MatchedMasks:
        return self._match(scan, self.label_map(scan, output))

    def _match(self, scan: ScanInput, classes: Array) -> MatchedMasks:
        label_map = to_label_values(classes, self.labels)
        masks = match_label_map(scan.case, scan.original, label_map, self.labels, self.nesting)
        is_normalised_colour = scan.original.modalities == COLOUR and not scan.original.scans
        return (
            replace(masks, image=partial(self._in_colour, scan)) if is_normalised_colour else masks
        )

    def _in_colour(self, scan: ScanInput) -> Array:
        """Reads a cached image again, since normalising each channel has changed its colours."""
        preprocessor: Any = self.model.preprocessor
        loaded = preprocessor.load(replace(scan.case, mask=None))
        image, grid = loaded.image, preprocessor(scan.case, loaded).volume.grid
        return np.moveaxis(interpolated(image.voxels, positions(grid, image.grid)), 0, -1)

    def save(self, scan: ScanInput, output: list[Planes], files: MaskFiles) -> SavedMask:
        """A label's separate files and its size include the labels that are nested within it."""
        grid, index_of = scan.original_grid, {value: n for n, value in enumerate(self.labels, 1)}
        indices = {
            label: [index_of[inner] for inner in with_nested(value, self.nesting)]
            for value, label in self.labels.items()
        }
        with ExitStack() as stack:
            spilled = None
            if self.options.probabilities:
                spilled = stack.enter_context(SpilledProbabilities(files.folder.path, grid.shape))
            classes, confidence = self.segment(scan, output, spilled.add if spilled else None)
            for label, parts in indices.items():
                if spilled:
                    files.probability(label, reduce(np.add, map(spilled.read, parts)))
                if self.options.separate:
                    files.separate(label, reduce(np.logical_or, (classes == n for n in parts)))
        files.label_map(classes, self.labels)
        sizes = class_sizes(classes, len(indices), grid)
        by_label = {label: sum(sizes[n] for n in parts) for label, parts in indices.items()}
        return SavedMask(classes, by_label, confidence)

    @staticmethod
    def describe_labels(data: TrainingData[Any]) -> Tree:
        return {"typical_structures": typical_structures(data.train, data.labels)}

    @classmethod
    def ensemble_traits(cls, info: ModelInfo) -> dict[str, object]:
        return {"labels": info.labels, "nesting of labels": info.nesting}

    @staticmethod
    def usage(info: ModelInfo, model: str) -> str:
        return f"medloom predict {model} SCAN --out masks"

    @staticmethod
    def describe_output(model: LoadedModel) -> str:
        rule = Segmentation.describe_postprocessing(model.info)
        return (
            f"{BLEND} The largest logit wins: 0 is the background, and `labels` follow in order. "
            f"Postprocessing: {rule}.{SEARCH * bool(model.settings.find_orientation)}"
        )
