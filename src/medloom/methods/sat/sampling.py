"""Which scan, which crop and which prompts make a sample."""

import math
from collections.abc import Sequence

import numpy as np

from medloom.core.errors import UserError, did_you_mean
from medloom.core.settings import Shape
from medloom.data.labels import label_key
from medloom.data.preprocessing.volume_cache import CachedVolume
from medloom.io.volume import Array
from medloom.methods.sat.settings import SamplingSettings
from medloom.methods.sat.vocabulary import Structures, Vocabulary, data_set_of, draw_voxel, present


def scan_weights(
    scans: Sequence[CachedVolume], vocabulary: Vocabulary, crop: Shape, settings: SamplingSettings
) -> Array:
    """A data set counts as the root of its size, and a scan as the crops that its labels fill."""
    names = [label_key(scan.checked.case.source.name) for scan in scans]
    for name in settings.data_sets:
        if label_key(name) not in names:
            raise UserError(
                f"sampling.data_sets names {name}, which has no training scan. "
                + did_you_mean(name, set(names))
            )
    factors = {label_key(name): factor for name, factor in settings.data_sets.items()}
    weights = []
    for scan, name in zip(scans, names, strict=True):
        terms = len(vocabulary.structures(scan))
        repeats = np.maximum(1, scan.labelled_sides() / crop).prod()
        repeats = round(max(1, terms / settings.labels_per_draw) * repeats) if terms else 0
        size = vocabulary.set_sizes[data_set_of(scan)]
        weights.append(factors.get(name, 1) * repeats / math.sqrt(size))
    return np.array(weights)


def draw_centre(
    scan: CachedVolume, structures: Structures, settings: SamplingSettings, rng: np.random.Generator
) -> Array | None:
    """Of one structure, each as likely, or of all together. None stands for any crop."""
    values = [*scan.sizes()]
    terms = present(structures, values)
    if not terms or rng.random() >= settings.foreground:
        return None
    return draw_voxel(scan, structures[rng.choice(terms)] if rng.random() < 0.5 else values, rng)


def draw_prompts(
    structures: Structures,
    inside: Sequence[int],
    settings: SamplingSettings,
    rng: np.random.Generator,
) -> list[int]:
    """Those `inside` the crop, and then others of the scan's own data set: the rest are unknown."""
    absent = rng.permutation([term for term in structures if term not in inside]).tolist()
    if inside:
        absent = absent[: int(settings.absent_prompts * len(inside))]
    return [*rng.permutation(inside).tolist(), *absent][: settings.prompts]
