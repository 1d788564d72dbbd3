"""Which flips and rotations `segment` finds safe, and what a flip does to the labels."""

import json

import numpy as np
import pytest

import medloom
from medloom.engine.batches import collate_samples
from medloom.methods.segment.symmetry import Symmetry

from support.phantoms import save
from support.runs import training_of

SHAPE = (32, 20, 8)
LEFT, MIDDLE, RIGHT = np.s_[3:8, 6:14, 2:6], np.s_[13:19, 6:14, 2:6], np.s_[24:29, 6:14, 2:6]
WIDE_RIGHT, FRONT = np.s_[22:31, 1:19, 2:6], np.s_[13:19, 15:19, 2:6]


def study(folder, boxes, slice_mm=1, air=0):
    for n in range(3):
        mask = np.zeros(SHAPE, np.uint8)
        for value, box in enumerate(boxes.values(), start=1):
            mask[box] = value
        image = np.where(mask, 300, air + 50) + np.random.default_rng(n).normal(0, 5, SHAPE)
        for kind, voxels in {"images": image.astype(np.float32), "labels": mask}.items():
            save(folder / kind / f"{n}.nii", voxels, np.diag([1, 1, slice_mm, 1]))
    (folder / "labels.json").write_text(json.dumps(dict(enumerate(boxes, start=1))))
    return folder


@pytest.mark.parametrize(
    ("boxes", "flips", "turns"),
    [
        ({"cord": MIDDLE, "larynx": FRONT}, True, True),
        ({"Parotid_L": LEFT, "cord": MIDDLE, "Parotid_R": RIGHT}, True, False),
        ({"liver": RIGHT}, False, True),
        ({"left kidney": LEFT}, False, False),
        ({"1": LEFT, "2": RIGHT}, False, False),
        ({"left lung": LEFT, "right lung": WIDE_RIGHT}, False, False),
        ({"left ventricle": MIDDLE, "right ventricle": FRONT}, False, True),
        ({"kidney l": LEFT, "kidney r": RIGHT, "liver": np.s_[26:31, 15:19, 2:6]}, False, False),
    ],
)
def test_names_and_masks_decide_on_flips_and_turns(tmp_path, boxes, flips, turns):
    training = training_of("segment-small", study(tmp_path, boxes))
    symmetry = Symmetry.of(training.data.train, training.data.labels, axis=0)
    assert (training.config.augment.flip, symmetry.can_turn) == ((0.5 * flips, 0, 0), turns)


@pytest.mark.parametrize(("slice_mm", "degrees"), [(4, 30), (1, 15)])
def test_few_patients_widen_only_a_rotation_within_slices(tmp_path, slice_mm, degrees):
    data = study(tmp_path, {"cord": MIDDLE}, slice_mm=slice_mm)
    settings = {"data.labelled_patients": 1, "steps": 9000}
    augment = training_of("segment-small", data, settings).config.augment
    assert (augment.rotation_degrees, augment.zoom) == (degrees, 0.4)


def test_thick_slices_of_ct_are_neither_turned_nor_given_a_bias_field(tmp_path):
    data = study(tmp_path, {"cord": MIDDLE, "larynx": FRONT}, slice_mm=4, air=-1000)
    config = training_of("segment-small", data).config
    assert not (config.any_orientation or config.find_orientation or config.augment.bias_field)
    assert config.augment.elastic > 0


def test_a_flip_swaps_the_sided_labels_and_what_is_known_of_them(tmp_path):
    both = study(tmp_path / "a", {"left eye": LEFT, "cord": MIDDLE, "right eye": RIGHT})
    one = study(tmp_path / "b", {"left eye": LEFT}, air=5)
    plain = {"crop": SHAPE, "augment": {"warp": 0, "elastic": 0}, "preparation.trim": False}
    training, seen = training_of("segment-small", [both, one], plain), set()
    for seed in range(36):
        sample = training.sample(seed % 6, np.random.default_rng(seed))
        [mask] = training.augment(collate_samples([sample], training.ragged))["mask"]
        seen.add(
            (
                *(int(mask[box].float().mean()) for box in (LEFT, MIDDLE, RIGHT)),
                *sample["known"][1:].tolist(),
            )
        )
    assert seen == {
        (1, 2, 3, True, True, True),
        (1, 0, 0, True, False, False),
        (0, 0, 3, False, False, True),
    }


def test_a_flip_without_a_mirror_image_is_refused_unless_the_pair_is_named(phantoms):
    # The phantoms' left box is bright and their right box dark.
    assert training_of("segment-small", phantoms).config.augment.flip == (0, 0, 0)
    flip = {"augment.flip": [0.5, 0, 0]}
    with pytest.raises(medloom.UserError, match="no mirror image of left box"):
        training_of("segment-small", phantoms, flip)
    with pytest.raises(medloom.UserError, match="rihgt box, which is not a label"):
        training_of(
            "segment-small", phantoms, flip | {"swapped_labels": [["left box", "rihgt box"]]}
        )
    named = flip | {"swapped_labels": [["left box", "right box"]]}
    assert (
        "swapping left box with right box"
        in training_of("segment-small", phantoms, named).describe()["augmentation"]
    )


def test_augmentation_is_stronger_the_more_often_a_scan_is_seen(phantoms):
    odds = [
        training_of("segment-small", phantoms, {"steps": steps}).config.augment.elastic
        for steps in (100, 2000, 100_000)
    ]
    assert 0 == odds[0] < odds[1] < odds[2] == 0.5


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "swapped", "flips", "turns"),
    [
        ("head-neck", (("left_parotid", "right_parotid"),), True, False),
        ("heart", (), False, True),
        ("abdomen", (), False, False),
        ("hippocampus", (), True, False),
    ],
)
def test_real_anatomy(real_data, name, swapped, flips, turns):
    config = training_of("segment-small", real_data / name, {"data.train_share": 0.3}).config
    assert (config.swapped_labels, config.augment.flip[0] > 0, config.find_orientation) == (
        swapped,
        flips,
        turns,
    )
