"""Checks ensembles and test-time augmentation against explicitly computed means."""

from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import medloom
from medloom.data.augmentation.patches import draw_location
from medloom.data.settings import AugmentSettings
from medloom.networks.heads import Segmenter
from medloom.networks.ops.convolutions import Pointwise
from medloom.tasks.tta import FlipTTA, average_flipped_labels, opposite_indices

from support.commands import run
from support.phantoms import phantom, save, voxels_of

STORED = Path(__file__).parent / "stored" / "v1"
SCAN, IMAGE = STORED / "data/imagesTr/case2_0000.nii.gz", STORED / "pictures/images/case7.png"


def probabilities(model, scan, out, **options):
    result = medloom.predict(model, scan, out, probabilities=True, precision="fp32", **options)
    [mask] = result.masks.values()
    return np.stack([*map(voxels_of, sorted(out.glob("*/*.probability.nii.gz")))]), voxels_of(mask)


def test_ensemble_masks_come_from_the_mean_probability_across_spacings(segmenter, tmp_path):
    image, _, affine = phantom(30)
    scan = save(tmp_path / "scan.nii.gz", np.pad(image, 2), affine)
    models = [segmenter, STORED / "hybrid"]
    mean = np.mean(
        [probabilities(model, scan, tmp_path / model.name)[0] for model in models], axis=0
    )
    actual, mask = probabilities(models[0], scan, tmp_path / "both", ensemble=models[1])
    np.testing.assert_allclose(actual, mean, atol=1e-5)
    np.testing.assert_array_equal(mask, np.argmax([1 - mean.sum(0), *mean], axis=0))


def test_sat_ensembled_with_itself_is_unchanged_and_tta_keeps_laterality(tmp_path):
    alone, mask = probabilities(STORED / "sat", SCAN, tmp_path / "alone")
    twice, _ = probabilities(STORED / "sat", SCAN, tmp_path / "twice", ensemble=[STORED / "sat"])
    np.testing.assert_allclose(twice, alone, atol=1e-6)
    _, with_tta = probabilities(STORED / "sat", SCAN, tmp_path / "mirrored", tta=True)
    assert np.mean(with_tta[mask > 0] == mask[mask > 0]) > 0.8


def test_class_probabilities_are_the_mean_over_models_and_flips(pictures, tmp_path):
    ace, small = (medloom.load(STORED / name, precision="fp32") for name in ("ace", "ace-small"))
    views, options = [np.asarray(Image.open(IMAGE))], {"prompt": ["cyst", "mole"]}
    views.append(views[0][:, ::-1])
    rows = [[*row.values()] for model in (ace, small) for row in model.predict(views, **options)]
    options |= {"tta": True, "ensemble": STORED / "ace-small", "precision": "fp32"}
    [actual] = medloom.predict(STORED / "ace", IMAGE, tmp_path, **options).probabilities.values()
    assert [*actual.values()] == pytest.approx(np.mean(rows, axis=0), abs=1e-3)
    assert medloom.evaluate(STORED / "ace", pictures, **options).metrics.keys() >= {"auroc"}


def test_a_lateral_class_keeps_the_unflipped_probability():
    plain, flipped = np.array([0.5, 0.1, 0.3, 0.1]), np.array([0.1, 0.5, 0.1, 0.3])
    names = ["left effusion", "Effusion_R", "normal", "lateral"]
    assert average_flipped_labels(plain, flipped, names, False) == pytest.approx(
        [0.5, 0.1, 0.2, 0.2]
    )


def test_left_and_right_label_names_are_paired():
    names = ["kidney_left", "Kidney_Right", "LungL", "LungR", "left atrium", "cleft", "bright"]
    assert opposite_indices(names) == [1, 0, 3, 2, 4, 5, 6]


class PositionSegmenter(Segmenter):
    """Labels bright voxels 1 in the first half and, less confidently, 2 in the second."""

    def __init__(self):
        super().__init__()
        self.heads = nn.ModuleList([Pointwise(2, 3)])
        self.heads[0].weight.data = torch.tensor([[0.0, 0], [3, 0], [0, 2]])
        self.heads[0].bias.data = torch.tensor([1, 0.1, 0.3])

    def decode(self, volumes):
        first = (torch.arange(volumes.shape[2]) < volumes.shape[2] / 2).view(-1, 1, 1)
        return [torch.cat([volumes * first, volumes * ~first], dim=1)]


@torch.no_grad()
def test_a_flip_swaps_left_and_right_labels_and_is_dropped_if_it_changes_others():
    network, x = PositionSegmenter(), torch.zeros(1, 1, 16, 10, 8)
    x[:, :, 1:7], x[:, :, 10:14] = 1, 1.2
    mean = (network(x) + network(x.flip(2)).flip(2)[:, [0, 2, 1]]) / 2
    torch.testing.assert_close(FlipTTA(network, ["left lung", "right lung"], 0, ())(x), mean)
    torch.testing.assert_close(FlipTTA(network, ["spleen", "liver"], 0, ())(x), network(x))


def test_tta_does_not_harm_a_model_that_tells_sides_by_appearance(segmenter, phantoms):
    plain, with_tta = (medloom.evaluate(segmenter, phantoms, tta=tta) for tta in (False, True))
    assert with_tta.metrics["dice"] > plain.metrics["dice"] - 0.02 > 0.8


def test_models_of_different_tasks_cannot_be_ensembled(tmp_path, capsys):
    args = ["predict", STORED / "unet", SCAN, "--out", tmp_path, "--ensemble", STORED / "classify"]
    outcome = run(capsys, *args)
    assert (
        outcome.status == 2 and "a classifier in 2D and a segmentation model in 3D" in outcome.err
    )


def test_training_flips_follow_the_anatomical_axes_in_any_orientation():
    settings, rng, shape = AugmentSettings(flip=(0, 1, 1)), np.random.default_rng(0), (4, 5, 6)
    for orientation, axes in {"RAS": (1, 2), "ASR": (0, 1), "ILP": (0, 2)}.items():
        assert (
            draw_location(shape, shape, (1, 1, 1), None, settings, rng, orientation).flips == axes
        )
