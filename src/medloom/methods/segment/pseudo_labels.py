"""Makes pseudo-labels, selects the reliable ones, and mixes them with the labelled scans."""

import json
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from medloom.core import ranks
from medloom.core.console import progress
from medloom.data.cache import checksum_matches, entry_path, own_part, writing_with_checksum
from medloom.data.preprocessing.volumes import CachedVolume, cache_mask, has_cached_mask
from medloom.io.model_folder import digest_of_weights
from medloom.io.volume import Array
from medloom.methods.segment.sampling import scan_weights
from medloom.methods.segment.settings import SegmentConfig
from medloom.tasks.segmentation.task import Segmentation

DECISIVE_FIELDS = {
    "settings",
    "single_piece_labels",
    "single_piece_foreground",
    "typical_structures",
    "nesting",
}
"""What a pseudo-label depends on, beside the teacher's weights and the scan."""


class PseudoLabelled(NamedTuple):
    confidence: float
    scan: CachedVolume


def pseudo_label(
    teacher: Segmentation, scans: Sequence[CachedVolume], precision: str
) -> list[PseudoLabelled]:
    """Segments the scans into the cache, where a resumed run finds them. Every process calls it."""
    model = teacher.model
    key = [
        digest_of_weights(model.network.state_dict()),
        model.info.model_dump_json(include=DECISIVE_FIELDS),
        precision,
    ]
    folders = [entry_path("pseudo-labels", json.dumps([*key, scan.folder.name])) for scan in scans]
    shard = own_part([*dict(zip(folders, scans, strict=True)).items()])
    with progress("Pseudo-labelling", len(shard)) as advance:
        for folder, scan in shard:
            if not (has_cached_mask(folder) and checksum_matches(folder / "confidence.npy")):
                classes, confidence = teacher.segment(*teacher.one(*teacher.from_cache([scan])))
                cache_mask(folder, scan.image(), classes)
                with writing_with_checksum(folder / "confidence.npy") as file:
                    np.save(file, confidence)
            advance("")
    ranks.wait_for_all()
    labels = dict(enumerate(teacher.labels.values(), start=1))
    return [
        PseudoLabelled(float(np.load(folder / "confidence.npy")), scan.with_mask(folder, labels))
        for folder, scan in zip(folders, scans, strict=True)
    ]


def most_reliable(candidates: Sequence[PseudoLabelled], fraction: float) -> list[PseudoLabelled]:
    """Ranks empty masks apart from the others, since their confidence has another meaning."""
    groups: dict[bool, list[int]] = defaultdict(list)
    for index in sorted(range(len(candidates)), key=lambda n: -candidates[n].confidence):
        groups[bool(candidates[index].scan.checked.stats.mask_values)].append(index)
    chosen = [n for group in groups.values() for n in group[: math.ceil(fraction * len(group))]]
    # The confidence is 0 if a mask lacks all the structures that every training mask has.
    return [candidates[n] for n in sorted(chosen) if candidates[n].confidence]


def mixture_weights(
    labelled: Sequence[CachedVolume], pseudo: Sequence[CachedVolume], config: SegmentConfig
) -> Array:
    """Returns the probability of each scan, with the few labelled ones oversampled."""
    minimum = config.self_training.labelled_share
    fraction = max(minimum, len(labelled) / (len(labelled) + len(pseudo)))
    parts = []
    for scans, total in [(labelled, fraction), (pseudo, 1 - fraction)][: 1 + bool(pseudo)]:
        weights = scan_weights(scans, config.labelled_scans)
        parts.append(total / len(scans) * (np.ones(len(scans)) if weights is None else weights))
    return np.concatenate(parts)
