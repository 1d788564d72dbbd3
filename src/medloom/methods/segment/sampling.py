"""Draws the patches of `segment`, with their masks."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch

from medloom.core.settings import resolved
from medloom.data.augmentation import patches
from medloom.data.labels import IGNORED, class_numbers, labelled_in
from medloom.data.masks import Nesting, classes_of_overlaps
from medloom.data.preprocessing.volumes import CachedVolume
from medloom.data.training_data import TrainingData
from medloom.data.turns import quarter_turns
from medloom.engine.method import Batch
from medloom.io.volume import Array, left_right_axis
from medloom.methods.segment.alignment import aligning_turns, layouts_of
from medloom.methods.segment.settings import SegmentConfig


def scan_weights(scans: Sequence[CachedVolume], min_labelled: float) -> Array | None:
    """Oversamples the scans whose mask is not empty. None means that all are equally likely."""
    has_labels = np.array([bool(scan.checked.stats.mask_values) for scan in scans])
    if not 0 < (fraction := has_labels.mean()) < min_labelled:
        return None
    return np.where(has_labels, min_labelled / fraction, (1 - min_labelled) / (1 - fraction))


class PatchSampler:
    def __init__(
        self,
        config: SegmentConfig,
        data: TrainingData[CachedVolume],
        nesting: Nesting,
        pseudo_labelled: Sequence[CachedVolume] = (),
    ) -> None:
        self.config, self.labels, self.nesting = config, data.labels, nesting
        self.scans, self.is_partly_labelled = [*data.train, *pseudo_labelled], data.partly_labelled
        self.turns: Array | None = None
        """The turn that aligns each scan with the others, if they disagree."""
        if config.find_orientation and (axis := config.preparation.slice_axis) is not None:
            self.turns = aligning_turns(layouts_of(self.scans, self.labels), resolved(axis))

    def draw(self, case: int, rng: np.random.Generator) -> Batch:
        config, scan = self.config, self.scans[case]
        centre = self._draw_centre(scan, rng)
        patch_size, orientation = resolved(config.crop), scan.checked.case.orientation
        turn = None if self.turns is None else self.turns[case]
        if config.any_orientation and config.preparation.slice_axis is not None:
            turn = rng.choice(quarter_turns(config.preparation.slice_axis))
        location = patches.draw_location(
            scan.shape, patch_size, scan.spacing_mm, centre, config.augment, rng, orientation, turn
        )
        classes = self._classes(scan)
        known = np.array([True, *labelled_in(scan.checked.labels, self.labels)])
        if left_right_axis(orientation) in location.flips:
            classes, known = self._mirrored[classes], known[self._mirrored[:-1]]
        values = patches.read_box(scan.mask()[None], location, IGNORED, np.intp)
        sample = patches.patch_sample(scan.image(), location, config.augment, rng)
        sample["classes"] = torch.from_numpy(classes.astype(np.float32)[values.numpy()])
        return sample | ({"known": torch.from_numpy(known)} if self.is_partly_labelled else {})

    def _draw_centre(self, scan: CachedVolume, rng: np.random.Generator) -> Array:
        config = self.config
        is_labelled = rng.random() < config.foreground
        centre = scan.draw_centre(is_labelled, rng)
        is_sliced = np.equal(resolved(config.crop), 1) & np.greater(scan.shape, 1)
        may_move = is_labelled and config.slice_jitter and is_sliced.any()
        if may_move and rng.random() < config.slice_jitter:
            # A 2D network must also see the slices just beyond a structure, which resemble it.
            reach = is_sliced * np.ceil(scan.labelled_sides() / 2).astype(int)
            return centre + rng.integers(-reach, reach, endpoint=True)
        return centre

    def _classes(self, scan: CachedVolume) -> Array:
        """Returns a lookup table from the values of the scan's mask to class indices."""
        table = class_numbers(scan.checked.labels, self.labels)
        return classes_of_overlaps(table, scan.checked.stats.overlaps, self.labels, self.nesting)

    @cached_property
    def _mirrored(self) -> Array:
        """The class that each class becomes in a left-right flip, and last, `IGNORED`."""
        names = ["", *self.labels.values()]
        table = np.array([*range(len(names)), IGNORED])
        for pair in resolved(self.config.swapped_labels):
            first, second = map(names.index, pair)
            table[[first, second]] = second, first
        return table
