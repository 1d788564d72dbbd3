"""medloom's names for the tensors of open_clip, of transformers and of the released adapter."""

import re

import torch
from torch import Tensor

from medloom.methods.ace_lora.network import IMAGE_LAYERS, TEXT_LAYERS
from medloom.networks.weights import rename_key

BERT = {
    r"^bert\.": "",
    r"^(pooler|cls)\..*|^embeddings\.(position|token_type)_ids$": "",
    r"\.gamma$": ".weight",
    r"\.beta$": ".bias",
    r"^encoder\.layer\.": "text_encoder.blocks.",
    r"^embeddings\.": "text_encoder.embeddings.",
}
OPEN_CLIP = {
    r"^(module\.|_orig_mod\.)+": "",
    r"^text\.transformer\.": "",
    **BERT,
    r"^visual\.trunk\.": "encoder.",
    r"^visual\.head\.proj\.": "image_projection.layers.0.",
    r"^text\.proj\.(?=weight)": "text_projection.layers.0.",
    r"^text\.proj\.": "text_projection.layers.",
    r"^logit_scale$": "scale",
}
VIT = {
    r"^(vit|dinov2)\.": "",
    r"^(pooler|classifier)\..*|^embeddings\.mask_token$": "",
    r"^encoder\.layer\.": "encoder.blocks.",
    r"^embeddings\.cls_token": "encoder.cls_token",
    r"^embeddings\.position_embeddings": "encoder.pos_embed",
    r"^embeddings\.patch_embeddings\.projection": "encoder.patch_embed.proj",
    r"^layernorm": "encoder.norm",
    r"attention\.attention": "attn",
    r"attention\.output\.dense": "attn.proj",
    r"intermediate\.dense": "mlp.fc1",
    r"output\.dense": "mlp.fc2",
    r"layernorm_before": "norm1",
    r"layernorm_after": "norm2",
    r"layer_scale(\d)\.lambda1": r"ls\1.gamma",
}
_ADAPTER = {
    r"^img_(edge|node)_adapter": r"image_head.\1",
    r"^text_(edge|node)_adapter": r"text_head.\1",
    r"^logit_scale$": "scale",
}


def with_fused_attention(state: dict[str, Tensor]) -> dict[str, Tensor]:
    """timm keeps q, k and v in one layer."""
    for key in [key for key in state if ".attn.query." in key]:
        parts = (key.replace("query", part) for part in ("query", "key", "value"))
        state[key.replace("query", "qkv")] = torch.cat([state.pop(part) for part in parts])
    return state


def adapter_key(published: str, text_blocks: int) -> str:
    """The file numbers the text tower's blocks first, and then the image tower's."""
    found = re.fullmatch(r"layer_(\d+)\.(?:([qkv])_)?proj\.w_lora_([AB])", published)
    if not found:
        return rename_key(published, _ADAPTER)
    number, part, matrix = int(found[1]), found[2] or "o", {"A": "down", "B": "up"}[found[3]]
    block, layers = (
        (f"text_encoder.blocks.{number}", TEXT_LAYERS)
        if number < text_blocks
        else (f"encoder.blocks.{number - text_blocks}", IMAGE_LAYERS)
    )
    layer = next(name for name, parts in layers.items() if part in parts)
    return f"{block}.{layer}.updates.{part}.{matrix}"
