"""Plots of an evaluation: ROC curves, calibration, volume agreement and label efficiency."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from medloom.io.volume import Array
from medloom.report.figures import COLOURS, ReportFigure, colours_of, new_figure

MAX_CURVES = len(COLOURS)
GREY = "#9aa4af"


def _axes(x_label: str, y_label: str) -> Any:
    plot = new_figure(3.8, 3.5).subplots()
    plot.set(xlabel=x_label, ylabel=y_label)
    plot.spines[["top", "right"]].set_visible(False)
    return plot


def _unit_square(x_label: str, y_label: str) -> Any:
    plot = _axes(x_label, y_label)
    plot.plot([0, 1], [0, 1], color=GREY, linestyle=":", linewidth=1)
    plot.set(xlim=(-0.02, 1.02), ylim=(-0.02, 1.02))
    return plot


def _shown(count: int) -> str:
    return f" The first {MAX_CURVES} of {count:,} labels are shown." * (count > MAX_CURVES)


def roc_figure(names: Sequence[str], probabilities: Array, truth: Array) -> ReportFigure:
    """`truth` is a (cases, classes) array of 1 and 0; any other value is ignored."""
    plot, legend = _unit_square("1 − specificity", "sensitivity"), {}
    for index, (name, colour) in enumerate(colours_of(names[:MAX_CURVES]).items()):
        scores = probabilities[:, index]
        groups = [np.sort(scores[truth[:, index] == target]) for target in (0, 1)]
        if all(map(len, groups)):
            thresholds, legend[name] = np.append(np.unique(scores), np.inf), colour
            rates = (1 - np.searchsorted(group, thresholds) / len(group) for group in groups)
            plot.plot(*rates, color=colour, linewidth=1.3)
    return ReportFigure.of("ROC curves", _shown(len(names)).strip(), plot.figure, legend)


def calibration_figure(bins_by_label: Mapping[str, Array]) -> ReportFigure:
    """Each label has the mean probability, mean outcome and fraction of the cases of its bins."""
    plot = _unit_square("predicted probability", "observed frequency")
    legend = colours_of([*bins_by_label][:MAX_CURVES])
    for name, colour in legend.items():
        predicted, observed, fractions = bins_by_label[name]
        plot.plot(predicted, observed, color=colour, linewidth=0.7, alpha=0.6)
        plot.scatter(predicted, observed, s=4 + 200 * fractions, color=colour, alpha=0.8)
    caption = "A dot's area shows how many cases are in its bin." + _shown(len(bins_by_label))
    return ReportFigure.of("Calibration", caption, plot.figure, legend)


def bland_altman_figure(
    label: str, colour: str, true: Array, predicted: Array, lines: Sequence[float], unit: str = ""
) -> ReportFigure:
    """`lines` are the mean difference and its limits of agreement."""
    unit = f", {unit}" * bool(unit)
    plot = _axes(f"mean of true and predicted{unit}", f"predicted − true{unit}")
    plot.scatter((true + predicted) / 2, predicted - true, s=14, color=colour)
    for height, style in zip(lines, ("-", "--", "--"), strict=False):
        plot.axhline(height, color=GREY, linestyle=style, linewidth=1)
    names = "Bias", "with limits of agreement from", "to"
    caption = " ".join(f"{name} {line:+.3g}" for name, line in zip(names, lines, strict=False))
    return ReportFigure.of(f"Bland-Altman plot: {label}", caption, plot.figure, {label: colour})


def scatter_figure(true: Array, predicted: Array) -> ReportFigure:
    plot = _axes("true", "predicted")
    plot.scatter(true, predicted, s=14, color=COLOURS[0], alpha=0.6)
    plot.axline((true[0], true[0]), slope=1, color=GREY, linestyle=":", linewidth=1)
    return ReportFigure.of("Scatter plot", "The dotted line is perfect agreement.", plot.figure)


def label_efficiency_figure(
    metric: str,
    curves: Mapping[str, Mapping[int, tuple[float, float, float]]],
    dashed: Sequence[str],
) -> ReportFigure:
    """Each curve holds a score and its confidence interval for each number of labelled patients."""
    plot: Any = new_figure(6.4, 4.2).subplots()
    for index, (name, by_patients) in enumerate(curves.items()):
        score, low, high = np.array([*by_patients.values()]).T
        # Offset the curves slightly, so that their intervals do not hide each other.
        positions = np.array([*by_patients]) * 1.025 ** (index - (len(curves) - 1) / 2)
        style: dict[str, Any] = {"color": f"C{index}", "linestyle": "--" if name in dashed else "-"}
        plot.plot(positions, score, marker="o", markersize=4, **style)
        plot.vlines(positions, low, high, color=style["color"], linewidth=1)
    counts = sorted({count for curve in curves.values() for count in curve})
    plot.set(xscale="log", xlabel="labelled patients", ylabel=metric)
    plot.set_xticks(counts, [f"{count:,}" for count in counts])
    plot.set_xticks([], minor=True)
    plot.grid(alpha=0.3)
    plot.spines[["top", "right"]].set_visible(False)
    legend = plot.figure.legend(
        plot.get_lines(), [*curves], loc="outside lower center", frameon=False, fontsize=8
    )
    for text in legend.get_texts():
        text.set_parse_math(False)  # a `$` in a model's name is not mathematics
    return ReportFigure.of("Label efficiency", "With 95% confidence intervals.", plot.figure)
