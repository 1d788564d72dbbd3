"""Checks and preprocesses the unlabelled scans that a run learns from."""

from collections.abc import Sequence
from typing import Any

from medloom.core.console import warn
from medloom.core.errors import counted, listing
from medloom.core.settings import Tree
from medloom.data.checks import check_cases, stop_at_errors
from medloom.data.splits import subsample_cases
from medloom.data.training_data import TrainingData
from medloom.io.files import pretty_path


def cache_unlabelled(config: Tree, data: TrainingData[Any], max_scans: int) -> Sequence[Any]:
    """A scan that cannot be used is left out with a warning, since the run does not need it."""
    checked = check_cases(subsample_cases(data.unlabelled, max_scans))
    stop_at_errors([problem for problem in checked.problems if problem.severity == "warning"], "")
    usable = data.preprocessor.matching(checked.cases, [scan.checked for scan in data.train])
    kept = {entry.case.scan_key for entry in usable}
    reasons = [str(problem) for problem in checked.problems if problem.severity == "error"]
    reasons += (
        f"{pretty_path(entry.case.place)} is {'+'.join(entry.stats.modalities)}, "
        "which no labelled scan is."
        for entry in checked.cases
        if entry.case.scan_key not in kept
    )
    if reasons:
        warn(f"leaving out {counted(len(reasons), 'unlabelled scan')}\n{listing(reasons)}")
    return data.preprocessor.cache(config, usable, augmented=True)
