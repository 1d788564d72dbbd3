"""The metrics of regression, and the result and the report of `evaluate`."""

import math
from collections.abc import Callable, Collection, Sequence

import numpy as np

from medloom.data.cases import Case
from medloom.io.volume import Array
from medloom.report.figures import COLOURS, case_figure
from medloom.report.page import Section
from medloom.report.plots import bland_altman_figure, scatter_figure
from medloom.tasks.agreement import limits_of_agreement, quadratic_kappa
from medloom.tasks.intervals import (
    NON_NEGATIVE,
    Estimates,
    Metrics,
    Patients,
    intervals_of,
    means_of,
    ratio,
    with_interval,
)
from medloom.tasks.regression.target import VALUE, values_of
from medloom.tasks.results import (
    Evaluation,
    Measure,
    Measured,
    summary_of,
    title_of,
    warn_of_few_patients,
)

MAX_SHOWN_ERRORS = 8
ABOUT = (
    "With 95% confidence intervals over patients. MAE and RMSE are in the unit of the values. R² "
    "is the fraction of their variance that the predictions explain: always predicting the mean "
    "gives 0. For kappa, which integer values get, the predictions are rounded."
)
ABOUT_AGREEMENT = (
    "The mean of the predicted minus the true value, with Bland and Altman's 95% limits of "
    "agreement."
)


def value_metrics(cases: Sequence[Case], predicted: Array) -> Metrics:
    true, patients = values_of(cases), Patients([case.patient_key for case in cases])
    errors, centred = predicted - true, true - true[0]  # equal values then have no variance at all

    def r2(squared_error: Array, mean: Array, square: Array) -> Array:
        return 1 - ratio(squared_error, square - mean**2)

    estimates = {
        "mae": Estimates.of_mean(abs(errors)[:, None], patients, NON_NEGATIVE),
        "rmse": Estimates.of_function(np.sqrt, [errors**2], patients, NON_NEGATIVE),
        "r2": Estimates.of_function(r2, [errors**2, centred, centred**2], patients, (-math.inf, 1)),
    }
    if (true == true.round()).all():
        grades = predicted.round().clip(true.min(), true.max())
        estimates["kappa"] = quadratic_kappa(true, grades, patients)
    return {name: metric.macro() for name, metric in estimates.items()}


def summarise_values(split: str, cases: Sequence[Case], predicted: Array) -> Evaluation:
    warn_of_few_patients(cases)
    metrics, agreement = value_metrics(cases, predicted), _agreement(cases, predicted)
    rows = [
        {"case": case.name, "patient": case.patient}
        | {"true_value": case.value, "predicted_value": value}
        for case, value in zip(cases, predicted.tolist(), strict=True)
    ]
    cells = {name.replace("_", " ").capitalize(): f"{n:+.4g}" for name, n in agreement.items()}
    return Evaluation(
        task="values",
        split=split,
        **summary_of(len(cases), metrics),
        labels={VALUE: {**means_of(metrics), **agreement, "cases": len(cases)}},
        per_case=rows,
        table=[{"Cases": f"{len(cases):,}"} | _cells(metrics)],
        label_intervals={VALUE: intervals_of(metrics)},
        details=[Section("Agreement", ABOUT_AGREEMENT, [cells])],
    )


def _cells(metrics: Metrics) -> dict[str, str]:
    """Small values get enough decimals for three digits."""
    cells = {}
    for name, estimate in metrics.items():
        is_error = estimate and estimate.limits == NON_NEGATIVE and estimate.mean > 0
        digits = 2 - math.floor(math.log10(estimate.mean)) if estimate and is_error else 3
        cells[title_of(name)] = with_interval(estimate, decimals=max(3, digits))
    return cells


def _agreement(cases: Sequence[Case], predicted: Array) -> dict[str, float]:
    return limits_of_agreement(predicted - values_of(cases))


def measure_values(cases: Sequence[Case], predicted: Array) -> Measure:
    def measure(rows: Sequence[int], labels: Collection[str]) -> Measured:
        return Measured(value_metrics([cases[row] for row in rows], predicted[[*rows]]), {})

    return measure


def value_tables(evaluation: Evaluation) -> list[Section]:
    return [Section("Scores", ABOUT, evaluation.table), *evaluation.details]


def value_figures(
    cases: Sequence[Case], predicted: Array, pixels_of: Callable[[int], Array]
) -> list[Section]:
    true, lines = values_of(cases), [*_agreement(cases, predicted).values()]
    plots = [
        scatter_figure(true, predicted),
        bland_altman_figure(VALUE, COLOURS[0], true, predicted, lines),
    ]
    worst = [
        case_figure(
            cases[n].name, f"True {true[n]:g}; predicted {predicted[n]:.4g}", [pixels_of(n)]
        )
        for n in np.argsort(-abs(predicted - true), kind="stable")[:MAX_SHOWN_ERRORS].tolist()
    ]
    return [
        Section("Predicted against true values", figures=plots),
        Section("Largest errors", figures=worst, figure_rem=11),
    ]
