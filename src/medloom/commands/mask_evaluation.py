"""Scoring masks, each on its scan's own grid."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from medloom.commands.evaluation import Evaluation
from medloom.commands.mask_sources import FoundMask
from medloom.commands.mask_summary import ScoredCase
from medloom.core.console import map_distributed, warn
from medloom.core.errors import UserError
from medloom.data.checks import CheckedCase
from medloom.data.labels import IGNORED, pair_labels
from medloom.io.volume import Array, Grid
from medloom.report.figures import best_median_worst, overlay_figure
from medloom.report.page import Section
from medloom.tasks.mask_metrics import diagonal_mm, dice, mask_scores

MaskSource = Callable[[CheckedCase], FoundMask]


def score_masks(
    cases: Sequence[CheckedCase], score: Callable[[CheckedCase], ScoredCase]
) -> list[ScoredCase]:
    scored = map_distributed("Scoring", score, cases)
    if unscored := sorted({label for case in scored for label in case.unscored}):
        warn(f"the predictions have no label for {', '.join(unscored)}, which is not scored.")
    return scored


def dice_by_label(case: CheckedCase, found: FoundMask) -> dict[str, float]:
    return {label: dice(guess, truth) for label, truth, guess in _regions(case, found)}


def _regions(case: CheckedCase, found: FoundMask) -> Iterator[tuple[str, Array, Array]]:
    """Each label that both masks know, with where it is and where it was found."""
    counted = found.loaded.mask != IGNORED
    for label, (true_value, value) in pair_labels(case.labels, found.labels).items():
        guess = np.isin(found.mask, [value, *found.also.get(value, ())])
        yield label, found.loaded.region(true_value), guess & counted


def _in_common(case: CheckedCase, found: FoundMask) -> tuple[list[str], Array, Array]:
    """Those labels, and both masks as classes 1, 2, ... for a picture: the smaller on top."""
    labels, sizes = [], [found.mask.size + 1]
    truth, guess = both = np.zeros((2, *found.mask.shape), np.int16)
    for number, (label, *regions) in enumerate(_regions(case, found), start=1):
        labels.append(label)
        sizes.append(sum(map(np.count_nonzero, regions)) // 2)
        for classes, region in zip(both, regions, strict=True):
            under = classes[region]
            classes[region] = np.where(np.array(sizes)[under] < sizes[-1], under, number)
    return labels, truth, guess


def label_scores(found: Array, truth: Array, grid: Grid, tolerance_mm: float) -> dict[str, float]:
    unit, size = ("pixels", 1) if grid.is_single_slice else ("ml", grid.voxel_ml)
    return mask_scores(found, truth, grid.spacing_mm, tolerance_mm) | {
        f"true_{unit}": np.count_nonzero(truth) * size,
        f"found_{unit}": np.count_nonzero(found) * size,
    }


def score_label_map(case: CheckedCase, find: MaskSource, tolerance_mm: float) -> ScoredCase:
    found = find(case)
    pairs = pair_labels(case.labels, found.labels)
    if case.labels and not pairs:
        raise UserError(
            f"the data's labels ({', '.join(case.labels.values())}) and the predictions' "
            f"({', '.join(found.labels.values())}) have no name in common. "
            "Give them the same names."
        )
    grid = found.loaded.image.grid
    by_label = {
        label: label_scores(guess, truth, grid, tolerance_mm)
        for label, truth, guess in _regions(case, found)
    }
    paired = {true_value for true_value, _ in pairs.values()}
    unscored = [name for value, name in case.labels.items() if value not in paired]
    return ScoredCase(case, by_label, diagonal_mm(grid.shape, grid.spacing_mm), unscored)


def report_sections(
    result: Evaluation,
    scored: Sequence[ScoredCase],
    find: MaskSource,
    tolerance_mm: float,
) -> list[Section]:
    figures = []
    for rank, index in best_median_worst(
        {index: case.dice for index, case in enumerate(scored)}
    ).items():
        case = scored[index].checked
        found = find(case)
        labels, truth, guess = _in_common(case, found)
        image = found.loaded.image
        title = f"{rank}, Dice {scored[index].dice:.3f}: {case.case.name}"
        figures.append(
            overlay_figure(title, image.grid.spacing_mm, image.voxels[0], truth, guess, labels)
        )
    unit = "pixels" if scored[0].checked.case.dimensions == 2 else "mm"
    about = (
        "Means on each scan's own grid, with 95% intervals from a bootstrap over patients. "
        f"The surface Dice allows {tolerance_mm:g} {unit}. "
        "A label that is missed or falsely found gets the "
        "worst scores; one that is rightly absent is not counted."
    )
    by_case = [
        {key: f"{value:.3f}" if isinstance(value, float) else value for key, value in row.items()}
        for row in result.per_case
    ]
    return [
        Section("Scores", about, table=result.table),
        Section("Cases", figures=figures),
        Section("Every case", table=by_case, folded=True),
    ]
