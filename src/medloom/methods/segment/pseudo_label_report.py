"""Compares the pseudo-labels with the training masks, since they may grow or shrink unnoticed."""

from collections.abc import Mapping, Sequence

import numpy as np

from medloom.data.labels import Labels
from medloom.data.preprocessing.volumes import CachedVolume
from medloom.engine.batches import evenly_spaced
from medloom.methods.segment.pseudo_labels import PseudoLabelled
from medloom.report.figures import ReportFigure, colours_of
from medloom.report.page import Section
from medloom.report.thumbnails import as_png, thumbnail
from medloom.tasks.segmentation.structures import Structure, size_unit, training_structures

SHOWN_SCANS = 6
MAX_SIZE_RATIO = 3
"""A few patients may well differ from the others by a factor of 2, as hearts do."""
TEXT = (
    "The model-made masks that the last stage learnt from: their median size and its range, and "
    "examples from the least to the most confident. If they are much larger or smaller than the "
    "training masks, the model may have learnt its own errors. Then compare it with a run that has "
    "--set unlabelled=ignore."
)


def size_ratios(
    labelled: Sequence[CachedVolume], pseudo: Sequence[CachedVolume], labels: Labels
) -> dict[str, float]:
    """Returns each label's median size in the pseudo-labels, relative to the training masks'."""
    true, predicted = (training_structures(scans, labels) for scans in (labelled, pseudo))
    return {
        name: _sizes(predicted[label])[0] / _sizes(true[label])[0]
        for label, name in labels.items()
        if true[label]
    }


def implausible_sizes(ratios: Mapping[str, float]) -> list[str]:
    return [name for name, r in ratios.items() if not 1 / MAX_SIZE_RATIO <= r <= MAX_SIZE_RATIO]


def pseudo_label_section(
    labelled: Sequence[CachedVolume], pseudo: Sequence[PseudoLabelled], labels: Labels
) -> Section:
    groups = {"Training masks": labelled, "Pseudo-labels": [scan for _, scan in pseudo]}
    measured = {title: training_structures(scans, labels) for title, scans in groups.items()}
    unit = size_unit(labelled[0].as_input().original_grid)
    table = [
        {"Label": name}
        | {
            f"{title} ({unit})": "{:.3g} ({:.3g} to {:.3g})".format(*_sizes(by_label[label]))
            for title, by_label in measured.items()
        }
        for label, name in labels.items()
    ]
    ranked, figures = sorted(pseudo, key=lambda entry: entry.confidence), []
    for confidence, scan in (ranked[n] for n in evenly_spaced(len(ranked), SHOWN_SCANS)):
        png = as_png(thumbnail(scan.as_input().volume, scan.mask()))
        title, legend = scan.checked.case.name, colours_of(labels.values())
        figures.append(ReportFigure(title, f"Confidence {confidence:.3f}", png, legend))
    return Section("Pseudo-labels", TEXT, table, figures)


def _sizes(masks: Sequence[Structure]) -> list[float]:
    """Returns the median, the minimum and the maximum."""
    return np.percentile([mask.size for mask in masks] or [0], (50, 0, 100)).tolist()
