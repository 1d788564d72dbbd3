"""Text-prompted segmentation. Each prompt's mask is independent of the other prompts."""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from medloom.core.console import note, warn
from medloom.core.errors import UserError, listing
from medloom.data.cases import UNKNOWN, Case
from medloom.data.checks import CheckedCase
from medloom.data.labels import label_key
from medloom.data.preprocessing.base import ScanInput
from medloom.data.terms import terms_of
from medloom.data.training_data import TrainingData
from medloom.data.voxel_sets import VoxelSet
from medloom.inference.finite import require_finite
from medloom.inference.model import Ensemble, LoadedModel
from medloom.io.model_folder import ModelInfo
from medloom.io.volume import Array
from medloom.tasks.base import Options
from medloom.tasks.prompted_segmentation.model import (
    AnnotatedTerms,
    PromptedModel,
    TermMaskTarget,
    annotated_terms,
    prompts_for_scoring,
    warn_of_untrained,
)
from medloom.tasks.prompted_segmentation.probabilities import (
    THRESHOLD,
    LabelMap,
    Probabilities,
    PromptedPredictor,
    Region,
    average_regions,
    on_host,
    paste_regions,
    resample_regions,
)
from medloom.tasks.prompts import Prompt
from medloom.tasks.segmentation.base import BLEND, MaskTask
from medloom.tasks.segmentation.metrics import MatchedMasks
from medloom.tasks.segmentation.outputs import MaskFiles, SavedMask, Sizes, class_sizes
from medloom.tasks.tta import average_flipped_mask, other_side

Masks = list[tuple[PromptedModel, ScanInput]]
"""The models that are to segment a case, each with its input. `_regions` runs them on demand."""


