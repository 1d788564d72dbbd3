"""Finds the even grid of a stack of slices, and tells a change of spacing from a missing slice."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from medloom.io.files import UnusableFile
from medloom.io.formats.dicom.stacks import MAX_SLICE_GAP_MM, Slice
from medloom.io.volume import Array

MAX_DEVIATION_STEPS = 0.2
"""How far a slice may deviate from even spacing, in steps. A missing slice causes a third."""
MIN_GAP_RATIO = 1.3
"""A missing slice leaves at least 1.5 times the step beside it, even where the spacing changes."""
TOLERANCE = 0.1


class SliceGrid(NamedTuple):
    step: Array
    """The offset from one slice of the grid to the next, in millimetres."""
    slices: int
    indices: tuple[float, ...] = ()
    """If the slices are unevenly spaced, the position of each along the grid's slice axis."""
    warnings: tuple[str, ...] = ()


def slice_grid(stack: Sequence[Slice]) -> SliceGrid:
    """Unevenly spaced slices get a grid from the first to the last, at their finest spacing."""
    positions = np.array([image.plane.position for image in stack])
    positions -= positions[0].copy()
    step = positions[-1] / (len(stack) - 1)
    deviations = np.linalg.norm(positions - np.outer(range(len(stack)), step), axis=1)
    if deviations.max() <= MAX_DEVIATION_STEPS * np.linalg.norm(step):
        return SliceGrid(step, len(stack))
    if (index := first_off_axis(positions)) is not None:
        raise UnusableFile(
            stack[index].header.path,
            "is shifted sideways from the other slices of its series, so that they do not form "
            "one volume. Export each part of the series to a separate folder.",
        )
    offsets = np.linalg.norm(positions, axis=1)
    steps = np.diff(offsets)
    runs = np.cumsum([0, *~_is_close(steps[1:], steps[:-1])])
    run_lengths = np.bincount(runs)[runs]
    finest = min(steps[run_lengths > 1], default=steps.min())
    if (gaps := _gaps(stack, steps, run_lengths, finest)).any():
        index = int(np.where(gaps, steps, 0).argmax())
        raise UnusableFile(
            stack[index].header.path,
            f"is followed by a gap of {steps[index]:.3g} mm, where other slices of its series are "
            f"{finest:.3g} mm apart: a slice is missing. Export the complete series.",
        )
    intervals = round(offsets[-1] / finest)
    warning = (
        f"has unevenly spaced slices, {steps.min():.3g} to {steps.max():.3g} mm apart, and is "
        f"resampled to a slice spacing of {offsets[-1] / intervals:.3g} mm."
    )
    indices = (offsets * intervals / offsets[-1]).round(4)
    return SliceGrid(positions[-1] / intervals, intervals + 1, (*indices.tolist(),), (warning,))


def first_off_axis(positions: Array) -> int | None:
    """Returns the first position that is off the line from the first to the last, if any is."""
    relative, length = positions - positions[0], np.linalg.norm(positions[-1] - positions[0])
    distances = np.linalg.norm(np.cross(relative, relative[-1] / length), axis=1)
    is_off = distances > MAX_DEVIATION_STEPS * length / (len(positions) - 1)
    return int(is_off.argmax()) if is_off.any() else None


def _is_close(first: Array, second: Array) -> Array:
    return np.abs(first - second) <= TOLERANCE * np.minimum(first, second)


def _gaps(stack: Sequence[Slice], steps: Array, run_lengths: Array, finest: float) -> Array:
    """Returns for each step whether slices are missing there."""
    before, after = np.pad(steps, 1)[:-2], np.pad(steps, 1)[2:]
    stands_out = steps > MIN_GAP_RATIO * np.maximum(before, after)

    jumps = np.abs(np.diff([image.header.instance or 0 for image in stack]))
    thickness = np.array([image.header.thickness_mm for image in stack])
    has_room = steps > (1 - TOLERANCE) * jumps * min(steps.min(), thickness.min() or np.inf)
    skips_numbers = (jumps > 1) & has_room & (np.mean(jumps == 1) >= 0.5)

    # Losing every other slice also gives a run of wide steps, but leaves the thickness as it was.
    thin = thickness[np.flatnonzero(steps == finest)[0] + 1]
    multiples = np.rint(steps / finest)
    is_thinned_out = (
        (multiples > 1)
        & _is_close(steps, multiples * finest)
        & (np.maximum(thickness[:-1], thickness[1:]) == thin)
        & ((run_lengths < 3) | (jumps != 1))
    )
    return stands_out | skips_numbers | is_thinned_out | (steps > MAX_SLICE_GAP_MM)


def resample_slices(slices: Array, indices: Sequence[float]) -> Array:
    """Interpolates (slices, rows, columns) linearly from `SliceGrid.indices` to the grid."""
    result = np.empty((round(indices[-1]) + 1, *slices.shape[1:]), slices.dtype)
    for index, position in enumerate(np.interp(range(len(result)), indices, range(len(slices)))):
        below, weight = divmod(float(position), 1)
        result[index] = slices[int(below)]
        if weight:
            result[index] += weight * (slices[int(below) + 1] - result[index])
    return result
