"""Scans with thick slices, at any tilt and in any axis order."""

import json
import shutil
from itertools import permutations, product

import nibabel as nib
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation
from timm.layers import ScaledStdConv2d

import medloom
from medloom.core.errors import UserError
from medloom.engine.batches import collate_samples
from medloom.io.volume import Volume
from medloom.methods.loading import load_model
from medloom.networks.heads import Segmenter
from medloom.networks.ops.convolutions import Conv, ConvTranspose, StandardisedConv
from medloom.networks.ops.norms import InstanceNorm
from medloom.tasks.segmentation import orientation

from support.geometry import assert_same_in_patient
from support.phantoms import save, voxels_of
from support.runs import training_of

SPACING = [1.2, 1.2, 7]
AXIS_ORDERS = [
    np.column_stack([order, signs])
    for order in permutations(range(3))
    for signs in product((1, -1), repeat=3)
]
SETTINGS = {"device": "cpu", "precision": "fp32", "unet.widths": [8, 16], "crop": [16, 16, 4]}


def tilted(rotation):
    return nib.affines.from_matvec(rotation.as_matrix() * SPACING, [3, -8, 20])


def stack(seed):
    rng, mask = np.random.default_rng(seed), np.zeros((22, 18, 5), np.uint8)
    x, y = rng.integers(2, 8, 2)
    mask[x : x + 10, y : y + 7, 1:4] = 1
    return (100 + 200 * mask + rng.normal(0, 15, mask.shape)).astype(np.float32), mask


@pytest.fixture(scope="module")
def oblique(tmp_path_factory):
    """Returns stacks whose slice axis is nearest to x for some patients, and to y for others."""
    folder = tmp_path_factory.mktemp("oblique")
    for n in range(6):
        affine = tilted(Rotation.from_euler("xz", [90, 41 + 8 * (n % 2)], degrees=True))
        for kind, voxels in zip(("images", "labels"), stack(n), strict=True):
            save(folder / ("val" if n == 5 else "train") / kind / f"{n}.nii", voxels, affine)
    return folder


@pytest.fixture(scope="module")
def model(oblique, tmp_path_factory):
    out, settings = tmp_path_factory.mktemp("thick"), SETTINGS | {"validate_every": 60}
    return medloom.train("segment-small", oblique, out, steps=60, set=settings).run


@given(st.integers(0, 10**6), st.integers(0, 2), st.integers(0, 47))
def test_slices_lie_along_the_chosen_axis_at_any_tilt_and_axis_order(seed, axis, order):
    image = nib.Nifti1Image(stack(0)[0], tilted(Rotation.random(random_state=seed)))
    first, second = (
        Volume(np.asarray(stored.dataobj)[None], stored.affine).reoriented().with_slices_along(axis)
        for stored in (image, image.as_reoriented(AXIS_ORDERS[order]))
    )
    assert np.argmax(first.grid.spacing_mm) == axis and np.linalg.det(first.affine) > 0
    np.testing.assert_array_equal(first.voxels, second.voxels)
    assert_same_in_patient(first.voxels[0], first.affine, image.get_fdata(), image.affine)


@given(st.floats(0, 360), st.floats(0, 89))
def test_a_tilt_about_any_axis_within_the_slice_changes_no_voxel(direction, degrees):
    axis = np.array([np.cos(np.radians(direction)), np.sin(np.radians(direction)), 0])
    volume = Volume(stack(0)[0][None], tilted(Rotation.from_rotvec(degrees * axis, degrees=True)))
    np.testing.assert_array_equal(volume.reoriented().with_slices_along(2).voxels, volume.voxels)


def test_mixed_planes_keep_their_spacing_and_get_2d_kernels(oblique):
    config = training_of("segment-small", oblique, SETTINGS).config
    assert config.preparation.modalities["mr"].spacing_mm == pytest.approx(SPACING)
    assert config.unet.kernels[0] == (3, 3, 1) and config.any_orientation


def test_sagittal_stacks_stay_in_ras(tmp_path):
    for kind, voxels in zip(("images", "labels"), stack(0), strict=True):
        save(tmp_path / kind / "a.nii", voxels.T, np.diag([*SPACING[::-1], 1]))
    config = training_of("segment-small", tmp_path, {"device": "cpu"}).config
    assert (config.preparation.slice_axis, config.crop[0]) == (0, 1)
    assert {*config.unet.kernels} == {(1, 3, 3)}  # five slices are too few to gain from 3D


