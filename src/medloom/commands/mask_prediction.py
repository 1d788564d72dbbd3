"""Writing the masks of many scans."""

from contextlib import ExitStack

import numpy as np

from medloom.commands.open_model import OpenModel
from medloom.core.console import progress
from medloom.data.cases import Case, Found, Problem, unique_names
from medloom.data.reading import load_case
from medloom.io.files import UnusableFile
from medloom.io.mask_folder import MaskFolder
from medloom.io.nifti import write_nifti
from medloom.io.spill import SpilledProbabilities


def predict_masks(
    model: OpenModel,
    found: Found,
    folder: MaskFolder,
    modality: str | None,
    separate: bool,
    probabilities: bool,
) -> dict[str, dict[str, float]]:
    """Each written case's volumes in mL, by label. What goes wrong joins `found.problems`."""
    named = dict(zip(unique_names(found.cases), found.cases, strict=True))
    folder.refuse_to_overwrite(named, {path for case in found.cases for path in case.images})
    volumes_ml: dict[str, dict[str, float]] = {}
    problems = found.problems
    try:
        with progress("Predicting", len(named)) as advance:
            for name, case in named.items():
                try:
                    case = model.expecting(case, modality)
                    volumes_ml[name] = _predict_case(
                        model, case, name, folder, problems, separate, probabilities
                    )
                except UnusableFile as error:
                    problems.append(Problem(error.path, "error", error.reason))
                advance("")
    finally:
        if volumes_ml:
            folder.add_volumes(volumes_ml)
    return volumes_ml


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
