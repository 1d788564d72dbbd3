"""Two frozen towers with LoRA, a projection and a hypergraph head on each.

Aydın et al., "ACE-LoRA", 2026, arXiv:2603.17079. B samples have N tokens, of width D in a tower
and E after its projection; token 0 is the class token.
"""

from contextlib import ExitStack
from typing import NamedTuple

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from medloom.core.settings import resolved
from medloom.core.tensors import to_device
from medloom.methods.ace_lora.hypergraph import HypergraphHead, NoHead
from medloom.methods.ace_lora.projection import projections
from medloom.methods.ace_lora.settings import AceModel
from medloom.networks.encoders.text import TextEncoder, first_token_logits
from medloom.networks.encoders.timm import build_vision_transformer
from medloom.networks.lora import add_lora
from medloom.tasks.zero_shot.model import ImageTextNetwork

IMAGE_LAYERS = {"attn.qkv": "qkv", "attn.proj": "o"}
TEXT_LAYERS = {
    "attention.self.query": "q",
    "attention.self.key": "k",
    "attention.self.value": "v",
    "attention.output.dense": "o",
}


class Tokens(NamedTuple):
    """What a tower hands to its head."""

    projected: Tensor
    """(B, N, E), each of length 1."""
    attention: Tensor
    """(B, N): the class token's in the last block; logits for images, probabilities for texts."""
    present: Tensor
    """(B, N): the tokens that a head may choose."""


class AceLora(ImageTextNetwork):
    def __init__(self, settings: AceModel) -> None:
        super().__init__()
        self.published_faults = settings.published_faults
        projection, lora, heads = resolved(settings.projection), settings.lora, settings.hypergraph
        self.encoder = build_vision_transformer(settings.backbone, settings.images.size)
        self.text_encoder = TextEncoder(resolved(settings.text_encoder), settings.dropout)
        self.requires_grad_(False)
        self.image_projection, self.text_projection = projections(
            self.encoder, self.text_encoder.settings.width, projection
        )

        if lora.towers in ("both", "image"):
            blocks = self.encoder.blocks[-(lora.image_blocks or 0) :]
            add_lora(blocks, IMAGE_LAYERS, lora, settings.dropout)
        if lora.towers in ("both", "text"):
            blocks = self.text_encoder.blocks[-(lora.text_blocks or 0) :]
            add_lora(blocks, TEXT_LAYERS, lora, settings.dropout)
        self.image_head, self.text_head = (
            HypergraphHead(projection.width, heads) if heads.towers in ("both", tower) else NoHead()
            for tower in ("image", "text")
        )
        # Not a logarithm, as it is in the base: the released adapter trained it so.
        self.scale = nn.Parameter(torch.ones(()))

    def image_tokens(self, images: Tensor) -> Tokens:
        last, seen = self.encoder.blocks[-1].attn, []
        with last.qkv.register_forward_hook(lambda _, __, output: seen.append(output)):
            states = self.encoder.forward_features(images)  # (B, N, D)
        q, k, _ = rearrange(seen[0], "b n (part h d) -> part b h n d", part=3, h=last.num_heads)
        present = states.new_ones(states.shape[:2], dtype=torch.bool)
        logits = first_token_logits(q, k).mean(1)
        return Tokens(_projected(self.image_projection, states, present), logits, present)

    def text_tokens(self, ids: Tensor) -> Tokens:
        present = ids != self.text_encoder.settings.pad_id
        if self.published_faults:
            present = torch.ones_like(present)
        longest = int(present.sum(1).max())
        ids, present = ids[:, :longest], present[:, :longest]
        states, attention = self.text_encoder(ids, present)
        present = to_device(present, states.device)
        return Tokens(_projected(self.text_projection, states, present), attention, present)

    def forward(self, images: Tensor) -> Tensor:
        return _embedding(self.image_head, self.image_tokens(images))

    def embed_texts(self, ids: Tensor) -> Tensor:
        return _embedding(self.text_head, self.text_tokens(ids))

    def embed_class(self, ids: Tensor) -> Tensor:
        if not self.published_faults:
            return F.normalize(self.embed_texts(ids).mean(0), dim=0)
        projected, attention, present = self.text_tokens(ids)
        mean = Tokens(projected.mean(0, keepdim=True), attention.mean(0, keepdim=True), present[:1])
        return _embedding(self.text_head, mean)[0]

    @torch.enable_grad()
    def match_map(self, image: Tensor, direction: Tensor) -> Tensor:
        """To first order, what is lost if a patch's token is swapped for the mean one.

        The sum over the later half of the blocks, because the first ones' gradients are noisy.
        """
        states: list[Tensor] = []
        with ExitStack() as hooks:
            for block in self.encoder.blocks[len(self.encoder.blocks) // 2 :]:
                hooks.enter_context(block.register_forward_pre_hook(lambda _, x: states.extend(x)))
            match = (self(image[None].requires_grad_()) * direction).sum()
        gradients = torch.stack(torch.autograd.grad(match, states))[:, 0, 1:]
        patches = torch.stack(states).detach()[:, 0, 1:]  # (blocks, N − 1, D)
        effects = (gradients * (patches - patches.mean(1, keepdim=True))).sum((0, 2))
        return effects.view(self.encoder.patch_embed.grid_size)


def _projected(projection: nn.Module, states: Tensor, present: Tensor) -> Tensor:
    # Rounding would change which tokens are picked, so from here on nothing is in half precision.
    with torch.autocast(states.device.type, enabled=False):
        exact = states.to(torch.promote_types(states.dtype, torch.float32))
        return F.normalize(projection(exact, present), dim=-1)


def _embedding(head: nn.Module, tokens: Tokens) -> Tensor:
    with torch.autocast(tokens.projected.device.type, enabled=False):
        return F.normalize(head(*tokens), dim=-1)
