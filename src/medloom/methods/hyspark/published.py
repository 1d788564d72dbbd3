"""The published checkpoints of github.com/FengheTan9/HySparK, as medloom models."""

from collections.abc import Sequence
from itertools import count, takewhile

from torch import Tensor

from medloom.core.settings import Tree
from medloom.io.files import UnusableFile
from medloom.io.model_folder import ImportedModel, ModelInfo
from medloom.io.torch_files import only_file, read_state_dict
from medloom.methods.base import imported_info
from medloom.networks.encoders.hybrid import HybridEncoder
from medloom.networks.weights import Renames, renamed

HEADS = 12
"""The published network's number of attention heads, which a checkpoint does not record."""

RENAMES: Renames = {
    r"^(module\.|_orig_mod\.|sparse_encoder\.)+": "",
    # No output depends on these, except for the position embedding, which is computed.
    r"^mae\.(mask_token|pos_embed)$": "",
    r"^(dense_decoder\.fuse\.0\.|(densify_projs|mask_tokens)\.4).*": "",
    r"^embeddings\.stem": "encoder.stem",
    r"^embeddings\.layer(\d)": lambda match: f"encoder.levels.{int(match[1]) - 1}",
    r"^embeddings\.expend(\d)": lambda match: f"encoder.widenings.{int(match[1]) - 1}",
    r"^mae\.": "encoder.transformer.",
    r"norm1": "attention_norm",
    r"attn\.qkv": "qkv",
    r"attn\.proj": "mix_heads",
    r"norm2": "mlp_norm",
    r"mlp\.fc1": "widen",
    r"mlp\.fc2": "narrow",
    r"^mask_tokens\.(\d)": r"skips.\1.mask_token",
    r"^densify_projs\.(\d)": r"skips.\1.project",
    r"^dense_decoder\.fuse\.(\d)": lambda match: f"fusions.{int(match[1]) - 1}",
    r"^dense_decoder\.dec\.": "stages.",
    r"^dense_decoder\.proj": "to_voxels",
    r"up_sample": "up",
    r"conv\.0": "first",
    r"conv\.1": "first_norm",
    r"conv\.3": "second",
    r"conv\.4": "second_norm",
    r"^decoder\.out\.conv": "heads.0",
    r"^decoder\.decoder(\d)": lambda match: f"decoder.{int(match[1]) - 1}",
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


def read_checkpoint(sources: Sequence[str]) -> ImportedModel:
    """Reads an encoder, an encoder with its reconstruction decoder, or a fine-tuned network."""
    path = only_file(sources)
    state = read_state_dict(path)
    weights = renamed(state, RENAMES)
    try:
        return ImportedModel(_describe(weights), weights)
    except (KeyError, IndexError):
        known = sum(key.startswith("encoder.") for key in weights)
        raise UnusableFile(
            path,
            f"is not a complete HySparK checkpoint: {known} of its {len(state)} tensors "
            f"({known / max(len(state), 1):.0%}) belong to a HySparK encoder. "
            "Give a *_timm_style*.pth or *_hyspark_style.pth file.",
        ) from None


def _describe(weights: dict[str, Tensor]) -> ModelInfo:
    """Infers the sizes from the tensors. The preprocessing is the published one, for CT."""

    def count_layers(template: str) -> int:
        return len(list(takewhile(lambda index: template.format(index) in weights, count())))

    levels = range(count_layers("encoder.levels.{}.0.depthwise.weight"))
    shapes = [weights[f"encoder.levels.{level}.0.mixer.widen.weight"].shape for level in levels]
    encoder = {
        "widths": [shape[1] for shape in shapes],
        "blocks": [
            count_layers(f"encoder.levels.{level}.{{}}.depthwise.weight") for level in levels
        ],
        "expansions": [shape[0] // shape[1] for shape in shapes],
        "transformer_blocks": count_layers("encoder.transformer.blocks.{}.qkv.weight"),
        "heads": HEADS,
    }
    is_segmenter = "heads.0.weight" in weights
    ct = {
        "spacing_mm": [1.5, 1.5, 2.0 if is_segmenter else 1.5],
        "intensity": {"low": -175, "high": 250, "mean": -175, "std": 425},
    }
    settings: Tree = {
        "encoder": encoder,
        "crop": [96, 96, 96],
        "preparation": {"modalities": {"ct": ct}},
    }
    if "to_voxels.weight" in weights and not is_segmenter:
        settings["decoder_width"] = len(weights["stages.0.up.weight"])
    method = "segment" if is_segmenter else "hyspark"
    return imported_info(
        method,
        recipe=method,
        encoder=HybridEncoder.name,
        modalities=(("ct",) * weights["encoder.stem.weight"].shape[1],),
        labels={value: str(value) for value in range(1, len(weights.get("heads.0.weight", ())))},
        settings=settings,
    )
