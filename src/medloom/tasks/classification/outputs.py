"""Writes `predictions.csv`, and matches the rows of any tool's to the scored cases."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np

from medloom.core import ranks
from medloom.core.errors import counted, listing
from medloom.data.cases import Case, Discovered
from medloom.data.labels import Classes
from medloom.data.preprocessing.base import Input
from medloom.io.files import UnusableFile, absolute, pretty_path
from medloom.io.predictions import Manifest, ManifestEntry, PredictionsFile, digest_of
from medloom.io.volume import Array
from medloom.tasks.base import PredictionTask, input_state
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
    file, names = PredictionsFile(folder), classes.names
    file.refuse_to_overwrite(names, map(Path, sources))
    manifest, request = Manifest(folder, "labels", is_valid=True), digest_of(task.request())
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
        entry = ManifestEntry(scan, path, request, states[scan], output.probabilities.tolist())
        manifest.add(entry)
        return entry

    failed = {*missing}
    for _, entry in task.each(record, [*missing.values()], discovered.problems, "Predicting"):
        manifest.add(entry, writes=False)
        failed.discard(entry.scan)
    earlier = [scan for scan in manifest.entries if scan not in states and file.path.exists()]
    entries = [manifest.entries[scan] for scan in (*earlier, *states) if scan not in failed]
    entries = [entry for entry in entries if entry.request == request]
    probabilities = np.reshape([entry.result for entry in entries], (-1, len(names)))
    chosen = choose(probabilities)
    labels = [";".join(compress(names, row)) for row in chosen]
    if len(states) > len(failed) and ranks.is_first():
        file.write([entry.name for entry in entries], labels, names, probabilities)
    result = PredictResult(folder, masks={}, volumes_ml={}, kept=len(states) - len(missing))
    for entry, label in zip(entries, labels, strict=True):
        if entry.scan in states:
            result.labels[entry.name] = label
            result.probabilities[entry.name] = dict(zip(names, entry.result, strict=True))
    return result


def read_labels(file: PredictionsFile, cases: Sequence[Case]) -> tuple[list[str], Array]:
    """Returns the file's classes, and their (cases, classes) probabilities.

    Rows are matched to cases by path or, if the path does not exist, by a unique file name.
    """
    images, names, probabilities = file.read()
    by_path: dict[Path, list[int]] = defaultdict(list)
    by_name: dict[str, list[int]] = defaultdict(list)
    bases = {file.folder, Path.cwd(), *(case.source.path.parent for case in cases)}
    for row, written in enumerate(image.replace("\\", "/") for image in images):
        paths = {path for base in bases if (path := absolute(base / written)).exists()}
        for path in paths:
            by_path[path].append(row)
        if not paths:
            by_name[Path(written).name].append(row)
    rows = [by_path[case.images[0]] or by_name[case.images[0].name] for case in cases]
    if unclear := [pretty_path(cases[n].images[0]) for n, row in enumerate(rows) if len(row) != 1]:
        raise UnusableFile(
            file.path,
            f"has no row, or several, for {counted(len(unclear), 'case')}\n{listing(unclear)}\n"
            "Omitting them would inflate the metrics. Predict them, or choose another --split.",
        )
    return names, probabilities[np.ravel(rows)]
