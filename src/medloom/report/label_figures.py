"""Draws the figures for classification and for 2D images."""

import io
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from medloom.io.volume import Array
from medloom.report.figures import COLOURS, ReportFigure, new_figure, png_of

CALIBRATION_BINS = 10
TILE_SIZE = 160
MAP_OPACITY = 0.7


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
        f"shows their number. "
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
        limits = np.percentile(np.concatenate(slices, axis=None), (0.5, 99.5))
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
