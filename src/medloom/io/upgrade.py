"""Reads older formats as the current one. The stored files are never rewritten.

This is the only module that may infer what a model is from names and settings keys.
"""

from medloom.core.settings import Tree


def upgrade_model(config: Tree) -> Tree:
    """Returns the content of a model folder's `config.json` in the current format."""
    return _model_1_to_2(config) if int(config["format_version"]) == 1 else config


def _model_1_to_2(config: Tree) -> Tree:
    """Format 2 states the encoder family and the preprocessor, which format 1 only implied."""
    config, settings = dict(config), config["settings"]
    is_2d_segmenter = config.pop("flat", False)
    if "images" in settings:
        encoder, preprocessor = "timm", "resize"
    elif "terms" in settings:
        encoder, preprocessor = "plain_unet", "resample_channels"
    else:
        encoder = "unet" if "network" in settings and settings["network"] == "unet" else "hybrid"
        preprocessor = "resample_2d" if is_2d_segmenter else "resample"
    flipped_axes = config.pop("mirrored_axes", ())
    return config | {
        "format_version": 2,
        "encoder": encoder,
        "preprocessor": preprocessor,
        "is_base": config["recipe"] == "open-clip",
        "flipped_axes": flipped_axes,
    }
