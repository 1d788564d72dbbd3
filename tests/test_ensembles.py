"""Several models, and mirrored views, against means that are worked out here."""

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
SCAN, PICTURE = STORED / "data/imagesTr/case2_0000.nii.gz", STORED / "pictures/images/case7.png"


def probabilities(model, scan, out, **options):
    result = medloom.predict(model, scan, out, probabilities=True, precision="fp32", **options)
    [mask] = result.masks.values()
    return np.stack([*map(voxels_of, sorted(out.glob("*/*.probability.nii.gz")))]), voxels_of(mask)


def test_masks_are_those_of_the_mean_probability_across_spacings(segmenter, tmp_path):
    image, _, affine = phantom(30)
    scan = save(tmp_path / "scan.nii.gz", np.pad(image, 2), affine)
    models = [segmenter, STORED / "hybrid"]
    mean = np.mean([probabilities(own, scan, tmp_path / own.name)[0] for own in models], axis=0)
    found, mask = probabilities(models[0], scan, tmp_path / "both", ensemble=models[1])
    np.testing.assert_allclose(found, mean, atol=1e-5)
    np.testing.assert_array_equal(mask, np.argmax([1 - mean.sum(0), *mean], axis=0))


def test_sat_beside_itself_is_unchanged_and_its_mirror_keeps_the_sides(tmp_path):
    alone, mask = probabilities(STORED / "sat", SCAN, tmp_path / "alone")
    twice, _ = probabilities(STORED / "sat", SCAN, tmp_path / "twice", ensemble=[STORED / "sat"])
    np.testing.assert_allclose(twice, alone, atol=1e-6)
    _, mirrored = probabilities(STORED / "sat", SCAN, tmp_path / "mirrored", tta=True)
    assert np.mean(mirrored[mask > 0] == mask[mask > 0]) > 0.8


def test_labels_are_the_mean_over_models_and_mirrors(pictures, tmp_path):
    ace, small = (medloom.load(STORED / own, precision="fp32") for own in ("ace", "ace-small"))
    views, asked = [np.asarray(Image.open(PICTURE))], {"prompt": ["cyst", "mole"]}
    views.append(views[0][:, ::-1])
    rows = [[*own.values()] for model in (ace, small) for own in model.predict(views, **asked)]
    asked |= {"tta": True, "ensemble": STORED / "ace-small", "precision": "fp32"}
    [found] = medloom.predict(STORED / "ace", PICTURE, tmp_path, **asked).probabilities.values()
    assert [*found.values()] == pytest.approx(np.mean(rows, axis=0), abs=1e-3)
    assert medloom.evaluate(STORED / "ace", pictures, **asked).metrics.keys() >= {"auroc"}


def test_a_class_with_a_side_keeps_the_plain_view_s_probability():
    plain, mirrored = np.array([0.5, 0.1, 0.3, 0.1]), np.array([0.1, 0.5, 0.1, 0.3])
    names = ["left effusion", "Effusion_R", "normal", "lateral"]
    assert average_flipped_labels(plain, mirrored, names, False) == pytest.approx(
        [0.5, 0.1, 0.2, 0.2]
    )


def test_names_find_their_other_side():
    names = ["kidney_left", "Kidney_Right", "LungL", "LungR", "left atrium", "cleft", "bright"]
    assert opposite_indices(names) == [1, 0, 3, 2, 4, 5, 6]


class ByPlace(Segmenter):
    """What is bright is class 1 in the first half, and less surely class 2 in the second."""

    def __init__(self):
        super().__init__()
        self.heads = nn.ModuleList([Pointwise(2, 3)])
        self.heads[0].weight.data = torch.tensor([[0.0, 0], [3, 0], [0, 2]])
        self.heads[0].bias.data = torch.tensor([1, 0.1, 0.3])

    def decode(self, volumes):
        first = (torch.arange(volumes.shape[2]) < volumes.shape[2] / 2).view(-1, 1, 1)
        return [torch.cat([volumes * first, volumes * ~first], dim=1)]


@torch.no_grad()
def test_a_mirror_swaps_named_sides_and_is_dropped_where_it_would_rename():
    network, x = ByPlace(), torch.zeros(1, 1, 16, 10, 8)
    x[:, :, 1:7], x[:, :, 10:14] = 1, 1.2
    mean = (network(x) + network(x.flip(2)).flip(2)[:, [0, 2, 1]]) / 2
    torch.testing.assert_close(FlipTTA(network, ["left lung", "right lung"], 0, ())(x), mean)
    torch.testing.assert_close(FlipTTA(network, ["spleen", "liver"], 0, ())(x), network(x))


def test_mirroring_does_not_harm_a_model_that_knows_sides_by_their_look(segmenter, phantoms):
    plain, mirrored = (medloom.evaluate(segmenter, phantoms, tta=own) for own in (False, True))
    assert mirrored.metrics["dice"] > plain.metrics["dice"] - 0.02 > 0.8


def test_models_of_different_tasks_are_not_averaged(tmp_path, capsys):
    words = ["predict", STORED / "unet", SCAN, "--out", tmp_path, "--ensemble", STORED / "classify"]
    ended = run(capsys, *words)
    assert ended.status == 2 and "a classifier in 2D and a segmentation model in 3D" in ended.err


def test_training_mirrors_follow_the_patient_s_axes_in_any_orientation():
    settings, rng, sides = AugmentSettings(flip=(0, 1, 1)), np.random.default_rng(0), (4, 5, 6)
    for orientation, axes in {"RAS": (1, 2), "ASR": (0, 1), "ILP": (0, 2)}.items():
        assert (
            draw_location(sides, sides, (1, 1, 1), None, settings, rng, orientation).flips == axes
        )
