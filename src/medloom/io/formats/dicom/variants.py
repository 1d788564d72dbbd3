"""Splits a stack of slices into its volumes: echoes, time points, b-values or contrast phases."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from medloom.io.files import UnusableFile
from medloom.io.formats.dicom.files import (
    functional_group,
    opened,
    private_text,
    stored_frames,
    text,
)
from medloom.io.formats.dicom.stacks import (
    SAME_POSITION_MM,
    Slice,
    offsets_along_normal,
    slice_path,
)
from medloom.io.volume import Array

_ATTRIBUTES = (
    ("MREchoSequence", "EffectiveEchoTime"),
    ("", "EchoNumbers"),
    ("", "EchoTime"),
    ("MRDiffusionSequence", "DiffusionBValue"),
    ("FrameContentSequence", "TemporalPositionIndex"),
    ("", "TemporalPositionIdentifier"),
    ("MRImageFrameTypeSequence", "FrameType"),
    ("", "ImageType"),
    ("", "AcquisitionNumber"),
    ("", "TriggerTime"),
    ("MRImageFrameTypeSequence", "ComplexImageComponent"),
    ("CardiacSynchronizationSequence", "NominalCardiacTriggerDelayTime"),
    ("RespiratorySynchronizationSequence", "NominalPercentageOfRespiratoryPhase"),
    ("FrameContentSequence", "StackID"),
    ("FrameContentSequence", "FrameAcquisitionNumber"),
)
"""Attributes that may distinguish the volumes of a series, each with its functional group."""
_PRIVATE_B_VALUES = (
    (0x0043, "GEMS_PARM_01", 0x39),
    (0x0019, "SIEMENS MR HEADER", 0x0C),
    (0x2001, "Philips Imaging DD 001", 0x03),
)
MAX_CONTIGUOUS_STEP = 1.5
"""In slice thicknesses. An acquisition that holds every other slice of a volume has 2 or more."""


class Variant(NamedTuple):
    """One volume of a series."""

    stack: list[Slice]
    traits: tuple[str, ...] = ()
    """What sets it apart from the others, as clauses of a sentence."""


class _Image(NamedTuple):
    slice: Slice
    level: int
    """The index of its position in the stack."""
    attributes: dict[str, str]
    order: tuple[int, ...]
    """Its instance number and, in a multi-frame file, its dimension indices and frame."""
    content: int


def split_volumes(stack: list[Slice]) -> list[tuple[list[Slice], list[str]]]:
    """Returns each volume with its warnings. A duplicated file is dropped."""
    variants = [
        Variant(part.stack, variant.traits + part.traits)
        for variant in _split_repeats(stack)
        for part in _split_interleaved(variant.stack)
    ]
    if len(variants) == 1:
        return [(variants[0].stack, [])]
    warning = f"is one of {len(variants)} volumes in its series"
    return [(part, [f"{warning}; {' and '.join(traits)}."]) for part, traits in variants]


def _attributes(dataset: Any, frame: int) -> dict[str, str]:
    attributes = {
        keyword: text(functional_group(dataset, frame, group) if group else dataset, keyword)
        for group, keyword in _ATTRIBUTES
    }
    b_values = (private_text(dataset, *tag) for tag in _PRIVATE_B_VALUES)
    return attributes | {"b-value": next(filter(None, b_values), "")}


def _images(stack: Sequence[Slice], levels: Sequence[int], with_pixels: bool) -> list[_Image]:
    """Reads the files again, for what an ordinary series never needs."""
    details = {}
    differ_in_syntax = len({image.header.syntax for image in stack}) > 1
    for path, images in groupby(sorted(stack, key=slice_path), slice_path):
        with opened(path, with_pixels) as dataset:
            content = dataset.get("PixelData")
            if with_pixels and differ_in_syntax:
                content = next(stored_frames(dataset, [0], path)).astype(float).tobytes()
            for header, frame, _ in images:
                group = functional_group(dataset, frame, "FrameContentSequence")
                indices = np.ravel(group.get("DimensionIndexValues") or []).tolist()
                order = header.instance or 0, *indices, frame
                details[path, frame] = _attributes(dataset, frame), order, hash(content)
    pairs = zip(stack, levels, strict=True)
    return [_Image(image, level, *details[_frame_key(image)]) for image, level in pairs]


def _frame_key(image: Slice) -> tuple[Path, int]:
    return image.header.path, image.frame


# Volumes at the same positions


def _split_repeats(stack: list[Slice]) -> list[Variant]:
    levels = np.cumsum([0, *(np.diff(offsets_along_normal(stack)) >= SAME_POSITION_MM)]).tolist()
    if levels[-1] == len(stack) - 1:
        return [Variant(stack)]
    return [*_by_attributes(_images(stack, levels, with_pixels=True), ())]


def _distinct(images: Sequence[_Image], by_order: bool = False) -> list[_Image]:
    kept: dict[object, _Image] = {}
    for image in images:
        key = image.level, image.content, image.slice.frame, *image.attributes.values()
        kept.setdefault((key, by_order and image.order), image)
    return [*kept.values()]


def _repeats(images: Sequence[_Image]) -> int:
    return max(Counter(image.level for image in _distinct(images)).values())


def _by_attributes(images: list[_Image], traits: tuple[str, ...]) -> Iterator[Variant]:
    """Splits by the attribute that leaves the fewest images at a position, until one is left."""
    if (repeats := _repeats(images)) == 1:
        yield Variant([image.slice for image in _distinct(images)], traits)
        return
    best: tuple[str, dict[str, list[_Image]]] | None = None
    for keyword in images[0].attributes:
        parts = defaultdict(list)
        for image in images:
            parts[image.attributes[keyword]].append(image)
        are_stacks = all(part[0].level < part[-1].level for part in parts.values())
        if are_stacks and (left := max(map(_repeats, parts.values()))) < repeats:
            best, repeats = (keyword, parts), left
    if best is None:
        yield from _by_order(images, traits)
        return
    for value, part in sorted(best[1].items()):
        yield from _by_attributes(part, (*traits, f"its {best[0]} is {value or 'not given'}"))


def _by_order(images: list[_Image], traits: tuple[str, ...]) -> Iterator[Variant]:
    # Two volumes may have the same blank slice, which is no duplicate.
    by_level = groupby(_distinct(images, by_order=True), lambda image: image.level)
    positions = [sorted(group, key=lambda image: image.order) for _, group in by_level]
    count = max(map(len, positions))
    if len(positions) == 1 or any(
        not len({image.order for image in group}) == len(group) == count for group in positions
    ):
        raise UnusableFile(
            images[0].slice.header.path,
            f"belongs to a series with {count} different images at one position, such as time "
            "points, which neither their attributes nor their instance numbers sort into complete "
            "volumes. Export one volume to a separate folder.",
        )
    numbers = "frame" if len(images[0].slice.header.planes) > 1 else "instance"
    for rank, volume in enumerate(zip(*positions, strict=True), start=1):
        trait = f"it is image {rank} at each position, in the order of the {numbers} numbers"
        yield Variant([image.slice for image in volume], (*traits, trait))


# Volumes whose slices lie between each other's


def _split_interleaved(stack: list[Slice]) -> list[Variant]:
    offsets = offsets_along_normal(stack)
    for keyword, values in _groupings(stack, np.diff(offsets)):
        parts = defaultdict(list)
        for index, value in enumerate(values):
            parts[value].append(index)
        if _are_separate_volumes([offsets[part] for part in parts.values()], stack):
            return [
                Variant([stack[index] for index in part], (f"its {keyword} is {value}",))
                for value, part in sorted(parts.items())
            ]
    return [Variant(stack)]


def _groupings(stack: list[Slice], steps: Array) -> Iterator[tuple[str, list[str]]]:
    """Yields each attribute by which the slices might be grouped, with its value for each."""
    if len(stack) < 4:
        return
    yield "AcquisitionNumber", [image.header.acquisition[0] for image in stack]
    yield "AcquisitionTime", [image.header.acquisition[1] for image in stack]
    if np.ptp(steps) > 0.05 * steps.max():
        images = _images(stack, range(len(stack)), with_pixels=False)
        for keyword in images[0].attributes:
            yield keyword, [image.attributes[keyword] for image in images]
    # Instance numbers that pass through the body once, and then start again.
    numbers = np.array([image.header.instance or 0 for image in stack])
    moves = np.sign(np.diff(order := np.argsort(numbers)))
    passes = np.split(order, np.flatnonzero(moves != moves[0]) + 1)
    if len({*numbers.tolist()}) == len(stack) and min(map(len, passes)) > 2:
        first = {index: str(numbers[part[0]]) for part in passes for index in part.tolist()}
        yield "first InstanceNumber", [first[index] for index in range(len(stack))]


def _are_separate_volumes(parts: Sequence[Array], stack: Sequence[Slice]) -> bool:
    """Tells contrast phases from consecutive slabs, and from the packages of one MR volume."""
    if len(parts) < 2 or min(map(len, parts)) < 2:
        return False
    start, end = max(part[0] for part in parts), min(part[-1] for part in parts)
    if 2 * (end - start) < min(part[-1] - part[0] for part in parts) * (1 - 1e-6):
        return False
    steps = np.concatenate([np.diff(part) for part in parts])
    if np.isclose(steps, step := np.median(steps), rtol=0.1).mean() < 2 / 3:
        return False
    joint_steps = np.diff(np.sort(np.concatenate(parts)))
    fill_each_others_gaps = np.quantile(joint_steps, 0.25) > 0.95 * step / len(parts)
    is_contiguous = step < MAX_CONTIGUOUS_STEP * stack[0].header.thickness_mm
    return bool(is_contiguous or not fill_each_others_gaps)
