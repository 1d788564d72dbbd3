"""Where the masks that `evaluate` scores come from: a model, or any tool's files."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from medloom.commands.ensemble import Ensemble
from medloom.commands.mask_prediction import manifest_key
from medloom.core.errors import UserError, counted, listing
from medloom.data.cases import Source
from medloom.data.checks import CheckedCase, labels_of, nesting_in
from medloom.data.labels import Labels, is_unnamed, label_key, read_label_names, to_label_values
from medloom.data.layouts.structures import names_in, with_mask
from medloom.data.layouts.walking import files_under
from medloom.data.masks import read_labels, values_in
from medloom.data.overlaps import Nesting, values_of
from medloom.data.reading import LoadedCase, load_case
from medloom.io import names
from medloom.io.files import pretty_path
from medloom.io.manifest import Manifest
from medloom.io.volume import Array


@dataclass(frozen=True)
class FoundMask:
    loaded: LoadedCase
    mask: Array
    """Upright."""
    labels: Labels
    """The names of its values."""
    also: Nesting = field(default_factory=dict)
    """The other values that belong to each label."""


class FromModel:
    def __init__(self, models: Ensemble) -> None:
        self.models = models

    def __call__(self, checked: CheckedCase) -> FoundMask:
        case = self.models.first.expecting(checked.case)
        loaded, info = load_case(case), self.models.first.info
        mask = to_label_values(self.models.classes(case, loaded), info.labels)
        return FoundMask(loaded, mask, info.labels, info.nesting)


class FromFiles:
    def __init__(self, folder: Path, cases: Sequence[CheckedCase]) -> None:
        self.labels = read_label_names(folder)
        truths = labels_of(cases)
        # A label map shows only the innermost of nested labels.
        self.within = {
            label_key(truths[outer]): [label_key(truths[own]) for own in inner]
            for outer, inner in nesting_in(cases, truths).items()
        }
        is_single_slice = cases[0].case.dimensions == 2
        suffixes = (*names.DICOM, *(names.IMAGES if is_single_slice else names.VOLUMES))
        files = {
            path.with_name(names.stem(path)).relative_to(folder).as_posix(): path
            for path in files_under(folder)
            if names.has_suffix(path, suffixes)
        }
        self.files: dict[str, Path] = {}
        entries = Manifest(folder, "masks", is_valid=True).entries
        for case in (checked.case for checked in cases):
            # Where `predict` recorded the scan, that counts: another may have its plain name.
            entry = entries.get(manifest_key(case))
            if entry and (path := folder / f"{entry.name}{entry.suffix}").is_file():
                self.files[case.name] = path
                continue
            # A name with its folder in it is ambiguous without.
            others = (
                []
                if "/" in case.name
                else [names.stem(path) for path in (case.place, case.mask) if path]
            )
            if name := next((name for name in (case.name, *others) if name in files), None):
                self.files[case.name] = files[name]
        if missing := [
            checked.case.name + (".png" if is_single_slice else ".nii.gz")
            for checked in cases
            if checked.case.name not in self.files
        ]:
            raise UserError(
                f"{pretty_path(folder)} lacks the masks of {counted(len(missing), 'case')}\n"
                f"{listing(missing)}\n"
                "Leaving them out would flatter the scores. "
                "Predict them, or choose another --split."
            )

    def __call__(self, checked: CheckedCase) -> FoundMask:
        loaded = load_case(checked.case)
        case = with_mask(replace(checked.case, pieces=None), self.files[checked.case.name])
        labels, regions = self.labels, None
        if case.structures:
            labels = dict(enumerate(names_in(case.structures[0]), start=1))
        elif labels is None and not is_unnamed(checked.labels):
            labels, regions = checked.labels, case.source.regions
        case = replace(case, source=Source(case.source.path, labels, regions=regions))
        mask, overlaps = read_labels(case, loaded.scans[0].volume, [])
        assert mask is not None
        labels = labels or checked.labels | {value: str(value) for value in values_in(mask)}
        values = {label_key(name): value for value, name in labels.items()}
        also = {
            value: tuple(
                values_of(
                    [value, *(values[own] for own in self.within.get(key, ()) if own in values)],
                    overlaps,
                )
            )
            for key, value in values.items()
        }
        return FoundMask(loaded, mask, labels, also)
