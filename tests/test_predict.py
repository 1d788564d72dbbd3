"""Sliding-window inference and `predict`, whose outputs must align with their inputs."""

import csv
import json
import shutil
import subprocess
import sys
from itertools import permutations, product

import nibabel as nib
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from monai.inferers import sliding_window_inference
from scipy.ndimage import map_coordinates
from scipy.spatial.transform import Rotation
from torch import nn

import medloom
from medloom.inference.settings import SlidingWindowSettings
from medloom.inference.sliding_window import logit_planes, most_probable, sliding_window
from medloom.io.volume import Grid, Volume
from medloom.networks.heads import Segmenter
from medloom.networks.ops.convolutions import Pointwise

from support.commands import contents, run
from support.phantoms import INPUTS, TINY, phantom, save, voxels_of, write_data_set


def stitched(network, volume, size, **settings):
    with torch.no_grad():
        return torch.stack(
            list(sliding_window(network, volume, size, SlidingWindowSettings(**settings)))
        ).movedim(-1, 0)


@given(st.tuples(*[st.integers(1, 21)] * 3), st.floats(0, 0.6), st.integers(1, 3))
def test_sliding_window_matches_one_pass_when_voxels_are_independent(shape, overlap, batch):
    torch.manual_seed(0)
    network, volume = nn.Conv3d(2, 3, 1), torch.randn(2, *shape)
    torch.testing.assert_close(
        stitched(network, volume, (8, 6, 4), overlap=overlap, batch=batch), network(volume)
    )


def test_sliding_window_blending_matches_monai():
    torch.manual_seed(0)
    network, volume, size = nn.Conv3d(1, 2, 3, padding=1), torch.randn(1, 16, 9, 3), (8, 6, 4)
    x, y, z = (
        torch.exp(-((torch.arange(n) - (n - 1) / 2) ** 2) / (2 * (n / 8) ** 2)) for n in size
    )
    expected = sliding_window_inference(
        volume[None],
        size,
        1,
        network,
        overlap=0.5,
        roi_weight_map=x[:, None, None] * y[:, None] * z,
    )
    torch.testing.assert_close(stitched(network, volume, size), expected[0])


def label_map(network, volume, grid, on_probabilities=None):
    planes = logit_planes(network, volume, grid, (4, 4, 4), SlidingWindowSettings())
    return most_probable([planes], grid, on_probabilities)


class VoxelByVoxel(Segmenter):
    def __init__(self, classes):
        super().__init__()
        self.heads = nn.ModuleList([Pointwise(4, classes)])

    def decode(self, volumes):
        return [volumes]


@pytest.mark.parametrize("classes", [2, 100])
@given(zoom=st.tuples(*[st.floats(0.4, 2.5)] * 3))
def test_streamed_argmax_matches_dense_resampling(classes, zoom):
    torch.manual_seed(0)
    network, voxels = VoxelByVoxel(classes), torch.randn(4, 7, 6, 5)
    affine = np.diag([*zoom, 1])
    affine[:3, 3] = (1, 0, 2)
    original_grid = Grid((12, 9, 10), np.eye(4))

    actual = label_map(network, Volume(voxels.numpy(), affine), original_grid)

    coordinates = nib.affines.apply_affine(
        np.linalg.inv(affine), np.moveaxis(np.indices(original_grid.shape), 0, -1)
    )
    logits = [
        map_coordinates(channel, np.moveaxis(coordinates, -1, 0), order=1, mode="nearest")
        for channel in network(voxels[None])[0].detach().numpy()
    ]
    covered = ((coordinates > -0.501) & (coordinates < np.array([7, 6, 5]) - 0.499)).all(-1)
    np.testing.assert_array_equal(actual, np.argmax(logits, axis=0) * covered)


@pytest.mark.parametrize("tilt", [pytest.param(0, marks=pytest.mark.slow), 20])
def test_all_48_orientations_get_the_same_mask(segmenter, tmp_path, tilt):
    image, truth, affine = phantom(99)
    image = np.pad(image, [(3, 1), (0, 4), (2, 0)])  # an empty border, which is trimmed
    truth = np.pad(truth, [(3, 1), (0, 4), (2, 0)])
    affine[:3, :3] = (
        Rotation.from_euler("xz", [tilt, tilt / 2], degrees=True).as_matrix() @ affine[:3, :3]
    )
    for number, orientation in enumerate(
        product(permutations(range(3)), product((1, -1), repeat=3))
    ):
        reoriented = nib.Nifti1Image(image, affine).as_reoriented(np.transpose(orientation))
        save(
            tmp_path / "scans" / f"{number}.nii.gz",
            np.asarray(reoriented.dataobj),
            reoriented.affine,
        )

    masks = medloom.predict(segmenter, tmp_path / "scans", tmp_path / "masks").masks

    first = voxels_of(masks["0"])
    assert len(masks) == 48
    assert all(
        2 * np.sum((first == n) & (truth == n)) > 0.85 * (np.sum(first == n) + np.sum(truth == n))
        for n in (1, 2)
    )
    for name, path in masks.items():
        np.testing.assert_array_equal(
            nib.load(path).affine, nib.load(tmp_path / "scans" / f"{name}.nii.gz").affine
        )
        np.testing.assert_array_equal(nib.as_closest_canonical(nib.load(path)).dataobj, first)


