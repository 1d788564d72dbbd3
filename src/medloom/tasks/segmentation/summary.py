"""Aggregates per-case segmentation metrics over the cases, for each label and overall."""

from collections.abc import Collection, Iterator, Sequence
from functools import cached_property

import numpy as np

from medloom.data.cases import Case
from medloom.data.labels import label_key
from medloom.io.volume import Array
from medloom.tasks.agreement import limits_of_agreement
from medloom.tasks.intervals import NON_NEGATIVE, Estimates, Metrics, Patients
from medloom.tasks.segmentation.metrics import CaseScores, metric_by_label

OVERLAPS: Collection[str] = ("dice", "iou", "nsd")


class MaskSummary:
    """Its arrays are (cases, labels), and NaN where a case does not have the label."""

    def __init__(
        self,
        cases: Sequence[Case],
        scores: Sequence[CaseScores],
        label_keys: Collection[str] | None = None,
    ) -> None:
        self.scores, self.patients = scores, Patients([case.patient_key for case in cases])
        self.labels = [
            label
            for label in metric_by_label(scores, "dice")
            if label_keys is None or label_key(label) in label_keys
        ]
        computed = next((metrics for case in scores for metrics in case.by_label.values()), {})
        self.values = {name: self._matrix(name) for name in computed}
        self.unit = "pixels" if "true_pixels" in computed else "ml"

    def _matrix(self, name: str) -> Array:
        by_label = metric_by_label(self.scores, name)
        return np.array([by_label[label] for label in self.labels]).T

    @property
    def sizes(self) -> tuple[Array, Array]:
        """The true and the predicted volumes or areas."""
        return self.values[f"true_{self.unit}"], self.values[f"found_{self.unit}"]

    @cached_property
    def counted_cases(self) -> dict[str, Array]:
        true, predicted = self.sizes
        return {
            "cases": np.isfinite(self.values["dice"]),
            "missed": (true > 0) & (predicted == 0),
            "falsely_found": (true == 0) & (predicted > 0),
        }

    @cached_property
    def detected_hd95(self) -> Array:
        """HD95 where both masks hold the structure, so that it is a distance between surfaces."""
        return np.where(np.minimum(*self.sizes) > 0, self.values["hd95"], np.nan)

    def _estimates(self) -> Iterator[tuple[str, Estimates]]:
        """Validation computes Dice alone."""
        values, patients = self.values, self.patients
        yield "dice", Estimates.of_mean(values["dice"], patients)
        if "hd95" not in values:
            return
        distances = 0.0, max(case.diagonal_mm for case in self.scores)
        yield "nsd", Estimates.of_mean(values["nsd"], patients)
        yield "hd95", Estimates.of_mean(values["hd95"], patients, distances)
        yield "hd95_detected", Estimates.of_mean(self.detected_hd95, patients, distances)
        yield "iou", Estimates.of_mean(values["iou"], patients)
        true, detected, false = (
            np.nan_to_num(values[f"{kind}_lesions"])
            for kind in ("true", "detected", "false_positive")
        )
        yield "lesion_f1", Estimates.of_proportion(2 * detected, true + detected + false, patients)
        yield "lesion_sensitivity", Estimates.of_proportion(detected, true, patients)
        per_scan = Estimates.of_mean(values["false_positive_lesions"], patients, NON_NEGATIVE)
        yield "false_positives_per_scan", per_scan

    @cached_property
    def metrics(self) -> list[Metrics]:
        """The macro averages, followed by each label's metrics."""
        if not self.labels:
            return [{}]
        columns = {name: [metric.macro(), *metric.by_label()] for name, metric in self._estimates()}
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]

    def quartiles(self, column: int) -> dict[str, list[float]]:
        """Returns a label's first quartile, median and third quartile of each per-case metric."""
        values = {name: matrix for name, matrix in self.values.items() if name in OVERLAPS}
        values |= {"hd95_detected": self.detected_hd95} if "hd95" in self.values else {}
        return {
            name: np.nanquantile(matrix[:, column], (0.25, 0.5, 0.75)).tolist()
            for name, matrix in values.items()
            if np.isfinite(matrix[:, column]).any()
        }

    def paired_sizes(self, column: int) -> tuple[Array, Array]:
        """Returns a label's true and predicted sizes, in the cases where either mask holds it."""
        true, predicted = (
            sizes[self.counted_cases["cases"][:, column], column] for sizes in self.sizes
        )
        return true, predicted

    def volume_agreement(self, column: int) -> dict[str, float]:
        """Returns Bland and Altman's bias and 95% limits of agreement, in mL or pixels."""
        true, predicted = self.paired_sizes(column)
        return {f"volume_{name}": n for name, n in limits_of_agreement(predicted - true).items()}
