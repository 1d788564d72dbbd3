"""Loads each export format in its target library, and compares the outputs with medloom's."""

import json
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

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
from medloom.methods.loading import load_model

from support.commands import run
from support.phantoms import TINY, phantom, save, voxels_of, write_data_set

STORED = Path(__file__).parent / "stored" / "v1"
IMAGE = STORED / "pictures/images/case7.png"


def load_fp32(model):
    return medloom.load(model, device="cpu", precision="fp32")


def export_onnx(name, folder):
    file = medloom.export(STORED / name, "onnx", folder / "net.onnx").path
    assert str(STORED.parents[2]).encode() not in file.read_bytes()
    return onnxruntime.InferenceSession(file), json.loads((folder / "net.json").read_text())


@pytest.mark.parametrize(
    "name",
    ["sat", *(pytest.param(name, marks=pytest.mark.slow) for name in ("hybrid", "ace-small"))],
)
def test_onnx_matches_the_network_for_any_batch_size(name, tmp_path):
    session, metadata = export_onnx(name, tmp_path)
    sizes = {"batch": 5, "prompts": 2}
    inputs = {
        key: torch.randn([sizes.get(size, size) for size in shape])
        for key, shape in metadata["inputs"].items()
    }
    [actual] = session.run(None, {key: tensor.numpy() for key, tensor in inputs.items()})
    expected = load_fp32(STORED / name)(*inputs.values()).detach()
    np.testing.assert_allclose(actual, expected, atol=1e-3 * expected.abs().max().item())


def test_the_onnx_metadata_is_enough_to_reproduce_a_prediction(tmp_path):
    session, metadata = export_onnx("classify", tmp_path)
    preprocessing = metadata["preprocessing"]
    resized = Image.open(IMAGE).resize([preprocessing["size"]] * 2, Image.Resampling.BILINEAR)
    pixels = (np.asarray(resized) / 255 - preprocessing["mean"]) / preprocessing["std"]
    [logits] = session.run(None, {"images": np.float32(pixels.transpose(2, 0, 1)[None])})
    actual = dict(
        zip(metadata["labels"].values(), torch.tensor(logits[0]).softmax(0).tolist(), strict=True)
    )
    assert actual == pytest.approx(load_fp32(STORED / "classify").predict(IMAGE), abs=1e-4)


def test_an_exported_2d_segmenter_uses_image_axis_order(tmp_path):
    session, metadata = export_onnx("flat", tmp_path)
    pixels = np.random.default_rng(0).normal(size=[1, *metadata["inputs"]["images"][1:]])
    [logits] = session.run(None, {"images": np.float32(pixels)})
    expected = load_fp32(STORED / "flat")(torch.tensor(pixels).float())
    np.testing.assert_allclose(logits, expected.detach(), atol=1e-3)


def test_a_2d_segmenters_network_takes_images_upright():
    image = np.asarray(Image.open(STORED / "outlined/val/images/case2.png"))
    model = load_fp32(STORED / "flat")
    height, width = model._model.input_shape
    image = np.array(Image.fromarray(image).resize((width, height)))
    pixels = (image - image.mean((0, 1))) / image.std((0, 1))
    logits = model(torch.tensor(pixels).float().permute(2, 0, 1)[None])
    preprocessor = model._model.preprocessor
    as_trained = preprocessor(*preprocessor.from_memory(image, None, None))
    planes = model(torch.tensor(as_trained.array)[None])[0].detach().numpy()
    expected = [as_trained.original.in_original_orientation(plane)[..., 0].T for plane in planes]
    np.testing.assert_allclose(logits[0].detach(), expected, atol=1e-3)


@pytest.mark.parametrize("name", ["byol", "ace"])
def test_timm_loads_an_encoder_with_its_preprocessing(name, tmp_path):
    folder = medloom.export(STORED / name, "timm", tmp_path / "out").path
    exported, model = (
        timm.create_model(f"local-dir:{folder}", pretrained=True).eval(),
        load_fp32(STORED / name),
    )
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(exported))
    images = transform(Image.open(IMAGE))[None]
    torch.testing.assert_close(exported(images), getattr(model.network, "encoder", model)(images))
    np.testing.assert_allclose(model(images)[0].detach(), model.embed(IMAGE), atol=1e-4)


def embed_with_open_clip(model, folder, text):
    name = f"local-dir:{medloom.export(model, 'open-clip', folder).path}"
    clip, _, transform = open_clip.create_model_and_transforms(name)
    with torch.no_grad():
        image = clip.eval().encode_image(transform(Image.open(IMAGE))[None], normalize=True)
        return image[0], clip.encode_text(open_clip.get_tokenizer(name)([text]), normalize=True)[0]


def test_the_open_clip_export_has_the_merged_towers(reports, tmp_path, capsys):
    settings = TINY["ace-lora"] | {"hypergraph.towers": "none", "optimizer.lr": 0.03}
    model = medloom.train("ace-lora", reports, tmp_path / "run", steps=3, set=settings).model
    capsys.readouterr()
    image, text = embed_with_open_clip(model, tmp_path / "clip", "a large red cyst")
    np.testing.assert_allclose(image, load_fp32(model).embed(IMAGE), atol=1e-4)
    np.testing.assert_allclose(text, load_fp32(model).embed(text="a large red cyst"), atol=1e-4)
    assert "differ" not in capsys.readouterr().err


