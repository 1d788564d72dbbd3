"""Reads older formats as the current one. The stored files are never rewritten.

This is the only module that may infer what a model is from names and settings keys.
"""

from medloom.core.settings import Tree, merge

_FINE_TUNING = {"adapt": "fine-tune", "adaptation": {"layer_decay": 1, "cached_views": 0}}
_BEFORE_ADAPTATION: dict[str, Tree] = {
    "classify": _FINE_TUNING | {"readout_blocks": 0, "head_penalty": 0},
    "segment": _FINE_TUNING | {"any_orientation": False, "preparation": {"image_pixels": None}},
}
"""What runs of format 1 did, in settings that they did not have and that the recipes now set."""
_EARLIER_UNET = {"block_convolutions": 1, "normalisation": "instance"}
_BEFORE_PLANNER: Tree = {
    "augment": dict.fromkeys(("elastic", "bias_field", "blur", "low_resolution"), 0),
    "unet": _EARLIER_UNET,
    "batch_dice": False,
    "find_orientation": False,
    "labelled_scans": 0,
    "swapped_labels": [],
}
"""The same for runs of `segment` up to format 2."""
_ONE_PROTOCOL: Tree = {"preparation": {"protocols": []}, "unet": {"residual": False}}
_BEFORE_SMALL_RECIPES: dict[str, Tree] = {
    "ace-lora-small": {"cached_views": 0},
    "sat-knowledge-small": _ONE_PROTOCOL,
    "sat-small": _ONE_PROTOCOL
    | {"protocol_crops": [], "batch_dice": False, "decoder": {"fusion": False}},
}
"""What the absence of these keys means in a run of any format."""
_BEFORE_STANDARD_DICOM = {"dicom_intensities": "rescaled"}
"""What the absence of this key means, in a model or a run's `data` of any format."""


def upgrade_model(config: Tree) -> Tree:
    """Returns the content of a model folder's `config.json` in the current format."""
    for step in (_model_1_to_2, _model_2_to_3, _model_3_to_4)[int(config["format_version"]) - 1 :]:
        config = step(config)
    return _BEFORE_STANDARD_DICOM | config


def upgrade_run(config: Tree) -> Tree:
    """Returns a run's `config.yaml`, or a recipe file, in the current format."""
    if (version := str(config.get("format_version"))) not in ("1", "2", "3"):
        return config
    config, data, method = config | {"format_version": 3}, config.get("data"), config.get("method")
    # A recipe that `medloom recipes` printed names no data, and so has no run to repeat.
    if not (isinstance(data, dict) and data.get("sources")):
        return config
    config["data"] = data = _BEFORE_STANDARD_DICOM | data
    if "preparation" in config:
        config = merge({"preparation": {"window_per_channel": False}}, config)
    config = merge(_BEFORE_SMALL_RECIPES.get(str(config.get("recipe")), {}), config)
    if version == "3":
        return config
    if version == "1":
        config = {"postprocessing": "none"} | config | {"data": {"split_version": 1} | data}
        config = merge(_BEFORE_ADAPTATION.get(str(method), {}), config)
    if "preparation" in config:
        config = merge({"preparation": {"slice_axis": None}}, config)
    return merge(_BEFORE_PLANNER, config) if method == "segment" else config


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


def _model_2_to_3(config: Tree) -> Tree:
    """Format 3 records patients beside the scans. Those of format 2 are not known."""
    config = config | {"format_version": 3}
    for old, new in {"trained_on": "training_record", "init_trained_on": "init_record"}.items():
        if scans := config.pop(old, ()):
            config |= {new: {"sources": [{"scans": scans}]}, "split_version": 1}
    return config


def _model_3_to_4(config: Tree) -> Tree:
    """Format 4 has postprocessing of masks, and states more of a U-Net's architecture."""
    unet = {"settings": {"unet": _EARLIER_UNET}} if config["encoder"] == "unet" else {}
    return merge(config, unet, {"format_version": 4})
