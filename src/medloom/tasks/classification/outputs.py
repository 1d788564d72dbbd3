"""Writes `predictions.csv`, and matches the rows of any tool's to the scored cases."""

from collections.abc import Callable, Sequence
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np

from medloom.core import ranks
from medloom.core.console import warn_about_scores
from medloom.core.errors import counted
from medloom.data.cases import Case, Discovered
from medloom.data.labels import Classes, label_key
from medloom.data.preprocessing.base import Input
from medloom.io.file_manifest import Status
from medloom.io.files import UnusableFile, absolute
from medloom.io.outputs import OutputFolder, locked
from medloom.io.predictions import (
    Manifest,
    ManifestEntry,
    PredictedLabels,
    PredictionsFile,
    digest_of,
    write_predictions,
)
from medloom.io.volume import Array
from medloom.tasks.base import PredictionTask, input_state
from medloom.tasks.classification.matching import match_rows
from medloom.tasks.classification.metrics import chosen_classes
from medloom.tasks.results import PredictResult


def write_labels(
    task: PredictionTask[Any, Input, Any, Any],
    classes: Classes,
    choose: Callable[[Array], Array],
    discovered: Discovered,
    folder: Path,
    sources: Sequence[str],
) -> PredictResult:
    """The file also keeps the rows that earlier calls with the same request wrote."""
    if folder.suffix == ".csv" and not folder.is_dir():
        raise UnusableFile(folder, "is a file name. Choose a folder for --out.")
    with locked(folder):
        out = OutputFolder(folder, "prediction", task.options.overwrite, map(absolute, sources))
        _check(out, classes.names)
        manifest = Manifest(folder, "labels", is_valid=True)
        entries, kept = _predict_missing(task, discovered, manifest)
        probabilities = np.reshape([entry.result for entry in entries], (-1, len(classes.names)))
        labels = [";".join(compress(classes.names, row)) for row in choose(probabilities)]
        if entries and ranks.is_first():
            rows = [*_earlier_entries(manifest, entries, discovered, folder), *entries]
            _write_rows(out, rows, classes.names, choose)
    result = PredictResult(folder, masks={}, volumes_ml={}, kept=kept)
    for entry, label in zip(entries, labels, strict=True):
        result.labels[entry.name] = label
        result.probabilities[entry.name] = dict(zip(classes.names, entry.result, strict=True))
    return result


def _check(out: OutputFolder, classes: Sequence[str]) -> None:
    file = PredictionsFile(out.path)
    out.check([file.path.name])
    is_unchanged = out.status(file.path.name) is Status.UNCHANGED
    if is_unchanged and not (out.overwrite or file.has_classes(classes)):
        raise UnusableFile(
            file.path,
            "exists, and is not an earlier prediction of these classes. "
            "Choose another --out, or replace it with --overwrite.",
        )


def _predict_missing(
    task: PredictionTask[Any, Input, Any, Any], discovered: Discovered, manifest: Manifest
) -> tuple[list[ManifestEntry], int]:
    """Returns the entries of the usable cases, and how many of them an earlier call made."""
    request = digest_of(task.request())
    cases = {digest_of(case.scan_key): case for case in discovered.cases}
    states = {scan: input_state(case) for scan, case in cases.items()}
    missing = {
        scan: case
        for scan, case in cases.items()
        if manifest.result(scan, request, states[scan]) is None
    }
    ranks.wait_for_all()  # every process has read the manifest before it grows

    def record(preprocessed: Input, output: Any) -> ManifestEntry:
        scan, path = digest_of(preprocessed.case.scan_key), str(preprocessed.case.images[0])
        result, models = output.probabilities.tolist(), task.model_references
        entry = ManifestEntry(scan, path, request, states[scan], result, models=models)
        manifest.add(entry)
        return entry

    failed = {*missing}
    for _, entry in task.each(record, [*missing.values()], discovered.problems, "Predicting"):
        manifest.add(entry, writes=False)
        failed.discard(entry.scan)
    entries = [manifest.entries[scan] for scan in cases if scan not in failed]
    return entries, len(cases) - len(missing)


def _earlier_entries(
    manifest: Manifest, entries: Sequence[ManifestEntry], discovered: Discovered, folder: Path
) -> list[ManifestEntry]:
    """Returns the other scans of the same request, unless their file has been deleted."""
    if not PredictionsFile(folder).path.exists():
        return []
    scans = {digest_of(case.scan_key) for case in discovered.cases}
    return [
        entry
        for entry in manifest.entries.values()
        if entry.scan not in scans and entry.request == entries[0].request
    ]


def _write_rows(
    out: OutputFolder,
    entries: Sequence[ManifestEntry],
    classes: Sequence[str],
    choose: Callable[[Array], Array],
) -> None:
    file, images = PredictionsFile(out.path), [entry.name for entry in entries]
    probabilities = np.array([entry.result for entry in entries])
    labels = [";".join(compress(classes, row)) for row in choose(probabilities)]
    content = digest_of(classes, sorted(zip(images, labels, probabilities.tolist(), strict=True)))
    with out.writing(file.path.name, content) as path:
        write_predictions(path, images, labels, classes, probabilities)
        is_unchanged = out.status(file.path.name) is Status.UNCHANGED
        if is_unchanged and not out.overwrite and (dropped := {*file.images()} - {*images}):
            out.back_up(
                file.path.name,
                f"had the labels of {counted(len(dropped), 'scan')} that this call, with its "
                "model and options, has not predicted",
            )


def read_labels(
    file: PredictionsFile, cases: Sequence[Case], all_cases: Sequence[Case]
) -> tuple[Classes, Array, Array]:
    """Returns the file's classes, and their (cases, classes) probabilities and predictions.

    `all_cases` adds the cases of the other splits, which a row could also mean.
    """
    table = file.read()
    classes = Classes(table.classes, len(table.classes) == 1 or Classes.of(cases).multi_label)
    chosen = chosen_classes(table.probabilities, classes.multi_label, _implied_thresholds(table))
    rows = match_rows(file.path, table.images, cases, all_cases)
    listed = _listed(table)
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


def _implied_thresholds(table: PredictedLabels) -> Array | None:
    """Returns thresholds that give the column `label`, if there are any.

    Otherwise that column is ignored: another tool may have put the ground truth there.
    """
    listed = _listed(table)
    lowest_listed = table.probabilities.min(0, where=listed, initial=2)
    highest_other = table.probabilities.max(0, where=~listed, initial=-1)
    is_consistent = listed.any() and (lowest_listed > highest_other).all()
    return (lowest_listed + highest_other) / 2 if is_consistent else None
