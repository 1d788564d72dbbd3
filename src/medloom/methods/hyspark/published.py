"""The published checkpoints of github.com/FengheTan9/HySparK, as medloom models."""

import re
from collections.abc import Sequence
from itertools import count, takewhile

from torch import Tensor

from medloom.core.settings import Tree
from medloom.data.preprocessing.resample import Resample
from medloom.io.files import UnusableFile
from medloom.io.model_folder import ImportedModel, ModelInfo
from medloom.io.torch_files import only_file, read_state_dict
from medloom.networks.encoders.hybrid import HybridEncoder
from medloom.tasks.embedding.task import Embedding
from medloom.tasks.segmentation.task import Segmentation

HEADS = 12
"""The files do not say; this is the published network's."""

_WRAPPERS = re.compile(r"^(module\.|_orig_mod\.|sparse_encoder\.)+")

_UNUSED = re.compile(
    r"mae\.(mask_token|pos_embed)|dense_decoder\.fuse\.0\..*|(densify_projs|mask_tokens)\.4.*"
)
"""What no output depends on, and the position table, which is computed."""

# Applied in order. {same} is the number that was matched, and {previous} the one before it.
_RENAMES = {
    r"^embeddings\.stem": "encoder.stem",
    r"^embeddings\.layer(\d)": "encoder.levels.{previous}",
    r"^embeddings\.expend(\d)": "encoder.widenings.{previous}",
    r"^mae\.": "encoder.transformer.",
    r"norm1": "attention_norm",
    r"attn\.qkv": "qkv",
    r"attn\.proj": "mix_heads",
    r"norm2": "mlp_norm",
    r"mlp\.fc1": "widen",
    r"mlp\.fc2": "narrow",
    r"^mask_tokens\.(\d)": "skips.{same}.mask_token",
    r"^densify_projs\.(\d)": "skips.{same}.project",
    r"^dense_decoder\.fuse\.(\d)": "fusions.{previous}",
    r"^dense_decoder\.dec\.": "stages.",
    r"^dense_decoder\.proj": "to_voxels",
    r"up_sample": "up",
    r"conv\.0": "first",
    r"conv\.1": "first_norm",
    r"conv\.3": "second",
    r"conv\.4": "second_norm",
    r"^decoder\.out\.conv": "heads.0",
    r"^decoder\.decoder(\d)": "decoder.{previous}",
    r"\.layer\.": ".refine.",
    r"up_block": "up",
    r"res_conv": "shortcut",
    r"fusion\.conv1": "fusion.first",
    r"fusion\.conv2": "fusion.second",
    r"fusion\.conv3": "fusion.shortcut",
    r"conv1": "depthwise",
    r"(?<!transformer)\.norm\.": ".mixer.norm.",
    r"conv2": "mixer.widen",
    r"conv3": "mixer.narrow",
}


def rename_key(published: str) -> str | None:
    """medloom's name for a published tensor, or None for one that is dropped."""
    key = _WRAPPERS.sub("", published)
    if _UNUSED.fullmatch(key):
        return None
    for pattern, replacement in _RENAMES.items():
        if found := re.search(pattern, key):
            number = int(found[1]) if found.groups() else 0
            key = (
                key[: found.start()]
                + replacement.format(same=number, previous=number - 1)
                + key[found.end() :]
            )
    return key


def read_checkpoint(sources: Sequence[str]) -> ImportedModel:
    """An encoder, an encoder with its reconstruction decoder, or a fine-tuned network."""
    path = only_file(sources)
    state = read_state_dict(path)
    weights = {key: weight for name, weight in state.items() if (key := rename_key(name))}
    try:
        return ImportedModel(_describe(weights), weights)
    except (KeyError, IndexError):
        known = sum(key.startswith("encoder.") for key in weights)
        raise UnusableFile(
            path,
            f"is not a whole HySparK checkpoint: {known} of its {len(state)} tensors "
            f"({known / max(len(state), 1):.0%}) belong to a HySparK encoder. "
            "Give a *_timm_style*.pth or *_hyspark_style.pth file.",
        ) from None


def _describe(weights: dict[str, Tensor]) -> ModelInfo:
    """The sizes are read off the tensors; the preparation is the published one, for CT."""

    def how_many(template: str) -> int:
        return len(list(takewhile(lambda index: template.format(index) in weights, count())))

    levels = range(how_many("encoder.levels.{}.0.depthwise.weight"))
    widening = [weights[f"encoder.levels.{level}.0.mixer.widen.weight"].shape for level in levels]
    encoder = {
        "widths": [shape[1] for shape in widening],
        "blocks": [how_many(f"encoder.levels.{level}.{{}}.depthwise.weight") for level in levels],
        "expansions": [shape[0] // shape[1] for shape in widening],
        "transformer_blocks": how_many("encoder.transformer.blocks.{}.qkv.weight"),
        "heads": HEADS,
    }
    modalities = (("ct",) * weights["encoder.stem.weight"].shape[1],)
    segments = "heads.0.weight" in weights
    ct = {
        "spacing_mm": [1.5, 1.5, 2.0 if segments else 1.5],
        "intensity": {"low": -175, "high": 250, "mean": -175, "std": 425},
    }
    settings: Tree = {
        "encoder": encoder,
        "crop": [96, 96, 96],
        "preparation": {"modalities": {"ct": ct}},
    }
    if segments:
        labels = {value: str(value) for value in range(1, len(weights["heads.0.weight"]))}
        return ModelInfo(
            method="segment",
            recipe="segment",
            task=Segmentation.name,
            encoder=HybridEncoder.name,
            preprocessor=Resample.name,
            modalities=modalities,
            labels=labels,
            settings=settings,
        )
    if "to_voxels.weight" in weights:
        settings["decoder_width"] = len(weights["stages.0.up.weight"])
    return ModelInfo(
        method="hyspark",
        recipe="hyspark",
        task=Embedding.name,
        encoder=HybridEncoder.name,
        preprocessor=Resample.name,
        modalities=modalities,
        settings=settings,
    )
