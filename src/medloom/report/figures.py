"""Draws curves and slices as PNG figures. Text from users goes into the page, not the figures."""

import io
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, TypeVar

import numpy as np

from medloom.core.settings import Spacing
from medloom.io.volume import Array, is_single_slice

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Key = TypeVar("Key")

_VIEWS = (("Axial", 2, "LR"), ("Coronal", 1, "LR"), ("Sagittal", 0, "PA"))
COLOURS = (
    *("#ff7f0e", "#17becf", "#2ca02c", "#d62728", "#9467bd", "#ffe119", "#e377c2"),
    *("#1f77b4", "#bcbd22", "#8c564b", "#ffbb78", "#9edae5", "#98df8a", "#ff9896"),
    *("#c5b0d5", "#800000", "#f7b6d2", "#aec7e8", "#008080", "#c49c94"),
)


@dataclass(frozen=True)
class ReportFigure:
    title: str
    caption: str
    png: bytes
    legend: Mapping[str, str] = field(default_factory=dict)
    """The colour of each label."""


def best_median_worst(scores: Mapping[Key, float]) -> dict[str, Key]:
    order = sorted((key for key in scores if not math.isnan(scores[key])), key=scores.__getitem__)
    if len(order) < 2:
        return {"The only case": order[0]} if order else {}
    median = {"Median": order[len(order) // 2]} if len(order) > 2 else {}
    return {"Best": order[-1], **median, "Worst": order[0]}


def curve_figure(title: str, series: Mapping[str, Mapping[int, float]]) -> ReportFigure:
    """Plots values by step. A long series is drawn faintly under its running mean."""
    figure = new_figure(4.6, 2.9)
    plot = figure.subplots()
    for index, (name, by_step) in enumerate(series.items()):
        steps, values, colour = (
            np.array(list(by_step)),
            np.array(list(by_step.values())),
            f"C{index}",
        )
        if (span := len(steps) // 50) > 1:
            plot.plot(steps, values, color=colour, alpha=0.25, linewidth=0.5)
            steps, values = (
                np.convolve(row, np.ones(span) / span, "valid") for row in (steps, values)
            )
        plot.plot(
            steps,
            values,
            color=colour,
            label=name,
            marker="o" if len(steps) < 30 else None,
            markersize=4,
        )
    plot.set_xlabel("step")
    plot.grid(alpha=0.3)
    plot.spines[["top", "right"]].set_visible(False)
    if len(series) > 1:
        plot.legend(frameon=False)
    return ReportFigure(title, "", png_of(figure))


def reconstruction_figure(
    title: str, spacing_mm: Spacing, image: Array, visible: Array, reconstruction: Array
) -> ReportFigure:
    x, y, z = (side // 2 for side in image.shape)
    panels = {
        "Scan": (image, None),
        "What the encoder sees": (np.where(visible, image, np.nan), None),
        "Reconstruction": (np.where(visible, image, reconstruction), None),
    }
    caption = (
        "Masked patches are blue. The network predicts each patch's normalised intensities; "
        "a patch's mean and contrast are taken from the scan, not predicted."
    )
    return ReportFigure(title, caption, _draw_slices(panels, (x, y, z), spacing_mm))


def overlay_figure(
    title: str,
    spacing_mm: Spacing,
    image: Array,
    truth: Array,
    prediction: Array,
    labels: Sequence[str],
) -> ReportFigure:
    """`truth` and `prediction` hold classes 1, 2, ... in the order of `labels`."""
    foreground = (truth > 0) | (prediction > 0)
    x, y, z = (
        int(foreground.sum(others).argmax()) if foreground.any() else image.shape[axis] // 2
        for axis, others in enumerate(((1, 2), (0, 2), (0, 1)))
    )
    panels = {
        "Scan": (image, None),
        "Ground truth": (image, truth),
        "Prediction": (image, prediction),
    }
    legend = {name: COLOURS[index % len(COLOURS)] for index, name in enumerate(labels)}
    return ReportFigure(title, "", _draw_slices(panels, (x, y, z), spacing_mm), legend)


def _draw_slices(
    columns: Mapping[str, tuple[Array, Array | None]],
    centre: tuple[int, int, int],
    spacing_mm: Spacing,
) -> bytes:
    """Draws three views of volumes in RAS orientation, each with its label map overlaid."""
    from matplotlib import colormaps
    from matplotlib.colors import ListedColormap

    first = next(iter(columns.values()))[0]
    views = (("", 2, "  "),) if is_single_slice(spacing_mm) else _VIEWS
    planes = [(slice(None),) * axis + (centre[axis],) for _, axis, _ in views]
    low, high = np.percentile(
        np.concatenate([first[plane].ravel() for plane in planes]), (0.5, 99.5)
    )
    extents = [np.delete(np.multiply(first.shape, spacing_mm), axis) for _, axis, _ in views]
    heights = np.clip([height / width for width, height in extents], 0.4, 1.5)
    figure = new_figure(1.6 * len(columns) + 0.3, 1.6 * heights.sum() + 0.9)
    grid = figure.subplots(len(views), len(columns), height_ratios=heights, squeeze=False)
    grey = colormaps["gray"].with_extremes(bad="#27476e")
    for row, (view, _, directions), plane, (width, height) in zip(
        grid, views, planes, extents, strict=True
    ):
        for plot, (image, classes) in zip(row, columns.values(), strict=True):
            style = {"origin": "lower", "extent": (0, width, 0, height), "interpolation": "nearest"}
            plot.imshow(image[plane].T, cmap=grey, vmin=low, vmax=high, **style)
            if classes is not None:
                colours = np.ma.masked_where(
                    classes[plane] <= 0, (classes[plane] - 1) % len(COLOURS)
                ).T
                plot.imshow(
                    colours,
                    cmap=ListedColormap(COLOURS),
                    vmin=-0.5,
                    vmax=len(COLOURS) - 0.5,
                    alpha=0.55,
                    **style,
                )
            plot.set_xticks([0.04 * width, 0.96 * width], list(directions), fontsize=7)
            plot.set_yticks([])
            plot.tick_params(length=0, pad=2)
        row[0].set_ylabel(view, fontsize=9)
    for plot, name in zip(grid[0], columns, strict=True):
        plot.set_title(name, fontsize=9)
    return png_of(figure)


def new_figure(width: float, height: float) -> "Figure":
    # pyplot is avoided because it would take over a notebook's backend.
    from matplotlib.figure import Figure

    return Figure((width, height), dpi=130, layout="constrained")


def png_of(figure: "Figure") -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", metadata={"Software": None})
    return buffer.getvalue()