class PromptedSegmentation(MaskTask[PromptedModel, Masks]):
    model_kind, model_class = "a text-prompted segmentation model", PromptedModel
    target, flags = TermMaskTarget(), ("prompt", "tta", "separate", "format")

    def __init__(
        self, models: Ensemble[PromptedModel], options: Options, prompts: Sequence[Prompt]
    ) -> None:
        """Each prompt is embedded once, however many scans follow."""
        super().__init__(models, options)
        self.labels = {value: prompt.name for value, prompt in enumerate(prompts, start=1)}
        self.rename = self.model.settings.terms.rename
        self.annotated: AnnotatedTerms = {}
        self.listed_by_data = False
        """Whether each case is prompted only with the labels of its line in SAT's JSON Lines."""
        self._wordings = [[*map(label_key, prompt.texts(["{}"]))] for prompt in prompts]
        self.texts = [*dict.fromkeys(chain(*self._wordings))]
        self._pooled = {model: model.pooled(self.texts) for model in models.members}
        self._pooled_flipped = {
            model: model.pooled([other_side(text) or text for text in self.texts])
            for model in models.members
            if options.tta
        }
        self._guessed_modalities: dict[object, str] = {}
        self._reported: set[str] = set()

    @classmethod
    def for_prediction(
        cls, models: Ensemble[PromptedModel], options: Options, cases: Sequence[Case] = ()
    ) -> Self:
        """The default prompts are the labels that SAT's data lists, or else all trained terms."""
        model, names = models.first, [*models.first.info.labels.values()]
        is_listed = bool(cases and not options.prompt) and all(c.source.data_set for c in cases)
        if is_listed:
            sources = {id(case.source): case.source for case in cases}.values()
            names = [*chain(*(terms_of(source, model.settings.terms.rename) for source in sources))]
        prompts = options.prompt or [*{label_key(name): Prompt(name) for name in names}.values()]
        if not prompts:
            raise UserError(
                f"{model} does not list its terms. Say what to look for, as in "
                '--prompt liver --prompt "left kidney".'
            )
        task = cls(models, options, prompts)
        task.listed_by_data = is_listed
        warn_of_untrained(model, task.texts)
        return task

    @classmethod
    def for_scoring(
        cls, models: Ensemble[PromptedModel], options: Options, cases: Sequence[CheckedCase]
    ) -> Self:
        model = models.first
        annotated = annotated_terms(cases, model.settings.terms.rename)
        task = cls(models, options, prompts_for_scoring(model, options.prompt, cases, annotated))
        task.annotated = annotated
        warn_of_untrained(model, task.texts)
        # A missing modality is inferred as in training, so that the training data can be scored.
        task._guessed_modalities = {c.case.scan_key: c.stats.modalities[0] for c in cases}
        unnamed = Counter(
            task.with_modality(c.case).modalities[0] for c in cases if UNKNOWN in c.case.modalities
        )
        if unnamed and len(model.info.modalities) > 1:
            counts = " and ".join(f"{count} {name}" for name, count in unnamed.items())
            note(f"Scans whose data names no modality are taken as {counts}.")
        return task

    @classmethod
    def for_validation(cls, model: PromptedModel, data: TrainingData[Any]) -> Self:
        task = cls(Ensemble([model]), Options(), [*map(Prompt, model.info.labels.values())])
        cases = (cached.checked for cached in (*data.train, *data.val))
        task.annotated = annotated_terms(cases, task.rename)
        return task

    def with_modality(self, case: Case) -> Case:
        guessed = self._guessed_modalities.get(case.scan_key)
        return self.model.preprocessor.with_modality(case, self.modality, guessed)

    def predict(self, model: PromptedModel, inputs: Sequence[ScanInput]) -> list[Masks]:
        return [[(model, scan)] for scan in inputs]

    def _model_regions(
        self, model: PromptedModel, scan: ScanInput, values: Sequence[int], above: float
    ) -> Iterator[Iterator[Region]]:
        predictor = PromptedPredictor(
            model.network,
            model.window_for(scan),
            model.settings.window,
            partial(require_finite, model),
        )

        def probabilities(voxels: Array, pooled: Tensor) -> Iterator[Probabilities]:
            by_text = [model.queries(pooled, modality) for modality in scan.case.modalities]
            queries = torch.stack([self._label_queries(values, rows) for rows in by_text])
            with model.autocast():
                return predictor.probabilities(voxels, queries)

        maps = probabilities(scan.array, self._pooled[model])
        if self.options.tta:
            axis = model.preprocessor.left_right_axis
            flipped = np.flip(scan.array, axis + 1).copy()
            views = probabilities(flipped, self._pooled_flipped[model])
            restored = (np.flip(on_host(view), axis) for view in views)
            maps = map(average_flipped_mask, map(on_host, maps), restored)
        return (
            resample_regions(volume, scan.volume.grid, scan.original_grid, above) for volume in maps
        )

    def _label_queries(self, values: Sequence[int], queries: Tensor) -> Tensor:
        """Returns each label's mean over the queries of its texts."""
        by_text = dict(zip(self.texts, queries, strict=True))
        wordings = (self._wordings[value - 1] for value in values)
        return torch.stack([torch.stack([by_text[t] for t in texts]).mean(0) for texts in wordings])

    def average(self, outputs: Sequence[Masks]) -> Masks:
        return [*chain(*outputs)]

    def _regions(
        self, output: Masks, values: Sequence[int], above: float
    ) -> Iterator[Iterator[Region]]:
        """Yields, for each label, the regions where its probability may be `above`."""
        if not values:
            return iter(())
        if len(output) == 1:
            return self._model_regions(*output[0], values, above)
        by_model = [self._model_regions(model, scan, values, above=0) for model, scan in output]
        shape = output[0][1].original_grid.shape
        return (average_regions(regions, shape) for regions in zip(*by_model, strict=True))

    def _labels_for(self, scan: ScanInput) -> list[int]:
        """Returns the labels to segment. One trained only on other protocols needs a prompt."""
        labels, is_explicit = self.labels, bool(self.options.prompt) or self.listed_by_data
        if self.listed_by_data:
            listed = terms_of(scan.case.source, self.rename)
            labels = {value: name for value, name in labels.items() if name in listed}
        kind, terms = self.model.unseen_terms(scan)
        unseen = {value: name for value, name in labels.items() if label_key(name) in terms}
        if unseen and kind not in self._reported:
            self._reported.add(kind)
            names = listing([*unseen.values()])
            if is_explicit:
                warn(f"the model never saw these in {kind}; do not trust their masks\n{names}")
            else:
                note(f"The model never saw these in {kind}, so they need --prompt\n{names}")
        return [value for value in labels if is_explicit or value not in unseen]

    def label_map(self, scan: ScanInput, output: Masks) -> Array:
        values, label_map = self._labels_for(scan), LabelMap(scan.original_grid.shape)
        for value, regions in zip(values, self._regions(output, values, THRESHOLD), strict=True):
            for region in regions:
                label_map.add(value, region)
        return label_map.classes

    def match(self, scan: ScanInput, output: Masks) -> MatchedMasks:
        source, shape = scan.case.source, scan.original_grid.shape
        terms = terms_of(source, self.rename)
        terms = {term: terms[term] for term in terms if term in self.annotated[source.key]}
        value_of = {label_key(name): value for value, name in self.labels.items()}
        scored = [term for term in terms if term in value_of]

        def predictions() -> Iterator[tuple[str, Sequence[int], VoxelSet]]:
            masks = self._regions(output, [value_of[term] for term in scored], THRESHOLD)
            for term, regions in zip(scored, masks, strict=True):
                parts = [VoxelSet.of_box(shape, box, values > THRESHOLD) for box, values in regions]
                yield term, terms[term], VoxelSet.union(shape, parts)

        unscored = [] if self.options.prompt else [term for term in terms if term not in scored]
        return MatchedMasks.of(scan.original, predictions(), unscored)

    def save(self, scan: ScanInput, output: Masks, files: MaskFiles) -> SavedMask:
        """Separate masks may overlap, and the reported volumes are then theirs."""
        options, values, grid = self.options, self._labels_for(scan), scan.original_grid
        label_map = LabelMap(grid.shape)
        separate_sizes: Sizes = {}
        masks = self._regions(output, values, 0 if options.probabilities else THRESHOLD)
        for value, regions in zip(values, masks, strict=True):
            if options.separate or options.probabilities:
                label, probability = self.labels[value], paste_regions(regions, grid.shape)
                regions = iter([((), probability)])
                if options.probabilities:
                    files.probability(label, probability)
                if options.separate:
                    files.separate(label, mask := probability > THRESHOLD)
                    separate_sizes[label] = float(np.count_nonzero(mask)) * grid.voxel_ml
            for region in regions:
                label_map.add(value, region)
        files.label_map(classes := label_map.classes, self.labels)
        sizes = class_sizes(classes, len(self.labels), grid)
        by_label = separate_sizes or {self.labels[value]: sizes[value] for value in values}
        return SavedMask(classes, by_label, label_map.confidence())

    @staticmethod
    def usage(info: ModelInfo, model: str) -> str:
        return f"medloom predict {model} SCAN --prompt TERM --modality M --out masks"

    @staticmethod
    def describe_output(model: LoadedModel) -> str:
        return (
            "`prompts` are the rows that `medloom embed MODEL --text TERM --modality M` writes. "
            f"Take the sigmoid. {BLEND} A prompt's mask is where that is above 0.5."
        )
