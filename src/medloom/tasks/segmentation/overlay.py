"""Draws a case's ground truth and prediction over its scan."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from medloom.data.labels import label_key
from medloom.report.figures import ReportFigure, fullest_slice, overlay_figure
from medloom.tasks.segmentation.metrics import MatchedMasks


def overlay(title: str, masks: MatchedMasks, labels: Sequence[str] = ()) -> ReportFigure:
    """A label's colour follows from its place in `labels`, which lists those of all the cases.

    Where structures overlap, the smaller one is drawn on top. The legend lists the visible labels.
    """
    grid, pairs = masks.grid, [*masks.pairs]
    names = {label_key(name): name for name in labels}
    names |= {label_key(name): name for name, _, _ in pairs}
    numbers = {key: number for number, key in enumerate(names, start=1)}
    both = [np.zeros(grid.shape, np.min_scalar_type(len(names)), "F") for _ in range(2)]
    for label, *structures in sorted(pairs, key=lambda pair: -len(pair[1]) - len(pair[2])):
        for classes, voxels in zip(both, structures, strict=True):
            voxels.paint(classes, numbers[label_key(label)])
    truth, predicted = both
    legend = [*names.values()]
    figure = overlay_figure(title, grid.spacing_mm, masks.image(), truth, predicted, legend)

    foreground, axes = np.logical_or(*both), [2] if grid.is_single_slice else range(3)
    planes = [(slice(None),) * axis + (fullest_slice(foreground, axis),) for axis in axes]
    drawn = np.concatenate([classes[plane] for classes in both for plane in planes], axis=None)
    visible = [legend[number - 1] for number in np.unique(drawn[drawn > 0])]
    return replace(figure, legend={name: figure.legend[name] for name in visible})
