"""Plans the augmentation of `segment`: which flips and rotations are safe, and how much to add."""

import numpy as np

from medloom.core.errors import UserError
from medloom.core.settings import resolved
from medloom.data.augmentation.patches import rotates_in_plane
from medloom.data.preprocessing.volumes import CachedVolume
from medloom.data.training_data import TrainingData
from medloom.io.model_folder import COLOUR
from medloom.io.volume import left_right_axis
from medloom.methods.segment.alignment import layouts_of, shows_orientation
from medloom.methods.segment.settings import SegmentConfig
from medloom.methods.segment.symmetry import Symmetry
from medloom.tasks.tta import other_side

MAX_SIDED_DEGREES = 30
MAX_OBLIQUE_FRACTION = 0.1
EPOCHS_BY_STRENGTH = (100, 1600)
"""Stronger augmentation starts at the first number of epochs, and peaks at the second."""
FULL_STRENGTH = {"elastic": 0.5, "bias_field": 0.3, "blur": 0.15, "low_resolution": 0.2}
PATIENTS_BY_VARIETY = (20, 4)
"""Few patients show little of the variety in size, tilt and contrast, so augmentation adds it."""
USUAL_AND_WIDEST = {
    "warp": (0.5, 0.9),
    "rotation_degrees": (15, MAX_SIDED_DEGREES),
    "zoom": (0.15, 0.4),
    "intensity": (0.3, 0.7),
    "scale": (0.2, 0.4),
    "shift": (0.2, 0.4),
    "gamma": (0.4, 0.7),
}


def plan_augmentation(
    config: SegmentConfig, data: TrainingData[CachedVolume], epochs: float
) -> SegmentConfig:
    """`epochs` is the expected number of patches from each training scan."""
    strength = np.interp(np.log(epochs), np.log(EPOCHS_BY_STRENGTH), (0, 1))
    probabilities = {name: round(float(strength * full), 2) for name, full in FULL_STRENGTH.items()}
    if _has_ct(data):
        probabilities["bias_field"] = 0  # Hounsfield units are calibrated
    patients = len({scan.checked.case.patient_key for scan in data.train})
    variety = min(strength, np.interp(-np.log(patients), -np.log(PATIENTS_BY_VARIETY), (0, 1)))
    ranges = {
        name: round(float(np.interp(variety, (0, 1), ends)), 2)
        for name, ends in USUAL_AND_WIDEST.items()
    }
    if not rotates_in_plane(data.median_spacing_mm()):
        # Rotations about three axes add up, so the usual range is wide already.
        ranges["rotation_degrees"] = USUAL_AND_WIDEST["rotation_degrees"][0]
    config = _plan_orientation(config.filled({"augment": probabilities | ranges}), data)
    _check_orientation(config, data)
    if config.any_orientation and data.dimensions == 2:
        turned = {"rotation_degrees": 180, "warp": max(resolved(config.augment.warp), 0.8)}
        return config.changed({"augment": turned})
    return config


def _plan_orientation(config: SegmentConfig, data: TrainingData[CachedVolume]) -> SegmentConfig:
    any_orientation, find_orientation = config.any_orientation, config.find_orientation
    flip = config.augment.flip
    if "auto" not in (flip, any_orientation, find_orientation, config.swapped_labels):
        return config
    symmetry = Symmetry.of(data.train, data.labels, left_right_axis(config.data.orientation))
    # Thick slices of CT are axial, but those of MR follow the anatomy.
    has_thick_slices = config.preparation.slice_axis is not None
    may_turn = has_thick_slices and not _has_ct(data) and symmetry.can_turn
    if find_orientation == "auto":
        find_orientation = may_turn and any_orientation is not True
        find_orientation = find_orientation and shows_orientation(
            layouts_of(data.train, data.labels)
        )
    if any_orientation == "auto" and data.dimensions == 2:
        is_colour = all(scan.checked.stats.modalities == COLOUR for scan in data.train)
        any_orientation = is_colour and not any(map(other_side, data.labels.values()))
    elif any_orientation == "auto":
        any_orientation = may_turn and not find_orientation and _are_oblique(config, data)
    if flip == "auto" and any_orientation and data.dimensions == 2:
        flip = (0.5, 0.5, 0)
    elif flip == "auto":  # scans that have yet to be aligned would hide that they are sided
        flip = (0.5 * (symmetry.can_flip and not find_orientation), 0, 0)
    plan = {
        "any_orientation": any_orientation,
        "find_orientation": find_orientation,
        "augment": {"flip": flip},
    }
    return config.filled(plan | {"swapped_labels": symmetry.pairs if flip[0] else ()})


def _check_orientation(config: SegmentConfig, data: TrainingData[CachedVolume]) -> None:
    augment, any_orientation = config.augment, config.any_orientation
    is_2d, has_thick_slices = data.dimensions == 2, config.preparation.slice_axis is not None
    sided = {*filter(other_side, data.labels.values())}
    swapped = {name for pair in resolved(config.swapped_labels) for name in pair}
    if unknown := swapped - {*data.labels.values()}:
        raise UserError(f"swapped_labels names {min(unknown)}, which is not a label of the data.")
    if resolved(augment.flip)[0] and sided - swapped and not (any_orientation and is_2d):
        raise UserError(
            f"a left-right flip would swap left and right, and the masks show no mirror image of "
            f"{min(sided - swapped)}. Start augment.flip with 0, or list the pairs in "
            "swapped_labels."
        )
    is_turned = resolved(augment.rotation_degrees) > MAX_SIDED_DEGREES or (
        any_orientation and is_2d
    )
    if is_turned and sided and not (any_orientation and has_thick_slices):
        raise UserError(
            "this augmentation would swap left and right. For labels that name a side, "
            f"augment.rotation_degrees can be at most {MAX_SIDED_DEGREES}, and any_orientation "
            "must be false."
        )
    if any_orientation and not (is_2d or has_thick_slices):
        raise UserError("any_orientation is for 2D images and thick slices. Set it to false.")
    if config.find_orientation and not has_thick_slices:
        raise UserError("find_orientation is for scans with thick slices. Set it to false.")


def _has_ct(data: TrainingData[CachedVolume]) -> bool:
    return any("ct" in scan.checked.stats.modalities for scan in data.train)


def _are_oblique(config: SegmentConfig, data: TrainingData[CachedVolume]) -> bool:
    """Returns whether the headers tilt the scans so differently that their axes may be mixed up."""
    grids = [scan.checked.grid(resolved(config.preparation.slice_axis)) for scan in data.train]
    axes = np.array([grid.affine[:3, :3] / grid.spacing_mm for grid in grids])
    cosines = (axes * np.median(axes, axis=0)).sum(1).min(1)
    return bool(np.mean(cosines < np.cos(np.radians(MAX_SIDED_DEGREES))) > MAX_OBLIQUE_FRACTION)


def describe_augmentation(config: SegmentConfig) -> str:
    augment, swapped = config.augment, resolved(config.swapped_labels)
    pairs = "; ".join(" with ".join(pair) for pair in swapped)
    kinds = {
        "rotation and scaling": augment.warp,
        "any orientation": config.any_orientation,
        "left-right flips" + (f" (swapping {pairs})" if pairs else ""): resolved(augment.flip)[0],
        "intensity": augment.intensity,
        "elastic deformation": augment.elastic,
        "bias fields": augment.bias_field,
        "blur": augment.blur,
        "low resolution": augment.low_resolution,
    }
    return ", ".join(kind for kind, is_used in kinds.items() if is_used) or "none"
