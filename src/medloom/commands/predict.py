"""`medloom predict`"""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from medloom.commands.configuration import data_settings
from medloom.commands.open_model import OpenModel
from medloom.core.console import progress
from medloom.core.errors import counted
from medloom.data.cases import Case, Problem, unique_names
from medloom.data.discover import discover
from medloom.data.reading import load_case
from medloom.data.survey import stop_at_errors
from medloom.io.files import PathLike, UnusableFile, absolute, shown
from medloom.io.mask_folder import MaskFolder
from medloom.io.nifti import write_nifti
from medloom.io.spill import SpilledProbabilities


@dataclass(frozen=True)
class PredictResult:
    folder: Path
    masks: dict[str, Path]
    """Each case's label map."""
    volumes_ml: dict[str, dict[str, float]]
    """By case, then by label."""

    def __str__(self) -> str:
        return f"Wrote {counted(len(self.masks), 'mask')} to {shown(self.folder)}"


def predict(
    model: PathLike,
    inputs: PathLike | Sequence[PathLike],
    out: PathLike,
    *,
    modality: str | None = None,
    separate: bool = False,
    probabilities: bool = False,
    device: str = "auto",
    precision: str = "auto",
    set: Mapping[str, Any] | None = None,
) -> PredictResult:
    """Write a mask for each scan in `inputs` (files, folders or tables), on the scan's own grid.

    A broken scan does not stop the others; it is named in the error at the end.
    """
    opened = OpenModel(model, device, precision)
    opened.require_masks()
    folder = MaskFolder(absolute(out), opened.info.labels)
    found = discover(data_settings(inputs, set), opened.info.channels, opened.info.channel_names)
    cases = {case.images: replace(case, mask=None) for case in found.cases}
    named = dict(zip(unique_names([*cases.values()]), cases.values(), strict=True))
    folder.refuse_to_overwrite(named, {path for images in cases for path in images})

    volumes_ml: dict[str, dict[str, float]] = {}
    problems = list(found.problems)
    try:
        with progress("Predicting", len(named)) as advance:
            for name, case in named.items():
                try:
                    case = opened.expecting(case, modality)
                    volumes_ml[name] = _predict_case(
                        opened, case, name, folder, problems, separate, probabilities
                    )
                except UnusableFile as error:
                    problems.append(Problem(error.path, "error", error.reason))
                advance("")
    finally:
        if volumes_ml:
            folder.add_volumes(volumes_ml)
    result = PredictResult(
        folder.path, {name: folder.label_map(name) for name in volumes_ml}, volumes_ml
    )
    stop_at_errors(
        problems, f"{result}, for the other scans." if volumes_ml else "Nothing was written."
    )
    return result


def _predict_case(
    model: OpenModel,
    case: Case,
    name: str,
    folder: MaskFolder,
    problems: list[Problem],
    separate: bool,
    probabilities: bool,
) -> dict[str, float]:
    loaded = load_case(case)
    problems += loaded.warnings
    header, grid = loaded.scans[0].header, loaded.image.grid
    labels = dict(enumerate(model.info.labels.values(), start=1))
    folder.begin(name)
    with ExitStack() as stack:
        spilled = (
            stack.enter_context(SpilledProbabilities(folder.path, grid.shape))
            if probabilities
            else None
        )
        classes = model.classes(case, loaded, spilled.add if spilled else None)
        for number, label in labels.items():
            if spilled:
                write_nifti(
                    folder.probability(name, label), loaded.as_stored(spilled.read(number)), header
                )
            if separate:
                write_nifti(
                    folder.separate(name, label),
                    loaded.as_stored(classes == number).astype(np.uint8),
                    header,
                )
    write_nifti(folder.label_map(name), loaded.as_stored(model.label_map(classes)), header)
    # By plane: bincount copies its input as 64-bit integers.
    voxels = np.sum(
        [np.bincount(plane.ravel(), minlength=len(labels) + 1) for plane in classes], axis=0
    )
    return {label: float(voxels[number]) * grid.voxel_ml for number, label in labels.items()}
