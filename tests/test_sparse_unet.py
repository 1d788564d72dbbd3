"""Masked pre-training of the U-Net's encoder."""

import pytest
import torch
import torch.nn.functional as F

import medloom
from medloom.networks.encoders.residual_unet import ResidualNet, visible_voxels
from medloom.networks.ops.norms import InstanceNorm
from medloom.networks.settings import UNetSettings

from support.commands import weights_of
from support.phantoms import phantom, save
from support.reports import write_rows
from support.runs import training_of


def encoder_and_inputs(normalisation):
    torch.manual_seed(0)
    strides, kernels = [(2, 2, 1), (2, 2, 2)], [(3, 3, 1), (3, 3, 3), (3, 3, 3)]
    settings = UNetSettings(
        widths=(4, 6, 8), strides=strides, kernels=kernels, normalisation=normalisation
    )
    visible = torch.rand(2, 3, 4, 2) < 0.4
    return ResidualNet(2, settings).double(), torch.randn(2, 2, 12, 16, 4).double(), visible


@pytest.mark.parametrize("normalisation", ["weight", "instance"])
def test_masked_voxels_reach_no_feature_and_without_a_mask_nothing_changes(normalisation):
    encoder, volumes, visible = encoder_and_inputs(normalisation)
    changed = volumes.where(visible_voxels(visible, volumes), torch.randn_like(volumes))
    features = encoder(volumes, visible)
    torch.testing.assert_close(encoder(changed, visible), features, rtol=0, atol=0)
    for level in features:
        assert torch.equal(level.abs().sum(1, keepdim=True) > 0, visible_voxels(visible, level))
    torch.testing.assert_close(encoder(volumes, torch.ones_like(visible)), encoder(volumes))


def test_a_masked_instance_norm_is_that_of_the_visible_voxels_alone():
    _, volumes, visible = encoder_and_inputs("instance")
    norm, mask = InstanceNorm(2, affine=True).double(), visible_voxels(visible, volumes)
    torch.nn.init.normal_(norm.weight), torch.nn.init.normal_(norm.bias)
    for volume, actual, [kept] in zip(volumes, norm.over(volumes, mask), mask, strict=True):
        expected = F.instance_norm(volume[None, :, kept], weight=norm.weight, bias=norm.bias)
        torch.testing.assert_close(actual[:, kept], expected[0])


def test_segment_starts_from_the_u_net_that_it_would_plan_itself_on_thick_slices(tmp_path):
    rows = []
    for index in range(3):
        image, mask, affine = phantom(index)
        image, mask = (part.repeat(2, 0).repeat(2, 1)[..., 3:7] for part in (image, mask))
        affine[:3, :3] = [[1, 0, 0], [0, 1, 0], [0, 0, 8]]
        files = {"image": image, "mask": mask}
        rows.append({k: save(tmp_path / f"{k}{index}.nii", v, affine) for k, v in files.items()})
    table, common = write_rows(tmp_path / "cases.csv", rows), {"precision": "fp32"}

    settings = common | {"network": "unet"}
    pre = medloom.train("hyspark-small", table, tmp_path / "pre", steps=2, set=settings).run
    scratch = training_of("segment-small", table, common)
    tuned = training_of("segment-small", table, common | {"init": str(pre)})
    assert (tuned.config.unet, tuned.config.crop) == (scratch.config.unet, scratch.config.crop)
    assert tuned.config.crop[2] == 1
    assert tuned.config.optimizer == scratch.config.optimizer
    stored = {k.removeprefix("encoder."): v for k, v in weights_of(pre).items() if "encoder." in k}
    network = tuned.build_network()
    torch.testing.assert_close(network.encoder.state_dict(), stored)
    assert network(torch.zeros(1, 1, *tuned.config.crop)).softmax(1)[:, 0].min() > 0.6


@pytest.mark.parametrize("network", ["unet", pytest.param("hybrid", marks=pytest.mark.slow)])
def test_pre_training_is_sized_to_the_card(phantoms, network):
    settings = {"network": network, "batch_size": "auto", "crop": [32] * 3, "device_memory_gb": 8}
    plan = medloom.train("hyspark", phantoms, dry_run=True, set=settings)
    assert 0 < plan.memory_gb < 8
