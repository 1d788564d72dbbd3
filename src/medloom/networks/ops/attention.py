"""Attention with explicit attention maps, for when PyTorch's fused kernel is slower.

That is the case in bf16 on a CPU without AMX, where the fused forward and backward passes take two
to four times as long.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

MAX_TOKENS = 512
"""With more tokens, the attention maps would take more memory than a block's other activations."""


def explicit_is_faster(like: Tensor) -> bool:
    """Returns whether explicit attention is faster for a (..., tokens, width) tensor."""
    is_half = like.is_cpu and torch.is_autocast_enabled("cpu")
    is_small_with_grad = like.requires_grad and like.shape[-2] <= MAX_TOKENS
    return is_half and is_small_with_grad and not torch.cpu.get_capabilities().get("amx_bf16")


def attend(q: Tensor, k: Tensor, v: Tensor, visible: Tensor | None = None) -> Tensor:
    """Computes attention on three (B, heads, N, d) tensors. `visible` marks the unmasked keys."""
    if not explicit_is_faster(v):
        return F.scaled_dot_product_attention(q, k, v, visible)
    logits = (q * q.shape[-1] ** -0.5) @ k.mT
    if visible is not None:
        logits.masked_fill_(~visible, -torch.inf)
    return logits.softmax(-1) @ v


def use_faster_attention(backbone: nn.Module) -> None:
    """Makes timm's attention layers choose between the fused and explicit paths on each call."""
    from timm.layers import Attention

    for layer in backbone.modules():
        if type(layer) is Attention and layer.fused_attn:
            layer.register_forward_pre_hook(_choose_path)


def _choose_path(layer: Any, inputs: tuple[Tensor, ...]) -> None:
    layer.fused_attn = not explicit_is_faster(inputs[0])
