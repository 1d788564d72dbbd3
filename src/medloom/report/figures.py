"""Draws curves, slices and classification results as PNG figures.

Text from users goes into the page, not into the figures.
"""

import io
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from medloom.core.settings import Spacing
from medloom.io.volume import Array, is_single_slice

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Key = TypeVar("Key")

CALIBRATION_BINS = 10
TILE_SIZE = 160
MAP_OPACITY = 0.7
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
        steps, values, colour = np.array([*by_step]), np.array([*by_step.values()]), f"C{index}"
        if (span := len(steps) // 50) > 1:
            plot.plot(steps, values, color=colour, alpha=0.25, linewidth=0.5)
            kernel = np.ones(span) / span
            steps, values = (np.convolve(row, kernel, "valid") for row in (steps, values))
        marker = "o" if len(steps) < 30 else None
        plot.plot(steps, values, color=colour, label=name, marker=marker, markersize=4)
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
    x, y, z = (fullest_slice(foreground, axis) for axis in range(3))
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
    low, high = display_range([first[plane] for plane in planes])
    extents = [np.delete(np.multiply(first.shape, spacing_mm), axis) for _, axis, _ in views]
    heights = np.clip([height / width for width, height in extents], 0.4, 1.5)
    figure = new_figure(1.6 * len(columns) + 0.3, 1.6 * heights.sum() + 0.9)
    grid = figure.subplots(len(views), len(columns), height_ratios=heights, squeeze=False)
    grey = colormaps["gray"].with_extremes(bad="#27476e")
    palette, count = ListedColormap(COLOURS), len(COLOURS)
    for row, (view, _, directions), plane, (width, height) in zip(
        grid, views, planes, extents, strict=True
    ):
        for plot, (image, classes) in zip(row, columns.values(), strict=True):
            style = {"origin": "lower", "extent": (0, width, 0, height), "interpolation": "nearest"}
            plot.imshow(image[plane].T, cmap=grey, vmin=low, vmax=high, **style)
            if classes is not None:
                colours = np.ma.masked_where(classes[plane] <= 0, (classes[plane] - 1) % count).T
                plot.imshow(colours, cmap=palette, vmin=-0.5, vmax=count - 0.5, alpha=0.55, **style)
            plot.set_xticks([0.04 * width, 0.96 * width], list(directions), fontsize=7)
            plot.set_yticks([])
            plot.tick_params(length=0, pad=2)
        row[0].set_ylabel(view, fontsize=9)
    for plot, name in zip(grid[0], columns, strict=True):
        plot.set_title(name, fontsize=9)
    return png_of(figure)


def fullest_slice(foreground: Array, axis: int) -> int:
    """Returns the index of the slice with the most foreground, or else of the middle slice."""
    counts = foreground.sum(tuple({0, 1, 2} - {axis}))
    return int(counts.argmax()) if counts.any() else len(counts) // 2


def display_range(planes: Sequence[Array]) -> Array:
    return np.percentile(np.concatenate(planes, axis=None), (0.5, 99.5))


def new_figure(width: float, height: float) -> "Figure":
    # pyplot is avoided because it would take over a notebook's backend.
    from matplotlib.figure import Figure

    return Figure((width, height), dpi=130, layout="constrained")


def png_of(figure: "Figure") -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", metadata={"Software": None})
    return buffer.getvalue()


def _unit_square(x_label: str, y_label: str) -> Any:
    plot = new_figure(3.8, 3.5).subplots()
    plot.plot([0, 1], [0, 1], color="#9aa4af", linestyle=":", linewidth=1)
    plot.set(xlabel=x_label, ylabel=y_label, xlim=(-0.02, 1.02), ylim=(-0.02, 1.02))
    plot.spines[["top", "right"]].set_visible(False)
    return plot


def roc_figure(names: Sequence[str], probabilities: Array, truth: Array) -> ReportFigure:
    """`truth` is a (cases, classes) array of 1 and 0; any other value is ignored."""
    plot, legend = _unit_square("1 − specificity", "sensitivity"), {}
    for index, (name, scores, targets) in enumerate(
        zip(names, probabilities.T, truth.T, strict=True)
    ):
        groups = [np.sort(scores[targets == target]) for target in (0, 1)]
        if all(map(len, groups)):
            thresholds = np.append(np.unique(scores), np.inf)
            legend[name] = COLOURS[index % len(COLOURS)]
            rates = (1 - np.searchsorted(group, thresholds) / len(group) for group in groups)
            plot.plot(*rates, color=legend[name], linewidth=1.3)
    return ReportFigure("ROC curves", "", png_of(plot.figure), legend)


def calibration_figure(confidence: Array, correct: Array, multi_label: bool) -> ReportFigure:
    plot = _unit_square("probability", "fraction positive" if multi_label else "accuracy")
    bins = np.minimum(confidence * CALIBRATION_BINS, CALIBRATION_BINS - 1).astype(int)
    predicted, observed, fractions = np.array(
        [
            (confidence[in_bin].mean(), correct[in_bin].mean(), in_bin.mean())
            for in_bin in bins == np.unique(bins)[:, None]
        ]
    ).T
    plot.plot(predicted, observed, color="C0", linewidth=1)
    plot.scatter(predicted, observed, s=10 + 300 * fractions, color="C0")
    caption = (
        f"{'Every label' if multi_label else 'The predicted class'} of each case; a dot's area "
        "shows how many cases are in its bin. "
        f"Expected calibration error {fractions @ abs(predicted - observed):.3f}. "
        "Class balancing and text prompts raise the probabilities of rare labels."
    )
    return ReportFigure("Calibration", caption, png_of(plot.figure))


def case_figure(title: str, caption: str, inputs: Sequence[Array]) -> ReportFigure:
    """Shows (C, H, W) images, uint8 or 0 to 1, or the middle slices of volumes, side by side."""
    return _side_by_side(title, caption, [tile for values in inputs for tile in _tiles(values)])


def heatmap_figure(title: str, caption: str, image: Array, values: Array) -> ReportFigure:
    """Shows a (C, H, W) image beside a copy with the positive part of a coarse heatmap in red."""
    from PIL import Image

    [tile] = _tiles(image)
    smooth = Image.fromarray(values).resize(tile.shape[1::-1], Image.Resampling.BICUBIC)
    heat = np.asarray(smooth).clip(min=0)[..., None]
    heat *= MAP_OPACITY / (heat.max() or 1)
    overlay = np.atleast_3d(tile) * (1 - heat) + heat * np.array([255, 30, 0])
    return _side_by_side(title, caption, [tile, overlay.astype(np.uint8)])


def _side_by_side(title: str, caption: str, tiles: Sequence[Array]) -> ReportFigure:
    from PIL import Image

    row = Image.new("RGB", (len(tiles) * (TILE_SIZE + 4) - 4, TILE_SIZE), "white")
    for index, tile in enumerate(tiles):
        row.paste(Image.fromarray(tile).resize((TILE_SIZE,) * 2), (index * (TILE_SIZE + 4), 0))
    buffer = io.BytesIO()
    row.save(buffer, "PNG")
    return ReportFigure(title, caption, buffer.getvalue())


def _tiles(values: Array) -> list[Array]:
    if values.ndim == 4:
        volume = values[0]
        slices = [volume.take(volume.shape[axis] // 2, axis).T[::-1] for axis in (2, 1, 0)]
        limits = display_range(slices)
        return [np.interp(plane, limits, (0, 255)).astype(np.uint8) for plane in slices]
    pixels = values if values.dtype == np.uint8 else (values.clip(0, 1) * 255).astype(np.uint8)
    return [np.moveaxis(pixels, 0, -1) if len(values) == 3 else pixels[0]]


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
        plot.get_lines(), [*curves], loc="outside lower center", ncols=2, frameon=False, fontsize=8
    )
    for text in legend.get_texts():
        text.set_parse_math(False)  # a `$` in a model's name is not mathematics
    return ReportFigure("Label efficiency", "With 95% confidence intervals.", png_of(plot.figure))