@pytest.fixture
def scan(tmp_path):
    image, _, affine = phantom(99)
    return save(tmp_path / "scans" / "a.nii.gz", np.pad(image, 2)[::-1], affine * [-1, 1, 1, 1])


def test_all_files_of_a_prediction_agree(segmenter, scan, tmp_path, capsys):
    out = tmp_path / "masks"
    assert (
        run(
            capsys, "predict", segmenter, scan, "--out", out, "--separate", "--probabilities"
        ).status
        == 0
    )

    mask, names = voxels_of(out / "a.nii.gz"), json.loads((out / "labels.json").read_text())
    assert names == {"1": "left box", "2": "right box"}
    left, right = (voxels_of(out / "a" / f"{name}.probability.nii.gz") for name in names.values())
    np.testing.assert_array_equal(np.argmax([1 - left - right, left, right], axis=0), mask)
    np.testing.assert_array_equal(voxels_of(out / "a" / "right box.nii.gz"), mask == 2)
    volumes = [
        float(row["volume_ml"])
        for row in csv.DictReader((out / "volumes.csv").read_text().splitlines())
    ]
    assert volumes == pytest.approx([np.sum(mask == n) * 1.5 * 2.5 / 1000 for n in (1, 2)])
    assert min(volumes) > 0


def test_a_copied_model_predicts_the_same_from_a_path_and_from_memory(segmenter, scan, tmp_path):
    model = medloom.load(shutil.copytree(segmenter / "model", tmp_path / "copy"))
    written = voxels_of(medloom.predict(segmenter, scan, tmp_path / "masks").masks["a"])
    assert isinstance(model, nn.Module) and not model.training
    np.testing.assert_array_equal(model.predict(scan).dataobj, written)
    np.testing.assert_array_equal(model.predict(nib.load(scan)).dataobj, written)


def test_scans_with_one_name_stay_separate_and_a_broken_scan_is_skipped(
    segmenter, scan, tmp_path, capsys
):
    for name in ("x/t1.nii.gz", "y/t1.nii.gz"):
        save(scan.parent / name, phantom(0)[0])
    shutil.copy(INPUTS / "truncated-volumes" / "b.nii.gz", scan.parent)

    outcome = run(capsys, "predict", segmenter, scan.parent, "--out", tmp_path / "masks")

    assert outcome.status == 2 and "b.nii.gz is truncated" in outcome.err
    written = {
        path.relative_to(tmp_path / "masks").as_posix()
        for path in (tmp_path / "masks").rglob("*.gz")
    }
    assert written == {"a.nii.gz", "x/t1.nii.gz", "y/t1.nii.gz"}


def test_later_calls_add_to_a_folder_and_never_read_it_as_input(segmenter, scan):
    out = scan.parent / "out"
    medloom.predict(segmenter, scan, out, separate=True)
    medloom.predict(segmenter, save(scan.parent / "b.nii", phantom(0)[0]), out)
    assert [line[0] for line in (out / "volumes.csv").read_text().splitlines()[1:]] == list("aabb")
    assert set(medloom.predict(segmenter, scan.parent, out).masks) == {"a", "b"}
    assert not list((out / "a").iterdir())  # the earlier call's per-label masks are removed


def test_scans_and_ground_truth_masks_are_never_overwritten(segmenter, phantoms, scan, tmp_path):
    data = shutil.copytree(phantoms, tmp_path / "data")
    before = contents(tmp_path)
    for inputs, out in ((scan, scan.parent), (data / "imagesTr", data / "labelsTr")):
        with pytest.raises(medloom.UserError, match="not an earlier prediction"):
            medloom.predict(segmenter, inputs, out)
    assert contents(tmp_path) == before