def test_the_open_clip_export_is_exact_for_one_region_and_warns_of_omitted_heads(
    reports, tmp_path, capsys
):
    plain = {"hypergraph.towers": "none", "base.projection": {"regions": 1, "context": 1}}
    settings = TINY["ace-lora-small"] | plain
    model = medloom.train("ace-lora-small", reports, tmp_path / "run", steps=3, set=settings).model
    image, text = embed_with_open_clip(model, tmp_path / "clip", "a mole")
    np.testing.assert_allclose(image, load_fp32(model).embed(IMAGE), atol=1e-4)
    np.testing.assert_allclose(text, load_fp32(model).embed(text="a mole"), atol=1e-4)

    medloom.export(STORED / "ace", "open-clip", tmp_path / "heads")
    assert "hypergraph heads are left out" in capsys.readouterr().err
    assert (tmp_path / "heads" / "beyond_open_clip.safetensors").exists()


def predict_with_monai(model, scans, folder):
    root = medloom.export(model, "monai-bundle", folder / "bundle").path
    paths = {"bundle_root": root, "dataset_dir": scans, "output_dir": folder / "masks"}
    bundle.run(
        config_file=str(root / "configs/inference.json"),
        **{key: str(path) for key, path in paths.items()},
    )
    return sorted((folder / "masks").iterdir())


def test_the_monai_bundle_reproduces_the_mask_of_a_reoriented_scan(segmenter, tmp_path):
    image, _, affine = phantom(40)
    scan = nib.Nifti1Image(np.pad(image, 3), affine).as_reoriented([[1, -1], [2, 1], [0, -1]])
    path = save(tmp_path / "scans" / "new.nii.gz", scan.get_fdata(), scan.affine)
    [mask] = predict_with_monai(segmenter, path.parent, tmp_path)
    expected = load_fp32(segmenter).predict(path)
    np.testing.assert_allclose(nib.load(mask).affine, scan.affine, atol=1e-4)
    assert (
        np.mean(voxels_of(mask) != expected.get_fdata())
        < 0.003
        < 0.03
        < np.mean(voxels_of(mask) > 0)
    )

    # These are the files and keys that MONAI's bundle specification and its schema require.
    root = tmp_path / "bundle"
    assert json.loads((root / "configs/metadata.json").read_text()).keys() >= {
        *("schema", "version", "monai_version", "pytorch_version", "numpy_version", "task"),
        *("required_packages_version", "description", "authors", "copyright"),
        "network_data_format",
    }
    weights = torch.load(root / "models/model.pt", weights_only=True)
    expected = load_model(segmenter, "cpu", "fp32").module.state_dict()
    torch.testing.assert_close(weights, expected)


def test_a_bundle_is_exported_where_monai_is_not_installed(segmenter, tmp_path, monkeypatch):
    installed = {"numpy": "2.0", "nibabel": "5.3"}
    metadata = SimpleNamespace(version=installed.__getitem__)
    monkeypatch.setattr("medloom.exporters.monai_bundle.metadata", metadata)
    root = medloom.export(segmenter, "monai-bundle", tmp_path / "bundle").path
    assert json.loads((root / "configs/metadata.json").read_text())["monai_version"]


def test_a_bundle_keeps_channels_intensity_windows_and_label_values(tmp_path):
    labels = {"background": 0, "left box": 3, "right box": 7}
    data = write_data_set(tmp_path / "data", 2, 0, channels=2, labels=labels, modality="CT")
    settings = TINY["segment-small"] | {"crop": [32, 32, 16], "batch_size": 1}
    model = medloom.train("segment-small", data, tmp_path / "run", steps=12, set=settings).model
    for name, mask in zip(
        ("case0", "case1"), predict_with_monai(model, data / "imagesTr", tmp_path), strict=True
    ):
        assert mask.name == f"{name}_0000.nii.gz"
        expected = load_fp32(model).predict(data / "imagesTr" / f"{name}_0000.nii.gz").get_fdata()
        assert np.mean(voxels_of(mask) != expected) < 0.01 < np.mean(expected > 2)


@pytest.mark.parametrize(
    ("name", "format", "message"),
    [
        ("unet", "timm", "no 2D encoder"),
        ("byol", "open-clip", "cannot be written as open-clip"),
        ("sat", "monai-bundle", "not a 3D model"),
        ("terms", "onnx", "is a text encoder"),
        ("unet", "onxx", "Did you mean onnx?"),
    ],
)
def test_an_unsupported_format_is_refused_and_writes_nothing(
    name, format, message, tmp_path, capsys
):
    outcome = run(capsys, "export", STORED / name, "--format", format, "--out", tmp_path / "out")
    assert (outcome.status, message in outcome.err, [*tmp_path.iterdir()]) == (2, True, [])


def test_nothing_is_overwritten_and_a_failed_export_is_removed(tmp_path, monkeypatch):
    shutil.copy(IMAGE, tmp_path / "net.json")
    with pytest.raises(medloom.UserError, match=r"net\.json exists"):
        medloom.export(STORED / "unet", "onnx", tmp_path / "net.onnx")
    outputs = graph.Graph.outputs
    monkeypatch.setattr(graph.Graph, "outputs", lambda *args: [outputs(*args)[0] * 1.01])
    with pytest.raises(medloom.UserError, match="gives other numbers"):
        medloom.export(STORED / "unet", "monai-bundle", tmp_path / "bundle")
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    with pytest.raises(medloom.UserError, match="pip install onnxscript"):
        medloom.export(STORED / "unet", "onnx", tmp_path / "other.onnx")
    assert [path.name for path in tmp_path.iterdir()] == ["net.json"]
