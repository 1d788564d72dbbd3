"""Where the masks that `evaluate` scores come from: a model, or any tool's files."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from medloom.commands.open_model import OpenModel
from medloom.core.errors import UserError, counted, listing
from medloom.data.cases import Source
from medloom.data.labels import Labels, as_values, is_unnamed, read_label_names
from medloom.data.layouts.folder import nifti_files
from medloom.data.reading import LoadedCase, load_case, read_mask, values_in
from medloom.data.survey import CheckedCase
from medloom.io import nifti
from medloom.io.files import shown
from medloom.io.volume import Array


@dataclass(frozen=True)
class FoundMask:
    loaded: LoadedCase
    mask: Array
    """Upright."""
    labels: Labels
    """The names of its values."""


class FromModel:
    def __init__(self, model: OpenModel) -> None:
        self.model = model

    def __call__(self, checked: CheckedCase) -> FoundMask:
        case = self.model.expecting(checked.case)
        loaded = load_case(case)
        labels = self.model.info.labels
        return FoundMask(loaded, as_values(self.model.classes(case, loaded), labels), labels)


class FromFiles:
    def __init__(self, folder: Path, cases: Sequence[CheckedCase]) -> None:
        self.labels = read_label_names(folder)
        files = {
            path.with_name(nifti.stem(path)).relative_to(folder).as_posix(): path
            for path in nifti_files(folder)
        }
        self.files: dict[str, Path] = {}
        for case in (checked.case for checked in cases):
            # A name with its folder in it is ambiguous without.
            others = (
                []
                if "/" in case.name
                else [nifti.stem(path) for path in (case.images[0], case.mask) if path]
            )
            if name := next((name for name in (case.name, *others) if name in files), None):
                self.files[case.name] = files[name]
        if missing := [
            f"{checked.case.name}.nii.gz"
            for checked in cases
            if checked.case.name not in self.files
        ]:
            raise UserError(
                f"{shown(folder)} lacks the masks of {counted(len(missing), 'case')}\n"
                f"{listing(missing)}\n"
                "Leaving them out would flatter the scores. "
                "Predict them, or choose another --split."
            )

    def __call__(self, checked: CheckedCase) -> FoundMask:
        loaded = load_case(checked.case)
        labels = self.labels or (None if is_unnamed(checked.labels) else checked.labels)
        source = Source(checked.case.source.path, labels)
        mask = read_mask(
            self.files[checked.case.name], loaded.scans[0].volume, source, checked.case.orientation
        )
        return FoundMask(
            loaded,
            mask,
            labels or checked.labels | {value: str(value) for value in values_in(mask)},
        )
