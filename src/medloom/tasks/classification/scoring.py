"""From predicted probabilities, a model's or any tool's, to the result of `evaluate`."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from medloom.core.console import warn
from medloom.core.errors import UserError, counted, listing
from medloom.data.cases import Case
from medloom.data.classes import UNCERTAIN, Classes, classes_of
from medloom.data.labels import label_key
from medloom.data.preprocessing.images import resize_image
from medloom.data.reading import load_case, load_image
from medloom.data.settings import DataSettings, ImageSettings
from medloom.io.files import UnusableFile, absolute, pretty_path
from medloom.io.predictions_file import PredictionsFile
from medloom.io.volume import Array
from medloom.report.label_figures import TILE_SIZE
from medloom.report.page import Section
from medloom.tasks.classification.metrics import METRICS, Predictions
from medloom.tasks.classification.report import ABOUT_LABEL_METRICS, label_sections, score_table
from medloom.tasks.classification.target import ClassTarget
from medloom.tasks.results import Evaluation, Scored
from medloom.tasks.targets import select_scored_cases


def scored_classes(classes: Classes, cases: Sequence[Case]) -> Classes:
    """The predicted ones, then the rivals that only the data has: leaving them out flatters."""
    known = set(map(label_key, classes.names))
    offered = sorted({name for case in cases for name in case.source.classes})
    if known.isdisjoint(map(label_key, offered)):
        raise UserError(
            f"the data's labels ({', '.join(offered[:20])}) and the predictions' "
            f"({', '.join(classes.names[:20])}) have no name in common. Give them the same names."
        )
    if not classes.multi_label and any(len(classes_of(case)) != 1 for case in cases):
        raise UserError(
            "the model chooses one of rival classes, but here a case may have several labels or "
            "none. Give data with one `label` column."
        )
    if unknown := [name for name in Classes.of(cases).names if label_key(name) not in known]:
        fate = "is not scored" if classes.multi_label else "is scored as never found"
        warn(
            f"the predictions have no label for {', '.join(unknown)}, which {fate}. "
            f"Theirs are {', '.join(classes.names[:20])}."
        )
    return classes if classes.multi_label else Classes((*classes.names, *unknown), False)


def with_ground_truth(classes: Classes, probabilities: Array, cases: Sequence[Case]) -> Predictions:
    never_chosen = len(classes.names) - probabilities.shape[1]
    return Predictions(
        classes, np.pad(probabilities, [(0, 0), (0, never_chosen)]), classes.truth(cases)
    )


def summarise_labels(split: str, cases: Sequence[Case], predictions: Predictions) -> Evaluation:
    names, truth = predictions.classes.names, predictions.truth
    patients = [case.patient_key for case in cases]
    estimates = predictions.estimates(patients)
    if caveat := predictions.caveat(patients):
        warn(caveat)
    whole = {name: own for name in METRICS if (own := estimates[0][name])}
    if not whole:
        raise UserError("every label is uncertain, so no score is defined. Check the table.")
    chosen = predictions.chosen

    def joined(marks: Array) -> str:
        return ";".join(names[column] for column in np.flatnonzero(marks))

    return Evaluation(
        task="labels",
        split=split,
        cases=len(cases),
        metrics={name: own.mean for name, own in whole.items()},
        intervals={name: own.interval or (0.0, 1.0) for name, own in whole.items()},
        labels={
            label: {name: own.mean if own else None for name, own in scores.items()}
            | {"cases": count}
            for label, scores, count in zip(
                names, estimates[1:], (truth == 1).sum(0).tolist(), strict=True
            )
        },
        per_case=[
            {
                "case": case.name,
                "patient": case.patient,
                "true_label": ";".join(classes_of(case)),
                "predicted_label": joined(chosen[row]),
                **(
                    {"uncertain": joined(truth[row] == UNCERTAIN)}
                    if predictions.classes.multi_label
                    else {}
                ),
                **{f"probability/{name}": value for name, value in zip(names, values, strict=True)},
            }
            for row, (case, values) in enumerate(
                zip(cases, predictions.probabilities.tolist(), strict=True)
            )
        ],
        table=score_table(predictions, estimates),
        label_intervals={
            label: {name: own.interval or (0.0, 1.0) for name, own in scores.items() if own}
            for label, scores in zip(names, estimates[1:], strict=True)
        },
    )


def evaluate_predictions_file(
    file: PredictionsFile, settings: DataSettings, split: str | None
) -> Scored:
    split, checked = select_scored_cases(settings, split, ClassTarget(), None)
    cases = [entry.case for entry in checked]
    predictions = _read_predictions(file, cases)
    evaluation, names = summarise_labels(split, cases, predictions), [case.name for case in cases]
    return Scored(
        evaluation,
        lambda: [
            Section("Scores", ABOUT_LABEL_METRICS, table=evaluation.table),
            *label_sections(predictions, names, lambda row: _pixels_of(cases[row])),
        ],
    )


def _read_predictions(file: PredictionsFile, cases: Sequence[Case]) -> Predictions:
    """A row is found by its path or, where that leads nowhere, by a file name that is unique."""
    images, names, probabilities = file.read()
    by_path: dict[Path, list[int]] = defaultdict(list)
    by_name: dict[str, list[int]] = defaultdict(list)
    bases = {file.folder, Path.cwd(), *(case.source.path.parent for case in cases)}
    for row, written in enumerate(own.replace("\\", "/") for own in images):
        paths = {path for base in bases if (path := absolute(base / written)).exists()}
        for path in paths:
            by_path[path].append(row)
        if not paths:
            by_name[Path(written).name].append(row)
    rows = [by_path[case.images[0]] or by_name[case.images[0].name] for case in cases]
    if unclear := [
        pretty_path(case.images[0]) for case, own in zip(cases, rows, strict=True) if len(own) != 1
    ]:
        raise UnusableFile(
            file.path,
            f"has no row, or several, for {counted(len(unclear), 'case')}\n{listing(unclear)}\n"
            "Leaving them out would flatter the scores. Predict them, or choose another --split.",
        )
    classes = Classes(tuple(names), len(names) == 1 or Classes.of(cases).multi_label)
    return with_ground_truth(scored_classes(classes, cases), probabilities[np.ravel(rows)], cases)


def _pixels_of(case: Case) -> Array:
    """Reads a case for the report, where no model is there to preprocess it."""
    if case.dimensions == 3:
        return load_case(case).image.voxels
    return resize_image(load_image(case.images[0]), TILE_SIZE, ImageSettings(channels=3, white=255))
