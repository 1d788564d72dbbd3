"""Each format is loaded in the other tool, and gives medloom's numbers there."""

import json
import shutil
import sys
from pathlib import Path

import nibabel as nib
import numpy as np
import onnxruntime
import open_clip
import pytest
import timm
import torch
from monai import bundle
from PIL import Image

import medloom
from medloom.exporters import graph

from support.commands import run
from support.phantoms import TINY, phantom, save, voxels_of, write_data_set

STORED = Path(__file__).parent / "stored" / "v1"
PICTURE = STORED / "pictures/images/case7.png"


def loaded(model):
    return medloom.load(model, device="cpu", precision="fp32")


def onnx_of(name, folder):
    file = medloom.export(STORED / name, "onnx", folder / "net.onnx").path
    assert str(STORED.parents[2]).encode() not in file.read_bytes()
    return onnxruntime.InferenceSession(file), json.loads((folder / "net.json").read_text())


@pytest.mark.parametrize(
    "name", [pytest.param("hybrid", marks=pytest.mark.slow), "sat", "ace-small"]
)
def test_onnx_gives_the_network_s_numbers_for_any_batch(name, tmp_path):
    session, about = onnx_of(name, tmp_path)
    sizes = {"batch": 5, "prompts": 2}
    inputs = {
        key: torch.randn([sizes.get(side, side) for side in shape])
        for key, shape in about["inputs"].items()
    }
    [theirs] = session.run(None, {key: own.numpy() for key, own in inputs.items()})
    ours = loaded(STORED / name)(*inputs.values()).detach()
    np.testing.assert_allclose(theirs, ours, atol=1e-3 * ours.abs().max().item())


def test_the_description_leads_from_a_file_to_medloom_s_answer(tmp_path):
    session, about = onnx_of("classify", tmp_path)
    steps = about["preprocessing"]
    small = Image.open(PICTURE).resize([steps["size"]] * 2, Image.Resampling.BILINEAR)
    pixels = (np.asarray(small) / 255 - steps["mean"]) / steps["std"]
    [logits] = session.run(None, {"images": np.float32(pixels.transpose(2, 0, 1)[None])})
    found = dict(
        zip(about["labels"].values(), torch.tensor(logits[0]).softmax(0).tolist(), strict=True)
    )
    assert found == pytest.approx(loaded(STORED / "classify").predict(PICTURE), abs=1e-4)


def test_a_2d_segmenter_has_the_axes_of_a_picture(tmp_path):
    session, about = onnx_of("flat", tmp_path)
    pixels = np.random.default_rng(0).normal(size=[1, *about["inputs"]["images"][1:]])
    [logits] = session.run(None, {"images": np.float32(pixels)})
    ours = loaded(STORED / "flat")(torch.tensor(pixels).float().transpose(2, 3)[..., None])
    np.testing.assert_allclose(logits, ours[..., 0].transpose(2, 3).detach(), atol=1e-3)


@pytest.mark.parametrize("name", ["byol", "ace"])
def test_timm_loads_an_encoder_with_its_preparation(name, tmp_path):
    folder = medloom.export(STORED / name, "timm", tmp_path / "out").path
    theirs, ours = (
        timm.create_model(f"local-dir:{folder}", pretrained=True).eval(),
        loaded(STORED / name),
    )
    preprocess_volume = timm.data.create_transform(**timm.data.resolve_model_data_config(theirs))
    images = preprocess_volume(Image.open(PICTURE))[None]
    torch.testing.assert_close(theirs(images), getattr(ours.network, "encoder", ours)(images))
    np.testing.assert_allclose(ours(images)[0].detach(), ours.embed(PICTURE), atol=1e-4)


def in_open_clip(model, folder, text):
    name = f"local-dir:{medloom.export(model, 'open-clip', folder).path}"
    clip, _, preprocess_volume = open_clip.create_model_and_transforms(name)
    with torch.no_grad():
        image = clip.eval().encode_image(
            preprocess_volume(Image.open(PICTURE))[None], normalize=True
        )
        return image[0], clip.encode_text(open_clip.get_tokenizer(name)([text]), normalize=True)[0]


def test_open_clip_gets_the_merged_towers(reports, tmp_path, capsys):
    settings = TINY["ace-lora"] | {"hypergraph.towers": "none", "optimizer.lr": 0.03}
    model = medloom.train("ace-lora", reports, tmp_path / "run", steps=3, set=settings).model
    capsys.readouterr()
    image, text = in_open_clip(model, tmp_path / "clip", "a large red cyst")
    np.testing.assert_allclose(image, loaded(model).embed(PICTURE), atol=1e-4)
    np.testing.assert_allclose(text, loaded(model).embed(text="a large red cyst"), atol=1e-4)
    assert "differ" not in capsys.readouterr().err


