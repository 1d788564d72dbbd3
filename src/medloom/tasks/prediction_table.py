"""Writes `predictions.csv`, with a row for each scan. No call repeats an earlier one's work."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from medloom.core import ranks
from medloom.core.errors import counted
from medloom.data.cases import Discovered
from medloom.data.preprocessing.base import Input
from medloom.io.file_manifest import Status
from medloom.io.files import UnusableFile, absolute
from medloom.io.outputs import OutputFolder, locked
from medloom.io.predictions import Manifest, ManifestEntry, PredictionsFile, digest_of
from medloom.io.tables import write_csv
from medloom.io.volume import Array
from medloom.report.figures import case_figure
from medloom.tasks.base import PredictionTask, input_state
from medloom.tasks.review import REVIEW_FILES, Reviewer, write_review


class Columns(NamedTuple):
    """What follows the column `image`."""

    headings: Sequence[str]
    numbers: Callable[[Any], list[float]]
    """Reduces a case's output to the numbers that the folder's manifest keeps."""
    cells: Callable[[Array], list[list[Any]]]
    """Returns each case's cells, given the (cases, numbers) array."""
    assess: Callable[[Input, Any], tuple[float | None, float | None]]
    """Returns the confidence and the novelty of a case, given its output."""


def write_prediction_table(
    task: PredictionTask[Any, Input, Any, Any],
    columns: Columns,
    discovered: Discovered,
    folder: Path,
    sources: Sequence[str],
) -> tuple[dict[str, list[Any]], int]:
    """Returns the cells of each usable image, and how many of them an earlier call predicted.

    The file also keeps the other rows that earlier calls with the same request wrote.
    """
    if folder.suffix == ".csv" and not folder.is_dir():
        raise UnusableFile(folder, "is a file name. Choose a folder for --out.")
    with locked(folder):
        out = OutputFolder(folder, "prediction", task.options.overwrite, map(absolute, sources))
        headings, name = ["image", *columns.headings], PredictionsFile(folder).path.name
        _check(out, headings)
        manifest = Manifest(folder, "labels", is_valid=True)
        entries, kept = _predict_missing(task, columns, discovered, manifest)
        if entries and ranks.is_first():
            listed = [*_earlier_entries(manifest, entries, discovered, folder), *entries]
            rows = _rows(listed, columns)
            with out.writing(name, digest_of(headings, sorted(rows))) as path:
                write_csv(
                    path, [dict(zip(headings, row, strict=True)) for row in rows], rounded=False
                )
                _keep_dropped_rows(out, (image for image, *_ in rows))
            write_review(out, listed, task.model_references)
    return {image: cells for image, *cells in _rows(entries, columns)}, kept


def _rows(entries: Sequence[ManifestEntry], columns: Columns) -> list[list[Any]]:
    cells = columns.cells(np.array([entry.result for entry in entries])) if entries else []
    return [[entry.name, *row] for entry, row in zip(entries, cells, strict=True)]


def _keep_dropped_rows(out: OutputFolder, images: Iterable[str]) -> None:
    file = PredictionsFile(out.path)
    is_unchanged = out.status(file.path.name) is Status.UNCHANGED
    if is_unchanged and not out.overwrite and (dropped := {*file.images()} - {*images}):
        out.back_up(
            file.path.name,
            f"had the predictions of {counted(len(dropped), 'scan')} that this call, with its "
            "model and options, has not predicted",
        )


def _check(out: OutputFolder, headings: list[str]) -> None:
    file = PredictionsFile(out.path)
    out.check([file.path.name, *REVIEW_FILES])
    is_unchanged = out.status(file.path.name) is Status.UNCHANGED
    if is_unchanged and not (out.overwrite or file.headings() == headings):
        raise UnusableFile(
            file.path,
            "exists, and is not an earlier prediction of these classes or values. "
            "Choose another --out, or replace it with --overwrite.",
        )


def _predict_missing(
    task: PredictionTask[Any, Input, Any, Any],
    columns: Columns,
    discovered: Discovered,
    manifest: Manifest,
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
    reviewer = Reviewer()

    def record(preprocessed: Input, output: Any) -> ManifestEntry:
        scan, path = digest_of(preprocessed.case.scan_key), str(preprocessed.case.images[0])
        result, models = columns.numbers(output), task.model_references
        review = reviewer.review(
            *columns.assess(preprocessed, output),
            flags=(),
            draw=lambda: case_figure("", "", [preprocessed.array]).png,
        )
        entry = ManifestEntry(
            scan, path, request, states[scan], result, models=models, review=review
        )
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
