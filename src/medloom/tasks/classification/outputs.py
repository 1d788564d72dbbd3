"""Writes `predictions.csv`, and matches the rows of any tool's to the scored cases."""

from collections.abc import Callable, Sequence
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np

from medloom.core.console import warn_about_scores
from medloom.core.errors import counted
from medloom.data.cases import Case, Discovered
from medloom.data.labels import Classes, label_key
from medloom.data.preprocessing.base import Input
from medloom.io.predictions import PredictedLabels, PredictionsFile, class_heading
from medloom.io.volume import Array
from medloom.tasks.base import PredictionTask
from medloom.tasks.classification.matching import match_rows
from medloom.tasks.classification.metrics import chosen_classes
from medloom.tasks.prediction_table import Columns, write_prediction_table
from medloom.tasks.results import PredictResult


def write_labels(
    task: PredictionTask[Any, Input, Any, Any],
    classes: Classes,
    choose: Callable[[Array], Array],
    discovered: Discovered,
    folder: Path,
    sources: Sequence[str],
) -> PredictResult:
    def cells(probabilities: Array) -> list[list[Any]]:
        labels = (";".join(compress(classes.names, row)) for row in choose(probabilities))
        return [[label, *row] for label, row in zip(labels, probabilities.tolist(), strict=True)]

    def assess(_: Input, output: Any) -> tuple[float, float | None]:
        probabilities = output.probabilities
        is_chosen = choose(probabilities[None])[0]
        if classes.multi_label:  # the label whose decision is the least likely to be right
            confidences = np.where(is_chosen, probabilities, 1 - probabilities)
            return float(confidences.min()), output.novelty
        return float(probabilities[is_chosen].max()), output.novelty

    headings = ["label", *map(class_heading, classes.names)]
    columns = Columns(headings, lambda output: output.probabilities.tolist(), cells, assess)
    rows, kept = write_prediction_table(task, columns, discovered, folder, sources)
    result = PredictResult(folder, masks={}, volumes_ml={}, kept=kept)
    for image, (label, *probabilities) in rows.items():
        result.labels[image] = label
        result.probabilities[image] = dict(zip(classes.names, probabilities, strict=True))
    return result


def read_labels(
    file: PredictionsFile, cases: Sequence[Case], all_cases: Sequence[Case]
) -> tuple[Classes, Array, Array]:
    """Returns the file's classes, and their (cases, classes) probabilities and predictions.

    `all_cases` adds the cases of the other splits, which a row could also mean.
    """
    table = file.read()
    classes = Classes(table.classes, len(table.classes) == 1 or Classes.of(cases).multi_label)
    listed = _listed(table)
    thresholds = _implied_thresholds(table.probabilities, listed)
    chosen = chosen_classes(table.probabilities, classes.multi_label, thresholds)
    rows = match_rows(file.path, table.images, cases, all_cases)
    if differing := listed.any() and int((listed != chosen)[rows].any(1).sum()):
        warn_about_scores(
            "the column `label` of the predictions is ignored, because no threshold on the "
            f"probabilities gives it. That changes {counted(differing, 'predicted label')}."
        )
    if not classes.multi_label and (abs(table.probabilities[rows].sum(1) - 1) > 0.1).any():
        warn_about_scores(
            "the classes exclude each other, but their predicted probabilities do not add up to 1."
        )
    return classes, table.probabilities[rows], chosen[rows]


def _listed(table: PredictedLabels) -> Array:
    """Returns the column `label` as a (rows, classes) matrix."""
    columns = {label_key(name): column for column, name in enumerate(table.classes)}
    listed = np.zeros(table.probabilities.shape, bool)
    for row, cell in zip(listed, table.labels, strict=True):
        row[[columns[key] for key in map(label_key, cell.split(";")) if key in columns]] = True
    return listed


def _implied_thresholds(probabilities: Array, listed: Array) -> Array | None:
    """Returns thresholds that give the column `label`, if there are any.

    Otherwise that column is ignored: another tool may have put the ground truth there.
    """
    lowest_listed = probabilities.min(0, where=listed, initial=2)
    highest_other = probabilities.max(0, where=~listed, initial=-1)
    is_consistent = listed.any() and (lowest_listed > highest_other).all()
    return (lowest_listed + highest_other) / 2 if is_consistent else None
