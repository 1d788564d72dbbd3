"""Exports a 2D encoder in the folder layout that timm uses on the Hugging Face Hub."""

from pathlib import Path

from medloom.core.errors import UserError
from medloom.data.preprocessing.resize import Resize
from medloom.inference.model import LoadedModel
from medloom.io.files import pretty_path, write_json
from medloom.io.torch_files import write_safetensors
from medloom.networks.encoders.timm import TimmEncoder, timm_arguments


def write(model: LoadedModel, draft: Path, path: Path) -> str:
    if not isinstance(encoder := model.encoder, TimmEncoder):
        raise UserError(f"{model} has no 2D encoder from timm. Try --format onnx.")
    preprocessor = Resize(model.info)  # a segmenter's encoder takes square images too
    images, module = preprocessor.settings, encoder.module
    name, arguments = timm_arguments(encoder.settings, preprocessor.channels, images.size)
    layers = {key: module.pretrained_cfg[key] for key in ("first_conv", "classifier")}
    preprocessing = {
        "input_size": [preprocessor.channels, images.size, images.size],
        "interpolation": images.resampling,
        "crop_pct": 1.0,
        "crop_mode": "squash" if images.fit == "squash" else "center",
        "mean": images.mean,
        "std": images.std,
    }
    config = {
        "architecture": name.partition(".")[0],
        "num_classes": 0,
        "model_args": arguments,
        "pretrained_cfg": preprocessing | layers,
    }
    write_json(draft / "config.json", config)
    write_safetensors(draft / "model.safetensors", module.state_dict())
    return f"In Python: timm.create_model({f'local-dir:{pretty_path(path)}'!r}, pretrained=True)"
