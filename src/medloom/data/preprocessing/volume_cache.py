"""Prepared scans, decoded once into memory-mapped files, so that a step reads only its crop."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from medloom.core.settings import Shape, Spacing, resolved
from medloom.data.cache import checksum_matches, entry_path, fill_cache, writing_with_checksum
from medloom.data.checks import CheckedCase
from medloom.data.grids import bounding_box
from medloom.data.masks import values_in
from medloom.data.preprocessing.base import ScanInput
from medloom.data.preprocessing.volumes import preprocess_volume, resample_mask
from medloom.data.reading import LoadedCase, load_case
from medloom.data.settings import PreprocessingSettings
from medloom.data.stats import CaseStats
from medloom.io.formats.sat_arrays import is_converted
from medloom.io.volume import Array, Volume

CENTRES_PER_LABEL = 2000


@dataclass(frozen=True)
class CachedVolume:
    checked: CheckedCase
    folder: Path
    shape: Shape
    spacing_mm: Spacing

    def image(self) -> Array:
        """(C, X, Y, Z), read only."""
        return _mapped(self.folder, "image")

    def as_input(self) -> ScanInput:
        """Its prediction stays on the preprocessed grid, where its mask lies too."""
        stats, volume = self.checked.stats, Volume(self.image(), np.diag([*self.spacing_mm, 1]))
        mask = self.mask() if stats.mask_digest else None
        scan = LoadedCase((), volume, stats.modalities, mask, (), stats.overlaps)
        case = replace(self.checked.case, modalities=stats.modalities)
        return ScanInput(case, volume.voxels, [], volume.affine, scan)

    def mask(self) -> Array:
        """(X, Y, Z) in the source's values, read only."""
        return _mapped(self.folder, "mask")

    def draw_centre(self, labelled: bool, rng: np.random.Generator) -> Array:
        """A voxel of one of the case's labels, each as likely, or any voxel that is not empty."""
        centres = _mapped(self.folder, "centres")
        group = rng.integers(1, len(centres)) if labelled and len(centres) > 1 else 0
        return np.array(centres[group, rng.integers(CENTRES_PER_LABEL)])

    def sizes(self) -> dict[int, int]:
        """The voxels of each value that the mask holds."""
        return dict(_mapped(self.folder, "sizes").tolist())

    def labelled_sides(self) -> Array:
        """Of the box around all labels; 0 without any."""
        return np.array(_mapped(self.folder, "sides"))

    def centres(self) -> dict[int, Array]:
        """For each value that the mask holds, evenly drawn voxels: (N, 3)."""
        return dict(zip(self.sizes(), _mapped(self.folder, "centres")[1:], strict=True))


def cache_volumes(
    cases: Sequence[CheckedCase], settings: PreprocessingSettings
) -> list[CachedVolume]:
    folders = [_folder(case.stats, settings) for case in cases]
    fill_cache(
        lambda entry: _ensure(*entry, settings), [*dict(zip(folders, cases, strict=True)).items()]
    )
    prepared = []
    for case, folder in zip(cases, folders, strict=True):
        _, x, y, z = _mapped(folder, "image").shape
        spacing_mm = resolved(settings.modalities[case.stats.modalities[0]].spacing_mm)
        prepared.append(CachedVolume(case, folder, (x, y, z), spacing_mm))
    return prepared


def _folder(facts: CaseStats, settings: PreprocessingSettings) -> Path:
    channels = [settings.modalities[modality].tree() for modality in facts.modalities]
    key: list[object] = [facts.digest, facts.mask_digest, facts.spacing_mm, settings.trim, channels]
    key += [facts.modalities, is_converted(Path(facts.items[0].path))]
    return entry_path("prepared", json.dumps(key))


def _mapped(folder: Path, name: str) -> Array:
    return np.load(folder / f"{name}.npy", mmap_mode="r")


def _ensure(folder: Path, checked: CheckedCase, settings: PreprocessingSettings) -> None:
    names = ["image", "centres", *(["mask", "sizes", "sides"] if checked.stats.mask_digest else [])]
    if all(checksum_matches(folder / f"{name}.npy") for name in names):
        return
    loaded = load_case(checked.case)
    image = preprocess_volume(loaded.image, loaded.modalities, settings, checked.case.images[0])
    arrays = {"image": image.voxels}
    first = image.voxels[0]
    centres = [_some_voxels(first > first.min() if np.ptp(first) else np.ones_like(first, bool))]
    if loaded.mask is not None:
        mask = arrays["mask"] = resample_mask(loaded.mask, loaded.image.grid, image.grid)
        centres += (_some_voxels(mask == value) for value in values_in(mask))
        arrays["sizes"] = np.column_stack(np.unique(mask[mask > 0], return_counts=True))
        box = bounding_box(mask > 0) if len(arrays["sizes"]) else [slice(0, 0)] * 3
        arrays["sides"] = np.array([side.stop - side.start for side in box])
    arrays["centres"] = np.stack(centres)
    for name, array in arrays.items():
        with writing_with_checksum(folder / f"{name}.npy") as file:
            np.save(file, array)


def _some_voxels(region: Array) -> Array:
    chosen = np.random.default_rng(0).choice(np.flatnonzero(region), CENTRES_PER_LABEL)
    return np.stack(np.unravel_index(chosen, region.shape), axis=1).astype(np.int32)