def test_a_mask_lies_on_its_scan_in_all_48_axis_orders_at_45_degrees(model):
    (image, truth), loaded = stack(9), medloom.load(model, precision="fp32")
    affine = tilted(Rotation.from_euler("xz", [90, 45], degrees=True))
    for order in AXIS_ORDERS:
        scan, expected = (nib.Nifti1Image(v, affine).as_reoriented(order) for v in (image, truth))
        mask = loaded.predict(scan)
        np.testing.assert_allclose(mask.affine, scan.affine, atol=1e-4)
        assert np.mean(np.asarray(mask.dataobj) != np.asarray(expected.dataobj)) < 0.01


def test_every_written_file_lies_on_a_scan_whose_slices_were_moved(model, oblique, tmp_path):
    scan = oblique / "val/images/5.nii"
    medloom.predict(model, scan, tmp_path, separate=True, probabilities=True)
    for name in ("5.nii.gz", "5/1.nii.gz", "5/1.probability.nii.gz"):
        assert np.mean((voxels_of(tmp_path / name) > 0.5) != stack(5)[1]) < 0.01
    assert medloom.evaluate(model, oblique).metrics["dice"] > 0.95


def test_a_scan_in_another_plane_is_named_and_ct_is_not_turned(model, oblique, tmp_path, capsys):
    medloom.predict(model, oblique / "val/images/5.nii", tmp_path / "out")
    assert "5.nii has thick slices in another plane" in capsys.readouterr().err
    for kind, voxels in zip(("images", "labels"), stack(0), strict=True):
        save(tmp_path / "ct" / kind / "a.nii", voxels, np.diag([*SPACING, 1]))
    config = training_of("segment-small", tmp_path / "ct", {"data.modality": "ct"}).config
    assert config.preparation.slice_axis is None


def test_an_ensemble_refuses_a_scan_that_its_models_stack_differently(model, oblique, tmp_path):
    other = shutil.copytree(model / "model", tmp_path / "other")
    config = json.loads((other / "config.json").read_text())
    config["settings"]["preparation"]["slice_axis"] = None
    (other / "config.json").write_text(json.dumps(config))
    with pytest.raises(medloom.UserError, match="stack along different axes"):
        medloom.predict(model, oblique / "val/images/5.nii", tmp_path / "out", ensemble=[other])


@pytest.mark.parametrize("axis", range(3))
@pytest.mark.parametrize("precision", [torch.float32, torch.bfloat16])
def test_layers_on_thick_slices_match_pytorch(axis, precision):
    """In bf16, oneDNN's own gradient of a 1 × 3 × 3 kernel hangs at this size."""
    torch.manual_seed(0)
    shape, kernel, stride = (
        tuple(np.roll(s, axis).tolist()) for s in ([4, 48, 32], [1, 3, 3], [1, 2, 2])
    )
    down, mix = Conv(8, 8, kernel, stride), Conv(8, 8, stride=(2, 2, 2))
    layers = torch.nn.Sequential(
        Conv(8, 8, kernel), down, InstanceNorm(8), mix, ConvTranspose(8, 8, stride, stride)
    )
    x = torch.randn(2, 8, *shape)
    with torch.autocast("cpu", enabled=precision == torch.bfloat16):
        actual = layers(x).float()
    expected = x
    for layer in layers:
        if isinstance(layer, InstanceNorm):
            expected = F.instance_norm(expected)
        else:
            convolve = F.conv_transpose3d if layer.transposed else F.conv3d
            expected = convolve(expected, layer.weight, layer.bias, layer.stride, layer.padding)

    tolerance = 1e-4 if precision == torch.float32 else 0.03
    weights = [layer.weight for layer in layers if layer.weight is not None]
    ours, theirs = (
        [y, *torch.autograd.grad(y.square().sum(), weights)] for y in (actual, expected)
    )
    assert all((a - b).norm() < tolerance * b.norm() for a, b in zip(ours, theirs, strict=True))


