"""Attention by whole maps, where PyTorch's fused kernel is slower than those.

That is in bf16 on a CPU without AMX, where it and its gradient take two to four times as long.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

MOST_TOKENS = 512
"""Beyond it, the maps would outweigh a block's other activations."""


def maps_are_faster(like: Tensor) -> bool:
    """Of (..., tokens, width)."""
    is_half = like.is_cpu and torch.is_autocast_enabled("cpu")
    learns = like.requires_grad and like.shape[-2] <= MOST_TOKENS
    return is_half and learns and not torch.cpu.get_capabilities().get("amx_bf16")


def attend(q: Tensor, k: Tensor, v: Tensor, visible: Tensor | None = None) -> Tensor:
    """Of three (B, heads, N, d). `visible` marks the keys that count."""
    if not maps_are_faster(v):
        return F.scaled_dot_product_attention(q, k, v, visible)
    logits = (q * q.shape[-1] ** -0.5) @ k.mT
    if visible is not None:
        logits.masked_fill_(~visible, -torch.inf)
    return logits.softmax(-1) @ v


def use_faster_attention(backbone: nn.Module) -> None:
    """timm's attention has both ways; each call now chooses."""
    from timm.layers import Attention

    for layer in backbone.modules():
        if type(layer) is Attention and layer.fused_attn:
            layer.register_forward_pre_hook(_choose)


def _choose(layer: Any, inputs: tuple[Tensor, ...]) -> None:
    layer.fused_attn = not maps_are_faster(inputs[0])
