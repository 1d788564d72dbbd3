"""The ground truth of an image-text model: each image's report, and any labels that it has."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import median
from typing import Any

from medloom.core.console import warn
from medloom.data.cases import Case, Discovered
from medloom.data.checks import CheckedCase
from medloom.data.labels import Classes, Labels, classes_of, label_key
from medloom.data.text import read_report_files
from medloom.data.training_data import TrainingData
from medloom.io.model_folder import ModelInfo
from medloom.tasks.classification.target import ClassTarget
from medloom.tasks.targets import Target

MAX_WORDS_IN_A_LABEL = 5


class ReportTarget(ClassTarget):
    noun = "a report"
    missing = (
        "no image has a report. Give a table with a `text` column, or with `findings` and "
        "`impression`. --set data.columns.text=NAME names any other column."
    )

    def is_in(self, case: Case) -> bool:
        return case.report is not None

    def for_scoring(self) -> Target:
        return _ReportOrLabel()

    def read(self, discovered: Discovered) -> Discovered:
        return read_report_files(discovered)

    def labels(self, train: Sequence[CheckedCase], all_cases: Sequence[Case]) -> Labels:
        """Returns the model's default prompts. Free text must not reach a model folder."""
        cases = [checked.case for checked in train]
        names, patients = Classes.of(cases).names, defaultdict(set)
        for case in cases:
            for name in classes_of(case):
                patients[label_key(name)].add(case.patient_key)
        counts = [len(patients[label_key(name)]) for name in names]
        is_long = any(len(name.split()) > MAX_WORDS_IN_A_LABEL for name in names)
        if is_long or 2 * counts.count(1) > len(counts):
            warn(
                "the labels look like free text: they are long, or mostly one patient's. "
                "The model will not keep their names, so `predict` will need --prompt."
            )
            return {}
        return dict(enumerate(names))

    def identity(
        self, train: Sequence[CheckedCase], labels: Labels, classes: Classes
    ) -> list[object]:
        reports = [checked.case.report for checked in train]
        return [*reports, *super().identity(train, labels, classes)]

    def summary(self, data: TrainingData[Any], info: ModelInfo) -> dict[str, str]:
        reports = [str(cached.checked.case.report) for cached in data.train]
        words = median(len(report.split()) for report in reports)
        about = f"{len(set(reports)):,} different ones, of a median {words:g} words"
        return super().summary(data, info) | {"reports": about}


class _ReportOrLabel(ReportTarget):
    noun = "a label or a report"
    missing = f"{ReportTarget.missing}\nAnd {ClassTarget.missing}"

    def is_in(self, case: Case) -> bool:
        return case.report is not None or case.class_labels is not None