def write_hearts(folder, rotations):
    """Two structures side by side, one of which tapers. Only their places tell them apart."""
    for n, rotation in enumerate(rotations):
        rng, mask = np.random.default_rng(n), np.zeros((20, 20, 4), np.uint8)
        x, y = rng.integers(2, 4, 2)
        mask[x : x + 6, y + 3 : y + 11] = 1
        for z in range(4):
            mask[x + 8 : x + 14, y + 3 + z : y + 11 - z, z] = 2
        image = 100 + 200 * (mask > 0) + rng.normal(0, 10, mask.shape)
        for kind, voxels in {"images": image.astype(np.float32), "labels": mask}.items():
            save(
                folder / ("train" if n < 8 else "val") / kind / f"{n}.nii", voxels, tilted(rotation)
            )
    return folder


def test_training_scans_with_turned_headers_are_aligned_by_their_masks(tmp_path):
    still = {"crop": [20, 20, 4], "augment": {"warp": 0, "elastic": 0}}

    def layouts(folder, rotations):
        training, found = (
            training_of("segment-small", write_hearts(folder, rotations), still),
            set(),
        )
        for case in range(8):
            sample = training.sample(case, np.random.default_rng(0))
            [mask] = training.augment(collate_samples([sample], training.ragged))["mask"]
            first, second = (np.argwhere(mask.numpy() == value).mean(0) for value in (1, 2))
            found.add((*np.sign((second - first).round(1)),))
        return found, training.describe()["orientation"]

    plain = layouts(tmp_path / "plain", Rotation.identity(8))
    assert plain == ({(1, 0, -1)}, "found for each scan in prediction")
    found, description = layouts(tmp_path / "turned", Rotation.random(8, random_state=0))
    assert len(found) == 1 and "aligned by their masks" in description


