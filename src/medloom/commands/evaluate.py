"""`medloom evaluate`"""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from medloom.commands.configuration import data_settings
from medloom.commands.evaluation import Evaluation, ScoredCase, summarise
from medloom.commands.evaluation_cases import select_cases
from medloom.commands.mask_sources import FoundMask, FromFiles, FromModel
from medloom.commands.open_model import OpenModel
from medloom.core.console import progress, warn
from medloom.core.errors import UserError
from medloom.data.labels import IGNORED, pair_labels
from medloom.data.survey import CheckedCase
from medloom.io.files import PathLike, UnusableFile, absolute
from medloom.io.run_folder import RunFolder
from medloom.io.tables import write_csv
from medloom.io.volume import Array
from medloom.report.figures import best_median_worst, overlay_picture
from medloom.report.page import Section, write_page
from medloom.tasks.mask_metrics import diagonal_mm, mask_scores

MaskSource = Callable[[CheckedCase], FoundMask]

_OWN_FILES = {"cases.csv": b"label,dice,nsd,hd95", "report.html": b"<title>Evaluation of"}
"""What `--out` gets, each with a mark by which an earlier one is known."""


def evaluate(
    model: PathLike | None = None,
    data: PathLike | Sequence[PathLike] = (),
    *,
    predictions: PathLike | None = None,
    split: str | None = None,
    out: PathLike | None = None,
    tolerance_mm: float = 1.0,
    device: str = "auto",
    precision: str = "auto",
    set: Mapping[str, Any] | None = None,
) -> Evaluation:
    """Score a model, or the masks in the folder `predictions`, on each scan's own grid.

    Without `split` it takes `test`, else `val`, else every case that the model was not trained on.
    `tolerance_mm` is that of the surface Dice. `out` gets `cases.csv` and `report.html`.
    """
    if (model is None) == (predictions is None):
        raise UserError("give either a model, or a folder of masks with --predictions.")
    if not 0 <= tolerance_mm < np.inf:
        raise UserError(f"--tolerance-mm is {tolerance_mm}. Give a distance of 0 or more.")
    folder = None if out is None else _checked_out(absolute(out))
    opened = None if model is None else OpenModel(model, device, precision)
    if opened:
        opened.require_masks()
    name, cases = select_cases(data_settings(data, set), split, opened.info if opened else None)
    find: MaskSource = (
        FromModel(opened) if opened else FromFiles(absolute(predictions or ""), cases)
    )

    scored = []
    with progress("Scoring", len(cases)) as advance:
        for case in cases:
            scored.append(_score(case, find(case), tolerance_mm))
            advance("")
    if unscored := sorted({label for case in scored for label in case.unscored}):
        warn(f"the predictions have no label for {', '.join(unscored)}, which is not scored.")
    result = summarise(name, scored)
    if folder:
        _write_report(folder, result, scored, find, str(model or predictions), tolerance_mm)
    return result


def _checked_out(folder: Path) -> Path:
    if RunFolder(folder).config.exists():
        raise UnusableFile(
            folder, "is a run folder, with a report of its own. Choose another --out."
        )
    for name, mark in _OWN_FILES.items():
        if (folder / name).exists() and mark not in (folder / name).read_bytes():
            raise UnusableFile(
                folder / name, "exists, and is no earlier evaluation. Choose another --out."
            )
    if folder.is_file():
        raise UnusableFile(folder, "is a file. Choose a folder for --out.")
    return folder


def _in_common(case: CheckedCase, found: FoundMask) -> tuple[list[str], Array, Array]:
    """The labels that both masks know, and both masks as classes 1, 2, ... in that order."""
    assert found.loaded.mask is not None
    pairs = pair_labels(case.labels, found.labels)
    truth, guess = np.zeros((2, *found.mask.shape), np.int16)
    for number, (true_value, found_value) in enumerate(pairs.values(), start=1):
        truth[found.loaded.mask == true_value] = number
        guess[found.mask == found_value] = number
    guess[found.loaded.mask == IGNORED] = 0
    return list(pairs), truth, guess


def _score(case: CheckedCase, found: FoundMask, tolerance_mm: float) -> ScoredCase:
    pairs = pair_labels(case.labels, found.labels)
    if case.labels and not pairs:
        raise UserError(
            f"the data's labels ({', '.join(case.labels.values())}) and the predictions' "
            f"({', '.join(found.labels.values())}) have no name in common. "
            "Give them the same names."
        )
    labels, truth, guess = _in_common(case, found)
    grid = found.loaded.image.grid
    by_label = {}
    for number, label in enumerate(labels, start=1):
        here, there = guess == number, truth == number
        volumes = {
            "true_ml": np.count_nonzero(there) * grid.voxel_ml,
            "found_ml": np.count_nonzero(here) * grid.voxel_ml,
        }
        by_label[label] = mask_scores(here, there, grid.spacing_mm, tolerance_mm) | volumes
    paired = {true_value for true_value, _ in pairs.values()}
    unscored = [name for value, name in case.labels.items() if value not in paired]
    return ScoredCase(case, by_label, diagonal_mm(grid.shape, grid.spacing_mm), unscored)


def _write_report(
    folder: Path,
    result: Evaluation,
    scored: Sequence[ScoredCase],
    find: MaskSource,
    subject: str,
    tolerance_mm: float,
) -> None:
    pictures = []
    for rank, index in best_median_worst(
        {index: case.dice for index, case in enumerate(scored)}
    ).items():
        case = scored[index].checked
        found = find(case)
        labels, truth, guess = _in_common(case, found)
        image = found.loaded.image
        title = f"{rank}, Dice {scored[index].dice:.3f}: {case.case.name}"
        pictures.append(
            overlay_picture(title, image.grid.spacing_mm, image.voxels[0], truth, guess, labels)
        )
    about = (
        "Means on each scan's own grid, with 95% intervals from a bootstrap over patients. "
        f"The surface Dice allows {tolerance_mm:g} mm. "
        "A label that is missed or falsely found gets the "
        "worst scores; one that is rightly absent is not counted."
    )
    by_case = [
        {key: f"{value:.3f}" if isinstance(value, float) else value for key, value in row.items()}
        for row in result.per_case
    ]
    sections = [
        Section("Scores", about, table=result.table),
        Section("Cases", pictures=pictures),
        Section("Every case", table=by_case, folded=True),
    ]
    write_page(
        folder / "report.html",
        f"Evaluation of {subject}",
        {"Split": result.split, "Cases": f"{result.cases:,}"},
        sections,
    )
    write_csv(folder / "cases.csv", result.per_case)
