"""Draws training curves, slices and images as figures for a report.

A page shows users' text itself, since a figure's font may lack its characters.
"""

import io
import math
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import cycle
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from medloom.core.settings import Spacing
from medloom.io.volume import Array, is_single_slice

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Key = TypeVar("Key")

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
    drawing: "Figure | None" = field(default=None, compare=False)
    """It is kept for a figure that is also saved as SVG."""

    @classmethod
    def of(
        cls, title: str, caption: str, drawing: "Figure", legend: Mapping[str, str] | None = None
    ) -> "ReportFigure":
        return cls(title, caption, png_of(drawing), legend or {}, drawing)

    def write_svg(self, path: Path) -> None:
        """Saves the drawing with its legend, and with its text as text, for editing."""
        from matplotlib import rc_context
        from matplotlib.patches import Patch

        assert self.drawing
        style: Any = {"svg.fonttype": "none", "svg.hashsalt": "medloom", "text.parse_math": False}
        with rc_context(style), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph")  # the viewer's fonts draw the text
            if self.legend:
                patches = [Patch(color=colour) for colour in self.legend.values()]
                place: Any = {"loc": "upper center", "bbox_to_anchor": (0.5, 0), "ncols": 2}
                self.drawing.legend(patches, [*self.legend], frameon=False, fontsize=8, **place)
            with path.open("wb") as file:
                self.drawing.savefig(
                    file, format="svg", bbox_inches="tight", metadata={"Date": None}
                )


def colours_of(labels: Iterable[str]) -> dict[str, str]:
    """A label's colour follows from its place among all the labels, in every figure."""
    return dict(zip(labels, cycle(COLOURS)))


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
    return ReportFigure.of(title, caption, _draw_slices(panels, (x, y, z), spacing_mm))


def overlay_figure(
    title: str,
    spacing_mm: Spacing,
    image: Array,
    truth: Array,
    prediction: Array,
    labels: Sequence[str],
) -> ReportFigure:
    """`truth` and `prediction` hold classes 1, 2, ... in the order of `labels`.

    A colour image has its channels on a fourth axis.
    """
    foreground = (truth > 0) | (prediction > 0)
    x, y, z = (fullest_slice(foreground, axis) for axis in range(3))
    panels = {
        "Scan": (image, None),
        "Ground truth": (image, truth),
        "Prediction": (image, prediction),
    }
    return ReportFigure.of(
        title, "", _draw_slices(panels, (x, y, z), spacing_mm), colours_of(labels)
    )


def _draw_slices(
    columns: Mapping[str, tuple[Array, Array | None]],
    centre: tuple[int, int, int],
    spacing_mm: Spacing,
) -> "Figure":
    """Draws three views of volumes in RAS orientation, each with its label map overlaid."""
    from matplotlib import colormaps
    from matplotlib.colors import ListedColormap

    first = next(iter(columns.values()))[0]
    views = (("", 2, "  "),) if is_single_slice(spacing_mm) else _VIEWS
    planes = [(slice(None),) * axis + (centre[axis],) for _, axis, _ in views]
    low, high = display_range([first[plane] for plane in planes])
    extents = [np.delete(np.multiply(first.shape[:3], spacing_mm), axis) for _, axis, _ in views]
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
            if image.ndim == 4:
                plot.imshow((image[plane] / (image.max() or 1)).clip(0).swapaxes(0, 1), **style)
            else:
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
    return figure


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
