"""Tiny pretrained encoders of every family, saved by their own library."""

import json

import timm
import torch
import transformers
from huggingface_hub import constants, errors

MEAN, STD = [0.5, 0.4, 0.3], [0.2, 0.25, 0.3]
_SIZES = {"hidden_size": 16, "num_hidden_layers": 3, "num_attention_heads": 2}
_VISION = _SIZES | {"image_size": 32, "patch_size": 8}
_MLP = {"intermediate_size": 24}
_TEXT = _SIZES | _MLP | {"vocab_size": 8, "bos_token_id": 0, "eos_token_id": 1}
TRANSFORMERS = {
    "vit": ("ViTForImageClassification", _VISION | _MLP | {"hidden_act": "relu"}),
    "dinov2": ("Dinov2Model", _VISION | {"use_swiglu_ffn": True}),
    "registers": ("Dinov2WithRegistersModel", _VISION | {"num_register_tokens": 2}),
    "clip": ("CLIPModel", {"vision_config": _VISION | _MLP, "text_config": _TEXT}),
    "siglip": ("SiglipVisionModel", _VISION | _MLP),
}
_VIT = {"img_size": 32, "patch_size": 8, "embed_dim": 16, "depth": 3, "num_heads": 2}
TIMM = {
    "timm-vit": ("vit_small_patch14_reg4_dinov2", _VIT),
    "timm-resnet": ("resnet10t", {"stem_width": 8, "channels": [12, 12, 16, 16]}),
    "timm-convnext": ("convnext_atto", {"depths": [1, 1, 1, 1], "dims": [12, 12, 16, 16]}),
}
FAMILIES = [*TRANSFORMERS, *TIMM]


def write_encoder(folder, family):
    """Returns the library's own function from normalised images to features."""
    torch.manual_seed(0)
    return (_write_transformers if family in TRANSFORMERS else _write_timm)(folder, family)


def _randomised(model):
    for weight in model.parameters():
        weight.data += 0.1 * torch.randn_like(weight)
    return model.eval()


def _write_transformers(folder, family):
    name, arguments = TRANSFORMERS[family]
    model_class = getattr(transformers, name)
    model = _randomised(model_class(model_class.config_class(**arguments)))
    model.save_pretrained(folder, max_shard_size="20KB")
    processor = {"image_mean": MEAN, "image_std": STD, "resample": 3, "size": {"height": 32}}
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    if family == "vit":
        return lambda x: model.vit(x, interpolate_pos_encoding=True).last_hidden_state[:, 0]
    if family in ("clip", "siglip"):
        tower = getattr(model, "vision_model", model)
        return lambda x: tower(x, interpolate_pos_encoding=True).pooler_output
    return lambda x: model(x).pooler_output


def _write_timm(folder, family):
    name, arguments = TIMM[family]
    model = _randomised(timm.create_model(name, num_classes=3, **arguments))
    folder.mkdir(parents=True)
    torch.save(model.state_dict(), folder / "pytorch_model.bin")
    config = {**model.pretrained_cfg, "input_size": [3, 32, 32], "interpolation": "bicubic"}
    config = {"architecture": name, "num_classes": 3, "model_args": arguments} | {
        "pretrained_cfg": config | {"mean": MEAN, "std": STD}
    }
    (folder / "config.json").write_text(json.dumps(config))

    def features(images):
        size = {"img_size": images.shape[-1]} if "img_size" in arguments else {}
        loaded = timm.create_model(f"local-dir:{folder}", pretrained=True, num_classes=0, **size)
        return loaded.eval()(images)

    return features


def serve_as_hub(monkeypatch, folders):
    """Makes the Hub's client find each named repository in a local folder."""

    def download(name, file, **_):
        assert constants.HF_HUB_DISABLE_TELEMETRY
        if not (folders[name] / file).is_file():
            raise errors.EntryNotFoundError(file)
        requested.append(file)
        return folders[name] / file

    requested = []
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", False)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    return requested