def test_label_names_are_escaped_in_paths_tables_and_html(tmp_path):
    data = write_data_set(tmp_path / "data", train=2, val=1)
    labels = {"=1+1": 1, "../<script>": 2}
    (data / "dataset.json").write_text(
        json.dumps({"channel_names": {"0": "MRI"}, "labels": labels})
    )
    trained = medloom.train(
        "segment-small", data, tmp_path / "run", steps=1, set=TINY["segment-small"]
    )
    medloom.predict(
        trained.run, data / "imagesTr" / "case0_0000.nii.gz", tmp_path / "masks", separate=True
    )
    medloom.evaluate(trained.run, data, out=tmp_path / "scores")

    assert {path.name for path in (tmp_path / "masks" / "case0").iterdir()} == {
        "=1+1.nii.gz",
        "%2E.%2F%3Cscript%3E.nii.gz",
    }
    for table in ("masks/volumes.csv", "scores/cases.csv"):
        assert ",'=1+1," in (tmp_path / table).read_text()
    for page in (trained.report, tmp_path / "scores" / "report.html"):
        assert "&lt;script&gt;" in page.read_text() and "<script" not in page.read_text()


def test_a_scan_of_another_modality_gets_a_warning(segmenter, tmp_path, capsys):
    medloom.predict(segmenter, INPUTS / "nifti-skewed", tmp_path)
    assert "seems to be ct, but the model was trained on mr" in capsys.readouterr().err


def test_the_modality_is_required_when_intensities_are_ambiguous(scan, tmp_path):
    sources = [
        write_data_set(tmp_path / name, train=1, val=0, modality=name, first_seed=seed)
        for seed, name in enumerate(["MRI", "PET"])
    ]
    model = medloom.train("segment-small", sources, tmp_path / "run", steps=1).run
    with pytest.raises(medloom.UserError, match="could be mr or pet"):
        medloom.predict(model, scan, tmp_path / "masks")
    assert list(medloom.predict(model, scan, tmp_path / "masks", modality="PET").masks) == ["a"]


def test_named_channels_are_matched_by_name(tmp_path):
    write_data_set(tmp_path, train=1, val=0, channels=2)
    first, second = (f"imagesTr/case0_000{channel}.nii.gz" for channel in range(2))
    tables = {
        "train": f"image_t2,image_t1,mask\n{first},{second},labelsTr/case0.nii.gz",
        "swapped": f"image_t1,image_t2\n{second},{first}",
        "other": f"image_t1,image_flair\n{second},{first}",
    }
    for name, text in tables.items():
        (tmp_path / f"{name}.csv").write_text(text)
    model = medloom.train("segment-small", tmp_path / "train.csv", tmp_path / "run", steps=1).run

    def mask(name):
        return voxels_of(
            medloom.predict(model, tmp_path / f"{name}.csv", tmp_path / name).masks["case0"]
        )

    np.testing.assert_array_equal(mask("swapped"), mask("train"))
    with pytest.raises(medloom.UserError, match="t1, flair, where t2, t1 are needed"):
        mask("other")


def test_many_classes_get_full_precision_probabilities_in_bf16():
    torch.manual_seed(0)
    network, volume = VoxelByVoxel(20), Volume(torch.randn(4, 4, 4, 4).numpy(), np.eye(4))
    planes = []
    with torch.autocast("cpu", torch.bfloat16):
        label_map(network, volume, volume.grid, lambda _, plane: planes.append(plane))
    expected = network(torch.from_numpy(volume.voxels)[None])[0].softmax(0).movedim(0, -1)
    torch.testing.assert_close(torch.from_numpy(np.stack(planes)), expected)


MANY_CLASSES = """
import re, numpy as np, torch
from medloom.io.volume import Grid, Volume
from medloom.inference.settings import SlidingWindowSettings
from medloom.inference.sliding_window import logit_planes, most_probable
from medloom.networks.encoders.residual_unet import ResidualUNetEncoder
from medloom.networks.heads import EncoderDecoder

sizes = {"widths": (8, 8), "strides": [(2, 2, 2)], "kernels": [(3, 3, 3)] * 2}
network = EncoderDecoder(ResidualUNetEncoder({"unet": sizes}, 1), classes=100, scales=1)
small = Volume(torch.randn(1, 32, 32, 32).numpy(), np.diag([191 / 31] * 3 + [1]))
for grid in (small.grid, Grid((192, 192, 192), np.eye(4))):
    most_probable([logit_planes(network, small, grid, (32,) * 3, SlidingWindowSettings())], grid)
    print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it reads the peak memory from /proc")
@pytest.mark.slow
def test_memory_stays_low_with_100_classes():
    peaks = subprocess.check_output([sys.executable, "-c", MANY_CLASSES])
    before_kb, after_kb = map(int, peaks.split())
    assert after_kb - before_kb < 300_000
