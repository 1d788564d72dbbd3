"""`embed`, for 2D images and volumes."""

import resource
import sys

import nibabel as nib
import numpy as np
import pytest
import torch

import medloom
from medloom.data.preprocessing.resample import Resample
from medloom.io.model_folder import ModelInfo

from support.commands import run
from support.phantoms import INPUTS
from support.pictures import save_picture


def test_embeddings_match_their_paths_regardless_of_batching(
    image_encoder, pictures, tmp_path, capsys
):
    outcome = run(
        capsys, "embed", image_encoder, pictures, "--out", tmp_path / "e.npz", "--precision", "fp32"
    )

    arrays, model = (
        np.load(tmp_path / "e.npz", allow_pickle=False),
        medloom.load(image_encoder, precision="fp32"),
    )
    assert (outcome.status, arrays["embeddings"].shape) == (0, (36, 512))
    for row in (0, 35):
        assert arrays["paths"][row].endswith(f"case{row}.png")
        np.testing.assert_allclose(
            arrays["embeddings"][row], model.embed(str(arrays["paths"][row])), atol=1e-4
        )


@pytest.mark.parametrize(("model", "width"), [("encoder", 8 + 12 + 12), ("segmenter", 8 + 16)])
def test_a_volume_has_the_same_embedding_in_any_orientation(request, tmp_path, model, width):
    model = request.getfixturevalue(model)
    scans = sorted((INPUTS / "nifti-orientations").iterdir())[::12]
    result = medloom.embed(model, scans, tmp_path / "e.npz", precision="fp32")
    in_memory = medloom.load(model, precision="fp32").embed(nib.load(scans[0]))
    np.testing.assert_allclose(result.embeddings, np.broadcast_to(in_memory, (4, width)), atol=1e-5)


def test_sliding_windows_cover_a_large_volume():
    def mean_of_patch(x):
        assert x.shape[2:] == (4, 3, 2)
        return x.mean((2, 3, 4))

    info = ModelInfo.model_construct(
        modalities=[("mr", "mr")], settings={"preparation": {"modalities": {}}, "crop": (4, 3, 2)}
    )
    voxels = np.random.default_rng(0).random((2, 12, 6, 2), np.float32)
    [actual] = Resample(info).pool(mean_of_patch, [voxels], torch.zeros(()))
    torch.testing.assert_close(actual.numpy(), voxels.mean((1, 2, 3)))


def test_broken_files_are_named_and_unrelated_files_are_not_overwritten(image_encoder, tmp_path):
    with pytest.raises(medloom.UserError, match=r"(?s)b\.png.*Wrote 1 embedding"):
        medloom.embed(image_encoder, INPUTS / "truncated-pictures", tmp_path / "e.npz")
    assert len(medloom.embed(image_encoder, INPUTS / "png-alpha", tmp_path / "e.npz").paths) == 2
    np.savez(tmp_path / "mine.npz", results=[1])
    with pytest.raises(medloom.UserError, match="not an earlier embedding"):
        medloom.embed(image_encoder, INPUTS / "png-alpha", tmp_path / "mine.npz")


@pytest.mark.skipif(sys.platform == "win32", reason="it has no limit on descriptors to set")
def test_many_small_files_need_few_file_descriptors(image_encoder, tmp_path):
    for n, pixels in enumerate(
        np.random.default_rng(0).integers(256, size=(1100, 8, 8), dtype=np.uint8)
    ):
        save_picture(tmp_path / "in" / f"{n}.png", pixels)
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, before[1]))
    try:
        medloom.embed(image_encoder, tmp_path / "in", tmp_path / "e.npz")
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, before)
    assert np.load(tmp_path / "e.npz")["embeddings"].shape == (1100, 512)
