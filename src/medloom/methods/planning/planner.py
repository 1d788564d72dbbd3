"""Plans the patch size, the batch size and the network from the data and the budget.

The rules for spacing, strides and kernels are nnU-Net's (Isensee et al., 2021), and the largest
network follows its residual-encoder presets (Isensee et al., 2024, arXiv:2404.09556).
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Self, TypeVar

from medloom.core.errors import UserError
from medloom.core.settings import Spacing, Tree, resolved
from medloom.data.preprocessing.fingerprint import has_very_thick_slices
from medloom.data.preprocessing.volumes import CachedVolume
from medloom.data.training_data import TrainingData
from medloom.engine.memory import usable_gb
from medloom.io.volume import is_single_slice, slice_axis_of
from medloom.methods.planning.patch_size import (
    check_patch_size,
    plan_patch_size,
    with_single_slices,
)
from medloom.methods.planning.resources import Resources
from medloom.methods.planning.settings import PlannedRunConfig
from medloom.methods.planning.unet import plan_unet
from medloom.networks.encoders.families import IMAGE_ENCODERS


class NetworkSize(NamedTuple):
    min_core_minutes: float
    """The budget from which it is chosen."""
    cost: float
    """Its time for each voxel, relative to that of the smallest."""
    widths: tuple[int, ...]
    planar_widths: tuple[int, ...]
    """For 2D images and thick slices, where a level has a quarter of the voxels, not an eighth."""
    normalisation: str = "weight"
    finest_blocks: int = 0
    blocks: int | tuple[int, ...] = 2
    block_convolutions: int = 1


WIDEST = (32, 64, 128, 256, 320, 320, 320)
SIZES = (
    NetworkSize(0, 1, (8, 24, 48, 96, 128), (8, 16, 32, 48, 64, 96)),
    NetworkSize(60, 1.8, (16, 32, 64, 128, 192), (16, 32, 48, 64, 96, 128)),
    NetworkSize(1_000, 7, WIDEST[:6], (32, 64, 96, 128, 256, 320, 320), "instance", 1),
    NetworkSize(30_000, 18, WIDEST, (*WIDEST, 320), "instance", 1, (3, 4, 6), 2),
)
VOXELS_PER_CORE_MINUTE = 20e6
"""About what the smallest network trains on."""
STEP_VOXELS, AT_CORE_MINUTES, STEP_GROWTH = 100_000, 20, 1 / 3
"""A step has this many voxels at that budget, and grows with this power of the budget."""
MAX_PATCH_VOXELS = {2: 1024**2, 3: 256**3}
SCAN_PATCHES = {2: 0.85, 3: 50}
"""The median scan has at most the voxels of this many patches, so a 2D image is seen whole."""
MAX_EXCESS = 8
"""A scan with small structures may have this many times more voxels."""
MIN_SLICES_FOR_3D, MIN_SLICES_IN_BATCH = 8, 6
"""A patch with fewer thick slices learns more slowly than as many slices of different scans."""
MIN_SCANS_FOR_3D = 20
"""With fewer scans of very thick slices, a 3D network memorises the order of their slices."""
MAX_BATCH_FRACTION = 0.05
"""A batch grows until it holds this fraction of the training data, as in nnU-Net."""
SMALL_STEP_VOXELS = 300_000
"""Such a step fits any device, so its memory is not measured, which would take seconds."""
PEAK_LR, PEAK_LR_STEPS = 8e-3, 4000
"""In a run with more steps, the learning rate falls with their square root."""


Config = TypeVar("Config", bound=PlannedRunConfig)
MemoryOf = Callable[[Config, int], float]
"""Returns the gigabytes of a pass over that many samples."""


@dataclass(frozen=True)
class Fingerprint:
    """The training scans after preprocessing."""

    cases: int
    shape: list[float]
    spacing_mm: Spacing

    @classmethod
    def of(cls, data: TrainingData[CachedVolume]) -> Self:
        return cls(len(data.train), data.median_shape(), data.median_spacing_mm())


def network_size(resources: Resources) -> NetworkSize:
    return [size for size in SIZES if size.min_core_minutes <= resources.core_minutes][-1]


def step_voxels(resources: Resources) -> float:
    budget = resources.core_minutes / network_size(resources).cost
    return STEP_VOXELS * (budget / AT_CORE_MINUTES) ** STEP_GROWTH


def plan_scan_size(config: PlannedRunConfig, resources: Resources, dimensions: int) -> Tree:
    # Below this, a volume would lose more to its spacing than the run gains in steps.
    least = STEP_VOXELS if dimensions == 3 else 0
    voxels = SCAN_PATCHES[dimensions] * max(step_voxels(resources), least) / config.min_batch_size
    limits = {
        "max_voxels": round(voxels) if math.isfinite(voxels) else None,
        "max_excess": MAX_EXCESS if config.preparation.max_voxels == "auto" else 1,
    }
    return config.filled({"preparation": limits}).tree()


def plan_training(
    config: Config, scans: Fingerprint, resources: Resources, memory_gb: MemoryOf[Config]
) -> tuple[Config, float]:
    """Returns the settings, and the expected number of steps."""
    size, cases = network_size(resources), scans.cases
    is_planar = slice_axis_of(scans.spacing_mm) is not None
    unet = size._asdict() | ({"widths": size.planar_widths} if is_planar else {})
    config = config.filled({"unet": {key: unet[key] for key in unet.keys() & config.unet.tree()}})

    # As in nnU-Net, the patch size is chosen first, and what is left goes to the batch size.
    dimensions = 2 if is_single_slice(scans.spacing_mm) else 3
    voxels = min(step_voxels(resources) / config.min_batch_size, MAX_PATCH_VOXELS[dimensions])
    planned = _with_patch_size(config, voxels, scans)
    if (slices := _as_slices(config, planned, scans)) is not None:
        voxels = min(step_voxels(resources) / MIN_SLICES_IN_BATCH, MAX_PATCH_VOXELS[2])
        scans, planned = slices, _with_patch_size(config, voxels, slices)
    batch_size = _useful_batch_size(planned, scans, resources)
    is_small = batch_size * _patch_voxels(planned) <= SMALL_STEP_VOXELS
    is_chosen = "auto" not in (config.crop_voxels, config.batch_size)
    if is_chosen or (is_small and not config.device_memory_gb):
        planned = planned.filled({"batch_size": batch_size})
    else:
        planned = _within_memory(config, planned, scans, resources, memory_gb)

    steps = _expected_steps(planned, cases, resources)
    lr = PEAK_LR * min(1, math.sqrt(PEAK_LR_STEPS / steps))
    return planned.filled({"optimizer": {"lr": float(f"{lr:.2g}")}}), steps


def _as_slices(
    config: PlannedRunConfig, planned: PlannedRunConfig, scans: Fingerprint
) -> Fingerprint | None:
    """Returns the scans as single slices, if they would not gain from 3D."""
    axis = slice_axis_of(scans.spacing_mm)
    allows_2d = config.network == "unet" or config.takes_single_slices
    if axis is None or config.crop != "auto" or not allows_2d or scans.shape[axis] == 1:
        return None
    is_very_thick = has_very_thick_slices(scans.spacing_mm)
    if config.takes_single_slices:  # SAT's encoder, whose strides are not planned
        is_2d = is_very_thick
    elif config.unet.kernels == "auto":
        is_thin = resolved(planned.crop)[axis] < MIN_SLICES_FOR_3D
        is_scarce = is_very_thick and scans.cases < MIN_SCANS_FOR_3D
        is_2d = config.unet.strides == "auto" and (is_thin or is_scarce)
    else:  # the kernels are given, as by --init
        is_2d = all(kernel[axis] == 1 for kernel in config.unet.kernels)
    # A slice may be rotated in its plane, so its patch is square.
    side = math.sqrt(math.prod(scans.shape) / scans.shape[axis])
    shape = [1 if n == axis else side for n in range(3)]
    # Augmentation gives the slices of a few scans enough variety to fill a batch.
    cases = round(max(scans.cases, MIN_SCANS_FOR_3D) * scans.shape[axis])
    return Fingerprint(cases, shape, scans.spacing_mm) if is_2d else None


def _within_memory(
    config: Config,
    planned: Config,
    scans: Fingerprint,
    resources: Resources,
    memory_gb: MemoryOf[Config],
) -> Config:
    """Shrinks the patch size of `planned`, if `config` leaves it open, and chooses a batch size."""
    device_gb, samples = resources.memory_gb(), config.min_batch_size
    limit, needed = usable_gb(device_gb), memory_gb(planned, samples)
    while needed > limit and config.crop == config.crop_voxels == "auto":
        voxels = _patch_voxels(planned) * min(limit / needed, 0.95)
        if (smaller := _with_patch_size(config, voxels, scans)).crop == planned.crop:
            raise UserError(
                f"even the smallest patch size needs {needed:.2g} GB, which is too much for a "
                f"device with {device_gb:.2g} GB. Try the small recipe."
            )
        planned, needed = smaller, memory_gb(smaller, samples)
    per_sample = memory_gb(planned, samples + 1) - needed
    fitting = max(1, samples + math.floor((limit - needed) / max(per_sample, 1e-9)))
    least = max(samples, resources.processes)
    useful = _useful_batch_size(planned, scans, resources)
    planned = planned.filled({"batch_size": max(least, min(useful, fitting))})
    if resolved(planned.batch_size) > fitting * resources.processes and not config.micro_batch_size:
        return planned.changed({"micro_batch_size": fitting * resources.processes})
    return planned


def _useful_batch_size(config: PlannedRunConfig, scans: Fingerprint, resources: Resources) -> int:
    if config.batch_size != "auto":
        return config.batch_size
    voxels = min(step_voxels(resources), MAX_BATCH_FRACTION * scans.cases * math.prod(scans.shape))
    return max(config.min_batch_size, resources.processes, int(voxels / _patch_voxels(config)))


def _patch_voxels(config: PlannedRunConfig) -> int:
    return math.prod(resolved(config.crop))


def _expected_steps(config: PlannedRunConfig, cases: int, resources: Resources) -> float:
    if config.steps or config.epochs:
        samples = (config.epochs or 0) * cases * config.crops_per_scan
        return config.steps or samples / resolved(config.batch_size)
    voxels = VOXELS_PER_CORE_MINUTE * resources.core_minutes / network_size(resources).cost
    return voxels / resolved(config.batch_size) / _patch_voxels(config)


def _with_patch_size(config: Config, voxels: float, scans: Fingerprint) -> Config:
    config = config.filled({"crop_voxels": math.ceil(voxels)})
    return config.changed(plan_network(config, scans.shape, scans.spacing_mm))


def plan_network(config: PlannedRunConfig, shape: list[float], spacing_mm: Spacing) -> Tree:
    """`shape` and `spacing_mm` are the medians of the preprocessed scans."""
    plan: Tree = {}
    fixed = None if config.crop == "auto" else config.crop
    is_2d, is_for_images = is_single_slice(spacing_mm), config.network in IMAGE_ENCODERS
    if is_2d and (config.network in ("hybrid", "sat") or (fixed and fixed[2] != 1)):
        raise UserError(
            "2D images need network=unet or a 2D --init, and a crop such as [256,256,1]."
        )
    if is_for_images and not is_2d:
        raise UserError(f"network={config.network} is for 2D images. Use unet or hybrid.")
    if config.network == "unet":
        plan["unet"] = plan_unet(config.unet, config, shape, spacing_mm)
    multiple = config.changed(plan).patch_size_multiple
    if config.takes_single_slices:
        multiple = with_single_slices(multiple, fixed or shape)
    if fixed:
        check_patch_size("crop", fixed, multiple)
    return plan | {"crop": fixed or plan_patch_size(shape, resolved(config.crop_voxels), multiple)}
