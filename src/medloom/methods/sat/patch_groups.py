"""The patch size and the augmentation of each training scan.

Scans that agree in both form a group. Patches of different sizes cannot be stacked, so a batch has
each group's samples under keys with that group's prefix.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np

from medloom.core.errors import UserError
from medloom.core.settings import Shape, Tree, resolved
from medloom.data.labels import label_key
from medloom.data.preprocessing.fingerprint import has_very_thick_slices
from medloom.data.preprocessing.protocols import protocol_index
from medloom.data.preprocessing.resample_channels import ResampleChannels
from medloom.data.preprocessing.volumes import CachedVolume
from medloom.engine.method import Batch
from medloom.methods.planning.patch_size import plan_patch_size, with_single_slices
from medloom.methods.sat.settings import DataSetSettings, SatConfig, SharedModel
from medloom.methods.sat.vocabulary import by_data_set
from medloom.networks.settings import PlainUNetSettings

SLICE_REDUCTION = 3
"""A patch of a single slice has this many times fewer voxels than a 3D patch."""
MAX_ELONGATION = 1.4
"""No side is planned longer than this multiple of the side of a cube with as many voxels."""


def patch_size_multiple(shape: Sequence[float], unet: PlainUNetSettings) -> Shape:
    multiple = (unet.token_size,) * 3
    return with_single_slices(multiple, shape) if unet.residual else multiple


def planned_patch_size(shape: Sequence[float], voxels: int, settings: SharedModel) -> Shape:
    return plan_patch_size(shape, voxels, patch_size_multiple(shape, settings.unet))


def plan_protocol_crops(config: SatConfig, scans: Sequence[CachedVolume]) -> Tree:
    """Plans each protocol's patch size: one slice if those are very thick and the U-Net allows."""
    protocols = resolved(config.preparation.protocols)
    if config.protocol_crops == "auto" and (config.crop != "auto" or not protocols):
        return {"protocol_crops": ()}
    if config.protocol_crops != "auto":
        if len(config.protocol_crops) not in (0, len(protocols)):
            raise UserError(f"protocol_crops needs a patch size for {len(protocols)} protocols.")
        return {}
    shapes, sizes = defaultdict(list), []
    for scan in scans:
        modality = scan.checked.stats.modalities[0]
        shapes[protocol_index(protocols, modality, scan.grid)].append(scan.shape)
    for index, protocol in enumerate(protocols):
        spacing, voxels = np.array(protocol.spacing_mm), config.crop_voxels
        shape = np.median(shapes[index] or [protocol.scan_size_mm / spacing], axis=0)
        if config.unet.residual and has_very_thick_slices(protocol.spacing_mm):
            shape[spacing.argmax()], voxels = 1, voxels // SLICE_REDUCTION
        shape = np.minimum(shape, MAX_ELONGATION * voxels ** (1 / (shape > 1).sum()))
        sizes.append(planned_patch_size(shape.tolist(), voxels, config))
    return {"protocol_crops": sizes, "crop": max(sizes, key=np.prod)}


class PatchGroups:
    def __init__(
        self, config: SatConfig, scans: Sequence[CachedVolume], preprocessor: ResampleChannels
    ) -> None:
        shared = DataSetSettings(augment=config.augment, variation=config.variation)
        given = by_data_set(config.data_sets, scans, "data_sets")
        self.by_scan: list[DataSetSettings] = []
        for scan in scans:
            settings = given.get(label_key(scan.checked.case.source.name), shared)
            modality = scan.checked.stats.modalities[0]
            crop = settings.crop or preprocessor.patch_size_for(modality, scan.grid)
            self.by_scan.append(settings.model_copy(update={"crop": crop}))
        groups = enumerate(dict.fromkeys(self.by_scan))
        self._prefixes = {group: f"{index}/" if index else "" for index, group in groups}
        self._sizes = {prefix: _crop_of(group) for group, prefix in self._prefixes.items()}

    def patch_size(self, case: int) -> Shape:
        return _crop_of(self.by_scan[case])

    def keys(self, keys: Iterable[str]) -> tuple[str, ...]:
        """Returns each key with the prefix of every group."""
        return tuple(prefix + key for key in keys for prefix in self._sizes)

    def sample(self, case: int, sample: Batch) -> Batch:
        return with_prefix(self._prefixes[self.by_scan[case]], sample)

    def split(self, batch: Batch) -> list[tuple[str, Shape, Batch]]:
        """Returns the prefix, the patch size and the samples of each group in the batch."""
        parts: dict[str, Batch] = defaultdict(dict)
        for key, value in batch.items():
            number, slash, name = key.rpartition("/")
            parts[number + slash][name] = value
        return [(prefix, self._sizes[prefix], part) for prefix, part in parts.items()]


def with_prefix(prefix: str, batch: Batch) -> Batch:
    return {prefix + key: value for key, value in batch.items()}


def _crop_of(group: DataSetSettings) -> Shape:
    assert group.crop
    return group.crop
