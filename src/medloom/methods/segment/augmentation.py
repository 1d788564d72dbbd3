"""Plans the augmentation of `segment`: which flips and rotations are safe, and how much to add."""

import numpy as np

from medloom.core.errors import UserError
from medloom.core.settings import Tree, resolved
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
"""Augmentation beyond the usual starts when each scan is seen this often, and is full at that."""
FULL_STRENGTH = {"elastic": 0.5, "bias_field": 0.3, "blur": 0.15, "low_resolution": 0.2}


def plan_augmentation(
    config: SegmentConfig, data: TrainingData[CachedVolume], epochs: float
) -> Tree:
    """`epochs` is the expected number of patches from each training scan."""
    strength = np.interp(np.log(epochs), np.log(EPOCHS_BY_STRENGTH), (0, 1))
    odds = {name: round(float(strength * full), 2) for name, full in FULL_STRENGTH.items()}
    if any("ct" in scan.checked.stats.modalities for scan in data.train):
        odds["bias_field"] = 0  # Hounsfield units are calibrated
    planned = {name: odds[name] for name in odds if getattr(config.augment, name) == "auto"}
    plan = _plan_orientation(config, data)
    return plan | {"augment": planned | plan["augment"]}


def _plan_orientation(config: SegmentConfig, data: TrainingData[CachedVolume]) -> Tree:
    augment, is_free, swapped = config.augment, config.any_orientation, config.swapped_labels
    is_2d, modalities = data.dimensions == 2, {c.checked.stats.modalities for c in data.train}
    has_side_names = any(map(other_side, data.labels.values()))
    has_thick_slices = config.preparation.slice_axis is not None
    flip, is_searched = augment.flip, config.find_orientation
    if "auto" in (flip, is_free, swapped, is_searched):
        symmetry = Symmetry.of(data.train, data.labels, left_right_axis(config.data.orientation))
        # Thick slices of CT are axial, but those of MR follow the anatomy.
        is_ct = any("ct" in kind for kind in modalities)
        may_turn = has_thick_slices and not is_ct and symmetry.can_turn
        if is_searched == "auto":
            is_searched = may_turn and is_free is not True
            is_searched = is_searched and shows_orientation(layouts_of(data.train, data.labels))
        if is_free == "auto" and is_2d:
            is_free = not has_side_names and modalities == {COLOUR}
        elif is_free == "auto":
            is_free = may_turn and not is_searched and _are_oblique(config, data)
        if flip == "auto" and is_free and is_2d:
            flip = (0.5, 0.5, 0)
        elif flip == "auto":  # scans that have yet to be aligned would hide that they are sided
            flip = (0.5 * (symmetry.can_flip and not is_searched), 0, 0)
        if swapped == "auto":
            swapped = symmetry.pairs if flip[0] else ()

    unswapped = {*filter(other_side, data.labels.values())}.difference(*swapped)
    if unknown := {name for pair in swapped for name in pair} - {*data.labels.values()}:
        raise UserError(f"swapped_labels names {min(unknown)}, which is not a label of the data.")
    if flip[0] and unswapped and not (is_free and is_2d):
        raise UserError(
            f"a left-right flip would swap left and right, and the masks show no mirror image of "
            f"{min(unswapped)}. Start augment.flip with 0, or list the pairs in swapped_labels."
        )
    is_turned = augment.rotation_degrees > MAX_SIDED_DEGREES or (is_free and is_2d)
    if is_turned and has_side_names and not (is_free and has_thick_slices):
        raise UserError(
            "this augmentation would swap left and right. For labels that name a side, "
            f"augment.rotation_degrees can be at most {MAX_SIDED_DEGREES}, and any_orientation "
            "must be false."
        )
    if is_free and not (is_2d or has_thick_slices):
        raise UserError("any_orientation is for 2D images and thick slices. Set it to false.")
    if is_searched and not has_thick_slices:
        raise UserError("find_orientation is for scans with thick slices. Set it to false.")

    changes: Tree = {"flip": flip}
    if is_free and is_2d:
        changes |= {"rotation_degrees": 180, "warp": max(augment.warp, 0.8)}
    plan = {"any_orientation": is_free, "find_orientation": is_searched, "swapped_labels": swapped}
    return plan | {"augment": changes}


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