def test_open_clip_holds_one_region_exactly_and_says_what_it_lacks(reports, tmp_path, capsys):
    plain = {"hypergraph.towers": "none", "base.projection": {"regions": 1, "context": 1}}
    settings = TINY["ace-lora-small"] | plain
    model = medloom.train("ace-lora-small", reports, tmp_path / "run", steps=3, set=settings).model
    image, text = in_open_clip(model, tmp_path / "clip", "a mole")
    np.testing.assert_allclose(image, loaded(model).embed(PICTURE), atol=1e-4)
    np.testing.assert_allclose(text, loaded(model).embed(text="a mole"), atol=1e-4)

    medloom.export(STORED / "ace", "open-clip", tmp_path / "heads")
    assert "hypergraph heads are left out" in capsys.readouterr().err
    assert (tmp_path / "heads" / "beyond_open_clip.safetensors").exists()


def by_monai(model, scans, folder):
    root = medloom.export(model, "monai-bundle", folder / "bundle").path
    places = {"bundle_root": root, "dataset_dir": scans, "output_dir": folder / "masks"}
    bundle.run(
        config_file=str(root / "configs/inference.json"),
        **{key: str(own) for key, own in places.items()},
    )
    return sorted((folder / "masks").iterdir())


def test_monai_s_runner_gives_medloom_s_mask_on_a_turned_scan(segmenter, tmp_path):
    image, _, affine = phantom(40)
    scan = nib.Nifti1Image(np.pad(image, 3), affine).as_reoriented([[1, -1], [2, 1], [0, -1]])
    path = save(tmp_path / "scans" / "new.nii.gz", scan.get_fdata(), scan.affine)
    [mask] = by_monai(segmenter, path.parent, tmp_path)
    ours = loaded(segmenter).predict(path)
    np.testing.assert_allclose(nib.load(mask).affine, scan.affine, atol=1e-4)
    assert (
        np.mean(voxels_of(mask) != ours.get_fdata()) < 0.003 < 0.03 < np.mean(voxels_of(mask) > 0)
    )


def test_a_bundle_keeps_channels_windows_and_label_values(tmp_path):
    labels = {"background": 0, "left box": 3, "right box": 7}
    data = write_data_set(tmp_path / "data", 2, 0, channels=2, labels=labels, modality="CT")
    settings = TINY["segment-small"] | {"crop": [32, 32, 16], "batch_size": 1}
    model = medloom.train("segment-small", data, tmp_path / "run", steps=12, set=settings).model
    for name, mask in zip(
        ("case0", "case1"), by_monai(model, data / "imagesTr", tmp_path), strict=True
    ):
        assert mask.name == f"{name}_0000.nii.gz"
        ours = loaded(model).predict(data / "imagesTr" / f"{name}_0000.nii.gz").get_fdata()
        assert np.mean(voxels_of(mask) != ours) < 0.01 < np.mean(ours > 2)


@pytest.mark.parametrize(
    ("name", "format", "words"),
    [
        ("unet", "timm", "no 2D encoder"),
        ("byol", "open-clip", "cannot be written as open-clip"),
        ("sat", "monai-bundle", "not a 3D model"),
        ("terms", "onnx", "is a text encoder"),
        ("unet", "onxx", "Did you mean onnx?"),
    ],
)
def test_a_format_that_does_not_fit_leaves_nothing(name, format, words, tmp_path, capsys):
    ended = run(capsys, "export", STORED / name, "--format", format, "--out", tmp_path / "out")
    assert (ended.status, words in ended.err, [*tmp_path.iterdir()]) == (2, True, [])


def test_nothing_is_overwritten_and_no_wrong_copy_is_kept(tmp_path, monkeypatch):
    shutil.copy(PICTURE, tmp_path / "net.json")
    with pytest.raises(medloom.UserError, match=r"net\.json exists"):
        medloom.export(STORED / "unet", "onnx", tmp_path / "net.onnx")
    outputs = graph.Graph.outputs
    monkeypatch.setattr(graph.Graph, "outputs", lambda *own: [outputs(*own)[0] * 1.01])
    with pytest.raises(medloom.UserError, match="gives other numbers"):
        medloom.export(STORED / "unet", "monai-bundle", tmp_path / "bundle")
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    with pytest.raises(medloom.UserError, match="pip install onnxscript"):
        medloom.export(STORED / "unet", "onnx", tmp_path / "other.onnx")
    assert [own.name for own in tmp_path.iterdir()] == ["net.json"]