@pytest.mark.parametrize("turn", range(8))
def test_the_orientation_search_undoes_any_turn(turn):
    """This network is confident only where a patch has the values that it expects."""
    expected = torch.randn(1, 1, 6, 10, 2, generator=torch.Generator().manual_seed(0))

    class Matcher(Segmenter):
        heads = (torch.nn.Identity(),)

        def decode(self, volumes, cached=()):
            return [torch.cat([0 * volumes, 5 - 4 * (volumes - expected).abs().clamp(max=1)], 1)]

    network = Matcher()
    network.weight = torch.nn.Parameter(torch.zeros(()))
    voxels = np.rot90(np.rot90(expected[0].numpy(), 2 * (turn // 4), (1, 3)), turn, (1, 2))
    found = orientation.best_turn(network, voxels, (6, 10, 2), slice_axis=2, batch=1)

    assert (found is None) == (turn == 0)
    turned = orientation.Turned(network, np.eye(3) if found is None else found)
    assert turned.patch_size((6, 10, 2)) == voxels.shape[1:]
    assert turned(torch.tensor(voxels.copy())[None])[0, 1].eq(5).all()


@given(st.integers(0, 7), st.integers(0, 24), st.integers(0, 24))
def test_the_search_around_the_foreground_undoes_any_turn_anywhere(turn, x, y):
    """This network finds bright pixels, and is confident only where they brighten along x and y."""

    class Slopes(Segmenter):
        heads, sizes = (torch.nn.Identity(),), set()

        def decode(self, volumes, cached=()):
            self.sizes.add(volumes.shape[2:])
            rises = [volumes - volumes.roll(1, axis) for axis in (2, 3)]
            is_upright = ((rises[0] == 1) & (rises[1] == 2)).flatten(1).any(1).view(-1, 1, 1, 1, 1)
            return [torch.cat([0 * volumes, torch.where(volumes > 0, 1 + 4 * is_upright, -9)], 1)]

    network, voxels = Slopes(), np.zeros((1, 32, 32, 4), np.float32)
    network.weight = torch.nn.Parameter(torch.zeros(()))
    voxels[0, x : x + 4, y : y + 4] = 10 + np.add.outer(np.arange(4), 2 * np.arange(4))[..., None]
    voxels[0, 31, 31] = 1  # a stray pixel
    voxels = np.rot90(np.rot90(voxels, 2 * (turn // 4), (1, 3)), turn, (1, 2)).copy()
    found = orientation.best_turn(network, voxels, (8, 8, 1), 2, batch=1, window_size=(32, 32, 1))

    assert network.sizes == {(32, 32, 1), (8, 8, 1)}
    turned = orientation.Turned(network, np.eye(3) if found is None else found)
    assert turned(torch.tensor(voxels)[None]).max() == 5


SLICED = SETTINGS | {"crop": [8, 8, 1], "find_orientation": False, "any_orientation": False}


@pytest.mark.parametrize(
    ("changes", "size"),
    [
        ({}, (22, 22, 1)),
        ({"crop": [4, 4, 1]}, (12, 12, 1)),
        ({"crop": [24, 24, 1]}, None),
        ({"crop": [8, 8, 4]}, None),
        ({"unet.normalisation": "instance"}, None),
        ({"window.size": [16, 10, 1]}, (16, 10, 1)),
    ],
)
def test_only_a_2d_network_without_instance_norm_gets_a_larger_window(oblique, changes, size):
    settings = SLICED | {"preparation.slice_axis": 2} | changes
    assert training_of("segment-small", oblique, settings).config.window.size == size


@pytest.mark.parametrize("size", [[9, 8, 1], [6, 8, 1]])
def test_a_window_that_the_network_cannot_take_is_refused(oblique, size):
    settings = SLICED | {"preparation.slice_axis": 2, "window.size": size}
    with pytest.raises(UserError, match=r"needs multiples of \[2, 2, 1\], and at least"):
        training_of("segment-small", oblique, settings)


def test_a_prediction_is_one_pass_over_each_slice_and_an_export_takes_that_size(tmp_path):
    data = write_hearts(tmp_path / "data", Rotation.identity(9))
    settings = SLICED | {"postprocessing": "none", "validate_every": 30}
    run = medloom.train("segment-small", data, tmp_path / "run", steps=30, set=settings).run
    scan = data / "val" / "images" / "8.nii"
    medloom.predict(run, scan, tmp_path / "masks", probabilities=True, precision="fp32")

    voxels = voxels_of(scan)
    normalised = torch.tensor((voxels - voxels.mean()) / voxels.std())
    with torch.no_grad():
        expected = medloom.load(run)(normalised[None, None]).softmax(1)[0, 1]
    actual = voxels_of(tmp_path / "masks" / "8" / "1.probability.nii.gz")
    np.testing.assert_allclose(actual, expected, atol=1e-4)
    assert load_model(run, "cpu", "fp32").example_inputs(1) == {"images": (1, 1, 20, 20, 1)}


@pytest.mark.parametrize(("jitter", "labelled"), [(0, 1), (0.6, 0.4 + 0.6 * 9 / 15), (1, 9 / 15)])
def test_slice_jitter_shows_the_slices_just_beyond_a_structure(tmp_path, jitter, labelled):
    """Each of 3 labelled slices moves by −2 to 2, and 9 of those 15 moves end on one of them."""
    mask = np.zeros((8, 8, 15), np.uint8)
    mask[2:6, 2:6, 6:9] = 1
    for n, split in enumerate(["train", "val"]):
        image = np.random.default_rng(n).uniform(0.9, 1.1, mask.shape) + np.arange(15) * 10
        for kind, voxels in {"images": image.astype(np.float32), "labels": mask}.items():
            save(tmp_path / split / kind / f"{n}.nii", voxels, tilted(Rotation.identity()))
    still = {"foreground": 1, "slice_jitter": jitter, "augment": {"warp": 0, "elastic": 0}}
    training, rng = training_of("segment-small", tmp_path, SLICED | still), np.random.default_rng(0)
    samples = [training.sampler.draw(0, rng) for _ in range(400)]

    depths = training.data.train[0].image()[0].mean((0, 1))
    drawn = {abs(depths - sample["voxels"].mean().item()).argmin() for sample in samples}
    assert drawn == {*(range(4, 11) if jitter else range(6, 9))}
    assert np.mean([s["classes"].any() for s in samples]) == pytest.approx(labelled, abs=0.07)


def test_a_standardised_convolution_matches_timm():
    torch.manual_seed(0)
    ours, x = StandardisedConv(5, 7, (3, 3, 1), (1, 1, 1), gain=1.6), torch.randn(2, 5, 9, 8, 1)
    theirs = ScaledStdConv2d(5, 7, 3, gain_init=1.6, eps=1e-10)
    theirs.weight.data = ours.weight.data[..., 0].contiguous()
    torch.nn.init.zeros_(theirs.bias)
    torch.testing.assert_close(ours(x)[..., 0], theirs(x[..., 0]))
