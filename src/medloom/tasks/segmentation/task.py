"""Segmentation into a fixed set of labels, by sliding-window inference."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial, reduce
from itertools import chain, combinations
from typing import Any, Self

import numpy as np

from medloom.core.console import warn
from medloom.core.settings import resolved
from medloom.data.cases import Case
from medloom.data.checks import CheckedCase, nesting_in
from medloom.data.grids import interpolated, positions
from medloom.data.labels import Labels, label_key, to_label_values
from medloom.data.masks import with_nested
from medloom.data.preprocessing.base import ScanInput
from medloom.data.training_data import TrainingData
from medloom.inference.model import Ensemble, LoadedModel
from medloom.inference.sliding_window import (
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
from medloom.tasks.segmentation.base import BLEND, MaskTarget, MaskTask
from medloom.tasks.segmentation.metrics import MatchedMasks, match_label_map, require_common_label
from medloom.tasks.segmentation.outputs import MaskFiles, Sizes, class_sizes
from medloom.tasks.tta import FlipTTA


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


class Segmentation(MaskTask[LoadedModel, list[Planes]]):
    """An output holds one stream of logits for each model."""

    model_kind, target = "a segmentation model", LabelMapTarget()
    flags, primary_metric = ("tta", "separate", "format"), MeanDice

    def __init__(self, models: Ensemble[LoadedModel], options: Options) -> None:
        super().__init__(models, options)
        self.labels, self.nesting = self.model.info.labels, self.model.info.nesting

    @classmethod
    def for_scoring(
        cls, models: Ensemble[LoadedModel], options: Options, cases: Sequence[CheckedCase]
    ) -> Self:
        for checked in cases:
            require_common_label(checked.case, models.first.info.labels)
        return cls(models, options)

    def predict(self, model: LoadedModel, inputs: Sequence[ScanInput]) -> list[list[Planes]]:
        network, settings = model.network, model.settings
        assert isinstance(network, Segmenter)
        if self.options.tta:
            axis = model.preprocessor.left_right_axis
            network = FlipTTA(network, [*self.labels.values()], axis, model.info.flipped_axes)
        patch_size = resolved(settings.crop)
        streams = (
            logit_planes(network, scan.volume, scan.original_grid, patch_size, settings.window)
            for scan in inputs
        )
        return [[finite_planes(model, planes)] for planes in streams]

    def average(self, outputs: Sequence[list[Planes]]) -> list[Planes]:
        return [*chain(*outputs)]  # `most_probable` averages them plane by plane

    def label_map(
        self, scan: ScanInput, output: list[Planes], on_probabilities: OnProbabilities | None = None
    ) -> Array:
        with self.model.autocast():
            return most_probable(output, scan.original_grid, on_probabilities)

    def match(self, scan: ScanInput, output: list[Planes]) -> MatchedMasks:
        label_map = to_label_values(self.label_map(scan, output), self.labels)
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

    def save(self, scan: ScanInput, output: list[Planes], files: MaskFiles) -> Sizes:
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
            classes = self.label_map(scan, output, spilled.add if spilled else None)
            for label, parts in indices.items():
                if spilled:
                    files.probability(label, reduce(np.add, map(spilled.read, parts)))
                if self.options.separate:
                    files.separate(label, reduce(np.logical_or, (classes == n for n in parts)))
        files.label_map(classes, self.labels)
        sizes = class_sizes(classes, len(indices), grid)
        return {label: sum(sizes[n] for n in parts) for label, parts in indices.items()}

    @classmethod
    def ensemble_traits(cls, info: ModelInfo) -> dict[str, object]:
        return {"labels": info.labels, "nesting of labels": info.nesting}

    @staticmethod
    def usage(info: ModelInfo, model: str) -> str:
        return f"medloom predict {model} SCAN --out masks"

    @staticmethod
    def describe_output(model: LoadedModel) -> str:
        return f"{BLEND} The largest logit wins: 0 is the background, and `labels` follow in order."
