"""The encoders of timm and transformers give their own library's features."""

import json
import shutil
from types import SimpleNamespace

import huggingface_hub
import numpy as np
import pytest
import torch
from PIL import Image

import medloom
from medloom.networks.encoders.families import encoder_of
from medloom.networks.library_models import open_model_folder
from medloom.networks.readout import TokenReadout

from support.encoders import FAMILIES, MEAN, STD, serve_as_hub, write_encoder
from support.pictures import picture, save_picture
from support.reports import TINY


@pytest.mark.parametrize("family", FAMILIES)
def test_features_equal_the_librarys_at_any_size(family, tmp_path):
    features = write_encoder(tmp_path / "model", family)
    image = save_picture(tmp_path / "a.png", picture(0))
    for size, settings in ((32, {}), (48, {"images.size": 48})):
        pixels = np.array(Image.open(image).resize((size, size), Image.Resampling.BICUBIC))
        normalised = torch.tensor((pixels / 255 - MEAN) / STD).float().permute(2, 0, 1)[None]
        out = tmp_path / f"{size}.npz"
        result = medloom.embed(tmp_path / "model", image, out, precision="fp32", set=settings)
        np.testing.assert_allclose(result.embeddings, features(normalised).detach(), atol=2e-5)

    model = medloom.load(tmp_path / "model", precision="fp32")._model
    if vit := encoder_of(model.info, model.network).transformer:
        images, outputs = torch.randn(2, 3, 32, 32), []
        with vit.blocks[-1].register_forward_hook(lambda *call: outputs.append(call[2])):
            model.encode(images)
        torch.testing.assert_close(
            TokenReadout(model.encoder.module, vit)(images)[0], vit.norm(outputs[0])
        )
        assert vit.patches(outputs[0]).shape == (2, 16, 16)


@pytest.mark.parametrize(
    ("family", "prefix"), [("dinov2", "hf:"), ("timm-vit", "timm:hf-hub:"), ("timm-resnet", "hf:")]
)
def test_a_model_comes_from_the_hub_without_telemetry(family, prefix, tmp_path, monkeypatch):
    write_encoder(tmp_path / "model", family)
    requested = serve_as_hub(monkeypatch, {"lab/model": tmp_path / "model"})
    remote, local = (open_model_folder(name) for name in (f"{prefix}lab/model", tmp_path / "model"))
    assert remote.digest() == local.digest()
    assert {*requested} == {path.name for path in (tmp_path / "model").iterdir()}
    assert (remote.info.bases, local.info.bases) == (("lab/model",), ())


def gated():
    response = SimpleNamespace(headers={}, request=None)
    return huggingface_hub.errors.GatedRepoError("401", response=response)


@pytest.mark.parametrize("name", ["hf:lab/model", "timm:resnet18.a1_in1k"])
@pytest.mark.parametrize(
    ("error", "message"),
    [(gated, "gated.*hf auth login"), (lambda: RuntimeError("peer closed"), r"\(peer closed\)")],
)
def test_a_failed_download_is_explained(name, error, message, monkeypatch):
    def fail(*_, **__):
        raise error()

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", fail)
    monkeypatch.setattr("timm.models._hub.hf_hub_download", fail)
    with pytest.raises(medloom.UserError, match=message):
        medloom.load(name)


def edit_config(folder, **changes):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | changes))


def test_a_models_own_code_never_runs_and_a_broken_model_is_refused(tmp_path):
    write_encoder(folder := tmp_path / "model", "dinov2")
    (folder / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    edit_config(folder, auto_map={"AutoModel": "custom.Model"}, attn_implementation="lab/kernel")
    assert medloom.load(folder).embed(picture(0)).shape == (16,) and not (tmp_path / "ran").exists()

    edit_config(shutil.copytree(folder, tmp_path / "deep"), num_hidden_layers=4)
    edit_config(shutil.copytree(folder, tmp_path / "other"), model_type="custom")
    min(folder.glob("model-*")).write_bytes(b"cut")
    causes = {"deep": "lacks .* tensors", "other": "is a custom model", "model": "cannot be loaded"}
    for name, cause in causes.items():
        with pytest.raises(medloom.UserError, match=cause):
            medloom.load(tmp_path / name)


@pytest.mark.parametrize("family", ["registers", "siglip", "timm-vit"])
def test_ace_lora_takes_any_vit_as_its_base(family, reports, tmp_path):
    write_encoder(tmp_path / "vit", family)
    settings = TINY["ace-lora-small"] | {
        "base.image": str(tmp_path / "vit"),
        "base.image_blocks": 2,
    }
    run = medloom.train("ace-lora-small", reports, tmp_path / "run", steps=1, set=settings).run
    model, base = (medloom.load(path, precision="fp32")._model for path in (run, tmp_path / "vit"))
    images, (ours, theirs) = (
        torch.randn(1, 3, 32, 32),
        (model.network.vit, base.encoder.transformer),
    )
    torch.testing.assert_close(ours.embed(images), theirs.embed(images))
    assert len(ours.blocks) == 2 and model.network(images).shape == (1, 64)
