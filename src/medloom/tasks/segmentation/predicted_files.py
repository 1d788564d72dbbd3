"""Reads the masks that any tool wrote to a folder, for `evaluate --predictions`."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from medloom.data.cases import Case, Source
from medloom.data.checks import CheckedCase, labels_of, nesting_in
from medloom.data.labels import Labels, is_unnamed, label_key, read_label_names
from medloom.data.layouts.masks import with_mask
from medloom.data.masks import read_labels, values_in, values_of
from medloom.data.reading import LoadedCase, blaming_memory_on, load_case, load_mask
from medloom.io.formats.segments import has_segments, segment_names
from medloom.tasks.segmentation.metrics import (
    CaseScores,
    MatchedMasks,
    displayed,
    match_label_map,
    require_common_label,
)
from medloom.tasks.segmentation.pairing import pair_files


class PredictedFiles:
    """Reads each case's mask from a folder that any tool wrote."""

    def __init__(
        self, folder: Path, cases: Sequence[CheckedCase], all_cases: Sequence[Case] = ()
    ) -> None:
        """`all_cases` adds the cases of the other splits, so that their masks are not matched."""
        self.labels = read_label_names(folder)
        true_labels = labels_of(cases)
        # A label map shows only the innermost of nested labels.
        self.nested = {
            label_key(true_labels[outer]): [label_key(true_labels[value]) for value in inner]
            for outer, inner in nesting_in(cases, true_labels).items()
        }
        self.files = pair_files(folder, [checked.case for checked in cases], all_cases)
        self._grids = {checked.case.name: checked.stats.stored_grid for checked in cases}

    @cached_property
    def _all_segment_names(self) -> list[str]:
        files = filter(has_segments, self.files.values())
        return [*dict.fromkeys(name for path in files for name in segment_names(path, True))]

    @staticmethod
    def _binary_labels(case: Case, truth: LoadedCase) -> Labels | None:
        """A binary mask marks the case's only structure, whose number is medloom's own."""
        [name] = (case.source.labels or {}).values()
        unnamed = replace(case, source=Source(case.source.path))
        mask, _ = read_labels(unnamed, truth.scans[0].volume, [])
        assert mask is not None
        return {values[0]: name} if len(values := values_in(mask)) == 1 else None

    def scores(self, case: Case, tolerance_mm: float) -> CaseScores:
        with blaming_memory_on(case):
            return CaseScores.of(self.match(case), tolerance_mm)

    def match(self, truth: Case) -> MatchedMasks:
        grid, true_labels = self._grids[truth.name], truth.source.labels or {}
        loaded = load_mask(truth, grid) if grid else load_case(truth)
        case = with_mask(replace(truth, pieces=None), self.files[truth.name])
        labels, regions = self.labels, None
        if case.structures:
            # A tool may omit a structure that it did not find, which is a miss, not an unknown.
            names = (*segment_names(case.structures[0].path, True), *self._all_segment_names)
            labels = dict(enumerate({label_key(name): name for name in names}.values(), start=1))
        elif labels is None and truth.structures and len(true_labels) == 1:
            labels = self._binary_labels(case, loaded) or true_labels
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
        masks = match_label_map(truth, loaded, mask, labels, nesting)
        return replace(masks, image=lambda: displayed(load_case(replace(truth, mask=None))))
