"""Writing the masks of many scans."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import reduce

import numpy as np

from medloom.commands.ensemble import Ensemble
from medloom.commands.mask_files import MaskFiles, check_source
from medloom.commands.prompted_masks import PromptedMasks
from medloom.core import ranks
from medloom.core.console import map_distributed, note
from medloom.core.errors import listing
from medloom.data.cache import file_states
from medloom.data.cases import Case, Discovered, Problem, unique_names
from medloom.data.overlaps import with_nested
from medloom.data.reading import load_case
from medloom.io.files import UnusableFile, pretty_path
from medloom.io.manifest import ManifestEntry, digest_of
from medloom.io.mask_folder import MaskFolder
from medloom.io.spill import SpilledProbabilities
from medloom.io.volume import Array, Grid
from medloom.tasks.prompted_masks import THRESHOLD, LabelMap, filled

Sizes = dict[str, float]
"""By label: in mL, or for a 2D image in pixels."""


@dataclass(frozen=True)
class _Outcome:
    sizes: Sizes | None
    problems: list[Problem]
    was_there: bool = False


@dataclass
class MaskWriter:
    models: Ensemble
    prompted: PromptedMasks | None
    folder: MaskFolder
    separate: bool
    probabilities: bool
    request: str
    """A digest of all that decides the masks, but for the scans."""
    kept: int = field(default=0, init=False)
    """The cases that an earlier call had finished."""

    def write_all(self, found: Discovered, modality: str | None) -> dict[str, Sizes]:
        """Of each case that is now there. What goes wrong joins `found.problems`."""
        named = dict(zip(self._names(found.cases), found.cases, strict=True))
        self.folder.refuse_to_overwrite(
            named, {path for case in found.cases for path in case.images}
        )
        if ranks.world_size() > 1:
            ranks.wait_for_all()  # all have seen the folder as it was
            self.folder.claim(writes=ranks.is_first())
            ranks.wait_for_all()
        outcomes: dict[str, _Outcome] = {}

        def attempt(name: str) -> _Outcome:
            outcomes[name] = self._attempt(name, named[name], modality)
            return outcomes[name]

        try:
            outcomes = dict(
                zip(named, map_distributed("Predicting", attempt, [*named]), strict=True)
            )
        finally:  # also for those before a Ctrl-C
            sizes = {name: own.sizes for name, own in outcomes.items() if own.sizes is not None}
            if sizes and ranks.is_first():
                self.folder.add_sizes(
                    sizes, "pixels" if self.models.first.info.flat else "volume_ml"
                )
        found.problems.extend(problem for own in outcomes.values() for problem in own.problems)
        self.kept = sum(own.was_there for own in outcomes.values())
        return sizes

    def _attempt(self, name: str, case: Case, modality: str | None) -> _Outcome:
        problems: list[Problem] = []
        try:
            return self._write(name, self.models.first.expecting(case, modality), problems)
        except UnusableFile as error:
            return _Outcome(None, [*problems, Problem.of(error)])

    def _names(self, cases: Sequence[Case]) -> list[str]:
        """A scan keeps the name that an earlier call gave it, and no other scan gets that."""
        earlier = {scan: entry.name for scan, entry in self.folder.manifest.entries.items()}
        new = [case for case in cases if manifest_key(case) not in earlier]
        names = dict(zip(map(manifest_key, new), unique_names(new, earlier.values()), strict=True))
        if moved := [
            f"{pretty_path(case.place)} as {names[manifest_key(case)]}"
            for case, usual in zip(new, unique_names(new), strict=True)
            if names[manifest_key(case)] != usual
        ]:
            note(f"Other scans' masks there have these names, so writing\n{listing(moved)}")
        names |= earlier
        return [names[manifest_key(case)] for case in cases]

    def _write(self, name: str, case: Case, problems: list[Problem]) -> _Outcome:
        folder, scan = self.folder, manifest_key(case)
        check_source(case, folder)
        state = digest_of(file_states(case), case.modalities, case.orientation)
        sizes = folder.manifest.result(scan, self.request, state)
        if sizes is not None and self._is_there(name, [*sizes]):
            return _Outcome(sizes, problems, was_there=True)
        loaded = load_case(case)
        problems += loaded.warnings
        folder.begin(name)
        folder.manifest.add(ManifestEntry(scan, name))
        files = MaskFiles(folder, name, case, loaded, problems)
        sizes = self._write_prompted(files) if self.prompted else self._write_classes(files)
        folder.manifest.add(ManifestEntry(scan, name, self.request, state, sizes, folder.suffix))
        return _Outcome(sizes, problems)

    def _is_there(self, name: str, labels: Sequence[str]) -> bool:
        paths = [self.folder.label_map(name)]
        paths += (self.folder.separate(name, own) for own in labels if self.separate)
        paths += (self.folder.probability(name, own) for own in labels if self.probabilities)
        return all(path.is_file() and path.stat().st_size for path in paths)

    def _write_classes(self, files: MaskFiles) -> Sizes:
        """A label's own files and its size take in the labels nested within it."""
        info, grid = self.models.first.info, files.loaded.image.grid
        numbers = {value: number for number, value in enumerate(info.labels, start=1)}
        parts = {
            label: [numbers[own] for own in with_nested(value, info.nesting)]
            for value, label in info.labels.items()
        }
        with ExitStack() as stack:
            spilled = None
            if self.probabilities:
                spilled = stack.enter_context(SpilledProbabilities(self.folder.path, grid.shape))
            classes = self.models.classes(
                files.case, files.loaded, spilled.add if spilled else None
            )
            for label, own in parts.items():
                if spilled:
                    files.probability(label, reduce(np.add, map(spilled.read, own)))
                if self.separate:
                    files.separate(label, reduce(np.logical_or, (classes == n for n in own)))
        files.label_map(classes, info.labels)
        sizes = _sizes(classes, len(parts), grid)
        return {label: sum(sizes[number] for number in own) for label, own in parts.items()}

    def _write_prompted(self, files: MaskFiles) -> Sizes:
        """Separate masks may overlap, and the volumes are then theirs."""
        assert self.prompted
        case, loaded = files.case, files.loaded
        labels, numbers, grid = self.prompted.labels, self.prompted.asked(case), loaded.image.grid
        own: Sizes = {}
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
                    files.probability(label, found)
                if self.separate:
                    files.separate(label, mask := found > THRESHOLD)
                    own[label] = float(np.count_nonzero(mask)) * grid.voxel_ml
            classes = label_map.classes
        files.label_map(classes, labels)
        sizes = _sizes(classes, len(labels), grid)
        return own or {labels[number]: sizes[number] for number in numbers}


def manifest_key(case: Case) -> str:
    # Two of SAT's lines may ask one scan for other labels.
    asked = case.source.data_set and [*(case.source.labels or {}).values()]
    return digest_of(case.scan_key, asked)


def _sizes(classes: Array, count: int, grid: Grid) -> list[float]:
    """Of each class, from 0."""
    # By plane: bincount copies its input as 64-bit integers.
    voxels = np.sum([np.bincount(plane.ravel(), minlength=count + 1) for plane in classes], axis=0)
    return (voxels if grid.is_single_slice else voxels * grid.voxel_ml).tolist()
