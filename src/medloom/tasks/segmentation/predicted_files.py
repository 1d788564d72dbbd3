"""Scores the masks that any tool wrote to a folder, for `evaluate --predictions`."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from medloom.core.console import map_distributed
from medloom.core.errors import UserError, counted, listing
from medloom.data.cases import Case, Source
from medloom.data.checks import CheckedCase, labels_of, nesting_in
from medloom.data.labels import is_unnamed, label_key, read_label_names
from medloom.data.layouts.masks import structure_names, with_mask
from medloom.data.layouts.paths import files_under
from medloom.data.masks import read_labels, values_in, values_of
from medloom.data.reading import load_case
from medloom.data.settings import DataSettings
from medloom.io import names
from medloom.io.files import pretty_path
from medloom.io.predictions import Manifest
from medloom.tasks.results import Scored
from medloom.tasks.segmentation.base import MaskTarget
from medloom.tasks.segmentation.metrics import (
    CaseScores,
    MatchedMasks,
    match_label_map,
    require_common_label,
)
from medloom.tasks.segmentation.outputs import manifest_key
from medloom.tasks.segmentation.report import mask_figures, mask_table, summarise_masks
from medloom.tasks.targets import select_scored_cases


def evaluate_mask_files(
    folder: Path, settings: DataSettings, split: str | None, tolerance_mm: float
) -> Scored:
    split, checked = select_scored_cases(settings, split, MaskTarget(), None)
    files, cases = PredictedFiles(folder, checked), [entry.case for entry in checked]
    scores = map_distributed(
        "Scoring", lambda case: CaseScores.of(files.match(case), tolerance_mm), cases
    )
    evaluation = summarise_masks(split, cases, scores)
    return Scored(
        evaluation,
        lambda: [mask_table(evaluation, tolerance_mm), *mask_figures(cases, scores, files.match)],
    )


class PredictedFiles:
    """Finds each case's mask in a folder that any tool wrote."""

    def __init__(self, folder: Path, cases: Sequence[CheckedCase]) -> None:
        self.labels = read_label_names(folder)
        true_labels = labels_of(cases)
        # A label map shows only the innermost of nested labels.
        self.nested = {
            label_key(true_labels[outer]): [label_key(true_labels[value]) for value in inner]
            for outer, inner in nesting_in(cases, true_labels).items()
        }
        is_2d = cases[0].case.dimensions == 2
        suffixes = (*names.DICOM, *(names.IMAGES if is_2d else names.VOLUMES))
        files = {
            path.with_name(names.stem(path)).relative_to(folder).as_posix(): path
            for path in files_under(folder)
            if names.has_suffix(path, suffixes)
        }
        self.files: dict[str, Path] = {}
        entries = Manifest(folder, "masks", is_valid=True).entries
        for case in (checked.case for checked in cases):
            # Where `predict` recorded the scan, use that: another scan may have the same name.
            entry = entries.get(manifest_key(case))
            if entry and (path := folder / f"{entry.name}{entry.suffix}").is_file():
                self.files[case.name] = path
                continue
            # A name that includes a folder would be ambiguous without it.
            others = [names.stem(p) for p in (case.place, case.mask) if p and "/" not in case.name]
            if name := next((name for name in (case.name, *others) if name in files), None):
                self.files[case.name] = files[name]
        suffix = ".png" if is_2d else ".nii.gz"
        if missing := [c.case.name + suffix for c in cases if c.case.name not in self.files]:
            raise UserError(
                f"{pretty_path(folder)} lacks the masks of {counted(len(missing), 'case')}\n"
                f"{listing(missing)}\n"
                "Omitting them would inflate the metrics. Predict them, or choose another --split."
            )

    def match(self, truth: Case) -> MatchedMasks:
        loaded, true_labels = load_case(truth), truth.source.labels or {}
        case = with_mask(replace(truth, pieces=None), self.files[truth.name])
        labels, regions = self.labels, None
        if case.structures:
            labels = dict(enumerate(structure_names(case.structures[0]), start=1))
        elif labels is None and not is_unnamed(true_labels):
            labels, regions = true_labels, case.source.regions
        case = replace(case, source=Source(case.source.path, labels, regions=regions))
        mask, overlaps = read_labels(case, loaded.scans[0].volume, [])
        assert mask is not None
        labels = labels or true_labels | {value: str(value) for value in values_in(mask)}
        values = {label_key(name): value for value, name in labels.items()}
        nesting = {}
        for key, value in values.items():
            inner = [values[name] for name in self.nested.get(key, ()) if name in values]
            nesting[value] = tuple(values_of([value, *inner], overlaps))
        require_common_label(truth, labels)
        return match_label_map(truth, loaded, mask, labels, nesting)
