"""Writing the masks of many scans."""

from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from medloom.commands.open_model import OpenModel
from medloom.commands.prompted_masks import PromptedMasks
from medloom.core.console import progress
from medloom.data.cases import Case, Found, Problem, unique_names
from medloom.data.labels import as_values
from medloom.data.reading import LoadedCase, load_case
from medloom.io.files import UnusableFile
from medloom.io.mask_folder import MaskFolder
from medloom.io.nifti import write_nifti
from medloom.io.spill import SpilledProbabilities
from medloom.io.volume import Array
from medloom.tasks.prompted_masks import THRESHOLD, LabelMap, filled

Volumes = dict[str, float]
"""In mL, by label."""


@dataclass(frozen=True)
class MaskWriter:
    model: OpenModel
    prompted: PromptedMasks | None
    folder: MaskFolder
    separate: bool
    probabilities: bool

    def write_all(self, found: Found, modality: str | None) -> dict[str, Volumes]:
        """Each written case's volumes. What goes wrong joins `found.problems`."""
        named = dict(zip(unique_names(found.cases), found.cases, strict=True))
        self.folder.refuse_to_overwrite(
            named, {path for case in found.cases for path in case.images}
        )
        volumes_ml: dict[str, Volumes] = {}
        write = self._write_prompted if self.prompted else self._write_classes
        try:
            with progress("Predicting", len(named)) as advance:
                for name, case in named.items():
                    try:
                        case = self.model.expecting(case, modality)
                        loaded = load_case(case)
                        found.problems += loaded.warnings
                        self.folder.begin(name)
                        volumes_ml[name] = write(case, loaded, name)
                    except UnusableFile as error:
                        found.problems.append(Problem(error.path, "error", error.reason))
                    advance("")
        finally:
            if volumes_ml:
                self.folder.add_volumes(volumes_ml)
        return volumes_ml

    def _write_classes(self, case: Case, loaded: LoadedCase, name: str) -> Volumes:
        folder, labels = self.folder, self.model.info.labels
        with ExitStack() as stack:
            spilled = None
            if self.probabilities:
                spilled = stack.enter_context(
                    SpilledProbabilities(folder.path, loaded.image.grid.shape)
                )
            classes = self.model.classes(case, loaded, spilled.add if spilled else None)
            for number, label in enumerate(labels.values(), start=1):
                if spilled:
                    _write(folder.probability(name, label), spilled.read(number), loaded)
                if self.separate:
                    _write(folder.separate(name, label), (classes == number).view(np.uint8), loaded)
        _write(folder.label_map(name), as_values(classes, labels), loaded)
        return dict(zip(labels.values(), _volumes(classes, len(labels), loaded), strict=True))

    def _write_prompted(self, case: Case, loaded: LoadedCase, name: str) -> Volumes:
        """Separate masks may overlap, and the volumes are then theirs."""
        assert self.prompted
        labels, numbers, grid = self.prompted.labels, self.prompted.asked(case), loaded.image.grid
        own: Volumes = {}
        if not (self.separate or self.probabilities):
            classes = self.prompted.classes(case, loaded, numbers)
        else:
            label_map = LabelMap(grid.shape)
            results = self.prompted.parts(
                case, loaded, numbers, 0 if self.probabilities else THRESHOLD
            )
            for number, parts in zip(numbers, results, strict=True):
                label, found = labels[number], filled(parts, grid.shape)
                label_map.add(number, ((), found))
                if self.probabilities:
                    _write(self.folder.probability(name, label), found, loaded)
                if self.separate:
                    mask = (found > THRESHOLD).view(np.uint8)
                    _write(self.folder.separate(name, label), mask, loaded)
                    own[label] = float(np.count_nonzero(mask)) * grid.voxel_ml
            classes = label_map.classes
        _write(self.folder.label_map(name), as_values(classes, labels), loaded)
        volumes = _volumes(classes, len(labels), loaded)
        return own or {labels[number]: volumes[number - 1] for number in numbers}


def _write(path: Path, upright: Array, loaded: LoadedCase) -> None:
    write_nifti(path, loaded.as_stored(upright), loaded.scans[0].header)


def _volumes(classes: Array, count: int, loaded: LoadedCase) -> list[float]:
    # By plane: bincount copies its input as 64-bit integers.
    voxels = np.sum([np.bincount(plane.ravel(), minlength=count + 1) for plane in classes], axis=0)
    return (voxels[1:] * loaded.image.grid.voxel_ml).tolist()
