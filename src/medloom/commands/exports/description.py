"""What another tool must do before and after an exported network, in words and numbers."""

from medloom.commands.exports.graph import input_sides
from medloom.commands.open_model import OpenModel
from medloom.core.settings import Tree, resolved
from medloom.data.preprocessing.volumes import CLIPPED_HU, CLIPPED_PERCENTILES
from medloom.data.settings import IntensityWindow


def describe(model: OpenModel) -> Tree:
    info = model.info
    channels = (
        info.channel_names
        or [" or ".join(dict.fromkeys(own)) for own in zip(*info.modalities, strict=True)][
            : info.channels
        ]
    )
    return {
        "task": info.task,
        "use": "For research, not clinical use.",
        "channels": channels,
        "labels": {str(value): name for value, name in info.labels.items()},
        "preprocessing": _of_images(model) if info.has_backbone else _of_volumes(model),
        "postprocessing": _afterwards(model),
    }


def _of_images(model: OpenModel) -> Tree:
    images = model.settings.images
    resize = {
        "squash": "Resize the whole image to `size` × `size`",
        "crop": "Resize the shorter side to `size`, and keep the middle square",
    }[images.fit]
    steps = [
        f"{resize}, with Pillow's `resampling` filter.",
        "Convert it to `channels`. Divide 8 bits by 255. Divide more by `white` or, if a value is "
        "above that, by the first of 1023, 4095, 16383 and 65535 that holds them all.",
        "Subtract `mean` and divide by `std`, by channel. The axes are (batch, channel, y, x).",
    ]
    return {"steps": steps, **images.tree()}


def _of_volumes(model: OpenModel) -> Tree:
    info, preparation = model.info, model.settings.preparation
    turn = (
        "The axes are (batch, channel, y, x). Below, a spacing is in pixels."
        if info.flat
        else "Permute and flip the axes to `orientation`; they are (batch, channel, x, y, z)."
    )
    trim = (
        "Cut to the box of the voxels that are not 0, for `zscore`. Otherwise do so after "
        "resampling, to those above the window's `low`, or above 0 for `clipped`."
    )
    steps = [
        turn,
        *[trim] * preparation.trim,
        "Resample linearly to the `spacing_mm` of the scan's modality, or of its first channel's, "
        "keeping voxel 0 in place.",
        "Normalise each channel as its modality says.",
        "Cut windows of `window` voxels, and pad a smaller scan with zeros.",
    ]
    modalities = {
        name: own.tree() | {"normalise": _normalising(own.intensity, name)}
        for name, own in preparation.modalities.items()
    }
    geometry = {"orientation": info.orientation, "window": input_sides(model)}
    return {"steps": steps, **geometry, "modalities": modalities}


def _normalising(intensity: IntensityWindow | str, modality: str) -> str:
    if isinstance(intensity, IntensityWindow):
        return "Clip to `low` and `high`, subtract `mean`, and divide by `std`."
    bounds = f"{CLIPPED_HU} HU" if modality == "ct" else f"the percentiles {CLIPPED_PERCENTILES}"
    clipping = f"Clip to {bounds}. " if intensity == "clipped" else ""
    return f"{clipping}Subtract the scan's mean, and divide by its standard deviation."


def _afterwards(model: OpenModel) -> str:
    info = model.info
    if info.task == "encoder":
        return "None." if info.has_backbone else "None. The maps run from fine to coarse."
    if info.task == "reports":
        return (
            f"A logit is {model.network.get_parameter('scale').item():.6g} times the product with "
            "a text's embedding, which `medloom embed MODEL --text TEXT` writes."
        )
    if info.task == "labels":
        how = "A sigmoid" if resolved(model.settings.multi_label) else "A softmax"
        return f"{how} gives the probabilities, in the order of `labels`."
    blend = "Blend overlapping windows with Gaussian weights, and resample to the scan's grid."
    if info.reads_terms:
        return (
            "`prompts` are the rows that `medloom embed MODEL --text TERM --modality M` writes. "
            f"Take the sigmoid. {blend} A prompt's mask is where that is above 0.5."
        )
    return f"{blend} The largest logit wins: 0 is the background, and then come `labels` in order."
