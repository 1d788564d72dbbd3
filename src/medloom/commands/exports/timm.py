"""A 2D encoder, in the folder that timm keeps on the Hugging Face Hub."""

from pathlib import Path

from medloom.commands.open_model import OpenModel
from medloom.core.errors import UserError
from medloom.io.files import pretty_path, write_json
from medloom.io.torch_files import write_safetensors
from medloom.networks.encoders.timm import timm_arguments


def write(model: OpenModel, draft: Path, path: Path) -> str:
    if not model.info.has_backbone:
        raise UserError(
            f"{pretty_path(model.path)} has no 2D encoder of timm's. Try --format onnx."
        )
    images, encoder = model.settings.images, model.network.get_submodule("encoder")
    name, arguments = timm_arguments(model.settings.backbone, model.info.channels, images.size)
    layers = {key: encoder.pretrained_cfg[key] for key in ("first_conv", "classifier")}  # type: ignore[index]
    preparation = {
        "input_size": [model.info.channels, images.size, images.size],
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
        "pretrained_cfg": preparation | layers,
    }
    write_json(draft / "config.json", config)
    write_safetensors(draft / "model.safetensors", encoder.state_dict())
    return f"In Python: timm.create_model({f'local-dir:{pretty_path(path)}'!r}, pretrained=True)"
